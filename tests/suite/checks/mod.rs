//! `--heap-check` on stray writes, `--perturb` and `--lock-check`.

mod orders;
mod strays;
mod unharmed;

use crate::harness::*;
use serde_json::Value;

/// Has a fixture play its scene, and returns what it has printed before "ready".
#[track_caller]
fn play(target: &mut Running) -> String {
    target.nudge();
    let mut printed = String::new();
    while !printed.ends_with("ready\n") {
        let line = target.line();
        assert!(!line.is_empty(), "the fixture has ended");
        printed += &line;
    }
    printed.replace("ready\n", "")
}

/// The summary of a run in which the target plays its scene once.
#[track_caller]
fn checked(target: &mut Running, flags: &str) -> Value {
    let tool = heap::hook(target, &format!("{flags} --export json=-"));
    play(target);
    heap::end(tool).json()
}

/// The line of the innermost call that is in a fixture.
fn line_in(file: &str, call: &Value) -> Option<u64> {
    let mut frames = call["frames"].as_array()?.iter();
    frames.find(|it| it["file"].as_str().is_some_and(|path| path.ends_with(file)))?["line"].as_u64()
}

/// The same for each stack of a sanitizer's report, which plays the scene once.
fn lines_by_sanitizer(file: &str, kind: &str, scene: &str) -> (String, Vec<u64>) {
    let mut target = spawn(sanitized(file, kind).arg(scene)).ready();
    target.nudge();
    let report = target.finish().stderr;

    let line_of = |stack: &str| {
        let (_, rest) = stack.split_once(&format!("{file}:"))?;
        rest.split(|it: char| !it.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    let lines = report.split("#0 ").skip(1).filter_map(line_of).collect();
    (report, lines)
}
