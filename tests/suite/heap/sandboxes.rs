//! Targets that restrict what they may do: seccomp filters and MDWE.

use super::{play, tracked, under, without_pidfd};
use crate::harness::{signal, *};
use libc::*;

const EXACT: &str = "--heap-interval 1";
/// What `sandboxed.c` keeps for each line.
const KEPT: f64 = 21.0 * 1234.0;

fn sandboxed(rule: &str, calls: &[i64]) -> Running {
    let numbers: Vec<String> = calls.iter().map(i64::to_string).collect();
    start(
        fixture("heap/sandboxed.c"),
        &format!("{rule} {}", numbers.join(" ")),
    )
    .settled(0)
}

fn can_read_filters() -> bool {
    possible(
        with_namespaces() && heap::flag() == "--heap",
        "CAP_SYS_ADMIN, and to run without a seccomp filter",
    )
}

#[track_caller]
fn assert_untouched(mut target: Running) {
    assert!(target.is_free() && heap::agents(target.pid()).is_empty());
    play(&mut target);
}

#[track_caller]
fn assert_killed_by_gettid(target: Running) {
    signal(target.pid(), SIGUSR1);
    until("the filter has killed it", || !target.is_alive());
    assert_eq!(target.finish().signal, Some(SIGSYS));
}

#[test]
fn a_filter_that_comes_after_the_attach_has_no_call_to_kill_for() {
    let mut target = sandboxed("late", &[]);
    let tool = heap::track(&target, &format!("{EXACT} --export json=-"));
    play(&mut target);

    // The ring fills, and the hooks wait in vain.
    signal(tool.pid(), SIGTSTP);
    until("rtop is suspended", || {
        status_of(tool.pid(), "State").starts_with('T')
    });
    play(&mut target);

    // With --force, a filter that cannot be read would not keep us from the detach.
    signal(tool.pid(), SIGCONT);
    signal(
        tool.pid(),
        if heap::flag() == "--heap" {
            SIGINT
        } else {
            SIGKILL
        },
    );
    let output = tool.finish();
    if possible(heap::flag() == "--heap", "to run without a seccomp filter") {
        assert_has(
            &output.stderr,
            "hooks stay in place, and pass every call straight through: its seccomp filter",
        );
        assert!(under(&output.json()["heap"]["sites"], "keep_one", "inuse_space") >= KEPT);
    }

    play(&mut target);
    assert_killed_by_gettid(target);
}

#[test]
fn a_command_that_sandboxes_itself_is_tracked_up_to_its_exit() {
    let script = format!(
        "echo | {RTOP} {} {EXACT} --export json=profile -- {} late >/dev/null; cat profile",
        heap::flag(),
        fixture("heap/sandboxed.c").display()
    );
    let profile: serde_json::Value =
        serde_json::from_str(&shell(scratch().path(), &script)).unwrap();

    assert_eq!(
        under(&profile["heap"]["sites"], "keep_one", "inuse_space"),
        KEPT
    );
    assert_eq!(
        under(&profile["heap"]["sites"], "in_coroutine", "inuse_space"),
        1234.0
    );
}

/// The list is that of docs/injection.md.
#[test]
fn a_filter_that_allows_only_the_listed_calls_needs_no_force_and_each_one_missing_is_named() {
    if !can_read_filters() {
        return;
    }
    let own = [SYS_read, SYS_write, SYS_brk, SYS_exit_group];
    let ours = [
        (SYS_mmap, "mmap"),
        (SYS_munmap, "munmap"),
        (SYS_mprotect, "mprotect"),
        (SYS_madvise, "madvise"),
        (SYS_futex, "futex"),
        (SYS_gettid, "gettid"),
        (SYS_pselect6, "pselect6"),
        (SYS_rt_sigprocmask, "rt_sigprocmask"),
        (SYS_rt_sigreturn, "rt_sigreturn"),
        (SYS_restart_syscall, "restart_syscall"),
    ];
    let all = [&own[..], &ours.map(|(number, _)| number)].concat();

    let mut target = sandboxed("only", &all);
    let profile = tracked(&mut target, EXACT, play);
    assert_eq!(
        under(&profile["heap"]["sites"], "keep_one", "inuse_space"),
        KEPT
    );
    assert_eq!(heap::hooked_words(target.pid()), 0);
    play(&mut target);

    for (missing, name) in ours {
        let target = sandboxed(
            "only",
            &all.iter()
                .copied()
                .filter(|&number| number != missing)
                .collect::<Vec<_>>(),
        );
        rtop(&format!("{target} --heap --force -d 10ms"))
            .fails(1, &format!("forbids {name}, and would kill"));
        assert!(
            target.is_free() && heap::agents(target.pid()).is_empty(),
            "{name}"
        );

        if missing == SYS_gettid {
            assert_killed_by_gettid(target);
        }
    }
}

