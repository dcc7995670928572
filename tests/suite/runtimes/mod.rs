//! What runtimes know beyond the native stack: Python's frames, and the tasks of Go, asyncio and tokio.
//!
//! `scripts/test-platforms` runs `python` and `asyncio` with each version of Python, and `go` with each
//! of Go.

mod asyncio;
mod damage;
mod go;
mod python;
mod python_profiles;
mod tokio;

use crate::harness::answers::*;
use crate::harness::*;
use serde_json::{Value, json};

/// Of the frames in a language: `[function, file, line]`, innermost first.
fn calls_in(language: &str, owner: &Value) -> Vec<Value> {
    let frames = list(&owner["frames"]).iter();
    let own = frames.filter(|frame| frame["language"] == language);
    own.map(|it| json!([it["function"], it["file"], it["line"]]))
        .collect()
}

/// The one task that has a call of this function.
#[track_caller]
fn task_in<'a>(process: &'a Value, function: &str) -> &'a Value {
    let tasks = list(&process["tasks"]).iter();
    let found = Vec::from_iter(tasks.filter(|task| functions(task).contains(&function)));
    assert_eq!(found.len(), 1, "tasks in {function}: {}", process["tasks"]);
    found[0]
}

/// A dump with its tasks, once so many of them wait.
fn tasks_at_rest(target: &Running, count: usize) -> Value {
    eventually("the tasks wait", || {
        let process = dump(format!("--tasks {target}"));
        let tasks = list(&process["tasks"]);
        let is_at_rest = |task: &Value| task["state"] == "waiting" || task["state"] == "syscall";
        (tasks.len() >= count && tasks.iter().all(is_at_rest)).then_some(process)
    })
}

/// A core of the target has the same tasks as this dump of it.
#[track_caller]
fn assert_core_has_same_tasks(target: &Running, live: &Value) {
    let (_directory, core) = crate::cores::gcore(target.pid());
    let dead = dump(format!("--tasks --core {}", core.display()));

    let own = |process: &Value| {
        let tasks = list(&process["tasks"]).iter();
        Vec::from_iter(tasks.filter(|task| task["system"] == false).cloned())
    };
    assert_eq!(own(&dead), own(live));
}

#[test]
fn a_process_without_tasks_says_so_and_shows_its_threads() {
    let target = start(fixture("parked.c"), "2 1 0").settled(0);
    let output = rstack(&format!("--tasks {target}")).ok();
    assert_has(&output.stdout, "Thread 1 (LWP ");
    assert_has(
        &output.stderr,
        "has no goroutines, and no tasks of asyncio or tokio",
    );

    let process = dump(format!("--tasks {target}"));
    assert_eq!(process["tasks"], json!([]));
    let frames = list(&process["threads"][0]["frames"]);
    assert!(frames.iter().any(|frame| frame["language"] == "c"));
}
