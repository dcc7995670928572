//! What keeps probes harmless, and what they say when they cannot be had.

use super::*;
use crate::harness::heap::changed_code;
use std::time::Duration;

#[test]
fn killing_rtop_at_any_moment_leaves_no_probe_and_no_harm() {
    let mut random = fastrand::Rng::with_seed(22);
    let rounds = if system::is_emulated() { 10 } else { 100 };
    for user in users() {
        let mut scene = Scene::new(user, fixture(CALLS), "plain restless");
        let options = match user {
            User::Root => {
                "--trace plain --trace recursive --trace many_returns --syscalls --watch harm"
            }
            User::Ordinary => "--trace recursive --watch harm",
        };

        for round in 0..rounds {
            // A third are killed as the probes are set, a third in the run, and a third as it ends.
            let tool = match round % 3 {
                0 => spawn(&mut scene.rtop(options)),
                _ => scene.attach(options),
            };
            if round % 3 == 2 {
                signal(tool.pid(), libc::SIGTERM);
            }
            let longest = 1 << random.u32(10..18);
            std::thread::sleep(Duration::from_micros(random.u64(..longest)));
            signal(tool.pid(), libc::SIGKILL);
            tool.finish();

            assert!(scene.target.is_free(), "round {round} as {user:?}");
            until("the code is as it was", || {
                changed_code(scene.target.pid()) == 0
            });
        }
        assert_eq!(scene.target.ask()[1], 0.0);
        // This takes all four debug registers.
        run(&mut scene.rtop("--watch ledger.__data.__list --watch harm --watch chosen -d 10ms"))
            .ok();
    }
}

#[test]
fn a_costly_probe_works_in_bursts_and_gives_estimates() {
    for user in users() {
        let mut scene = Scene::new(user, fixture(CALLS), "plain hot");
        let tool = scene.attach("--trace plain --probe-budget 0.5");
        let before = scene.target.ask()[0];
        tool.await_ticks(200);
        let made = scene.target.ask()[0] - before;
        let profile = scene.detach(tool);

        let (probe, trace) = (&profile["probes"][0], &profile["traces"][0]);
        assert_eq!(trace["exact"], false, "{probe}");
        assert!(number(&probe["paused_us"]) > 0.0, "{probe}");
        assert_has(&notes(&profile), "the figures are estimates");

        // The calls that were seen are a part of those that were made, and the estimate adds to them.
        let timed = list(&trace["histogram"])
            .iter()
            .map(|it| number(&it["calls"]));
        let seen = timed.sum::<f64>() + number(&trace["untimed"]);
        assert!(
            seen < made && number(&trace["calls"]) > seen,
            "{seen} of {made}: {probe}"
        );
        let output = rtop(&format!(
            "{} --export folded=/dev/null",
            scene.saved.opened()
        ))
        .ok();
        assert_has(&output.stderr, "plain: the figures are estimates");
    }
}

#[test]
fn records_for_which_there_was_no_room_are_counted() {
    for user in users() {
        let mut scene = Scene::new(user, fixture(CALLS), "plain restless");
        let tool = scene.attach("--trace plain --probe-budget 100");
        signal(tool.pid(), libc::SIGSTOP);
        let before = scene.target.ask()[0];
        until("the rings are full", || {
            scene.target.ask()[0] > before + 50_000.0
        });
        signal(tool.pid(), libc::SIGCONT);

        let profile = scene.detach(tool);
        assert!(
            number(&profile["probes"][0]["lost"]) > 0.0,
            "{}",
            profile["probes"]
        );
        assert_has(
            &scene.saved.first_lines(),
            "Calls of plain [fixture]: at least ",
        );
    }
}

#[test]
fn a_forked_child_is_freed_of_the_traps() {
    if !with_root() {
        return;
    }
    let mut scene = Scene::new(User::Root, fixture(CALLS), "plain forks");
    let _tool = scene.attach("--trace plain");
    scene.target.nudge();
    let child = scene.target.child();

    // Before links, a child lost a breakpoint only as it met it.
    if possible(
        rstack_tools::sys::kernel::version() >= Some((6, 10)),
        "Linux 6.10",
    ) {
        until("the child's code is as it was", || changed_code(child) == 0);
    }
    assert!(changed_code(scene.target.pid()) > 0);
}

