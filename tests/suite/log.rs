//! The diagnostic log of `-v`.

use crate::harness::*;
use std::fs;
use std::io::Write;
use std::process::Stdio;

#[test]
fn it_names_the_files_tried_and_changes_nothing_else() {
    let target = start(fixture_with("parked.c", "-s"), "1 1 0").settled(0);

    let quiet = rstack(&target.to_string()).ok();
    let verbose = rstack(&format!("-v {target}")).ok();

    assert_eq!(quiet.stdout, verbose.stdout);
    assert_has(&verbose.stderr, "/usr/lib/debug/.build-id/");
    assert!(!quiet.stderr.contains(".build-id"), "{}", quiet.stderr);
}

#[test]
fn it_gives_the_cause_of_a_fallback_in_both_programs() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);

    for (program, options) in [(RSTACK, ""), (RTOP, "-d 0.2")] {
        let log = without_perf(program, &format!("-v {target} {options}"))
            .ok()
            .stderr;
        let is_cause = |line: &str| line.contains(" capture] ") && line.contains("forbidden");
        assert!(log.lines().any(is_cause), "{log}");
    }
}

#[test]
fn a_path_in_it_stays_text() {
    let directory = scratch();
    let program = directory.path().join("\x1b[2Jodd\rname");
    fs::copy(fixture_with("parked.c", "-s"), &program).unwrap();
    let target = start(&program, "1 1 0").settled(0);

    let log = rstack(&format!("-vv {target}")).ok().stderr;

    assert!(
        log.lines()
            .any(|line| line.contains(" module] ") && line.contains("odd")),
        "{log}"
    );
    assert!(!log.contains(['\x1b', '\r']), "{log:?}");
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_sampling_nor_the_target() {
    let mut target = start(fixture("harm/signals.c"), "");
    let (reader, mut writer) = std::io::pipe().unwrap();
    let capacity = rustix::pipe::fcntl_getpipe_size(&writer).unwrap();
    writer.write_all(&vec![b'\n'; capacity]).unwrap();

    let arguments = format!("-vv {target} --capture ptrace -r 1000 --export json=/dev/null");
    let mut tool = command(RTOP);
    tool.args(arguments.split(' '))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(writer);
    let tool = spawn_with_streams(&mut tool).sampling();

    let log = tool.thread_named("log");
    let waits_in = || fs::read_to_string(format!("/proc/{log}/wchan")).unwrap();
    until("the log is stuck", || waits_in().contains("pipe_write"));

    tool.await_ticks(100);
    let rounds = target.ask()[1];
    until("the target gets on", || target.ask()[1] > rounds + 100.0);
    drop(reader);
}
