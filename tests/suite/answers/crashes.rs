//! How a target has ended, and `rstack --on-crash`.

use super::*;
use serde_json::json;

const CRASH: &str = "cores/crash.c";
const SURVIVOR: &str = "answers/survivor.c";

/// It leaves no core behind.
fn start_doomed(name: &str, arguments: &str) -> Running {
    let script = format!("ulimit -c 0; exec {} {arguments}", fixture(name).display());
    spawn(command("sh").args(["-c", &script])).ready()
}

/// Returns once every thread is watched.
fn watch(target: &Running, flags: &str) -> Running {
    let tool = start_tool(RSTACK, &format!("--on-crash {flags} {target}"));
    until("rstack traces every thread", || {
        let mut threads = threads_of(target.pid()).into_iter();
        threads.all(|tid| status_of(tid, "TracerPid") != "0")
    });
    tool
}

fn record_crash(flags: &str) -> Saved {
    let mut target = start_doomed(CRASH, "");
    let saved = Saved::new();
    let tool = start_rtop(&format!("{target} {flags} {}", saved.flag())).sampling();
    tool.await_ticks(20);
    target.nudge();

    assert_has(&tool.finish().ok().stderr, "SIGSEGV");
    assert_eq!(target.finish().signal, Some(libc::SIGSEGV));
    assert_eq!(
        saved.summary()["ending"],
        json!({"status": null, "signal": "SIGSEGV"})
    );
    saved
}

#[test]
fn rtop_gives_a_crash_its_stack() {
    if with_perf_by_cpu() {
        let cause = format!("SIGSEGV in {}", place("store", CRASH, "the fault"));
        assert_has(&record_crash("").first_lines(), &cause);
    }
}

#[test]
fn without_perf_events_rtop_names_the_signal_and_the_next_step() {
    let profile = record_crash("--capture ptrace").summary();
    finding(&profile, "crash", "SIGSEGV killed process");
    finding(&profile, "unknown", "rstack --on-crash");
}

#[test]
fn a_handled_fault_and_an_exit_are_no_crash_for_rtop() {
    let mut target = start_doomed(SURVIVOR, "");
    let tool = start_rtop(&format!("{target} --export json=-")).sampling();
    tool.await_ticks(20);
    assert_eq!(target.ask(), [1.0, 0.0]);

    // Without its parent's help, its status is known only while it is a zombie or on a new kernel.
    target.close_input();
    let profile = tool.finish().ok().json();
    assert_eq!(profile["ending"], json!({"status": 7, "signal": null}));
    assert!(findings(&profile, "crash").is_empty(), "{profile}");
}

#[test]
fn on_crash_dumps_with_values_and_the_process_dies_of_its_signal() {
    let mut target = start_doomed(CRASH, "").settled(1);
    let tool = watch(&target, "--print latest.id");
    target.nudge();

    let text = tool.finish().ok().stdout;
    assert_has(
        &text,
        "received SIGSEGV, Segmentation fault, at address 0x18",
    );
    assert_has(&text, "store (place=0x18, number=42)");
    assert_has(&text, "latest.id = 42");
    assert_eq!(text.matches("in sleeper (").count(), 2, "{text}");
    assert_eq!(target.finish().signal, Some(libc::SIGSEGV));
}

#[test]
fn on_crash_catches_a_thread_that_began_later() {
    let mut target = start_doomed(SURVIVOR, "abort").settled(0);
    let tool = watch(&target, "--json");
    assert_eq!(target.ask(), [1.0, 0.0]);
    target.nudge();

    let process = tool.finish().ok().process();
    assert_eq!(process["signal"]["name"], "SIGABRT");
    finding(&process, "crash", &place("faulter", SURVIVOR, "the abort"));
    assert_eq!(target.finish().signal, Some(libc::SIGABRT));
}

#[test]
fn on_crash_passes_the_signals_that_are_handled_or_ignored() {
    let mut target = start_doomed(SURVIVOR, "").settled(0);
    let tool = watch(&target, "");
    for round in 1..=10 {
        signal(target.pid(), libc::SIGQUIT);
        signal(target.pid(), libc::SIGWINCH);
        settle(target.pid(), 0);
        assert_eq!(target.ask(), [f64::from(round), 0.0]);
    }

    target.finish().exits(7);
    let output = tool.finish().exits(1);
    assert_has(&output.stderr, "no crash");
    assert_eq!(output.stdout, "");
}

#[test]
fn however_on_crash_is_ended_the_process_goes_on() {
    let mut target = start_doomed(SURVIVOR, "").settled(0);
    for (round, ending) in (1..).zip([libc::SIGINT, libc::SIGTERM, libc::SIGKILL]) {
        let tool = watch(&target, "");
        signal(tool.pid(), ending);
        assert_ne!(tool.finish().code, Some(0));

        until("the target is free", || target.is_free());
        assert_eq!(target.ask(), [f64::from(round), 0.0]);
    }
}
