//! Python's frames in profiles and their exports.

use super::python::is_possible;
use super::*;
use crate::harness::runtimes::python;

/// In the order in which `busy.py` reports their times.
const FUNCTIONS: [&str; 4] = ["calls", "generates", "compresses", "digests"];

/// The benchmark holds a long run to 3 points. Here the error of a few samples is allowed on top.
#[test]
fn shares_agree_with_the_programs_own_clock_and_few_samples_are_torn() {
    for capture in CAPTURES {
        let mut target = python("busy.py", "shares");
        let before = target.ask_all();
        let saved = Saved::of(format!("{target} -d 6 -r 400 --capture {capture}"));
        let own = Vec::from_iter(
            target
                .ask_all()
                .iter()
                .zip(before)
                .map(|(now, then)| now - then),
        );

        let stacks = folded(format!("{} --metric cpu", saved.opened()));
        let samples = stacks.total() / 1e6 * number(&saved.summary()["achieved_hz"]);
        let in_functions: f64 = FUNCTIONS.iter().map(|name| stacks.under(name)).sum();
        for (name, time) in FUNCTIONS.iter().zip(&own) {
            let expected = time / own.iter().sum::<f64>();
            let deviation = (expected * (1.0 - expected) / samples).sqrt();
            let found = stacks.under(name) / in_functions;
            assert_near(
                name,
                100.0 * found,
                100.0 * expected,
                3.0 + 300.0 * deviation,
            );
        }

        let share_of = |test: &dyn Fn(&[&str]) -> bool| {
            let passes =
                |stack: &[String]| test(&Vec::from_iter(stack.iter().rev().map(String::as_str)));
            let passing = stacks.0.iter().filter(|(stack, _)| passes(stack));
            100.0 * passing.map(|(_, time)| time).sum::<f64>() / stacks.total()
        };
        let is_torn = |stack: &[&str]| {
            let of_python = |name: &&str| !name.contains(['_', '+']);
            let is_misplaced = stack.contains(&"deflate") && !stack.contains(&"compresses");
            is_misplaced
                || stack.contains(&"[stack cut: torn]")
                || !is_possible(&Vec::from_iter(stack.iter().copied().filter(of_python)))
        };
        assert!(share_of(&is_torn) < 1.0 + 200.0 / samples, "{stacks:?}");
        assert!(stacks.percent("deflate", "compresses") > 70.0, "{stacks:?}");
    }
}

#[test]
fn a_lock_is_blamed_on_the_with_block_that_holds_it() {
    let target = python("busy.py", "convoy");
    let saved = Saved::of(format!("{target} -d 3"));
    assert_has(
        &saved.first_lines(),
        "wait for ledger_lock, likely held in write_ledger at busy.py:",
    );
    named(&saved.summary()["threads"], "write_ledger");
}

#[test]
fn every_export_has_the_frames() {
    let target = python("busy.py", "gil");
    let saved = Saved::of(format!("{target} -d 1"));
    for format in [
        "text",
        "json",
        "folded",
        "flamegraph",
        "callgrind",
        "firefox",
        "speedscope",
        "dot",
    ] {
        let output = rtop(&format!(
            "{} --metric cpu --export {format}=-",
            saved.opened()
        ))
        .ok();
        assert_has(&output.stdout, "generates");
    }

    let file = saved.0.path().join("profile.pb.gz");
    rtop(&format!(
        "{} --export pprof={}",
        saved.opened(),
        file.display()
    ))
    .ok();
    let listing = shell(
        saved.0.path(),
        "go tool pprof -lines -top -cum profile.pb.gz 2>&1",
    );
    assert_has(
        &listing,
        &format!("generates {}:", source("runtimes/busy.py").display()),
    );

    let profile = saved.summary();
    let frames = list(&finding(&profile, "lock", "the GIL")["frames"]);
    assert!(
        frames
            .iter()
            .any(|it| it["function"] == "hog" && it["language"] == "python")
    );
}

#[test]
fn a_program_that_rtop_starts_has_its_frames_and_names() {
    let script = source("runtimes/busy.py");
    let command = format!("{} {} gil", runtimes::python_program(), script.display());
    let mut rtop = start_rtop(&format!(
        "--export json=/dev/stderr --metric cpu -- {command}"
    ));
    assert_eq!(rtop.line(), "ready\n");
    rtop.await_ticks(100);
    rtop.close_input();

    let errors = rtop.finish().stderr;
    let json = errors.lines().find(|line| line.starts_with('{')).unwrap();
    let profile: Value = serde_json::from_str(json).unwrap();
    named(&profile["threads"], "hog");
    named(&profile["functions"], "generates");
}
