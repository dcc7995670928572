//! What probes cost a target, beside strace and gdb, and how good their estimates are.

use crate::harness::answers::Saved;
use crate::harness::*;
use crate::median;
use std::time::{Duration, Instant};

const TURNS: usize = 5;
const MEASURED_FOR: Duration = Duration::from_secs(3);
/// A probe may use up its credit at first, so that time is left out.
const WARM_UP: Duration = Duration::from_secs(1);

pub fn run() {
    if possible(is_root(), "root") {
        system_calls();
        function_calls();
        bystander();
    }
}

fn start_rtop_on(target: &Running, options: &str) -> Running {
    start_rtop(&format!("{target} {options} --export json=/dev/null")).sampling()
}

fn start_peer(target: &Running, program: &str, arguments: &[&str]) -> Running {
    let peer = spawn(
        command(program)
            .args(arguments)
            .args(["-p", &target.to_string()]),
    );
    until("the peer has attached", || {
        status_of(target.pid(), "TracerPid") != "0"
    });
    peer
}

/// The seconds that one unit of `work` takes, which is a count that only grows. The tool is then ended.
fn time_of_one(tool: Option<Running>, mut work: impl FnMut() -> f64) -> f64 {
    std::thread::sleep(WARM_UP);
    let (before, start) = (work(), Instant::now());
    std::thread::sleep(MEASURED_FOR);
    let done = work() - before;
    let time = start.elapsed().as_secs_f64();

    if let Some(tool) = tool {
        signal(tool.pid(), libc::SIGTERM);
        tool.finish();
    }
    time / done
}

type Tool<'a> = (&'a str, &'a dyn Fn() -> Option<Running>);

/// Measures the tools in turns. The first is none, and the second is the peer.
fn compare(unit: &str, tools: &[Tool], mut work: impl FnMut() -> f64) {
    let mut times = vec![Vec::new(); tools.len()];
    for _ in 0..TURNS {
        for (times, (_, start)) in times.iter_mut().zip(tools) {
            times.push(1e6 * time_of_one(start(), &mut work));
        }
    }

    let medians = Vec::from_iter(times.into_iter().map(median));
    let (bare, peer) = (medians[0], medians[1] - medians[0]);
    for (time, (name, _)) in medians.iter().zip(tools) {
        let added = time - bare;
        println!(
            "  {name:<38} {time:7.2} us {unit}, {added:+7.2}; {:.3} of the peer's cost",
            added / peer
        );
    }
}

fn system_calls() {
    println!("redis-server under redis-benchmark, 8 clients without pipelining");
    let directory = scratch();
    let (server, port) = servers::redis(directory.path());
    let client = format!("-h 127.0.0.1 -p {port}");
    let _load = spawn(
        command("redis-benchmark")
            .args(format!("{client} -c 8 -l -q -t get -n 1000000000").split(' ')),
    );
    let commands = || {
        let facts = shell(directory.path(), &format!("redis-cli {client} info stats"));
        let count = facts
            .lines()
            .find_map(|it| it.strip_prefix("total_commands_processed:"));
        count.unwrap().parse().unwrap()
    };

    let rtop = |options| Some(start_rtop_on(&server, options));
    let tools: [Tool; 5] = [
        ("no tool", &|| None),
        ("strace -c -f", &|| {
            Some(start_peer(
                &server,
                "strace",
                &["-c", "-f", "-o", "/dev/null"],
            ))
        }),
        ("rtop", &|| rtop("")),
        ("rtop --syscalls", &|| rtop("--syscalls")),
        ("rtop --syscalls --probe-budget 100", &|| {
            rtop("--syscalls --probe-budget 100")
        }),
    ];
    compare("a command", &tools, commands);
}

fn hot_target() -> Running {
    start(fixture("probes/calls.c"), "plain hot")
}

fn function_calls() {
    println!("a thread that calls a function every 40 us");
    // A gdb that is ended in its loop can leave a breakpoint behind, so each turn has a new target.
    let target = std::cell::RefCell::new(hot_target());
    let renewed = || {
        target.replace(hot_target());
        target.borrow()
    };
    let counting = [
        "-batch",
        "-nx",
        "-ex",
        "break plain",
        "-ex",
        "ignore 1 2000000000",
        "-ex",
        "continue",
    ];

    let rtop = |options| Some(start_rtop_on(&renewed(), options));
    let tools: [Tool; 4] = [
        ("no tool", &|| None),
        ("gdb, with a breakpoint that counts", &|| {
            Some(start_peer(&renewed(), "gdb", &counting))
        }),
        ("rtop --trace", &|| rtop("--trace plain")),
        ("rtop --trace --probe-budget 100", &|| {
            rtop("--trace plain --probe-budget 100")
        }),
    ];
    compare("a call", &tools, || target.borrow_mut().ask()[0]);
}

pub fn estimates() {
    let mut target = hot_target();
    let ratio = |_| {
        let saved = Saved::new();
        let tool = start_rtop_on(&target, &format!("--trace plain {}", saved.flag()));
        let rate = 1.0 / time_of_one(Some(tool), || target.ask()[0]);

        let profile = saved.summary();
        let time =
            number(&profile["probes"][0]["armed_us"]) + number(&profile["probes"][0]["paused_us"]);
        1e6 * number(&profile["traces"][0]["calls"]) / time / rate
    };
    let ratios = Vec::from_iter((0..TURNS).map(ratio));
    println!("the estimated rate of calls, over the program's own count: {ratios:.2?}");
}

/// We are the process that is not probed.
fn bystander() {
    let target = start(fixture("probes/calls.c"), "plain");
    let call_ns = || {
        let start = Instant::now();
        (0..1_000_000).for_each(|_| _ = std::hint::black_box(std::os::unix::process::parent_id()));
        start.elapsed().as_secs_f64() * 1e3
    };
    let added = |_| {
        let bare = call_ns();
        let _tool = start_rtop_on(&target, "--syscalls");
        call_ns() - bare
    };
    let added = median((0..TURNS).map(added).collect());
    println!("--syscalls adds {added:.0} ns to a system call of another process");
}
