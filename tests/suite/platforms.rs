//! What other kernels do differently. `make test-platforms` runs these where they apply, with other tests.

use crate::harness::system::{self, SYSTEM, System};
use crate::harness::*;
use crate::refusals::{NOBODY, as_other};
use std::path::PathBuf;

const NO_POSITIONS: &str = "has no /proc/PID/task/TID/syscall";

/// `None` anywhere but under gVisor. The fixtures are built all the same, since the guest takes them from the host.
fn for_gvisor<const COUNT: usize>(sources: [&str; COUNT]) -> Option<[PathBuf; COUNT]> {
    let fixtures = sources.map(fixture);
    possible(system::is_gvisor(), "gVisor").then_some(fixtures)
}

#[test]
fn a_test_fails_on_another_system_than_the_one_that_it_claims() {
    for (claim, complaint) in [("linux-2.6", "not 2.6"), ("glibc-2.5", "the glibc of"), ("go-1.0", " go1.0")] {
        let mut suite = command(std::env::current_exe().unwrap());
        suite.args(["--exact", "locks::a_cycle_with_a_timeout_in_it_is_no_deadlock"]);
        suite.env("RSTACK_TEST_SYSTEM", claim).env("RSTACK_TEST_SYSROOT", "/");

        let fixtures = scratch();
        assert_has(&run(suite.env("RSTACK_TEST_FIXTURES", fixtures.path())).exits(101).stdout, complaint);
    }
}

#[test]
fn whatever_a_wait_returns_no_thread_is_left_held_and_no_signal_is_lost_or_made_up() {
    let library = preloaded_into_us("platforms/odd_waitid.c");
    let mut target = start(fixture("harm/signals.c"), "");
    let receiver = target.thread_named("receiver");

    for way in ["gvisor", "no-event", "exit", "silence", "error"] {
        let oddly = |program, arguments: String| {
            spawn(command(program).args(arguments.split(' ')).env("LD_PRELOAD", &library).env("ODD_WAITID", way))
        };

        until("a stop gives a stack", || {
            let output = oddly(RSTACK, format!("{target} --capture ptrace --json")).finish().ok();
            named(&output.process()["threads"], "receiver")["end"] == "root"
        });

        // The sender goes on only while the receiver takes its signals.
        let tool = oddly(RTOP, format!("{target} --capture ptrace -r 1000 --export folded=-")).sampling();
        tool.await_ticks(50);
        let before = target.ask()[1];
        until("the target gets on with its work", || target.ask()[1] > before + 1000.0);
        signal(tool.pid(), libc::SIGINT);

        assert!(Folded::parse(&tool.finish().ok().stdout).under("receiver") > 0.0, "{way}");
        assert!(target.is_free() && status_of(receiver, "Name") == "receiver", "{way}");
        assert_eq!(target.ask()[0], 0.0, "{way}");
    }
}

#[test]
fn a_check_does_not_pass_where_we_may_not_read_the_waits() {
    if !possible(is_root() && !system::is_gvisor(), "root, to act as another user") {
        return;
    }

    let target = start(fixture("waits/deadlock.c"), "2").settled(0);
    let privileges = format!("{NOBODY} --inh-caps=+sys_ptrace --ambient-caps=+sys_ptrace");
    let directory = scratch();
    let output = run(&mut as_other(directory.path(), &privileges, RSTACK, &format!("--check {target}")));

    assert_has(&output.exits(1).stderr, "cannot tell whether process");
}

#[test]
fn at_paranoid_3_the_capability_that_is_named_is_the_one_that_helps() {
    const SETTING: &str = "/proc/sys/kernel/perf_event_paranoid";
    let program = fixture("stacks/chain.c");
    let is_own_kernel = matches!(*SYSTEM, System::Linux { restricted: false, .. });
    if !possible(is_own_kernel, "root in a guest, whose settings it may change") {
        return;
    }

    let directory = scratch();
    let target = spawn(&mut as_other(directory.path(), NOBODY, program, "")).ready().settled(1);
    let with = |capability: &str| {
        let privileges = format!("{NOBODY} --inh-caps=+{capability} --ambient-caps=+{capability}");
        run(&mut as_other(directory.path(), &privileges, RSTACK, &format!("--capture perf {target}")))
    };

    let before = std::fs::read(SETTING).unwrap();
    std::fs::write(SETTING, "3").unwrap();
    let [with_perfmon, with_admin] = ["perfmon", "sys_admin"].map(with);
    std::fs::write(SETTING, before).unwrap();

    with_perfmon.fails(1, "perf_event_paranoid is 3, so it takes CAP_SYS_ADMIN");
    assert_has(&with_admin.ok().stdout, "middle");
}