#[test]
fn a_filter_is_asked_with_our_arguments() {
    if !can_read_filters() {
        return;
    }

    let target = sandboxed("no-exec", &[]);
    rtop(&format!("{target} --heap -d 10ms")).fails(
        1,
        "forbids mprotect with PROT_EXEC, as systemd's MemoryDeny",
    );
    assert_untouched(target);

    let target = sandboxed("trap", &[SYS_madvise]);
    rtop(&format!("{target} --heap -d 10ms")).fails(1, "forbids madvise, and would raise SIGSYS");
    assert_untouched(target);
}

#[test]
fn a_filter_that_cannot_be_read_is_respected_unless_the_user_insists() {
    let target = sandboxed("kill", &[SYS_reboot]);
    without_pidfd(&format!("{target} --heap -d 10ms"))
        .fails(1, "filter cannot be read (rtop is under one too");
    if can_read_filters() {
        let arguments = [
            "--bounding-set=-sys_admin",
            RTOP,
            &target.to_string(),
            "--heap",
            "-d",
            "10ms",
        ];
        run(command("setpriv").args(arguments))
            .fails(1, "filter cannot be read (that needs CAP_SYS_ADMIN)");
    }
    assert!(heap::agents(target.pid()).is_empty());

    let output = without_pidfd(&format!("{target} --heap --force -d 10ms")).ok();
    assert_has(&output.stdout, "No allocation was seen");
    assert!(target.is_free());
}

#[test]
fn a_thread_that_does_not_come_back_is_reported() {
    let killed = "did not come back: the process was killed by SIGSYS";
    for (rule, call, why) in [
        ("kill", SYS_mmap, killed),
        ("kill", SYS_madvise, killed),
        ("kill", SYS_rt_sigreturn, killed),
        ("kill-thread", SYS_madvise, "did not come back: it ended"),
    ] {
        let target = sandboxed(rule, &[call]);
        without_pidfd(&format!("{target} --heap --force -d 10ms")).fails(1, why);
    }

    // Only the detach unmaps anything.
    let target = sandboxed("kill", &[SYS_munmap]);
    assert_has(
        &without_pidfd(&format!("{target} --heap --force -d 10ms")).stderr,
        killed,
    );
}

#[test]
fn cpu_time_is_no_sign_of_a_return_while_all_signals_are_blocked() {
    let mut target = start(fixture("harm/lifecycle.c"), "masked-fault");
    let process = rstack_tools::target::Process::open(target.pid()).unwrap();
    target.nudge();
    let error = rstack_tools::inject::await_return(&process, target.pid()).unwrap_err();
    assert_has(&error.to_string(), "did not come back");
}

#[test]
fn mdwe_is_named() {
    let mut target = spawn(command(fixture("heap/sandboxed.c")).arg("mdwe"));
    if !possible(target.line() == "ready\n", "MDWE, of Linux 6.3") {
        return;
    }
    let size = status_of(target.pid(), "VmSize");

    rtop(&format!("{target} {} -d 10ms", heap::flag())).fails(1, "under MDWE");
    assert_eq!(status_of(target.pid(), "VmSize"), size);
    assert_untouched(target);
}
