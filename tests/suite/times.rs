//! Measured time, against the program's own clocks and the kernel's accounts, with a CPU to spare
//! and without.

use crate::harness::*;
use crate::refusals::{NOBODY, as_other};
use rstack_tools::profile::Profile;
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

const ACCOUNTS: &str = "numbers/accounts.c";
const MODES: [&str; 7] = [
    "requests",
    "forks",
    "naps",
    "ping-pong",
    "locks",
    "crowd",
    "in-step",
];

/// Any process that switches without end has rtop turn the records of switches off. The tests that
/// start one must not run beside those that expect the accuracy of the records. Nor must two crowded
/// runs fill both CPUs of a small machine.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    rstack_tools::lock(&TURN)
}

/// One run of the fixture: what it measured of itself, and what rtop made of it.
struct Run {
    title: String,
    own: HashMap<String, f64>,
    summary: serde_json::Value,
    wall: Folded,
    cpu: Folded,
}

impl Run {
    fn new(capture: &str, mode: &str, crowded: &str) -> Run {
        without_pause(|| Run::once(capture, mode, crowded), |run| run.wall.clone())
    }

    fn once(capture: &str, mode: &str, crowded: &str) -> Run {
        let directory = scratch();
        let path = directory.path().join("run").display().to_string();
        // The rival of a crowded run is a child too, but it has a name to be told by.
        let children = if mode == "forks" { "--children" } else { "" };
        let options =
            format!("--capture {capture} {children} -r 1000 --save {path} --export json=/dev/null");
        let output = rtop(&format!(
            "{options} -- {} {mode} 2 {crowded}",
            fixture(ACCOUNTS).display()
        ))
        .ok();

        let view = format!("--open {path} --thread ^(fixture|member|steady|partner|\\[short)");
        Run {
            title: format!("{mode} {crowded} by {capture}"),
            own: own_account(&output),
            summary: summary(&view),
            wall: folded(&view),
            cpu: folded(format!("{view} --metric cpu")),
        }
    }

    fn assert_total_cpu(&self) {
        assert_near(
            &format!(
                "{} ({:?}; {:?}): the CPU time",
                self.title, self.own, self.cpu
            ),
            self.cpu.total(),
            self.own["cpu"],
            0.05 * self.own["cpu"],
        );
    }

    /// Within 10%, or where the samples are too few for that, within what chance allows.
    fn assert_function(&self, function: &str, metric: &str, sample_us: f64) {
        let expected = self.own[&format!("{function}.{metric}")];
        let found = if metric == "cpu" {
            &self.cpu
        } else {
            &self.wall
        }
        .under(function);

        // A count of a few samples errs further upwards than downwards, so its spread is taken
        // between the two.
        let mut tolerance =
            (0.1 * expected).max(4.0 * (expected.midpoint(found) * sample_us).sqrt());

        // A few microseconds of each switch cannot be placed, and this function does little else.
        if (function, metric) == ("waiting", "cpu") {
            tolerance += 0.01 * self.own["cpu"];
        }
        assert_near(
            &format!(
                "{} ({:?}; {}; {}): the {metric} time of {function}",
                self.title, self.own, self.summary["totals"], self.summary["stack_ends_us"]
            ),
            found,
            expected,
            tolerance,
        );
    }

    /// The time from one look at a thread to the next.
    fn look_us(&self) -> f64 {
        1e6 / number(&self.summary["achieved_hz"])
    }
}

fn own_account(output: &Output) -> HashMap<String, f64> {
    let line = output
        .stderr
        .lines()
        .find_map(|line| line.strip_prefix("measured: "))
        .unwrap();
    let pairs = line.split(' ').map(|pair| pair.split_once('=').unwrap());
    pairs
        .map(|(name, value)| (name.to_owned(), value.parse().unwrap()))
        .collect()
}

fn check_with_perf(crowded: &str) {
    if !with_perf_by_cpu() {
        return;
    }
    for mode in MODES {
        let _turn = take_turn();
        let run = Run::new("perf", mode, crowded);
        run.assert_total_cpu();

        // One probe of a tick stands for all the threads that wait for a CPU.
        let queued = number(&run.summary["totals"]["run_queue_us"])
            / 1e6
            / number(&run.summary["duration_s"]);
        for function in ["first", "second", "waiting"] {
            run.assert_function(function, "cpu", 1000.0);
            run.assert_function(function, "wall", run.look_us() * queued.max(1.0));
        }
    }
}

