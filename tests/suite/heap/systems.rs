//! Injection with fewer rights, and with the ways of other kernels.

use super::without_pidfd;
use crate::harness::*;

/// An rtop for which ptrace answers as on other machines.
fn with_other_ptrace(arguments: &str) -> Output {
    let library = preloaded_into_us("heap/other_ptrace.c");
    run(command(RTOP)
        .env("LD_PRELOAD", library)
        .args(arguments.split_whitespace()))
}

/// An rtop that cannot open `/proc/PID/map_files`.
fn unprivileged(arguments: &str) -> Output {
    let mut tool = command(if is_root() { "setpriv" } else { "env" });
    if is_root() {
        tool.arg("--bounding-set=-sys_admin,-checkpoint_restore");
    }
    run(tool.arg(RTOP).args(arguments.split_whitespace()))
}

#[test]
fn vector_registers_come_through_when_the_last_components_are_not_in_use() {
    let target = start(fixture("heap/registers.c"), "");
    for _ in 0..5 {
        with_other_ptrace(&format!("{target} {} -d 10ms", heap::flag())).ok();
    }
    assert_has(&target.finish().ok().stdout, "vectors=0 ");
}

#[test]
fn registers_come_through_a_sleep_that_is_resumed_by_hand() {
    let source = match cfg!(target_arch = "aarch64") {
        true => "heap/napping_aarch64.c",
        false => "heap/napping.c",
    };
    let mut target = start(fixture(source), "").settled(0);
    (0..3).for_each(|_| _ = rtop(&format!("{target} {} -d 10ms", heap::flag())).ok());
    assert_eq!(target.ask(), [0.0, 0.0]);

    settle(target.pid(), 0);
    signal(target.pid(), libc::SIGUSR1);
    until("the control's change is seen", || target.ask()[0] == 1.0);
}

#[test]
fn a_thread_gets_its_own_mask_back_and_not_the_temporary_one_of_its_call() {
    let program = fixture("heap/masked.c");
    for call in ["ppoll", "pselect", "epoll_pwait", "sigsuspend"] {
        let mut target = start(&program, call).settled(0);
        let ask = |target: &mut Running| {
            if call == "sigsuspend" {
                signal(target.pid(), libc::SIGHUP);
            }
            target.ask()
        };

        let arguments = format!("{target} {} -d 10ms", heap::flag());
        assert!(
            !with_other_ptrace(&arguments)
                .ok()
                .stderr
                .contains("stay in place")
        );
        rtop(&arguments).ok();
        assert_eq!(ask(&mut target), [0.0, 0.0], "{call}");

        settle(target.pid(), 0);
        let library = fixture_with("heap/other_ptrace.c", "-shared -fPIC -ldl");
        let mut control = command(&program);
        run(control
            .env("LD_PRELOAD", library)
            .args(["copy", &target.to_string()]))
        .ok();

        // The control has unblocked SIGHUP, which would be lost if it came before the call is restarted.
        settle(target.pid(), 0);
        assert_eq!(ask(&mut target)[0], 1.0, "{call}");
    }
}

#[test]
fn without_pidfd_getfd_an_idle_server_is_refused_for_the_true_reason() {
    let target = start(fixture("heap/idle.c"), "accept").settled(0);
    if possible(heap::flag() == "--heap", "to run without a seccomp filter") {
        let output = without_pidfd(&format!("{target} --heap -d 10ms"))
            .fails(1, "cannot tell whether the socket");
        assert_has(&output.stderr, "pidfd_getfd, of Linux 5.6");
    }

    assert_has(
        &without_pidfd(&format!("{target} --heap --force -d 10ms"))
            .ok()
            .stdout,
        "No allocation was seen",
    );
    assert!(target.is_free());
}

#[test]
fn without_pidfd_getfd_a_reader_of_a_terminal_is_tracked() {
    let target = start(fixture("heap/idle.c"), "terminal").settled(0);

    let output = without_pidfd(&format!("{target} {} -d 10ms", heap::flag())).ok();
    assert_has(&output.stdout, "No allocation was seen");
    assert!(target.is_free());
}

#[test]
fn the_lowest_descriptor_is_never_taken() {
    let mut target = start(fixture("heap/lowest.c"), "");
    let arguments = format!("{target} {} -d 10ms", heap::flag());

    for _ in 0..5 {
        rtop(&arguments).ok();
        unprivileged(&arguments).ok();
    }
    assert_eq!(target.ask()[0], 0.0);
}

#[test]
fn a_descriptor_is_the_last_resort_and_needs_force_where_it_could_be_noticed() {
    if !with_namespaces() {
        return;
    }
    let apart = |name: &str, arguments: &[&str]| {
        spawn(
            command("unshare")
                .arg("-i")
                .arg(fixture(name))
                .args(arguments),
        )
    };

    let alone = apart("heap/scenes.c", &["one"]).ready();
    unprivileged(&format!("{alone} {} -d 10ms", heap::flag())).ok();

    let mut target = apart("heap/lowest.c", &[]).ready();
    rtop(&format!("{target} {} -d 10ms", heap::flag())).ok();
    if possible(heap::flag() == "--heap", "to run without a seccomp filter") {
        unprivileged(&format!("{target} --heap -d 10ms")).fails(1, "lowest free descriptor");
    }
    assert_eq!(target.ask()[0], 0.0);

    until("the fixture notices the descriptor", || {
        unprivileged(&format!("{target} --heap --force -d 10ms")).ok();
        target.ask()[0] > 0.0
    });
}

#[test]
fn a_segment_carries_records_and_is_gone_afterwards() {
    let target = heap::restless("");

    let profile = unprivileged(&format!(
        "{target} {} --heap-interval 1 -d 300ms --export json=-",
        heap::flag()
    ))
    .ok();
    assert!(super::under(&profile.json()["heap"]["sites"], "allocate", "alloc_space") > 0.0);

    assert!(
        !std::fs::read_to_string(format!("/proc/{target}/maps"))
            .unwrap()
            .contains("/SYSV")
    );
}
