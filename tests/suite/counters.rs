//! Counters and sampling on events, against known counts and against perf.

use crate::harness::*;
use crate::refusals::{NOBODY, as_other};
use std::process::Command;

const TOUCHER: &str = "counters/toucher.c";

fn perf_counts(event: &str) -> bool {
    let output = run(command("perf").args(["stat", "-x,", "-e", event, "true"]));
    output.code == Some(0) && output.stderr.starts_with(|c: char| c.is_ascii_digit())
}

fn with_perf() -> bool {
    possible(perf_counts("page-faults"), "perf_event")
}

/// Waits until the tool has opened its events on every thread of the target.
fn await_events(tool: &Running, target: &Running) {
    let threads = threads_of(target.pid()).len();
    let count_events = || {
        let links = std::fs::read_dir(format!("/proc/{tool}/fd"))
            .into_iter()
            .flatten()
            .filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
        links
            .filter(|link| link.to_string_lossy().contains("perf_event"))
            .count()
    };
    // The ticker's events come first, and the counters' are opened when it has begun.
    until("its events are open", || count_events() >= threads);
    if status_of(tool.pid(), "Name") == "rtop" {
        tool.await_ticks(3);
    }
    // Whichever of its threads opens them is asleep when it has finished.
    let openers = || {
        threads_of(tool.pid())
            .into_iter()
            .filter(|&tid| ["counter", "perf"].contains(&status_of(tid, "Name").as_str()))
    };
    until("all are open", || {
        openers().all(|tid| status_of(tid, "State").starts_with('S'))
    });
}

fn touch_pages(target: &mut Running) {
    target.nudge();
    assert_eq!(target.line(), "done\n");
}

/// Has the target touch its pages once the tool has opened its events, and then ends the tool.
fn while_touching(target: &mut Running, tool: &mut Command) -> Output {
    let tool = spawn(tool);
    await_events(&tool, target);
    touch_pages(target);
    signal(tool.pid(), libc::SIGINT);
    tool.finish()
}

fn rtop_with(arguments: &str) -> Command {
    let mut tool = command(RTOP);
    tool.args(arguments.split(' '));
    tool
}

#[test]
fn page_faults_agree_with_the_program_and_with_perf_stat() {
    if !with_perf() {
        return;
    }
    for (kind, thread) in [("", "toucher"), ("late", "latecomer")] {
        let mut target = start(fixture(TOUCHER), kind).settled(0);
        let tool = &mut rtop_with(&format!("{target} --export json=-"));
        let profile = while_touching(&mut target, tool).ok().json();
        let by_perf = run(command("sh").args([
            "-c",
            &format!(
                "echo | perf stat -x, -e page-faults {} {kind}",
                fixture(TOUCHER).display()
            ),
        ]))
        .stderr;
        for counters in [
            &named(&profile["threads"], thread)["counters"],
            &profile["counters"],
        ] {
            assert_near(
                "the faults",
                number(&counters["page-faults"]),
                20_000.0,
                400.0,
            );
            assert_near(
                "the faults, against perf",
                number(&counters["page-faults"]),
                by_perf.split(',').next().unwrap().parse().unwrap(),
                400.0,
            );
            assert!(
                number(&counters["task-clock"]) > 1e6
                    && number(&counters["context-switches"]) > 0.0,
                "{counters}"
            );
        }
        assert_eq!(
            named(&profile["threads"], "fixture")["counters"]["page-faults"],
            0
        );
    }
}

#[test]
fn sampled_faults_land_on_their_function_line_and_instruction() {
    if !with_perf() {
        return;
    }
    let (mut target, directory) = (start(fixture(TOUCHER), "").settled(0), scratch());
    let path = directory.path().join("run").display().to_string();
    let tool = &mut rtop_with(&format!(
        "{target} -e page-faults:200 -e cpu-clock --save {path} --annotate touch"
    ));
    let live = while_touching(&mut target, tool).ok().stdout;
    let faults = folded(format!("--open {path} --metric faults"));
    assert!(
        faults.percent("touch", "toucher") > 90.0
            && faults.0.iter().all(|(stack, _)| !stack[0].starts_with('[')),
        "{faults:?}"
    );
    assert_near("the faults", faults.total(), 20_000.0, 400.0);
    let share_at = |part: &str| {
        live.lines()
            .find(|line| line.contains(part))
            .and_then(|line| line.split('%').next()?.trim().parse::<f64>().ok())
    };
    assert!(
        share_at(&format!(" {}  ", line_of(TOUCHER, "the fault"))) > Some(90.0)
            && share_at("/* the fault */") > Some(90.0)
            && share_at("$1,(") > Some(90.0),
        "{live}"
    );
    assert_eq!(
        rtop(&format!("--open {path} --annotate touch")).ok().stdout,
        live
    );
    rtop(&format!("--open {path} --annotate absent")).fails(1, "no function named \"absent\"");
    let exports = scratch();
    rtop(&format!(
        "--open {path} --metric page-faults {}",
        crate::exports::all_formats(exports.path())
    ))
    .ok();
    assert_has(
        &shell(exports.path(), "callgrind_annotate callgrind"),
        &format!(
            "{} (100.0%)",
            rstack_tools::text::thousands(faults.total() as u64)
        ),
    );
    assert_has(
        &shell(exports.path(), "go tool pprof -top pprof"),
        &format!("of {} total", faults.total()),
    );
    ["Flat profile of cpu-clock", "CPUs used", " in the kernel; "]
        .iter()
        .for_each(|part| assert_has(&shell(exports.path(), "cat text"), part));
    if possible(is_root(), "root, for the kernel's frames") {
        let clock = named(&summary(format!("--open {path}"))["events"], "cpu-clock").clone();
        assert!(
            number(&clock["in_kernel"]) > number(&clock["total"]) / 3.0,
            "{clock}"
        );
        assert!(
            folded(format!("--open {path} --metric cpu-clock")).under("handle_mm_fault [kernel]")
                > 0.0
        );
    }
}

