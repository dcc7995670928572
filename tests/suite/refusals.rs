//! When we may not look, the message names the real cause.

use crate::harness::*;
use std::path::Path;
use std::process::Command;

pub const NOBODY: &str = "--reuid=65534 --regid=65534 --clear-groups";

/// Runs a copy of `program`, where any user can reach it, under `setpriv`.
pub fn as_other(
    directory: &Path,
    privileges: &str,
    program: impl AsRef<Path>,
    arguments: &str,
) -> Command {
    let copy = directory.join(program.as_ref().file_name().unwrap());
    if !copy.exists() {
        run(command("cp").arg(program.as_ref()).arg(&copy)).ok();
    }
    let mut setpriv = command("setpriv");
    setpriv
        .args(privileges.split_whitespace())
        .arg(copy)
        .args(arguments.split_whitespace());
    setpriv
}

#[test]
fn permissions() {
    if !possible(is_root(), "root, to act as other users") {
        return;
    }
    let (directory, program) = (scratch(), fixture("harm/lifecycle.c"));
    let tool = |privileges: &str, tool, arguments: String| {
        run(&mut as_other(
            directory.path(),
            privileges,
            tool,
            &arguments,
        ))
    };
    let of_nobody = |kind| spawn(&mut as_other(directory.path(), NOBODY, &program, kind)).ready();
    let (roots, own, undumpable) = (
        start(&program, "vfork"),
        of_nobody("vfork").settled(1),
        of_nobody("undumpable"),
    );
    assert_chain(
        named(
            &tool(NOBODY, RSTACK, format!("-j {own}")).ok().process()["threads"],
            "busy",
        ),
        &["busy"],
    );
    assert_has(
        &tool(NOBODY, RTOP, format!("{own} -d 0.2")).ok().stdout,
        "in_vfork",
    );
    for program in [RSTACK, RTOP] {
        tool(NOBODY, program, roots.to_string()).fails(1, "belongs to another user (root");
        tool(NOBODY, program, undumpable.to_string()).fails(1, "not dumpable");
        tool(
            "--reuid=65534 --regid=7 --clear-groups",
            program,
            own.to_string(),
        )
        .fails(1, "another group");
        assert!(
            !tool("--bounding-set=-sys_ptrace", program, own.to_string())
                .fails(1, "lack the capability CAP_SYS_PTRACE")
                .stderr
                .contains("sudo")
        );
        if possible(
            run(command("unshare").args(["-r", "true"])).code == Some(0),
            "user namespaces",
        ) {
            run(command("unshare").args(["-r", program, &own.to_string()]))
                .fails(1, "outside our container");
        }
    }
    assert_has(
        &tool(NOBODY, RSTACK, roots.to_string()).stdout,
        "\"in_vfork\") in state",
    );
    let sleeper = start(fixture("parked.c"), "1 1 1").settled(1);
    let by_capability = tool(
        &format!("{NOBODY} --inh-caps=+sys_ptrace --ambient-caps=+sys_ptrace"),
        RSTACK,
        format!("-j {sleeper}"),
    )
    .ok()
    .process();
    assert!(
        ["parked", "busy"]
            .iter()
            .all(|name| named(&by_capability["threads"], name)["end"] == "root"),
        "{by_capability}"
    );
}

#[test]
fn under_another_tracer_blocked_threads_are_still_shown() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let tracer = start(
        fixture("harm/plain_stop.c"),
        &format!("--stay {}", target.thread_named("running")),
    );
    let output = rstack(&format!("-j --capture ptrace {target}")).ok();
    assert_has(&output.stderr, &format!("already traced by pid {tracer}"));
    assert_eq!(
        named(&output.process()["threads"], "running")["end"],
        "traced"
    );
    assert_chain(
        named(&output.process()["threads"], "blocked"),
        &["middle", "outer"],
    );
    assert_has(
        &rtop(&format!("{target} --capture ptrace -d 0.2"))
            .ok()
            .stderr,
        &format!("already traced by pid {tracer}"),
    );
    if with_perf_samples() {
        assert_chain(
            named(&dump(&target)["threads"], "running"),
            &["middle", "outer"],
        );
    }
}

#[test]
fn what_has_no_stack() {
    let parent = start(fixture("harm/lifecycle.c"), "zombie");
    let zombie = parent.child();
    until("it is a zombie", || {
        status_of(zombie, "State").starts_with('Z')
    });
    for program in [RSTACK, RTOP] {
        run(command(program).arg(zombie.to_string())).fails(
            1,
            &format!("zombie: it has exited, and its parent (pid {parent})"),
        );
        run(command("sh").args(["-c", &format!("exec {program} $$")]))
            .fails(1, "this program itself");
        // The refusal comes from `/proc` alone, so nothing attaches to it.
        if possible(
            status_of(2, "Name") == "kthreadd",
            "a view of the kernel's threads",
        ) {
            run(command(program).arg("2")).fails(1, "kernel thread");
        }
    }
}

#[test]
fn a_32_bit_program_is_named_as_such() {
    let program =
        built_by("as --32 $F/harm/narrow.s -o narrow.o; ld -m elf_i386 narrow.o -o fixture");
    if possible(
        run(command("sh").arg("-c").arg(&program)).stdout == "ready\n",
        "a kernel that runs 32-bit programs",
    ) {
        let target = spawn(&mut servers::attachable(program)).ready();
        rstack(&target.to_string()).fails(1, "32-bit");
        rtop(&target.to_string()).fails(1, "32-bit");
    }
}
