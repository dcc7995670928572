//! What a longer run costs in memory and on disk.

use crate::harness::*;
use std::time::Duration;

pub fn run() {
    let (directory, target) = (scratch(), start(fixture("parked.c"), "1000 20 0"));
    let demo = start(fixture("demo.c"), "");
    for (title, target) in [("1,000 parked threads", &target), ("the demo, 7 threads with contention", &demo)] {
        let path = directory.path().join("run");
        let tool = start_rtop(&format!("{target} --save {}", path.display()));
        let measure = |seconds| {
            std::thread::sleep(Duration::from_secs(seconds));
            let peak: f64 = status_of(tool.pid(), "VmHWM").trim_end_matches(" kB").parse().unwrap();
            (peak / 1e3, path.metadata().unwrap().len() as f64 / 1e6)
        };
        let (short, long) = (measure(3), measure(27));
        println!(
            "{title}\n  peak memory {:.1} MB after 3 s, {:.1} MB after 30 s: {:.2}x",
            short.0,
            long.0,
            long.0 / short.0
        );
        println!(
            "  at the rate of the last 27 s, an hour takes {:.1} MB of disk",
            long.1 + (long.1 - short.1) * 3570.0 / 27.0
        );
        signal(tool.pid(), libc::SIGINT);
        tool.finish().ok();
    }
}
