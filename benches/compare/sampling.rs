//! What sampling costs us, and what it costs the target beside perf.

use crate::harness::*;
use crate::{PARKED, median};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The tools take turns so many times, so that a drift of the machine's speed falls on all alike.
const ROUNDS: usize = 40;
const WARM_UP: Duration = Duration::from_millis(400);
const WINDOW: Duration = Duration::from_millis(500);
/// The last is only for the thread that never sleeps.
const TOOLS: [&str; 5] = [
    "nothing",
    "rtop",
    "rtop --capture ptrace",
    "perf record",
    "a bare stop",
];

pub struct Usage {
    /// Once it has settled.
    pub achieved_hz: f64,
    /// In percent of a core: over the whole run, and once it has settled.
    pub cpu: [f64; 2],
    pub megabytes: f64,
}

/// Of an rtop at 99 Hz, for 10 s.
pub fn usage(target: &Running, options: &str) -> Usage {
    let (start, tool) = (
        Instant::now(),
        start_rtop(&format!("{target} {options} --from 2 --export json=-")),
    );
    let after = |seconds| {
        sleep(Duration::from_secs(seconds));
        (
            start.elapsed(),
            rstack_tools::sys::clock::of_process(tool.pid()).unwrap(),
        )
    };
    let (first, last) = (after(2), after(8));
    let cpu = [
        last.1.div_duration_f64(last.0),
        (last.1 - first.1).div_duration_f64(last.0 - first.0),
    ]
    .map(|share| 100.0 * share);
    let megabytes = peak_megabytes(tool.pid());
    signal(tool.pid(), libc::SIGINT);
    Usage {
        achieved_hz: number(&tool.finish().ok().json()["achieved_hz"]),
        cpu,
        megabytes,
    }
}

pub fn peak_megabytes(pid: i32) -> f64 {
    status_of(pid, "VmHWM")
        .trim_end_matches(" kB")
        .parse::<f64>()
        .unwrap()
        * 1024.0
        / 1e6
}

pub fn own_cost() {
    for (threads, arguments) in [("1,000", PARKED), ("10,000", "10000 20")] {
        let target = start(fixture("parked.c"), &format!("{arguments} 1")).settled(1);
        println!("rtop at 99 Hz on {threads} parked threads and a busy one, for 10 s");

        for capture in CAPTURES {
            let Usage {
                achieved_hz,
                cpu: [all, settled],
                megabytes,
            } = usage(&target, &format!("--capture {capture}"));
            println!(
                "  {capture:<7} {megabytes:.0} MB, {all:.1}% of a core; after the first 2 s, {settled:.1}% and {achieved_hz:.1} Hz"
            );
        }
    }
}

/// Runs `measure` while a tool samples at 99 Hz, and checks that it did.
fn under<T>(tool: &str, target: i32, directory: &Path, measure: impl FnOnce() -> T) -> T {
    let data = directory.join("perf.data").display().to_string();
    let running = match (tool, tool.strip_prefix("rtop")) {
        (_, Some(flags)) => Some(start_rtop(&format!("{target} {flags} --export json=-"))),
        ("perf record", _) => Some(start_tool(
            "perf",
            &format!("record -N -F 99 --call-graph dwarf -o {data} -p {target}"),
        )),
        ("a bare stop", _) => {
            let busy = threads_of(target)
                .into_iter()
                .find(|&tid| tid != target)
                .unwrap();
            Some(spawn(
                command(fixture("numbers/bare_stop.c")).arg(busy.to_string()),
            ))
        }
        _ => None,
    };
    sleep(WARM_UP);
    let measured = measure();
    if let Some(running) = running {
        signal(running.pid(), libc::SIGINT);
        let output = running.finish();
        let samples = match output.stderr.split_once(" samples)") {
            Some((before, _)) => before.rsplit_once('(').unwrap().1.parse().unwrap(),
            None => number(&output.json()["achieved_hz"]) * number(&output.json()["duration_s"]),
        };
        // perf's clock runs only while a thread does, and stands still during each of its switches.
        let share = if tool == "perf record" { 0.3 } else { 0.7 };
        assert!(
            samples >= 99.0 * WINDOW.as_secs_f64() * share,
            "{tool} took only {samples} samples"
        );
    }
    measured
}