#[test]
fn a_function_without_source_is_annotated_by_instruction() {
    let target = start(fixture_with("stacks/chain.c", "-g0"), "").settled(1);
    let text = rtop(&format!("{target} -d 0.3 --annotate middle"))
        .ok()
        .stdout;
    assert!(
        text.lines().any(|line| line.contains("100.0%")
            && line.contains(if system::IS_AARCH64 { " bl " } else { "call" })
            && line.ends_with("<leaf>")),
        "{text}"
    );
}

/// Has the target touch its pages while rtop is suspended, and `later_bursts` times after that.
/// Returns how many faults were sampled, and how many samples were lost.
fn overflow_the_ring(later_bursts: usize) -> (f64, f64) {
    let mut target = start(fixture(TOUCHER), "").settled(0);
    // SIGSTOP cannot be put off, and would otherwise now and then find rtop holding the thread.
    let tool = start_rtop(&format!(
        "{target} --no-stop -e page-faults:1 --export json=-"
    ));
    let await_states = |state: char| {
        let has_state = |tid| status_of(tid, "State").starts_with(state);
        until("rtop has obeyed", || {
            threads_of(tool.pid()).into_iter().all(has_state)
        });
    };
    await_events(&tool, &target);

    signal(tool.pid(), libc::SIGSTOP);
    await_states('T');
    touch_pages(&mut target);
    signal(tool.pid(), libc::SIGCONT);
    // It sleeps again when it has emptied the ring.
    await_states('S');
    for _ in 0..later_bursts {
        touch_pages(&mut target);
    }

    signal(tool.pid(), libc::SIGINT);
    let output = tool.finish().ok();
    assert_has(&output.stderr, "samples of page-faults were lost");
    let event = &output.json()["events"][0];
    (number(&event["total"]), number(&event["lost_samples"]))
}

#[test]
fn samples_that_the_kernel_drops_are_counted() {
    if with_perf() {
        let (sampled, lost) = overflow_the_ring(1);
        assert!(lost > 15_000.0, "{lost} lost");
        assert!(sampled + lost < 40_200.0, "{sampled} and {lost} lost");
    }
}

#[test]
fn drops_after_the_last_sample_are_counted_too() {
    let counts_drops = rstack_tools::sys::kernel::version().unwrap() >= (6, 0);
    if with_perf() && possible(counts_drops, "Linux 6.0, which counts drops") {
        let (sampled, lost) = overflow_the_ring(0);
        let faults = sampled + lost;
        assert!(
            (20_000.0..20_100.0).contains(&faults),
            "{sampled} and {lost} lost"
        );
    }
}

#[test]
fn cpu_clock_agrees_with_perf_record_on_redis() {
    if !with_perf() {
        return;
    }
    let directory = scratch();
    let (redis, port) = servers::redis(directory.path());
    let _load = servers::redis_load(port, 20_000_000);
    let ours = start_rtop(&format!(
        "{redis} -r 10 -d 4 -e cpu-clock --metric cpu-clock --export json=-"
    ))
    .sampling();
    let script = format!(
        "perf record -o data -N -q -e cpu-clock -F 1499 -p {redis} -- sleep 4; perf report -i data --stdio -q --sort symbol 2>/dev/null"
    );
    let (theirs, ours) = (shell(directory.path(), &script), ours.finish().ok().json());
    let share = |name: &str| {
        list(&ours["functions"])
            .iter()
            .find(|function| function["name"] == name)
            .map_or(0.0, |function| {
                100.0 * number(&function["self"]) / number(&ours["events"][0]["total"])
            })
    };
    // Functions of redis itself that have a name: libc's have several, and inlined calls that perf
    // does not show.
    let is_redis = |name: &str| {
        list(&ours["functions"]).iter().any(|function| {
            function["name"] == name
                && function["module"]
                    .as_str()
                    .is_some_and(|path| path.contains("redis"))
        })
    };
    let rows = theirs
        .lines()
        .filter_map(|line| line.split_once("%  [.] "))
        .map(|(percent, name)| {
            (
                name.split(' ').next().unwrap(),
                percent.trim().parse::<f64>().unwrap(),
            )
        });
    let hot: Vec<_> = rows
        .filter(|(name, percent)| {
            !name.starts_with("0x")
                && (is_redis(name) || (*percent > 1.0 && name.starts_with("dict")))
        })
        .take(6)
        .collect();
    assert_eq!(hot.len(), 6, "{theirs}");
    hot.into_iter()
        .for_each(|(name, percent)| assert_near(name, share(name), percent, 2.0 + percent / 3.0));
}

