//! How long a dump takes beside eu-stack and gdb, and what sampling costs.

use crate::harness::*;
use crate::median;
use std::time::Instant;

const PARKED: &str = "1000 20";

/// The median of several runs, in milliseconds, and how many frames the tool printed.
fn time(line: &str, runs: usize) -> (f64, usize) {
    let directory = scratch();
    let once = |_| {
        let mut words = line.split(' ').map(|word| word.replace('~', " "));
        let mut tool = command(words.next().unwrap());
        tool.args(words)
            .stdout(std::fs::File::create(directory.path().join("out")).unwrap())
            .stderr(std::process::Stdio::null());
        let start = Instant::now();
        tool.status().unwrap();
        1e3 * start.elapsed().as_secs_f64()
    };
    let milliseconds = median((0..runs).map(once).collect());
    (
        milliseconds,
        std::fs::read_to_string(directory.path().join("out"))
            .unwrap()
            .lines()
            .filter(|line| line.starts_with('#'))
            .count(),
    )
}

fn compare(title: &str, ours: &str, peers: &[(&str, String)]) {
    let (our_time, our_frames) = time(&format!("{RSTACK} {ours}"), 11);
    println!("{title}\n  {:<16} {our_time:>9.1} ms {our_frames:>7} frames", "rstack");
    for (name, line) in peers {
        let (their_time, frames) = time(line, 3);
        println!(
            "  {name:<16} {their_time:>9.1} ms {frames:>7} frames   rstack is {:.1}x faster",
            their_time / our_time
        );
        assert!(our_frames as f64 >= 0.9 * frames as f64, "rstack did less work than {name}");
    }
}

pub fn dumps() {
    let target = start(fixture("parked.c"), &format!("{PARKED} 0")).settled(0);
    let gdb = format!("gdb -batch -nx -p {target} -ex thread~apply~all~bt");
    let peers = [("eu-stack -i -s", format!("eu-stack -i -s -p {target}")), ("gdb", gdb)];
    compare("1,000 parked threads, 25 frames deep, with lines and inlined calls", &target.to_string(), &peers);
    compare(
        "The same, names only",
        &format!("--names-only {target}"),
        &[("eu-stack", format!("eu-stack -p {target}"))],
    );
    let directory = scratch();
    let (redis, _) = servers::redis(directory.path());
    compare(
        "redis-server, names only",
        &format!("--names-only {redis}"),
        &[("eu-stack", format!("eu-stack -p {redis}"))],
    );
}

/// The CPU seconds of the children that we have reaped.
fn children_cpu() -> f64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    stat.rsplit_once(')')
        .unwrap()
        .1
        .split_whitespace()
        .skip(13)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
        .sum()
}

pub fn sampling() {
    let target = start(fixture("parked.c"), &format!("{PARKED} 1")).settled(1);
    let before = children_cpu();
    let profile = summary(format!("{target} -d 10"));
    let (seconds, achieved) = (number(&profile["duration_s"]), number(&profile["achieved_hz"]));
    let stopped = number(&named(&profile["threads"], "busy")["stopped_us"]);
    println!("rtop at 99 Hz on 1,000 parked threads and a busy one, for 10 s");
    println!("  achieved {achieved:.1} Hz, using {:.1}% of a core", 100.0 * (children_cpu() - before) / seconds);
    println!(
        "  the busy thread was stopped for {:.0} us a sample on average, {:.2}% of its time",
        stopped / seconds / achieved,
        stopped / seconds / 1e4
    );
}
