//! Python beside py-spy and beside its own clock, and goroutines beside delve.

use crate::dumps::time;
use crate::harness::runtimes::{Shares, go, python};
use crate::harness::*;
use crate::median;
use std::thread::sleep;
use std::time::{Duration, Instant};

const PY_SPY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/bin/py-spy");
const GOROUTINES: usize = 100_000;

/// The tools take turns so many times, so that a drift of the machine's speed falls on all alike.
const ROUNDS: usize = 20;
const WARM_UP: Duration = Duration::from_millis(400);
const WINDOW: Duration = Duration::from_millis(700);

pub fn python_dump() {
    let target = python("waits.py", "");
    sleep(WARM_UP);
    let peer = format!("{PY_SPY} dump --native --pid {target}");
    let [ours, theirs] = time([(&format!("{RSTACK} {target}"), 21), (&peer, 21)]);
    let (ours, theirs) = (ours.milliseconds, theirs.milliseconds);
    println!("19 Python threads: rstack {ours:.1} ms, py-spy dump --native {theirs:.1} ms");

    let text = run(command(PY_SPY).args(["dump", "--native", "--pid", &target.to_string()]))
        .ok()
        .stdout;
    let lines = |text: &str| text.matches("waits.py:").count();
    assert!(
        lines(&rstack(&target.to_string()).ok().stdout) >= lines(&text),
        "rstack did less work"
    );
    assert!(ours < theirs, "rstack is not faster");
}

/// How much work 50 threads get done under each tool at 99 Hz.
pub fn cost_to_python() {
    let mut target = python("busy.py", "crowd");
    let directory = scratch();
    let record = format!(
        "record -r 99 --idle -f raw -o {}/out --pid {target}",
        directory.path().display()
    );
    let tools = [
        ("nothing", None),
        ("rtop", Some((RTOP, format!("{target} --export json=-")))),
        ("py-spy", Some((PY_SPY, record.clone()))),
        (
            "py-spy --native",
            Some((PY_SPY, format!("{record} --native"))),
        ),
        (
            "py-spy --nonblocking",
            Some((PY_SPY, format!("{record} --nonblocking"))),
        ),
    ];

    let mut rates = vec![Vec::new(); tools.len()];
    for _ in 0..ROUNDS {
        for ((_, tool), rates) in tools.iter().zip(&mut rates) {
            let running = tool
                .as_ref()
                .map(|(program, arguments)| start_tool(program, arguments));
            sleep(WARM_UP);
            let (began, before) = (Instant::now(), target.ask_all()[4]);
            sleep(WINDOW);
            rates.push((target.ask_all()[4] - before) / began.elapsed().as_secs_f64());

            if let Some(running) = running {
                assert!(running.is_alive(), "a tool has ended early");
                signal(running.pid(), libc::SIGINT);
                running.finish();
            }
        }
    }

    let loss_of = |index: usize| {
        let ratios = rates[index]
            .iter()
            .zip(&rates[0])
            .map(|(rate, alone)| rate / alone);
        100.0 * (1.0 - median(ratios.collect()))
    };
    for (index, (name, _)) in tools.iter().enumerate().skip(1) {
        println!(
            "50 Python threads under {name} lose {:.1}% of their work",
            loss_of(index)
        );
    }
    assert!(loss_of(1) < loss_of(2), "rtop costs more than py-spy");
}

pub fn python_shares() {
    for (machine, loops, seconds) in [("idle", 0, 30), ("overloaded", 3, 100)] {
        let _load = start(fixture("parked.c"), &format!("0 1 {loops}"));
        let shares = Shares::measure(&format!("-d {seconds} -r 400"));
        let errors = shares
            .functions
            .iter()
            .map(|it| (it.found - it.expected).abs());
        let error = errors.fold(0.0, f64::max);

        println!(
            "{machine}: {:.0} samples, at most {error:.1} points off, {:.2}% torn, {:.1}% without a stack",
            shares.samples, shares.torn, shares.without_stack
        );
        assert!(error < 3.0 && shares.torn < 1.0, "{:?}", shares.functions);
    }
}

pub fn goroutines() {
    let target = go("", &format!("many {GOROUTINES}"));
    let directory = scratch();
    let delve = shell(directory.path(), "$F/../scripts/fetch-system delve");
    shell(
        directory.path(),
        "printf 'goroutines -t\\nquit -c\\nn\\n' >commands",
    );
    let peer = format!(
        "{}/bin/dlv attach {target} --check-go-version=false --allow-non-terminal-interactive=true --init {}/commands",
        delve.trim(),
        directory.path().display()
    );

    let listing = format!("{RSTACK} --tasks --no-stop {target}");
    let grouped = format!("{listing} --group");
    let [ours, grouped, theirs] = time([(&listing, 7), (&grouped, 7), (&peer, 1)]);
    for (name, timed) in [
        ("rstack --tasks", &ours),
        ("with --group", &grouped),
        ("delve", &theirs),
    ] {
        println!(
            "100,000 goroutines, {name}: {:.0} ms, {:.0} MB",
            timed.milliseconds, timed.megabytes
        );
    }

    assert!(
        theirs.lines > GOROUTINES && ours.frames > 4 * GOROUTINES,
        "a listing lacks stacks"
    );
    assert!(
        10.0 * ours.milliseconds < theirs.milliseconds,
        "rstack is not 10 times as fast"
    );
}
