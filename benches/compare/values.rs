//! Printing a very large map.

use crate::harness::*;
use crate::median;
use std::time::Instant;

const ENTRIES: usize = 10_000_000;
const RUNS: usize = 5;

pub fn run() {
    let target = start(fixture("values/containers.cpp"), &ENTRIES.to_string());
    let pid = target.to_string();
    let seconds = |program: &str, arguments: &[&str], expected: &str| {
        let once = |_| {
            let began = Instant::now();
            assert_has(
                &crate::harness::run(command(program).args(arguments))
                    .ok()
                    .stdout,
                expected,
            );
            began.elapsed().as_secs_f64()
        };
        median((0..RUNS).map(once).collect())
    };

    let ours = seconds(
        RSTACK,
        &[&pid, "-p", "big"],
        "[999] = -999, ... (10000000 elements)",
    );
    let gdb = [
        "-batch",
        "-p",
        &pid,
        // In a frame of libc, gdb's printers do not find the types of C++ without this.
        "-ex",
        "set language c++",
        "-ex",
        "set print elements 2000",
        "-ex",
        "print big",
    ];
    let theirs = seconds("gdb", &gdb, "[999] = -999");
    let lookup = seconds(RSTACK, &[&pid, "-p", "big[9876543]"], "= -9876543");

    println!("A std::map of {ENTRIES} entries");
    println!(
        "  its first 1,000 and its length: {ours:.3} s, and {theirs:.3} s by gdb: {:.2}x",
        ours / theirs
    );
    println!("  one key: {lookup:.3} s");
}
