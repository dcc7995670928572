//! Stacks as eu-stack and gdb see them: by thread, the address of each frame on the machine's
//! stack.

use super::{command, list, run, system};
use serde_json::Value;
use std::collections::BTreeMap;

pub type Addresses = BTreeMap<i64, Vec<u64>>;

pub fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

pub fn by_rstack(process: &Value) -> Addresses {
    let frames = |thread: &Value| {
        list(&thread["frames"])
            .iter()
            .filter(|frame| frame["inlined"] == false)
            .map(|frame| hex(frame["address"].as_str().unwrap()))
            .collect()
    };
    list(&process["threads"])
        .iter()
        .map(|thread| (thread["tid"].as_i64().unwrap(), frames(thread)))
        .collect()
}

fn parse(text: &str) -> Addresses {
    let (mut threads, mut tid) = (Addresses::new(), 0);
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["TID", id] => tid = id.trim_end_matches(':').parse().unwrap(),
            [number, address, ..] if number.starts_with('#') && address.starts_with("0x") => {
                threads.entry(tid).or_default().push(hex(address))
            }
            _ => {}
        }
    }
    threads
}

pub fn by_eu_stack(pid: i32) -> Addresses {
    parse(&run(command("eu-stack").args(["-q", "-n", "0", "-p", &pid.to_string()])).stdout)
}

/// gdb without the machine's scripts, and with stacks that go on past `main`.
pub fn gdb() -> std::process::Command {
    let mut gdb = command("gdb");
    gdb.args(["-batch", "-nx", "-iex", "set auto-load off"]);
    gdb.args(["-ex", "set backtrace past-main"]);
    gdb
}

/// Without the frames that gdb makes up for inlined calls and tail calls.
pub fn by_gdb(pid: i32) -> Addresses {
    const SCRIPT: &str = "python
for thread in gdb.selected_inferior().threads():
    thread.switch()
    print('TID', thread.ptid[1])
    frame = gdb.newest_frame()
    while frame:
        if frame.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME):
            print('#', hex(frame.pc()))
        frame = frame.older()";
    let pid = pid.to_string();
    let arguments = ["-ex", "set backtrace past-entry", "-ex", SCRIPT, "-p", &pid];
    parse(&run(gdb().args(arguments)).stdout)
}

fn is_same_stack(ours: &[u64], theirs: &[u64]) -> bool {
    match (ours, theirs) {
        ([our_pc, ours @ ..], [their_pc, theirs @ ..]) => {
            system::is_same_pc(*our_pc, *their_pc) && ours == theirs
        }
        _ => ours == theirs,
    }
}

/// Compares the blocked threads of a process with a peer's view of them, and returns how many there
/// were.
///
/// A peer wakes the threads that it looks at. So a thread is compared if it is in one place before
/// and after.
#[track_caller]
pub fn agree_with(peer: fn(i32) -> Addresses, pid: i32) -> usize {
    let mut differences = Vec::new();
    for _ in 0..5 {
        let before = super::dump(format!("--names-only {pid}"));
        let (theirs, after) = (
            peer(pid),
            by_rstack(&super::dump(format!("--names-only {pid}"))),
        );
        let is_blocked = |tid: &i64| {
            list(&before["threads"])
                .iter()
                .any(|thread| thread["tid"] == *tid && thread["state"] == "S")
        };
        let ours: Addresses = by_rstack(&before)
            .into_iter()
            .filter(|(tid, stack)| is_blocked(tid) && after.get(tid) == Some(stack))
            .collect();
        let differs = |(tid, stack): (&i64, &Vec<u64>)| {
            (!theirs
                .get(tid)
                .is_some_and(|theirs| is_same_stack(stack, theirs)))
            .then(|| format!("{tid}: ours {stack:x?}, theirs {:x?}", theirs.get(tid)))
        };
        differences = ours.iter().filter_map(differs).collect();
        // A thread with a timer can be away just when the peer looks.
        if differences.is_empty() && !ours.is_empty() {
            return ours.len();
        }
    }
    panic!("the stacks differ: {differences:#?}");
}
