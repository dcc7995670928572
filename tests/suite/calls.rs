//! Each row of the table of what a stop does to a system call, against a fixture that makes the
//! call.

use crate::cores::gcore;
use crate::harness::*;
use rstack_tools::capture::{Capturer, Outcome, Settings, Source};
use rstack_tools::module::Catalog;
use rstack_tools::stop::table::{Effect, ROWS};
use rstack_tools::stop::{self, Advice, Backoff, Stops, cuts};
use rstack_tools::target::Process;
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;

/// The fixture's name for the row of the modes whose short counts are normal.
const NO_ROW: &str = "none";
const PROFILE: &str = "-r 1000 -d 0.25 --export json=-";
const DUMPS: &str = "--json --names-only --repeat 20 --interval 1ms";

struct Mode {
    name: String,
    row: String,
}

impl Mode {
    fn effect(&self) -> Option<Effect> {
        ROWS.iter()
            .find(|row| row.name == self.row)
            .map(|row| row.effect)
    }

    fn can_be_cut(&self) -> bool {
        matches!(
            self.effect(),
            Some(Effect::Shortens { .. } | Effect::Breaks)
        )
    }

    /// `None` if this kernel does not have the call.
    fn start(&self) -> Option<Running> {
        let mut target = spawn(command(fixture("harm/calls.c")).arg(&self.name));
        if !possible(
            target.line() == "ready\n",
            &format!("a kernel that can run the mode {}", self.name),
        ) {
            return None;
        }

        assert_eq!(
            harm_so_far(&mut target),
            0.0,
            "{} fails by itself",
            self.name
        );
        Some(target)
    }
}

fn modes() -> Vec<Mode> {
    let listing = run(&mut command(fixture("harm/calls.c"))).ok().stdout;
    let pairs = listing.lines().map(|line| line.split_once('\t').unwrap());

    pairs
        .map(|(name, row)| Mode {
            name: name.into(),
            row: row.into(),
        })
        .collect()
}

/// Waits for two more calls to succeed, so that the one in progress has been counted.
fn harm_so_far(target: &mut Running) -> f64 {
    let [_, before] = target.ask();
    eventually("its calls go on", || {
        let [harm, rounds] = target.ask();
        (rounds >= before + 2.0).then_some(harm)
    })
}

fn harm_after_plain_stops(target: &mut Running) -> f64 {
    let caller = target.thread_named("caller").to_string();
    run(command(fixture("harm/plain_stop.c")).args(["--times", "100", &caller])).ok();

    harm_so_far(target)
}

/// The sum of `cut_calls` in rtop's report, or in all of rstack's dumps.
fn reported_cuts(output: &Output) -> f64 {
    let count = |report: &Value| match &report["cut_calls"] {
        Value::Array(cuts) => cuts.len() as f64,
        count => count.as_f64().unwrap_or(0.0),
    };
    let in_document = |document: Value| match document["processes"].as_array() {
        Some(processes) if document["cut_calls"].is_null() => processes.iter().map(count).sum(),
        _ => count(&document),
    };

    serde_json::Deserializer::from_str(&output.stdout)
        .into_iter()
        .map(Result::unwrap)
        .map(in_document)
        .sum()
}

/// Stops a thread whatever the policy advises, but with our repairs and our judgement.
fn stop_regardless(pid: i32, tid: i32, times: usize) {
    let work = move |watchdog| {
        let process = Process::open(pid).unwrap();
        let mut stops = Stops::new(watchdog);

        for _ in 0..times {
            let stopped = stops.ask(&process, tid).unwrap();
            drop(stopped.unwrap_or_else(|| eventually("the thread has stopped", || stops.next())));
            if cuts::was_cut(tid) {
                break;
            }
            std::thread::sleep(Duration::from_micros(fastrand::u64(100..500)));
        }
    };
    stop::trace(pid, work).unwrap();
}

