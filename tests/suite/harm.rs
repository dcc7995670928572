//! The target must not notice us, whatever it does and whatever happens to us.

use crate::harness::*;
use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGTSTP};
use std::time::Duration;

fn plain_stop(target: &Running) {
    run(command(fixture("harm/plain_stop.c"))
        .args(threads_of(target.pid()).iter().map(i32::to_string)))
    .ok();
}

/// Both tools in both ways, several times and at a high rate. The profile is the one that was made
/// with stops.
fn inspect(target: &Running) -> serde_json::Value {
    for capture in CAPTURES {
        rstack(&format!(
            "{target} --capture {capture} --names-only --repeat 10 --interval 1ms"
        ))
        .ok();
    }
    rstack(&format!("{target} --names-only --consistent")).ok();
    summary(format!("{target} -r 1000 -d 0.6"));
    let profile = summary(format!("{target} --capture ptrace -r 1000 -d 1.2"));
    assert!(target.is_free());
    profile
}

#[test]
fn blocked_calls_neither_fail_nor_return_short() {
    for flags in ["-O2", "-O0", "-fno-omit-frame-pointer"] {
        let mut target = start(fixture_with("harm/blocking_calls.c", flags), "").settled(1);
        for thread in list(&dump(&target)["threads"])
            .iter()
            .filter(|thread| thread["name"] != "busy")
        {
            assert!(
                thread["end"] == "root" && thread["stopped_us"] == 0,
                "{flags}: {thread}"
            );
            let is_guessed = list(&thread["frames"])
                .iter()
                .any(|frame| frame["guessed"] == true);
            let is_below_alloca = thread["name"] == "below_alloca";

            // In some releases `epoll_wait` saves the frame pointer, and then there is nothing to
            // guess.
            if is_below_alloca
                && !is_guessed
                && (system::IS_AARCH64 || matches!(*system::SYSTEM, system::System::Glibc { .. }))
            {
                assert_eq!(functions(thread).len(), 4, "{flags}: {thread}");
                let wait = if system::IS_AARCH64 {
                    "epoll_pwait"
                } else {
                    "epoll_wait"
                };
                assert_chain(thread, &[wait, "below_alloca"]);
            } else {
                assert_eq!(is_guessed, is_below_alloca, "{flags}: {thread}");
            }
        }
        inspect(&target);
        assert_eq!(target.ask(), [0.0, 7.0], "{flags}");
    }
}

#[test]
fn the_detectors_notice_a_plain_stop() {
    let mut blocked = start(fixture("harm/blocking_calls.c"), "").settled(1);
    plain_stop(&blocked);
    settle(blocked.pid(), 1);
    assert_eq!(blocked.ask()[0], 7.0);
    for name in ["harm/wait_loops.c", "harm/stream.c", "harm/signals.c"] {
        let mut target = start(fixture(name), "");
        until("the harm is noticed", || {
            plain_stop(&target);
            target.ask()[0] > 0.0
        });
    }
}

#[test]
fn a_stop_that_lands_on_the_way_into_a_call_is_repaired() {
    let mut target = start(fixture("harm/wait_loops.c"), "");
    let profile = inspect(&target);
    assert!(number(&named(&profile["threads"], "signal_waits")["stopped_us"]) > 0.0);
    let [harm, rounds] = target.ask();
    assert!(
        harm == 0.0 && rounds > 100.0,
        "{harm} of {rounds}: {}",
        target.finish().stderr
    );
}

#[test]
fn a_thread_that_was_seen_in_a_large_write_is_left_alone() {
    let mut target = start(fixture("harm/stream.c"), "");
    let tool = start_rtop(&format!("{target} --capture ptrace -r 1000")).sampling();
    let [_, before] = target.ask();
    std::thread::sleep(Duration::from_millis(1500));
    until("it has written ten times meanwhile", || {
        target.ask()[1] > before + 10.0
    });
    signal(tool.pid(), SIGINT);
    tool.finish().ok();

    // The very first look can find the writer running and know nothing of it.
    let [harm, rounds] = target.ask();
    assert!(harm <= 1.0, "{harm} of {rounds}");
}

#[test]
fn signals_arrive_exactly_once() {
    let mut target = start(fixture("harm/signals.c"), "");
    let before = target.ask()[1];
    until("10,000 signals have been sent", || {
        inspect(&target);
        target.ask()[1] > before + 10_000.0
    });
    assert_eq!(target.ask()[0], 0.0, "{}", target.finish().stderr);
}