#[test]
fn under_gvisor_running_threads_have_stacks_and_the_lack_of_the_others_is_explained() {
    let Some([chain]) = for_gvisor(["stacks/chain.c"]) else { return };
    let target = start(chain, "").settled(1);

    let output = rstack(&format!("--json {target}")).ok();
    let threads = &output.process()["threads"];
    assert_chain(named(threads, "running"), &["leaf", "folded_in", "middle", "outer"]);
    assert_eq!(named(threads, "blocked")["end"], "not-in-proc");

    let profile = rtop(&format!("{target} -d 1 --export json=-")).ok();
    let summary = profile.json();
    let running = named(&summary["threads"], "running");
    assert!(number(&named(&summary["functions"], "middle")["total"]) > 0.5 * number(&running["wall_us"]), "{summary}");
    assert!(number(&running["stopped_us"]) < 0.5 * number(&running["wall_us"]), "{running}");

    for complaints in [output.stderr, profile.stderr] {
        assert!(complaints.contains(NO_POSITIONS) && !complaints.contains("CAP_"), "{complaints}");
    }
    assert!(target.is_free());
}

#[test]
fn under_gvisor_a_check_does_not_pass_and_no_sleeper_is_woken() {
    let Some([deadlock, blocking_calls]) = for_gvisor(["waits/deadlock.c", "harm/blocking_calls.c"]) else { return };

    let stuck = start(deadlock, "2").settled(0);
    let complaints = rstack(&format!("--check {stuck}")).exits(1).stderr;
    assert_has(&complaints, "cannot tell whether process");
    assert_has(&complaints, NO_POSITIONS);

    let mut blocked = start(blocking_calls, "").settled(1);
    rstack(&format!("{blocked} --consistent --args --repeat 10 --interval 1ms")).ok();
    rtop(&format!("{blocked} -r 1000 -d 1")).ok();
    assert_eq!(blocked.ask(), [0.0, 7.0]);
}

#[test]
fn under_gvisor_a_stack_goes_through_the_vdso() {
    let Some([reader]) = for_gvisor(["platforms/clock_reader.c"]) else { return };
    let target = start(reader, "");

    let thread = eventually("it is found in the vDSO", || {
        let thread = dump(format!("--thread reader {target}"))["threads"][0].take();
        let module = thread["frames"][0]["module"].as_str().unwrap_or_default().to_owned();
        (module == "[vdso]").then_some(thread)
    });
    assert_chain(&thread, &["reader"]);
}

#[test]
fn under_gvisor_a_process_that_outlives_its_main_thread_is_not_called_a_zombie() {
    let Some([lifecycle]) = for_gvisor(["harm/lifecycle.c"]) else { return };
    let target = start(lifecycle, "main-exits");

    until("the main thread has exited", || status_of(target.pid(), "State").starts_with('Z'));
    rstack(&target.to_string()).fails(1, "lists none of its other threads");
}

#[test]
fn under_gvisor_heap_tracking_is_refused_before_any_thread_is_borrowed() {
    let Some([registers, leaky]) = for_gvisor(["heap/registers.c", "heap/leaky.c"]) else { return };
    let target = start(registers, "signals");

    for flags in ["--heap", "--heap --force", "--leaks", "--heap-check"] {
        rtop(&format!("{target} {flags} -d 10ms")).fails(1, NO_POSITIONS);
    }
    rtop(&format!("--leaks -- {} once", leaky.display())).fails(1, NO_POSITIONS);

    assert!(target.is_free() && heap::agents(target.pid()).is_empty());
    assert_eq!(target.finish().ok().stdout, "vectors=0 red-zone=0 errno=0 signals=0 settings=0\n");
}