#[test]
fn a_probe_ends_with_its_program_and_says_so() {
    for user in users() {
        let mut scene = Scene::new(user, fixture_with(CALLS, "-static"), "plain execs");
        let tool = scene.attach("--trace plain");
        scene.target.nudge();
        let is_probe = |tid| status_of(tid, "Name") == "probe";
        until("the probe has ended", || {
            !threads_of(tool.pid()).into_iter().any(is_probe)
        });
        assert_has(&notes(&scene.detach(tool)), "replaced its program");
    }
}

#[test]
fn uprobes_that_go_with_the_main_thread_are_missed() {
    if !with_root() {
        return;
    }
    let mut scene = Scene::new(User::Root, fixture(CALLS), "plain leaves");
    let tool = scene.attach("--trace plain --probe-budget 1");
    scene.target.nudge();
    let is_probe = |tid| status_of(tid, "Name") == "probe";
    let is_over = || !threads_of(tool.pid()).into_iter().any(is_probe);

    // With perf events in place of links, a probe comes back through another thread after a pause.
    if possible(
        rstack_tools::sys::kernel::version() >= Some((6, 10)),
        "Linux 6.10",
    ) {
        until("the probe has ended", is_over);
        assert_has(&notes(&scene.detach(tool)), "its uprobes have gone");
        let profile = scene.detach(scene.attach("--trace plain"));
        assert_eq!(profile["probes"][0]["method"], "breakpoints");
    }
}

#[test]
fn a_suspended_rtop_takes_its_traps_out() {
    if !with_root() {
        return;
    }
    let mut scene = Scene::new(User::Root, fixture(CALLS), "plain");
    let (tool, pid) = (scene.attach("--trace plain"), scene.target.pid());
    assert!(changed_code(pid) > 0);

    signal(tool.pid(), libc::SIGTSTP);
    until("it is suspended", || {
        status_of(tool.pid(), "State").starts_with('T')
    });
    assert_eq!(changed_code(pid), 0);
    scene.target.ask();

    signal(tool.pid(), libc::SIGCONT);
    until("the traps are back", || changed_code(pid) > 0);
    let profile = scene.detach(tool);
    assert_has(&notes(&profile), "while rtop was suspended");
    assert_eq!(profile["traces"][0]["exact"], false);
}

#[test]
fn what_cannot_be_probed_gets_a_clear_message() {
    for user in users() {
        let scene = Scene::new(user, fixture("probes/throws.cpp"), "");
        for (options, message) in [
            (
                "--trace find",
                "give one: db::find(double) and db::find(int)",
            ),
            (
                "--trace nowhere",
                "cannot trace nowhere: no function of the program",
            ),
            ("--trace 'other.cpp'::parse", "no function of the program"),
        ] {
            run(&mut scene.rtop(options)).fails(1, message);
        }
        run(&mut scene.rtop("--trace find(int) -d 10ms")).ok();

        let stripped = Scene::new(user, fixture_with(CALLS, "-s"), "plain");
        run(&mut stripped.rtop("--trace plain")).fails(1, "is stripped; install its debug package");

        let scene = Scene::new(user, fixture(WRITERS), "");
        for (options, message) in [
            ("--watch large", "it has 100 bytes"),
            (
                "--watch nothing",
                "no global or static variable is named `nothing`",
            ),
            ("--watch server.nothing", "there is no member `nothing`"),
            ("--watch 0x10", "no memory at 0x10"),
            (
                "--watch pair --watch total --watch tickets --watch server.state",
                "no debug register is free",
            ),
        ] {
            run(&mut scene.rtop(options)).fails(1, message);
        }
        if user == User::Ordinary {
            run(&mut scene.rtop("--syscalls")).fails(1, "it takes root");
            run(&mut scene.rtop("-e sched:sched_switch")).fails(1, "take root");
        }
    }

    let target = start(fixture(CALLS), "plain");
    if is_root() {
        let forbidden = without_perf(RTOP, &format!("{target} --trace plain"));
        forbidden.fails(1, "perf_event_open is forbidden");
    }
    for (options, message) in [
        ("--trace a --trace a", "give each probe once"),
        ("--metric writes", "needs --watch"),
        ("--probe-budget 0", "from 0.1 to 100"),
    ] {
        assert_has(
            &rtop(&format!("{target} {options}")).exits(2).stderr,
            message,
        );
    }
}
