//! What a target pays while a tool waits for it to crash.

use crate::harness::*;
use crate::median;

const TURNS: usize = 9;
const EVENTS: [&str; 3] = ["a signal", "a thread", "a system call"];
const WATCHERS: [(&str, Watcher); 3] = [
    ("no tool", |_| None),
    ("rstack --on-crash", |pid| Some(rstack_watching(pid))),
    ("gdb", |pid| Some(gdb_watching(pid))),
];

type Watcher = fn(i32) -> Option<Running>;

fn rstack_watching(pid: i32) -> Running {
    start_tool(RSTACK, &format!("--on-crash {pid}"))
}

fn gdb_watching(pid: i32) -> Running {
    let mut gdb = command("gdb");
    gdb.args(["-nx", "-batch", "-p", &pid.to_string()]);
    spawn(gdb.args([
        "-ex",
        "handle SIGUSR1 nostop noprint pass",
        "-ex",
        "continue",
    ]))
}

/// The microseconds that each of the events takes.
fn measure(watcher: Watcher) -> Vec<f64> {
    let mut target = start(fixture("numbers/traced_events.c"), "");
    let tool = watcher(target.pid());
    until("the tool traces the target", || {
        tool.is_none() || status_of(target.pid(), "TracerPid") != "0"
    });

    // The first round ends only once the tool has finished its own start.
    target.ask_all();
    target.ask_all()
}

pub fn run() {
    let turns: Vec<_> = (0..TURNS)
        .map(|_| WATCHERS.map(|(_, watcher)| measure(watcher)))
        .collect();

    for (tool, (name, _)) in WATCHERS.iter().enumerate() {
        for (event, what) in EVENTS.iter().enumerate() {
            let time = median(turns.iter().map(|turn| turn[tool][event]).collect());
            println!("{name:<18} {what:<14} {time:>7.1} µs");
        }
    }
}
