//! asyncio's tasks.

use super::*;
use crate::harness::runtimes::python;

#[test]
fn chains_of_awaits_equal_asyncios_own_live_and_in_a_core() {
    let mut target = python("tasks.py", "");
    target.nudge();
    let own: Value = serde_json::from_str(&target.line()).unwrap();
    let process = tasks_at_rest(&target, 10);

    assert_eq!(
        list(&process["tasks"]).len(),
        own.as_object().unwrap().len()
    );
    for task in list(&process["tasks"]) {
        let expected = list(&own[task["name"].as_str().unwrap()]);
        let mut found = calls_in("python", task);

        // Python's own attributes do not lead into an async generator, where we go on for two calls.
        if task["name"] == "queue" {
            assert!(found[0][0].as_str().unwrap().ends_with("get"), "{found:?}");
            found.drain(..2);
        }
        assert_eq!(found, expected);
        assert_eq!(
            (&task["runtime"], &task["end"]),
            (&json!("asyncio"), &json!("root"))
        );
    }
    assert_core_has_same_tasks(&target, &process);
}

#[test]
fn each_task_has_what_it_awaits() {
    let target = python("tasks.py", "");
    let tasks = tasks_at_rest(&target, 10)["tasks"].take();
    for (name, kind) in [
        ("timer", "sleep"),
        ("lock", "mutex"),
        ("queue", "channel"),
        ("event", "condvar"),
        ("semaphore", "semaphore"),
        ("socket", "read"),
        ("task", "task"),
        ("future", "future"),
    ] {
        assert_eq!(named(&tasks, name)["wait"]["kind"], kind, "{name}");
    }
    assert_eq!(named(&tasks, "lock")["wait"]["name"], "Pool.lock");
    assert_eq!(
        named(&tasks, "task")["wait"]["task"],
        named(&tasks, "timer")["id"]
    );
}

#[test]
fn a_task_that_blocks_the_loop_is_a_finding() {
    let target = python("tasks.py", "block");
    let place = place("load_config", "runtimes/tasks.py", "the block");
    let process = eventually("a dump catches it", || {
        let process = dump(format!("--tasks {target}"));
        let is_caught = functions(named(&process["tasks"], "block")).contains(&"load_config");
        is_caught.then_some(process)
    });
    assert_eq!(named(&process["tasks"], "block")["tid"], target.pid());
    finding(&process, "stall", &place);

    let first = Saved::of(format!("{target} -d 3")).first_lines();
    assert_has(&first, "within an async task");
    assert_has(&first, &place);
}

#[test]
fn tasks_that_pile_up_are_a_finding_of_both_programs() {
    let target = python("tasks.py", "leak");
    let output = rstack(&format!(
        "--tasks --group --repeat 2 --interval 500ms {target}"
    ))
    .ok();
    assert_has(&output.stdout, "  GROWING ");
    assert_has(&output.stdout, "tasks in wait_for at tasks.py:");
    finding(
        &summary(format!("{target} -d 6")),
        "growing",
        "in wait_for at tasks.py:",
    );
}

#[test]
fn tasks_that_come_and_go_get_no_wrong_name_or_wait() {
    let target = python("tasks.py", "churn");
    for _ in 0..60 {
        let process = dump(format!("--tasks {target}"));
        assert_eq!(named(&process["tasks"], "lock")["wait"]["kind"], "mutex");

        for task in list(&process["tasks"]) {
            let name = task["name"].as_str().unwrap_or_default();
            assert!(!name.starts_with("nothing"), "{task}");
            if name.starts_with("churned") && task["state"] == "waiting" {
                assert_eq!(task["wait"]["kind"], "condvar", "{task}");
            }
        }
    }
}