/// For each tool, what `measure` gave in each round.
fn by_turns<T, const N: usize>(target: i32, mut measure: impl FnMut() -> T) -> [Vec<T>; N] {
    let (directory, mut results) = (scratch(), [const { Vec::new() }; N]);
    for round in 0..ROUNDS {
        for index in (0..N).map(|turn| (round + turn) % N) {
            results[index].push(under(TOOLS[index], target, directory.path(), &mut measure));
        }
    }
    results
}

/// The median of the rounds' differences, with the range in which the true one lies at 95%.
fn difference(ours: &[f64], plain: &[f64], between: impl Fn(f64, f64) -> f64) -> String {
    let mut all: Vec<f64> = ours
        .iter()
        .zip(plain)
        .map(|(&ours, &plain)| 100.0 * between(ours, plain))
        .collect();
    all.sort_by(f64::total_cmp);
    let outside = (all.len() as f64 / 2.0 - 0.98 * (all.len() as f64).sqrt()) as usize;
    format!(
        "{:>5.2}% ({:.2} to {:.2})",
        all[all.len() / 2],
        all[outside],
        all[all.len() - 1 - outside]
    )
}

fn lost(ours: f64, plain: f64) -> f64 {
    1.0 - ours / plain
}

pub fn cost_to_the_target() {
    cost_to_a_busy_thread();
    cost_to_redis();
}

fn cost_to_a_busy_thread() {
    let mut target = start(fixture("numbers/gaps.c"), "");
    let results: [_; 5] = by_turns(target.pid(), || {
        let (_, start) = (target.ask_all(), Instant::now());
        sleep(WINDOW);
        let (seen, seconds) = (target.ask_all(), start.elapsed().as_secs_f64());
        [
            seen[0] / seconds,
            seen[1] / 1e9 / seconds,
            seen[2] / seconds,
            seen[3],
        ]
    });
    let column = |tool: usize, column: usize| {
        results[tool]
            .iter()
            .map(|round| round[column])
            .collect::<Vec<_>>()
    };
    println!(
        "A CPU-bound thread at 99 Hz, by its own clock: work lost, time in which it did not run, and its stops"
    );
    for (tool, name) in TOOLS.iter().enumerate().skip(1) {
        let work = difference(&column(tool, 0), &column(0, 0), lost);
        let time = difference(&column(tool, 1), &column(0, 1), |ours, plain| ours - plain);
        println!(
            "  {name:<22} {work}  {time}  {:>3.0} a second, median {:.0} us",
            median(column(tool, 2)),
            median(column(tool, 3))
        );
    }
}

fn cost_to_redis() {
    let directory = scratch();
    let (redis, port) = servers::redis(directory.path());
    let _load = spawn(command("redis-benchmark").args(
        format!("-h 127.0.0.1 -p {port} -c 8 -P 16 -r 10000 -n 2000000000 -q -t set").split(' '),
    ));
    let results: [_; 4] = by_turns(redis.pid(), || {
        let (before, start) = (commands_served(port), Instant::now());
        sleep(WINDOW);
        (commands_served(port) - before) / start.elapsed().as_secs_f64()
    });
    println!(
        "redis-server at {:.0} commands a second: commands lost",
        median(results[0].clone())
    );
    print_losses(&results);
}

/// Nothing switches more often, so this is the worst case for the records of switches.
pub fn cost_to_a_ping_pong() {
    let mut target = start(fixture("numbers/ping_pong.c"), "");
    let results: [_; 4] = by_turns(target.pid(), || {
        let (before, start) = (target.ask_all()[0], Instant::now());
        sleep(WINDOW);
        (target.ask_all()[0] - before) / start.elapsed().as_secs_f64()
    });
    println!(
        "A pipe ping-pong at {:.0} rounds a second: rounds lost",
        median(results[0].clone())
    );
    print_losses(&results);
}

fn print_losses(results: &[Vec<f64>]) {
    for (name, rates) in TOOLS.iter().zip(results).skip(1) {
        println!("  {name:<22} {}", difference(rates, &results[0], lost));
    }
}

fn commands_served(port: u16) -> f64 {
    let mut connection = TcpStream::connect(("127.0.0.1", port)).unwrap();
    connection.write_all(b"INFO stats\r\n").unwrap();
    let mut lines = BufReader::new(connection).lines();
    lines
        .find_map(|line| {
            line.unwrap()
                .strip_prefix("total_commands_processed:")?
                .parse()
                .ok()
        })
        .unwrap()
}
