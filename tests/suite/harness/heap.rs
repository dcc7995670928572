//! Starting and ending rtop's heap tracking, and looking for what it has left in a process.

use super::*;
use rstack_tools::heap::check_tables::{LOCKS_END, STRAYS_END};
use rstack_tools::heap::protocol::SHARED_SIZE;
use rstack_tools::target::Process;
use rstack_tools::target::maps::Mapping;
use std::path::PathBuf;

/// The compiler's flags that link jemalloc into a program.
pub const STATIC_JEMALLOC: &str = "-l:libjemalloc_pic.a -lm -ldl";

/// In a container, every process is under the container's seccomp filter.
pub fn flag() -> &'static str {
    if status_of(std::process::id() as i32, "Seccomp") == "2" {
        "--heap --force"
    } else {
        "--heap"
    }
}

/// Returns once the hooks are in place.
#[track_caller]
pub fn track(target: &impl std::fmt::Display, flags: &str) -> Running {
    hook(target, &format!("{} {flags}", flag()))
}

/// The flags of a run that checks locks, and leaves the heap alone.
pub fn lock_check() -> String {
    flag().replace("--heap", "--lock-check")
}

/// As [`track`], with no flags but these.
#[track_caller]
pub fn hook(target: &impl std::fmt::Display, flags: &str) -> Running {
    let tool = start_rtop(&format!("{target} {flags}"));
    until("rtop tracks the heap", || {
        !tool.is_alive()
            || threads_of(tool.pid())
                .iter()
                .any(|&tid| status_of(tid, "Name") == "heap")
    });
    assert!(tool.is_alive(), "{:?}", tool.finish());
    tool
}

#[track_caller]
pub fn end(tool: Running) -> Output {
    signal(tool.pid(), libc::SIGINT);
    let output = tool.finish().ok();
    assert!(
        !output.stderr.contains("stay in place"),
        "{}",
        output.stderr
    );
    output
}

pub fn plugin() -> PathBuf {
    fixture_with("heap/plugin.c", "-shared -fPIC")
}

/// Two threads that allocate, and one that loads and unloads a library.
pub fn restless(argument: &str) -> Running {
    restless_with("", argument)
}

pub fn restless_with(flags: &str, argument: &str) -> Running {
    start(
        fixture_with("heap/restless.c", flags),
        &format!("{} {argument}", plugin().display()),
    )
}

/// Where the process has the code of an agent.
pub fn agents(pid: i32) -> Vec<std::ops::Range<u64>> {
    let process = Process::open(pid).unwrap();
    let mappings = process.mappings().unwrap().into_iter();
    let anonymous_code =
        mappings.filter(|mapping| mapping.executable && mapping.path.as_os_str().is_empty());
    anonymous_code
        .map(|mapping| mapping.range)
        .filter(|code| process.read_array(code.start) == Some(*b"\x7fELF"))
        .collect()
}

/// Whether the process has memory that it shares with an rtop.
pub fn is_tracked(pid: i32) -> bool {
    let mappings = Process::open(pid).unwrap().mappings().unwrap();
    mappings.iter().any(is_shared_with_rtop)
}

fn is_shared_with_rtop(mapping: &Mapping) -> bool {
    let size = mapping.range.end - mapping.range.start;
    mapping.deleted && [SHARED_SIZE, LOCKS_END, STRAYS_END].contains(&(size as usize))
}

/// How many bytes of the program's code differ from its file.
pub fn changed_code(pid: i32) -> usize {
    let process = Process::open(pid).unwrap();
    let path = std::fs::read_link(process.path("exe")).unwrap();
    let file = std::fs::read(&path).unwrap();

    let mut changed = 0;
    for mapping in process.mappings().unwrap() {
        if mapping.executable && mapping.path == path {
            assert!(!mapping.writable || is_tracked(pid));
            let mut code = vec![0; (mapping.range.end - mapping.range.start) as usize];
            process.read(mapping.range.start, &mut code);
            let own = &file[mapping.offset as usize..];
            changed += code.iter().zip(own).filter(|(now, own)| now != own).count();
        }
    }
    changed
}

