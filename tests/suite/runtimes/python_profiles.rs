//! Python's frames in profiles and their exports.

use super::*;
use crate::harness::runtimes::{Share, Shares, python};

/// The benchmark holds a long run to 3 points. Here the error of a few samples is allowed on top.
#[test]
fn shares_agree_with_the_programs_own_clock_and_few_samples_are_torn() {
    for capture in CAPTURES {
        let shares = Shares::measure(&format!("-d 8 -r 400 --capture {capture}"));
        for Share {
            name,
            found,
            expected,
        } in shares.functions
        {
            let deviation = (expected * (100.0 - expected) / shares.samples).sqrt();
            assert_near(name, found, expected, 3.0 + 4.0 * deviation);
        }
        assert!(
            shares.torn < 1.0 + 300.0 / shares.samples,
            "{}% are torn",
            shares.torn
        );
        assert!(
            shares.in_library > 70.0,
            "{}% have zlib's frames",
            shares.in_library
        );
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

    let brief = folded(format!("{} --metric cpu --brief", saved.opened()));
    let is_direct = |stack: &[String]| stack.windows(2).any(|pair| pair == ["hog", "generates"]);
    assert!(
        brief
            .0
            .iter()
            .all(|(stack, _)| !stack.contains(&"generates".into()) || is_direct(stack))
    );
    assert!(
        brief.under("generates.<locals>.<genexpr>") > 0.0
            && brief.under("_PyEval_EvalFrameDefault") == 0.0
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