/// Of 200 looks at a running thread, how many gave no stack. They are made with stops, as without
/// perf events.
fn looks_without_stack(pid: i32, tid: i32) -> usize {
    let work = move |watchdog| {
        let process = Arc::new(Process::open(pid).unwrap());
        let mut capturer =
            Capturer::new(Settings::default(), Arc::new(Catalog::default()), watchdog);
        capturer.follow(&process, tid, true);

        let mut look = || {
            capturer.wait(Duration::from_millis(1));
            match capturer.look(tid, &[Source::Stop]) {
                Outcome::Captured(capture) => Some(capture.stack.frames.is_empty()),
                _ => None,
            }
        };
        (0..200)
            .filter(|_| eventually("the thread is captured", &mut look))
            .count()
    };
    stop::trace(pid, work).unwrap()
}

#[test]
fn every_row_has_a_mode_and_a_line_in_the_manual() {
    let modes = modes();
    let manual = std::fs::read_to_string(source("../docs/calls.md")).unwrap();

    for row in ROWS {
        assert!(
            modes.iter().any(|mode| mode.row == row.name),
            "no mode exercises the row {}",
            row.name
        );
        assert_has(&manual, &format!("| {} |", row.name));
    }
    for mode in modes {
        assert!(
            mode.effect().is_some() || mode.row == NO_ROW,
            "{} names no row of the table",
            mode.name
        );
    }
}

#[test]
fn a_plain_stop_harms_the_calls_that_the_table_says_it_does() {
    for mode in modes() {
        let Some(mut target) = mode.start() else {
            continue;
        };

        match mode.effect() {
            None | Some(Effect::Restarts(_)) => {
                assert_eq!(harm_after_plain_stops(&mut target), 0.0, "{}", mode.name)
            }
            _ if mode.name == "fallocate" => {
                possible(
                    harm_after_plain_stops(&mut target) > 0.0,
                    "an older kernel, for a stop to fail fallocate",
                );
            }
            _ => until(&format!("{} is harmed", mode.name), || {
                harm_after_plain_stops(&mut target) > 0.0
            }),
        }
    }
}

#[test]
fn our_stop_repairs_a_call_or_knows_that_it_has_cut_it() {
    for mode in modes() {
        let Some(mut target) = mode.start() else {
            continue;
        };
        let caller = target.thread_named("caller");

        if !mode.can_be_cut() {
            stop_regardless(target.pid(), caller, 60);
            assert_eq!(harm_so_far(&mut target), 0.0, "{}", mode.name);
            assert!(!cuts::was_cut(caller), "{} raised a false alarm", mode.name);
            continue;
        }

        until(&format!("{} is cut", mode.name), || {
            stop_regardless(target.pid(), caller, 60);
            cuts::was_cut(caller)
        });
        assert!(
            harm_so_far(&mut target) <= 1.0,
            "a cut of {} went unnoticed",
            mode.name
        );
        assert!(
            cuts::take_new()
                .iter()
                .any(|cut| cut.tid == caller && cut.call != "unknown"),
            "{}",
            mode.name
        );

        let process = Process::open(target.pid()).unwrap();
        assert_eq!(
            Backoff::new(caller, false).advise(&process, None),
            Advice::Refrain,
            "{}",
            mode.name
        );
    }
}

#[test]
fn a_stop_that_arrives_after_we_have_finished_is_repaired() {
    let mut target = start(fixture("harm/calls.c"), "zero");
    let pid = target.pid();
    let caller = target.thread_named("caller");

    for _ in 0..100 {
        let ask_and_leave = move |watchdog| {
            Stops::new(watchdog)
                .ask(&Process::open(pid).unwrap(), caller)
                .map(drop)
        };
        stop::trace(pid, ask_and_leave).unwrap().unwrap();
    }

    assert_eq!(harm_so_far(&mut target), 0.0);
}

#[test]
fn a_held_thread_is_not_handed_out_again() {
    let target = start(fixture("parked.c"), "8 1 0");
    let pid = target.pid();

    let work = move |watchdog| {
        let process = Process::open(pid).unwrap();
        let threads = threads_of(pid);
        let mut stops = Stops::new(watchdog);

        let mut held: Vec<_> = threads
            .iter()
            .filter_map(|&tid| stops.ask(&process, tid).unwrap())
            .collect();
        while held.len() < threads.len() {
            held.push(eventually("another thread has stopped", || stops.next()));
        }

        assert!(
            threads
                .iter()
                .all(|&tid| held.iter().any(|stopped| stopped.tid == tid))
        );
    };
    stop::trace(pid, work).unwrap();
}

