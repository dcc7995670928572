//! How the cost grows at ten times the threads, the depth, the modules and the duration.

use crate::dumps::time;
use crate::harness::*;
use crate::sampling::{peak_megabytes, usage};
use std::time::Duration;

pub fn run() {
    let parked = |arguments: &str| start(fixture("parked.c"), arguments).settled(1);
    tenfold(
        "1,000 and 10,000 threads",
        ["1000 20 1", "10000 20 1"].map(parked),
    );
    tenfold(
        "1,000 threads, 25 and 250 frames deep",
        ["1000 20 1", "1000 245 1"].map(parked),
    );
    let (directory, link) = (
        scratch(),
        fixture_with("sizes/relay.c", "-DLINK -shared -fPIC"),
    );
    let relay = |count: usize| {
        let copies = (0..count).map(|index| directory.path().join(format!("{count}-{index}.so")));
        let copies = copies.inspect(|copy| _ = std::fs::copy(&link, copy).unwrap());
        spawn(command(fixture("sizes/relay.c")).args(copies)).ready()
    };
    tenfold(
        "A stack through 100 and 1,000 libraries",
        [100, 1000].map(relay),
    );
    duration();
}

fn tenfold(title: &str, targets: [Running; 2]) {
    let row = |what: &str, [small, large]: [f64; 2]| {
        println!(
            "  {what:<26} {small:>9.1} {large:>9.1} {:>6.1}x",
            large / small
        )
    };
    // While one is measured, the other's busy thread must not take a CPU.
    let alone = |index: usize| {
        signal(targets[1 - index].pid(), libc::SIGSTOP);
        signal(targets[index].pid(), libc::SIGCONT);
        settle(targets[index].pid(), 1);
        let [dump] = time([(&format!("{RSTACK} {}", targets[index]), 11)]);
        (dump, usage(&targets[index], ""))
    };
    let both = [0, 1].map(alone);
    println!("{title}");
    row(
        "rstack, frames",
        both.each_ref().map(|(dump, _)| dump.frames as f64),
    );
    row(
        "rstack, ms",
        both.each_ref().map(|(dump, _)| dump.milliseconds),
    );
    row(
        "rstack, MB",
        both.each_ref().map(|(dump, _)| dump.megabytes),
    );
    row(
        "rtop after 2 s, Hz",
        both.each_ref().map(|(_, usage)| usage.achieved_hz),
    );
    row(
        "rtop for 10 s, % of a core",
        both.each_ref().map(|(_, usage)| usage.cpu[0]),
    );
    row(
        "rtop for 10 s, MB",
        both.each_ref().map(|(_, usage)| usage.megabytes),
    );
}

fn duration() {
    let (directory, target) = (scratch(), start(fixture("parked.c"), "1000 20 0"));
    let demo = start(fixture("demo.c"), "");
    for (title, target) in [
        ("1,000 parked threads", &target),
        ("the demo, 7 threads with contention", &demo),
    ] {
        let path = directory.path().join("run");
        let tool = start_rtop(&format!("{target} --save {}", path.display()));
        let measure = |seconds| {
            std::thread::sleep(Duration::from_secs(seconds));
            (
                peak_megabytes(tool.pid()),
                path.metadata().unwrap().len() as f64 / 1e6,
            )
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