#[test]
fn time_by_function_agrees_with_the_programs_clocks() {
    check_with_perf("");
}

#[test]
fn so_it_does_on_a_crowded_cpu() {
    check_with_perf("crowded");
}

/// The records of switches are off then, so looks alone place the waits, and brief ones where the
/// longer ones are.
#[test]
fn lives_add_up_beside_a_neighbour_that_switches_without_end() {
    if !with_perf_by_cpu() {
        return;
    }
    let _turn = take_turn();
    let _neighbour = start(fixture("numbers/ping_pong.c"), "");

    for crowded in ["", "crowded"] {
        let run = Run::new("perf", "requests", crowded);
        run.assert_total_cpu();
        ["first", "second"]
            .into_iter()
            .for_each(|function| run.assert_function(function, "cpu", 1000.0));

        // The program's clocks leave out the start and the end of each request. The main thread
        // lives throughout.
        let measured = run.own["first.wall"] + run.own["waiting.wall"];
        let requests = list(&run.summary["threads"])
            .iter()
            .filter(|thread| thread["name"] != "steady");
        let duration = 1e6 * number(&run.summary["duration_s"]);
        let lives = requests
            .map(|thread| number(&thread["wall_us"]))
            .sum::<f64>()
            - duration;
        assert!(
            (0.95 * measured..1.05 * duration).contains(&lives),
            "{crowded}: {lives} of {measured}"
        );
    }
}

#[test]
fn so_it_does_with_stops() {
    for (mode, crowded) in MODES
        .into_iter()
        .flat_map(|mode| [(mode, ""), (mode, "crowded")])
    {
        let _turn = take_turn();
        let run = Run::new("ptrace", mode, crowded);
        run.assert_total_cpu();

        // A stop comes too late for much of the work of a thread that lives for a millisecond.
        if !["requests", "forks"].contains(&mode) {
            let sample_us = run.look_us() * if mode == "crowd" { 4.0 } else { 1.0 };
            ["first", "second"]
                .into_iter()
                .for_each(|function| run.assert_function(function, "cpu", sample_us));
            ["first", "second", "waiting"]
                .into_iter()
                .for_each(|it| run.assert_function(it, "wall", sample_us));
        }
    }
}

#[test]
fn an_ordinary_user_gets_the_totals_and_no_time_is_given_to_the_wrong_code() {
    if !as_ordinary_user_with_perf() {
        return;
    }

    let directory = scratch();
    as_other(directory.path(), NOBODY, fixture(ACCOUNTS), "");
    for mode in ["requests", "forks", "naps"] {
        let program = directory.path().join("fixture");
        let options = format!(
            "--capture perf --children --metric cpu --export folded=- -- {} {mode} 2",
            program.display()
        );
        let output = run(&mut as_other(directory.path(), NOBODY, RTOP, &options)).ok();
        let (own, cpu) = (own_account(&output), Folded::parse(&output.stdout));

        assert_near(
            &format!("{mode}: the CPU time"),
            cpu.total(),
            own["cpu"],
            0.05 * own["cpu"],
        );
        let by_chance = 4.0 * (own["second.cpu"] * 1e4).sqrt();
        assert_near(
            &format!("{mode}: the CPU time of second"),
            cpu.under("second"),
            own["second.cpu"],
            by_chance,
        );
        if mode == "naps" {
            assert_has(&output.stderr, "time in the kernel has no stack");
        } else {
            // Threads and children that never run for a whole period get no sample.
            assert!(
                cpu.under("[no stack: not-sampled]") > 0.8 * own["first.cpu"],
                "{cpu:?}"
            );
        }
    }
}

