//! tokio's tasks.

use super::*;
use crate::harness::runtimes::{TOKIOS, tokio, tokio_program};

const SOURCE: &str = "runtimes/tasks.rs";
const TASKS: usize = 12;

/// The task whose outermost call is this one.
#[track_caller]
fn task_of<'a>(process: &'a Value, function: &str) -> &'a Value {
    let name = format!("tasks::{function}");
    let mut tasks = list(&process["tasks"]).iter();
    let found = tasks.find(|task| functions(task).last() == Some(&&*name));
    found.unwrap_or_else(|| panic!("no {name} in {}", process["tasks"]))
}

fn at_rest(target: &Running) -> Value {
    eventually("the first timer is over", || {
        let process = tasks_at_rest(target, TASKS);
        (functions(task_of(&process, "on_timer")).len() == 2).then_some(process)
    })
}

#[track_caller]
fn assert_scene(process: &Value) {
    assert_eq!(list(&process["tasks"]).len(), TASKS);
    assert_eq!(process["findings"], json!([]));
    for (function, kind) in [
        ("on_timer", "sleep"),
        ("on_reply", "channel"),
        ("on_queue", "channel"),
        ("on_lock", "mutex"),
        ("on_notice", "condvar"),
        ("on_socket", "read"),
        ("on_listener", "accept"),
        ("on_task", "task"),
        ("on_either", "select"),
        ("through_wrappers", "channel"),
        ("on_unknown", "future"),
        ("large", "sleep"),
    ] {
        assert_eq!(
            task_of(process, function)["wait"]["kind"],
            kind,
            "{function}"
        );
    }

    let call =
        |function: &str, comment| json!([function, source(SOURCE), line_of(SOURCE, comment)]);
    let calls = |function| calls_in("rust", task_of(process, function));
    assert_eq!(
        calls("on_timer"),
        [
            call("tasks::nap", "the timer"),
            call("tasks::on_timer", "the call")
        ]
    );
    assert_eq!(
        calls("through_wrappers")[0],
        call("tasks::on_reply", "the reply")
    );
    assert_eq!(
        calls("on_lock").last(),
        Some(&call("tasks::on_lock", "the lock"))
    );
    assert!(functions(task_of(process, "on_lock")).contains(&"tokio::sync::mutex::Mutex::lock"));

    let wait = |function| &task_of(process, function)["wait"];
    assert_eq!(wait("on_task")["task"], task_of(process, "on_timer")["id"]);
    assert_eq!(
        wait("on_either")["name"],
        "channel in tasks::on_reply and sleep"
    );
    assert_has(
        wait("on_unknown")["reason"].as_str().unwrap(),
        "core::future::pending::Pending",
    );
}

#[test]
fn tasks_have_their_awaits_in_both_releases_and_schedulers_and_in_a_core() {
    for version in TOKIOS {
        for scheduler in ["current", "multi"] {
            let target = tokio(version, scheduler);
            let process = at_rest(&target);
            assert_scene(&process);
            if scheduler == "multi" {
                assert_core_has_same_tasks(&target, &process);
            }
        }
    }
}

#[test]
fn a_task_that_blocks_its_thread_has_that_threads_stack_and_is_a_finding() {
    for scheduler in ["current", "multi"] {
        let target = tokio(TOKIOS[0], &format!("{scheduler} block"));
        let process = eventually("it blocks", || {
            let process = dump(format!("--tasks {target}"));
            let is_blocked =
                |task: &Value| functions(task).iter().any(|it| it.contains("nanosleep"));
            list(&process["tasks"])
                .iter()
                .any(is_blocked)
                .then_some(process)
        });

        let task = list(&process["tasks"])
            .iter()
            .find(|it| it["state"] == "running")
            .unwrap();
        let place = format!("at tasks.rs:{}", line_of(SOURCE, "the block"));
        assert_eq!(finding(&process, "stall", &place)["tid"], task["tid"]);
    }
}

#[test]
fn tasks_that_stay_are_found_among_those_that_come_and_go() {
    let target = tokio(TOKIOS[0], "multi churn");
    let output = rstack(&format!("-j --tasks --repeat 40 --interval 1ms {target}")).ok();

    let mut complete = 0;
    for line in output.stdout.lines() {
        let process = &serde_json::from_str::<Value>(line).unwrap()["processes"][0];
        let tasks = list(&process["tasks"]).iter();
        let is_of_scene = |name: &&str| name.starts_with("tasks::") && !name.contains("churn");
        let lasting = tasks
            .filter(|task| functions(task).last().is_some_and(is_of_scene))
            .count();

        complete += usize::from(lasting == TASKS);
        if lasting != TASKS {
            finding(process, "unknown", "could not list");
        }
    }
    assert!(complete >= 20, "only {complete} were complete");
}

#[test]
fn without_types_or_without_symbols_the_tasks_are_said_to_be_unknown() {
    let stripped = built_by(&format!(
        "strip -o fixture {}",
        tokio_program(TOKIOS[0]).display()
    ));
    for program in [example("tokio_tasks"), stripped] {
        let target = spawn(servers::attachable(program).arg("multi")).ready();
        let process = dump(format!("--tasks {target}"));
        assert_eq!(process["tasks"], json!([]));
        finding(
            &process,
            "unknown",
            "could not list tokio's tasks, since the program has no debug information",
        );
    }
}

#[test]
fn a_layout_that_is_not_known_is_said() {
    let renamed = built_by(&format!(
        "sed 's/\\x00lists\\x00/\\x00rolls\\x00/' {} >fixture && chmod +x fixture",
        tokio_program(TOKIOS[0]).display()
    ));
    let target = spawn(servers::attachable(renamed).arg("multi")).ready();
    let process = dump(format!("--tasks {target}"));
    assert_eq!(process["tasks"], json!([]));
    finding(
        &process,
        "unknown",
        "this release of tokio has no `shared.owned.lists`",
    );
}

#[test]
fn a_profile_lists_them() {
    let target = tokio(TOKIOS[0], "multi");
    at_rest(&target);
    // Each run reads the debug information anew, so on a slow machine only a longer one gets further.
    let mut seconds = 1;
    let profile = eventually("a run lasts until the first listing", || {
        seconds *= 2;
        Some(summary(format!("{target} -d {seconds}"))).filter(|it| !list(&it["tasks"]).is_empty())
    });
    assert_eq!(list(&profile["tasks"]).len(), TASKS);
    assert_eq!(task_of(&profile, "on_reply")["state"], "channel");
}
