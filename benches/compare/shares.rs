//! Where rtop says that a real server's CPU time goes, beside `perf record` over the same seconds.

use crate::harness::postgres::Postgres;
use crate::harness::*;
use std::collections::HashMap;

const SECONDS: u32 = 20;
/// rtop's frame for the CPU time of wake-ups. Like all time in the kernel, it goes to its caller.
const WAKING_UP: &str = "[waking up]";

pub fn run() {
    let directory = scratch();
    let postgres = Postgres::start(directory.path());
    let _load = postgres.load(8, 2 * SECONDS);
    let pids: Vec<String> = children_of(postgres.pid())
        .iter()
        .map(i32::to_string)
        .collect();

    let path = directory.path().join("run");
    let ours = start_rtop(&format!(
        "{} --children -r 499 -d {SECONDS} --save {}",
        postgres.pid(),
        path.display()
    ));
    let script = format!(
        "perf record -o data -N -q -e cpu-clock -F 499 -g -p {} -- sleep {SECONDS}; perf script -i data -F ip,sym,dso",
        pids.join(",")
    );
    let theirs = by_perf(&shell(directory.path(), &script));
    ours.finish().ok();
    let ours = by_rtop(&path);

    let mut hottest: Vec<(&String, &f64)> = theirs
        .iter()
        .filter(|(name, _)| *name != "[unknown]")
        .collect();
    hottest.sort_by(|a, b| b.1.total_cmp(a.1));
    println!(
        "PostgreSQL under pgbench with 8 clients: percent of the CPU time, the kernel's given to its caller"
    );
    println!("  {:<32} {:>6} {:>6}", "", "perf", "rtop");
    let mut largest_difference: f64 = 0.0;
    for (name, percent) in hottest.into_iter().take(10) {
        let our_percent = ours.get(name).copied().unwrap_or(0.0);
        println!("  {name:<32} {percent:>6.1} {our_percent:>6.1}");
        largest_difference = largest_difference.max((our_percent - percent).abs());
    }
    assert_near("the largest difference", largest_difference, 0.0, 3.0);
}

/// The two tools choose different aliases for the functions of the C library.
fn plain(name: &str) -> String {
    let name = name
        .split(['@', ' '])
        .next()
        .unwrap_or(name)
        .trim_start_matches('_');
    name.trim_start_matches("GI_")
        .trim_start_matches('_')
        .trim_start_matches("libc_")
        .trim_end_matches("64")
        .replace("llseek", "lseek")
}

fn percentages(values: impl Iterator<Item = (String, f64)>) -> HashMap<String, f64> {
    let mut sums: HashMap<String, f64> = HashMap::new();
    values.for_each(|(name, value)| *sums.entry(name).or_default() += value);

    let total: f64 = sums.values().sum();
    sums.into_iter()
        .map(|(name, value)| (name, 100.0 * value / total))
        .collect()
}

/// By the innermost function outside the kernel.
fn by_perf(script: &str) -> HashMap<String, f64> {
    let innermost = |sample: &str| {
        let frame = sample
            .lines()
            .find(|line| !line.trim().is_empty() && !line.trim().starts_with("ffff"))?;
        Some((plain(frame.split_whitespace().nth(1)?), 1.0))
    };
    percentages(script.split("\n\n").filter_map(innermost))
}

/// By the function that the innermost frame belongs to, since perf does not tell inlined calls
/// apart.
fn by_rtop(recording: &std::path::Path) -> HashMap<String, f64> {
    let empty = rstack_tools::profile::Profile::default();
    let profile = rstack_tools::recording::open(recording, empty, None).unwrap();

    percentages(profile.cells.entries().map(|(index, cell)| {
        let name = (profile.code.locations_of(cell.stack))
            .map(|location| &profile.code.functions[location.lines.last().unwrap().function].name)
            .find(|name| name.as_str() != WAKING_UP);
        (
            plain(name.map_or(WAKING_UP, |name| name)),
            profile.value(rstack_tools::model::metric::CPU, index) as f64,
        )
    }))
}
