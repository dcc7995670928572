//! How long `rstack --memory` takes, and how much memory, as the heap grows.

use crate::harness::*;
use crate::median;

const RUNS: usize = 3;

pub fn run() {
    println!("rstack --memory on a map of objects, which has a node and an object for each entry");
    let mut before: Option<[f64; 2]> = None;
    for entries in [500_000, 5_000_000] {
        let target = start(fixture("memory/grown.cpp"), &format!("archive {entries}"));
        let runs: Vec<[f64; 3]> = (0..RUNS).map(|_| measure(&target, entries)).collect();
        let [seconds, own, heap] =
            [0, 1, 2].map(|it| median(runs.iter().map(|run| run[it]).collect()));

        let ratios = before.map(|[a, b]| {
            format!(
                " ({:.1}x the time, {:.1}x the memory)",
                seconds / a,
                own / b
            )
        });
        println!(
            "  {:>10} blocks in {:.2} GiB: {seconds:.2} s and {:.0} MB{}",
            2 * entries,
            heap / f64::from(1 << 30),
            own / 1e6,
            ratios.unwrap_or_default()
        );
        before = Some([seconds, own]);
    }
}

/// The seconds, our own peak in bytes, and the bytes in use.
fn measure(target: &Running, entries: u64) -> [f64; 3] {
    let arguments = [
        "-f",
        "%e %M",
        RSTACK,
        "--memory",
        "--json",
        &target.to_string(),
    ];
    let output = crate::harness::run(command("/usr/bin/time").args(arguments)).ok();
    let heap = &output.process()["memory"]["heap"];
    assert_eq!(heap["holders"][0]["blocks"], 2 * entries);

    let (seconds, kib) = output
        .stderr
        .lines()
        .last()
        .unwrap()
        .split_once(' ')
        .unwrap();
    [
        seconds.parse().unwrap(),
        kib.parse::<f64>().unwrap() * 1024.0,
        number(&heap["used_bytes"]),
    ]
}