#[test]
fn the_target_runs_on_whatever_signal_we_get() {
    let mut targets = [
        start(fixture("harm/blocking_calls.c"), "").settled(1),
        start(fixture("harm/signals.c"), ""),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for (round, number) in [SIGINT, SIGTERM, SIGHUP, SIGTSTP, SIGKILL]
        .into_iter()
        .cycle()
        .take(40)
        .enumerate()
    {
        let target = &targets[round / 2 % 2];
        let capture = if round % 3 == 0 { "auto" } else { "ptrace" };
        let tool = match round % 2 {
            0 => start_rtop(&format!(
                "{target} --capture {capture} -r 5000 --export json=-"
            ))
            .sampling(),
            _ => start_tool(
                RSTACK,
                &format!("{target} --capture {capture} --names-only --repeat=1000000 --interval=0"),
            ),
        };
        std::thread::sleep(Duration::from_micros(random.u64(..40_000)));
        signal(tool.pid(), number);
        if number == SIGTSTP {
            until("the tool is suspended", || {
                status_of(tool.pid(), "State").starts_with('T')
            });
            assert!(target.is_free());
            signal(tool.pid(), SIGCONT);
            signal(tool.pid(), SIGTERM);
        }
        let output = tool.finish();
        if round % 2 == 0 && number != SIGKILL {
            assert_eq!(output.ok().json()["complete"], true);
        }
        assert!(target.is_free(), "after signal {number}");
    }
    assert_eq!(targets.each_mut().map(|target| target.ask()[0]), [0.0; 2]);
}

#[test]
fn a_stopped_process_is_shown_and_stays_stopped() {
    let target = start(fixture_with("stacks/chain.c", "-O0"), "").settled(1);
    let all_are = |state| {
        threads_of(target.pid())
            .into_iter()
            .all(|tid| status_of(tid, "State").starts_with(state))
    };
    signal(target.pid(), SIGSTOP);
    until("it has stopped", || all_are('T'));
    let process = dump(&target);
    for name in ["running", "blocked"] {
        assert_chain(
            named(&process["threads"], name),
            &["leaf", "folded_in", "middle", "outer"],
        );
        assert_eq!(named(&process["threads"], name)["wait"]["kind"], "stopped");
    }
    assert!(number(&summary(format!("{target} -d 0.3"))["waits_us"]["stopped"]) > 0.0);
    assert!(all_are('T'));
}

#[test]
fn a_storm_of_stop_and_cont_ends_in_the_state_that_its_last_signal_asks_for() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    for last in [SIGCONT, SIGSTOP] {
        let tools = [
            start_rtop(&format!(
                "{target} --capture ptrace -r 1000 -d 0.7 --export folded=-"
            )),
            spawn(command(RSTACK).args([
                &target.to_string(),
                "--capture=ptrace",
                "--repeat=20",
                "--interval=0",
            ])),
        ];
        while tools.iter().any(Running::is_alive) {
            for number in [SIGSTOP + SIGCONT - last, last] {
                signal(target.pid(), number);
                std::thread::sleep(Duration::from_millis(1));
            }
        }

        // gVisor shows no stack of a stopped thread, and every look may find it stopped.
        let sign_of_a_look = if system::is_gvisor() { "\n" } else { "middle" };
        for tool in tools {
            assert_has(&tool.finish().ok().stdout, sign_of_a_look);
        }
        until("the last signal holds", || {
            status_of(target.thread_named("running"), "State").starts_with(if last == SIGSTOP {
                'T'
            } else {
                'R'
            })
        });
    }
}

#[test]
fn a_thread_in_vfork_is_read_where_it_is() {
    let target = start(fixture("harm/lifecycle.c"), "vfork").settled(1);
    let process = dump(&target);
    let thread = named(&process["threads"], "in_vfork");
    assert!(
        thread["state"] == "D" && thread["stopped_us"] == 0 && thread["wait"]["kind"] == "child",
        "{thread}"
    );
    assert_chain(thread, &["vfork", "in_vfork"]);
    assert!(folded(format!("{target} -d 0.3")).under("in_vfork") > 250_000.0);
}

#[test]
fn a_frozen_cgroup_is_read_and_stays_frozen() {
    let freezers = [(
        "freezer",
        "freezer.state",
        "FROZEN",
        "THAWED",
        "freezer.state",
        "FROZEN",
    )];
    let version_2 = ["unified", ""].map(|mount| {
        (
            mount,
            "cgroup.freeze",
            "1",
            "0",
            "cgroup.events",
            "frozen 1",
        )
    });
    let mut tried = 0;
    for (mount, control, freeze, thaw, report, frozen) in freezers.into_iter().chain(version_2) {
        let mount = std::path::Path::new("/sys/fs/cgroup").join(mount);
        let group = mount.join(format!("rstack-test-{}", std::process::id()));
        if !mount.join("cgroup.procs").exists() || std::fs::create_dir(&group).is_err() {
            continue;
        }
        let target = start(fixture("stacks/chain.c"), "").settled(1);
        let is_frozen = || {
            std::fs::read_to_string(group.join(report))
                .unwrap()
                .contains(frozen)
        };
        std::fs::write(group.join("cgroup.procs"), target.to_string()).unwrap();
        std::fs::write(group.join(control), freeze).unwrap();
        until("it is frozen", is_frozen);
        let (output, profile, stayed) = (
            rstack(&format!("-j {target}")),
            rtop(&format!("{target} -d 0.2")),
            is_frozen(),
        );
        std::fs::write(group.join(control), thaw).unwrap();
        drop(target);
        until("the group is removed", || {
            std::fs::remove_dir(&group).is_ok()
        });
        assert_chain(
            named(&output.ok().process()["threads"], "running"),
            &["leaf", "folded_in", "middle"],
        );
        assert!(stayed && profile.ok().stdout.contains("middle"));
        tried += 1;
    }
    possible(tried > 0, "a cgroup of its own to freeze");
}

