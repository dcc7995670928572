//! Targets that are hard to get into: it works, or is refused with the reason and the target
//! unharmed.

use super::play;
use crate::harness::*;

#[track_caller]
fn assert_refused(mut target: Running, why: &str) {
    let output = rtop(&format!("{target} {} -d 1", heap::flag())).fails(1, why);
    assert_has(&output.stderr, "-e page-faults");
    assert!(target.is_free() && heap::agents(target.pid()).is_empty());
    play(&mut target);
}

#[test]
fn what_cannot_be_hooked_is_refused() {
    let fixed = fixture_with("heap/scenes.c", "-static -s");
    assert_refused(start(&fixed, "one"), "statically linked");
    rtop(&format!("{} -- {} one", heap::flag(), fixed.display())).fails(1, "statically linked");
    assert_refused(
        start(built_by("musl-gcc -O2 $F/heap/plain.c -o fixture"), ""),
        "musl",
    );
}

#[test]
fn scarce_address_space_is_left_to_the_program_unless_the_user_insists() {
    let script = format!(
        "ulimit -v 40000; exec {} one",
        fixture("heap/scenes.c").display()
    );
    let mut target = spawn(command("sh").args(["-c", &script])).ready();

    rtop(&format!("{target} --heap -d 10ms")).fails(1, "RLIMIT_AS");
    assert!(heap::agents(target.pid()).is_empty());

    rtop(&format!("{target} --heap --force -d 10ms")).ok();
    play(&mut target);
}

#[test]
fn a_timeout_is_not_restarted_unless_the_user_insists() {
    let target = start(fixture("heap/sleeper.c"), "epoll_wait 600000").settled(0);
    if possible(heap::flag() == "--heap", "to run without a seccomp filter") {
        rtop(&format!("{target} --heap")).fails(1, "timeouts that would start over");
    }
    assert_has(
        &rtop(&format!("{target} --heap --force -d 10ms"))
            .ok()
            .stdout,
        "No allocation was seen",
    );
}

#[test]
fn another_user_in_an_empty_root_and_a_pid_namespace_is_tracked() {
    if !with_namespaces() {
        return;
    }
    let root = scratch();
    let mut target = spawn(
        command("unshare")
            .args(["-pf", "--kill-child"])
            .arg(fixture("heap/scenes.c"))
            .arg("jailed")
            .arg(root.path()),
    )
    .ready();
    let pid = target.child();
    let tool = heap::track(&pid, "--heap-interval 1 --export json=-");
    play(&mut target);
    let profile = heap::end(tool).json();
    assert_eq!(
        (
            &profile["threads"][0]["tid"],
            &profile["threads"][0]["inuse_space"]
        ),
        (&pid.into(), &1234.into())
    );
}

#[test]
fn options_that_need_the_heap_say_so() {
    for (flags, why) in [
        ("--metric inuse-space", "needs --heap"),
        ("--export massif", "needs --heap"),
        ("--heap --metric leaked_space", "needs --leaks"),
        ("--heap-check --heap-interval 4k", "can only be 1"),
        ("--heap-interval 0", "from 1 byte"),
        ("--heap-interval 3x", "such as 4096"),
        ("--heap --no-stop", "--no-stop forbids"),
    ] {
        rtop(&format!("{flags} -- true")).fails(2, why);
    }
}