/// How many words of the process's modules lead to a hook, as an address or as the value of a
/// symbol.
pub fn hooked_words(pid: i32) -> usize {
    let process = Process::open(pid).unwrap();
    let Some(agent) = agents(pid).pop() else {
        return 0;
    };
    let count = |mapping: &Mapping| {
        let mut bytes = vec![0; (mapping.range.end - mapping.range.start) as usize];
        let (length, bias) = (
            process.read(mapping.range.start, &mut bytes),
            if mapping.offset == 0 {
                mapping.range.start
            } else {
                0
            },
        );
        let words = bytes[..length]
            .as_chunks()
            .0
            .iter()
            .map(|&word| u64::from_ne_bytes(word).wrapping_add(bias));
        words
            .filter(|&word| agent.contains(&word) && word % 128 == 0)
            .count()
    };
    let is_data = |mapping: &&Mapping| {
        mapping.file.is_some() && !mapping.executable && !is_shared_with_rtop(mapping)
    };
    process
        .mappings()
        .unwrap()
        .iter()
        .filter(is_data)
        .map(count)
        .sum()
}

/// Attaches and detaches, and in a third of the rounds kills rtop at a random moment of its start
/// or its end.
pub fn come_and_go(target: &Running, round: usize, random: &mut fastrand::Rng) {
    let flags = random.choice(["", "--heap-interval 1"]).unwrap();
    come_and_go_with(flags, target, round, random)
}

/// The same with some of the checks. A run that ends in order must have found no fault.
pub fn check_and_go(target: &Running, round: usize, random: &mut fastrand::Rng) {
    let all = [
        "--heap-check",
        "--lock-check",
        "--heap-check --lock-check --perturb 165",
    ];
    come_and_go_with(random.choice(all).unwrap(), target, round, random)
}

/// What the checks of a run have found.
pub fn faults(profile: &serde_json::Value) -> Vec<serde_json::Value> {
    let lists = [&profile["heap"]["misuses"], &profile["lock_order"]];
    lists
        .iter()
        .filter_map(|list| list.as_array())
        .flatten()
        .cloned()
        .collect()
}

fn come_and_go_with(flags: &str, target: &Running, round: usize, random: &mut fastrand::Rng) {
    if !round.is_multiple_of(3) {
        let output = rtop(&format!(
            "{target} {} {flags} -d 10ms --export json=-",
            flag()
        ))
        .ok();
        assert_eq!(faults(&output.json()), [0; 0], "round {round}");
        return assert!(
            !output.stderr.contains("stay in place"),
            "round {round}: {}",
            output.stderr
        );
    }
    let tool = if random.bool() {
        let tool = start_rtop(&format!("{target} {} {flags}", flag()));
        // The injection is the first thing that takes a tracer.
        while tool.is_alive() && threads_of(tool.pid()).len() < 2 {}
        tool
    } else {
        let tool = track(target, flags);
        signal(tool.pid(), libc::SIGINT);
        tool
    };
    std::thread::sleep(std::time::Duration::from_micros(
        random.u64(..1 << random.clone().u32(8..14)),
    ));
    signal(tool.pid(), libc::SIGKILL);
    tool.finish();
    assert!(
        target.is_free(),
        "round {round}: the target is held, or has ended"
    );
    // A thread that was in the agent finishes by itself, and closes the descriptor that it offered.
    let offers = || {
        let files = std::fs::read_dir(format!("/proc/{target}/fd"))
            .unwrap()
            .flatten();
        files
            .filter_map(|file| std::fs::read_link(file.path()).ok())
            .any(|path| path.to_string_lossy().contains("rtop-heap"))
    };
    until("the agent has closed its memfd", || !offers());
}