#[test]
fn a_thread_that_does_not_stop_costs_a_bounded_wait_and_is_released() {
    let target = start(fixture("harm/lifecycle.c"), "endless-call");
    let tid = target.thread_named("in_long_call");
    let process = eventually("the call outlasts the deadline", || {
        Some(dump(format!("--capture ptrace {target}")))
            .filter(|process| named(&process["threads"], "in_long_call")["end"] == "stop-timed-out")
    });
    assert_chain(named(&process["threads"], "busy"), &["busy"]);
    assert_eq!(status_of(tid, "TracerPid"), "0");
    let profile = summary(format!("{target} --capture ptrace -d 0.5"));
    assert!(
        number(&named(&profile["threads"], "in_long_call")["run_queue_us"]) > 250_000.0
            && number(&named(&profile["threads"], "busy")["wall_us"]) > 0.0
            && target.is_free(),
        "{profile}"
    );
}

#[test]
fn a_thread_that_cannot_be_held_keeps_the_stack_that_it_had_just_before() {
    let process = eventually("a thread cannot be held", || {
        let target = start(fixture("harm/lifecycle.c"), "one-stop");
        Some(dump(format!("--consistent {target}"))).filter(|it| it["consistent"] == false)
    });
    assert_eq!(named(&process["threads"], "stops_once")["end"], "root");
}