#[test]
fn without_perf_events_at_most_one_call_is_cut_and_it_is_reported() {
    let mut unreported = Vec::new();

    for mode in modes() {
        for (program, options) in [(RTOP, PROFILE), (RSTACK, DUMPS)] {
            let Some(mut target) = mode.start() else {
                continue;
            };
            let output = without_perf(program, &format!("{target} {options}")).ok();
            let harm = harm_so_far(&mut target);
            let reported = reported_cuts(&output);

            let allowed = if mode.can_be_cut() { 1.0 } else { 0.0 };
            assert!(
                harm <= allowed,
                "{program} harmed {} {harm} times: {}",
                mode.name,
                target.finish().stderr
            );
            assert!(
                reported <= allowed,
                "{program} reported {reported} cuts of {}",
                mode.name
            );
            if reported < harm {
                unreported.push(format!("{} under {program}", mode.name));
            }
        }
    }

    assert!(
        unreported.is_empty(),
        "cuts are missing from cut_calls: {unreported:#?}"
    );
}

#[test]
fn by_default_no_call_is_harmed() {
    if !with_perf_samples() {
        return;
    }

    for mode in modes() {
        let Some(mut target) = mode.start() else {
            continue;
        };

        rtop(&format!("{target} {PROFILE}")).ok();
        assert_eq!(harm_so_far(&mut target), 0.0, "{} under rtop", mode.name);

        rstack(&format!("{target} {DUMPS}")).ok();
        assert_eq!(harm_so_far(&mut target), 0.0, "{} under rstack", mode.name);
    }
}

#[test]
fn dd_and_a_python_program_that_drains_a_terminal_are_unharmed() {
    let dd = "-r 1000 -- env LC_ALL=C dd if=/dev/urandom of=/dev/null bs=1M count=200";
    let python = format!(
        "-r 1000 -- {} {}",
        servers::PYTHON,
        source("harm/tcdrain.py").display()
    );

    for output in [rtop(dd).ok(), without_perf(RTOP, dd).ok()] {
        assert_has(&output.stderr, "200+0 records in");
    }
    for output in [rtop(&python).ok(), without_perf(RTOP, &python).ok()] {
        assert_has(&(output.stdout + &output.stderr), "drained\n");
    }
}

#[test]
fn large_writes_are_noticed_before_any_stop() {
    for name in ["sendfile_file", "copy_file_range", "pipe1m"] {
        let mut target = start(fixture("harm/calls.c"), name);
        let caller = target.thread_named("caller");
        let process = Process::open(target.pid()).unwrap();

        until("its counters give it away", || {
            Backoff::new(caller, false).advise(&process, None) == Advice::Refrain
        });
        without_perf(RTOP, &format!("{target} {PROFILE}")).ok();
        assert_eq!(harm_so_far(&mut target), 0.0, "{name}");
    }
}

#[test]
fn threads_with_normal_short_counts_keep_their_stacks() {
    for name in ["nonblocking", "short_read", "file_end"] {
        let target = start(fixture("harm/calls.c"), name);
        assert_eq!(
            looks_without_stack(target.pid(), target.thread_named("caller")),
            0,
            "{name}"
        );
    }

    let directory = scratch();
    let (redis, port) = servers::redis(directory.path());
    let _load = servers::redis_load(port, 20_000_000);
    assert_eq!(looks_without_stack(redis.pid(), redis.pid()), 0, "redis");
}

#[test]
fn a_thread_on_a_priority_inheriting_mutex_is_waiting_when_it_is_stopped() {
    let directory = scratch();
    let target = start(
        fixture("waits/waits.c"),
        &directory.path().join("lock").display().to_string(),
    )
    .settled(0);
    let stopped = dump(format!("--args {target}"));
    assert!(number(&named(&stopped["threads"], "inheriting")["stopped_us"]) > 0.0);

    settle(target.pid(), 0);
    let (_directory, core) = gcore(target.pid());
    let dumped = dump(format!("--core {}", core.display()));

    let tid = target.thread_named("inheriting");
    for process in [stopped, dumped] {
        let thread = list(&process["threads"])
            .iter()
            .find(|thread| thread["tid"] == tid)
            .unwrap();
        assert_eq!(thread["wait"]["kind"], "mutex", "{thread}");
    }
}
