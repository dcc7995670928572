//! `rtop --heap`.

mod built_in;
mod checks;
mod counts;
mod forgeries;
mod harm;
mod leaks;
mod memory;
mod occasions;
mod refusals;
mod sandboxes;
mod systems;

use crate::harness::*;
use serde_json::Value;

/// The summary of a run in which `act` is all that the target does.
#[track_caller]
fn tracked(target: &mut Running, flags: &str, act: impl FnOnce(&mut Running)) -> Value {
    let tool = heap::track(target, &format!("--export json=- {flags}"));
    act(target);
    heap::end(tool).json()
}

/// An rtop that is refused `pidfd_getfd`. Since it is under a filter itself, it can read none.
fn without_pidfd(arguments: &str) -> Output {
    run(command(fixture("heap/no_pidfd.c"))
        .arg(RTOP)
        .args(arguments.split_whitespace()))
}

/// Has a fixture play its scene.
fn play(target: &mut Running) {
    target.nudge();
    assert_eq!(target.line(), "ready\n");
}

/// Plays a scene of `scenes.c` under tracking.
#[track_caller]
fn scene(name: &str, flags: &str) -> Value {
    tracked(&mut start(fixture("heap/scenes.c"), name), flags, play)
}

/// The sum of a field over the entries whose stacks have this function.
fn under(entries: &Value, function: &str, field: &str) -> f64 {
    list(entries)
        .iter()
        .filter(|entry| functions(entry).contains(&function))
        .map(|entry| number(&entry[field]))
        .sum()
}