#[test]
fn threads_outlive_the_main_thread() {
    let target = start(fixture("harm/lifecycle.c"), "main-exits");
    until("the main thread has exited", || {
        status_of(target.pid(), "State").starts_with('Z')
    });

    // A thread has its name before it has first had a CPU.
    let schedstat = format!("/proc/{}/schedstat", target.thread_named("busy"));
    let cpu_ns = || {
        std::fs::read_to_string(&schedstat)
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    until("the other thread has begun", || cpu_ns() > 10_000_000);

    assert_chain(named(&dump(&target)["threads"], "busy"), &["busy"]);
    assert!(folded(format!("{target} -d 0.5")).under("reporter") > 250_000.0);
}

#[test]
fn threads_that_come_and_go_are_no_error() {
    let mut target = start(fixture("harm/lifecycle.c"), "churn");
    let complaints = rstack(&format!("{target} --repeat 100 --interval 0"))
        .ok()
        .stderr;
    let profile = inspect(&target);
    assert!(
        !format!("{complaints}{}", profile["notes"]).contains("cannot"),
        "{complaints}{}",
        profile["notes"]
    );
    assert!(
        number(&named(&profile["threads"], "[short-lived threads]")["cpu_us"]) > 0.0,
        "{}",
        profile["threads"]
    );
    assert_eq!(target.ask()[0], 0.0);
}

#[test]
fn no_stack_mixes_the_programs_before_and_after_exec() {
    let [first, other] = ["first", "other"]
        .map(|era| fixture_with("harm/lifecycle.c", &format!("-static -DERA={era}")));

    // An `exec` by another thread than the main one ends the permission that the fixture has given
    // us.
    let has_yama =
        rstack_tools::sys::kernel::setting("yama/ptrace_scope").is_some_and(|scope| scope != "0");
    if !possible(is_root() || !has_yama, "root, or a kernel without Yama") {
        return;
    }

    let era_us = if system::is_emulated() {
        "400000"
    } else {
        "4000"
    };
    let target = spawn(command(&first).arg("exec").arg(other).env("ERA_US", era_us)).ready();
    CAPTURES
        .into_iter()
        .for_each(|capture| check_eras(&target, capture));
    assert!(target.is_free());
}

fn check_eras(target: &Running, capture: &str) {
    rstack(&format!(
        "{target} --capture {capture} --repeat 100 --interval 0"
    ))
    .ok();

    // At 1,000 Hz an emulated machine does little but take samples.
    let pace = if system::is_emulated() {
        "-r 50 -d 3"
    } else {
        "-r 1000 -d 1"
    };
    until("both programs have been sampled", || {
        let profile = folded(format!("{target} --capture {capture} {pace}"));
        println!("by {capture}: {profile:?}");
        for (stack, _) in &profile.0 {
            assert!(
                !["first_", "other_"]
                    .iter()
                    .all(|era| stack.iter().any(|name| name.starts_with(era))),
                "{stack:?}"
            );
        }
        profile.under("first_inner") > 0.0 && profile.under("other_inner") > 0.0
    });
}

#[test]
fn a_large_fork_completes() {
    let mut target = start(fixture("harm/lifecycle.c"), "fork");
    let tool = start_rtop(&format!("{target} --capture ptrace -r 1000")).sampling();
    let before = target.ask()[1];
    until("forks complete while it is sampled", || {
        target.ask()[1] >= before + 5.0
    });
    signal(tool.pid(), SIGINT);
    assert_has(&tool.finish().ok().stdout, "forker");
    assert_eq!(target.ask()[0], 0.0);
}

#[test]
fn thousands_of_threads_need_few_descriptors() {
    for (threads, limit) in [(5000, 1024), (500, 64)] {
        let target = start(fixture("parked.c"), &format!("{threads} 3 1"));
        let limited = |line: String| {
            run(command("sh").args([
                "-c",
                &format!("ulimit -n {limit}; ulimit -l 0; exec {line}"),
            ]))
            .ok()
        };
        let process = limited(format!("{RSTACK} -j {target}")).process();
        assert_eq!(
            list(&process["threads"])
                .iter()
                .filter(|thread| thread["end"] == "root")
                .count(),
            threads + 2
        );
        let profile = limited(format!("{RTOP} {target} -d 1 --export json=-")).json();
        assert_eq!(list(&profile["threads"]).len(), threads + 2);
        assert_near(
            "the time of parked threads",
            number(&named(&profile["functions"], "descend")["total"])
                / 1e6
                / number(&profile["duration_s"]),
            threads as f64,
            1.0,
        );
    }
}

#[test]
fn under_overload_the_rate_is_lowered_and_the_weights_stay_right() {
    // Being nice, the 64 threads queue without starving the other tests.
    let target = spawn(
        command("nice")
            .args(["-n", "19"])
            .arg(fixture("parked.c"))
            .args(["1", "1", "64"]),
    )
    .ready();
    let output = rtop(&format!(
        "{target} --capture ptrace -r 2000 -d 4 --export json=-"
    ))
    .ok();
    let profile = output.json();
    assert_has(&output.stderr, "lower");
    assert!(
        number(&profile["achieved_hz"]) < 1000.0 && profile["lost_samples"] == 0,
        "{}",
        profile["lost_samples"]
    );
    assert_near(
        "the parked thread's seconds",
        number(&named(&profile["threads"], "parked")["wall_us"]) / 1e6,
        number(&profile["duration_s"]),
        0.01,
    );
    let cpus = std::thread::available_parallelism().unwrap().get() as f64;
    assert!(
        number(&profile["totals"]["cpu_us"]) / 1e6 < 1.05 * cpus * number(&profile["duration_s"]),
        "{}",
        profile["totals"]
    );
    if possible(cpus <= 16.0, "a machine that 64 threads overload") {
        assert!(
            number(&profile["totals"]["run_queue_us"]) > number(&profile["totals"]["cpu_us"]),
            "{}",
            profile["totals"]
        );
    }
    assert!(target.is_free());
}

#[test]
fn hostile_names_stay_text() {
    let directory = scratch();
    let program = directory.path().join("a)\n\x1b[31m<b>;");
    std::os::unix::fs::symlink(fixture("harm/lifecycle.c"), directory.path().join("plain"))
        .unwrap();
    run(command("cp")
        .arg("-L")
        .arg(directory.path().join("plain"))
        .arg(&program))
    .ok();
    let target = start(&program, "names").settled(1);
    until("the busy thread has had its first CPU", || {
        functions(named(&dump(&target)["threads"], "a) R 1 (b\n")).contains(&"busy")
    });
    let exports = [
        "text",
        "json",
        "folded",
        "callgrind",
        "flamegraph",
        "firefox",
    ]
    .map(|format| rtop(&format!("{target} -d 0.2 --by-thread --export {format}=-")));
    roxmltree::Document::parse(&exports[4].stdout).unwrap();
    assert!(
        Folded::parse(&exports[2].stdout)
            .0
            .iter()
            .all(|(stack, _)| stack[0].contains("(LWP"))
    );
    for output in exports.into_iter().chain([
        rstack(&format!("{target}")),
        rstack(&format!("-g {target} {target}")),
    ]) {
        let Output { stdout, stderr, .. } = output.ok();
        assert!(
            !(stdout.clone() + &stderr).contains(['\x1b', '\u{fffd}']) && !stdout.contains("(b\n"),
            "{stdout}"
        );
    }
}