#[test]
fn running_queued_and_blocked_add_up_and_agree_with_the_scheduler() {
    let _turn = take_turn();
    let mut targets = [
        start(fixture("demo.c"), ""),
        start(fixture("numbers/ping_pong.c"), ""),
    ];
    for (target, capture) in targets
        .iter_mut()
        .flat_map(|target| CAPTURES.map(|capture| (&*target, capture)))
    {
        let booked = |tid: i32| -> Vec<f64> {
            let text = std::fs::read_to_string(format!("/proc/{tid}/schedstat")).unwrap();
            text.split(' ')
                .take(2)
                .map(|ns| ns.parse::<f64>().unwrap() / 1e3)
                .collect()
        };

        let (tids, began) = (threads_of(target.pid()), std::time::Instant::now());
        let before: Vec<_> = tids.iter().map(|&tid| booked(tid)).collect();
        let profile = summary(format!("{target} --capture {capture} -d 1.5"));
        let after: Vec<_> = tids.iter().map(|&tid| booked(tid)).collect();

        // The scheduler also counts while rtop starts and ends.
        let duration = 1e6 * number(&profile["duration_s"]);
        let outside = began.elapsed().as_micros() as f64 - duration;
        for ((tid, before), after) in tids.iter().zip(before).zip(after) {
            let thread = list(&profile["threads"])
                .iter()
                .find(|thread| thread["tid"] == *tid)
                .unwrap();
            assert_near(
                "a thread's life",
                number(&thread["wall_us"]),
                duration,
                0.01 * duration,
            );

            // Our own stops count as waiting for a CPU, and to the scheduler as sleep.
            for (index, (key, stopped)) in [
                ("cpu_us", 0.0),
                ("run_queue_us", number(&thread["stopped_us"])),
            ]
            .into_iter()
            .enumerate()
            {
                let booked = after[index] - before[index];
                let range = booked - outside - 20_000.0..=booked + stopped + 60_000.0;
                assert!(
                    range.contains(&number(&thread[key])),
                    "{key} by {capture} is not in {range:?}: {thread}"
                );
            }
        }
    }
}

/// The lengths of the episodes in a function, in the order of their starts.
fn episodes(recording: &Path, function: &str) -> Vec<f64> {
    let profile =
        rstack_tools::recording::open(recording, Profile::default().with_timeline(), None).unwrap();
    let is_in_function = |stack| {
        profile
            .code
            .lines_of(stack)
            .any(|it| profile.code.functions[it.function].name == function)
    };

    let mut spans = profile.timeline().into_owned();
    spans.retain(|span| {
        profile.cells[span.cell].state.object().is_some()
            && is_in_function(profile.cells[span.cell].stack)
    });
    spans.sort_by_key(|span| span.time.start);
    spans
        .iter()
        .map(|span| (span.time.end - span.time.start) as f64)
        .filter(|&length| length > 100_000.0)
        .collect()
}

#[test]
fn a_sleep_keeps_its_length() {
    for capture in CAPTURES {
        let _turn = take_turn();
        let directory = scratch();
        let path = directory.path().join("run");
        let options = format!(
            "--capture {capture} -r 500 --save {} --export json=/dev/null",
            path.display()
        );
        let output = rtop(&format!(
            "{options} -- {}",
            fixture("numbers/stalls.c").display()
        ))
        .ok();

        // The program's clock includes its wait for a CPU afterwards.
        let found = episodes(&path, "stall");
        assert_eq!(found.len(), 3, "{capture}: {found:?}");
        for ((found, asked), own) in found
            .into_iter()
            .zip([150e3, 250e3, 350e3])
            .zip(output.stdout.lines())
        {
            let own: f64 = own.parse().unwrap();
            assert!(
                (0.9 * asked..=own + 1000.0).contains(&found),
                "{capture}: {found} of {own}"
            );
        }
    }
}

#[test]
fn threads_that_come_and_go_do_not_add_rows_without_end() {
    let target = start(fixture("harm/lifecycle.c"), "overlap");
    for capture in CAPTURES {
        let profile = summary(format!("{target} --capture {capture} -d 3"));
        let shared = named(&profile["threads"], "[short-lived threads]");

        // Hundreds of threads live for 50 ms each. The first 128 have their own rows.
        assert!(
            list(&profile["threads"]).len() < 280,
            "{capture}: {} rows",
            list(&profile["threads"]).len()
        );
        assert!(
            number(&shared["wall_us"]) > 0.3 * number(&profile["totals"]["wall_us"]),
            "{capture}: {shared}"
        );
    }
}