#[test]
fn under_no_stop_running_threads_are_sampled_by_the_clock() {
    if with_perf() {
        let target = start(fixture("stacks/chain.c"), "").settled(1);
        let profile = summary(format!("{target} --no-stop --thread running -d 2"));
        assert!(
            number(&named(&profile["functions"], "middle")["total"]) > 1e6
                && profile["threads"][0]["stopped_us"] == 0,
            "{profile}"
        );
    }
}

#[test]
fn hardware_counters_count_or_say_that_they_do_not() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let (profile, listed) = (
        summary(format!("{target} -d 0.5")),
        rtop("--list-events").ok().stdout,
    );
    let is_listed = listed
        .lines()
        .any(|line| line.starts_with("  instructions"));
    if possible(
        perf_counts("instructions"),
        "hardware counters, for half of it",
    ) {
        assert!(
            is_listed
                && number(&named(&profile["threads"], "running")["counters"]["instructions"]) > 1e6
        );
        assert!(
            folded(format!(
                "{target} -d 0.5 -e instructions --metric instructions"
            ))
            .percent("leaf", "outer")
                > 99.0
        );
        assert_has(&rtop(&format!("{target} -d 0.5")).ok().stdout, "(IPC)");
    } else {
        assert!(
            !is_listed
                && profile["counters"]["instructions"].is_null()
                && profile["threads"][0]["counters"]["cycles"].is_null()
        );
        assert_has(
            &rtop(&format!("{target} -d 0.1")).ok().stdout,
            "not counted: cycles, instructions,",
        );
        rtop(&format!("{target} -e instructions")).fails(1, "cannot sample on instructions");
    }
    if with_perf() {
        assert_has(
            &rtop(&format!("{target} -d 0.2 --preset cpu")).ok().stderr,
            "sampling on c",
        );
    }
    [
        "-e heat",
        "-e cycles:0",
        "-e cs -e context-switches",
        "--metric cycles",
    ]
    .iter()
    .for_each(|wrong| drop(rtop(&format!("{target} {wrong}")).fails(2, "rtop --help")));
}

#[test]
fn without_perf_event_proc_still_counts() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let forbidden = |options: &str| without_perf(RTOP, &format!("{target} -d 0.5 {options}"));
    let text = forbidden("").ok().stdout;
    assert!(
        text.matches("perf_event_open is forbidden").count() == 1
            && text.contains("CPUs used")
            && text.contains("middle"),
        "{text}"
    );
    forbidden("-e page-faults").fails(1, "forbidden");
    assert_has(
        &forbidden("--no-stop").ok().stdout,
        "[no stack: not-stopped]",
    );
}

#[test]
fn an_ordinary_user_with_few_descriptors_and_no_locked_memory() {
    if !possible(is_root(), "root, to act as another user") || !with_perf() {
        return;
    }
    let directory = scratch();
    let target = spawn(&mut as_other(
        directory.path(),
        NOBODY,
        fixture("parked.c"),
        "500 3 1",
    ))
    .ready();
    let tool = |options: &str| {
        let unlimited = as_other(
            directory.path(),
            NOBODY,
            RTOP,
            &format!("{target} -d 1.5 --export json=- {options}"),
        );
        run(command("sh")
            .args([
                "-c",
                "ulimit -n 64; ulimit -l 0; exec \"$@\"",
                "sh",
                "setpriv",
            ])
            .args(unlimited.get_args()))
    };
    assert!(
        number(&named(&tool("").ok().json()["threads"], "busy")["counters"]["task-clock"]) > 1e7
    );
    let level: i32 = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    if possible(
        level == 2,
        "kernel.perf_event_paranoid at 2, for half of it",
    ) {
        let output = tool("-e cpu-clock").ok();
        assert!(
            number(&named(&output.json()["threads"], "busy")["cpu_clock_us"]) > 1e4
                && output.stderr.contains("user space only"),
            "{}",
            output.stderr
        );
        tool("-e context-switches").fails(1, "perf_event_paranoid is 2");
    }
}
