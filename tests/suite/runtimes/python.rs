//! Python's frames, names, values and waits in dumps.

use super::*;
use crate::harness::runtimes::{is_possible, python, python_program};

/// The threads of `waits.py`, once each is in its last wait, and Python's own stacks of them.
fn waiting_threads() -> (Running, Value) {
    let mut target = python("waits.py", "");
    until("the threads wait", || {
        let threads = dump(&target)["threads"].take();
        let sleepers = list(&threads)
            .iter()
            .filter(|it| it["wait"]["kind"] == "sleep");
        let is_at_rest = |it: &Value| it["wait"].is_object() && it["wait"]["kind"] != "gil";
        sleepers.count() == 3 && list(&threads).iter().all(is_at_rest)
    });

    target.nudge();
    let own = serde_json::from_str(&target.line()).unwrap();
    (target.settled(0), own)
}

#[track_caller]
fn assert_same_stacks(process: &Value, own: &Value) {
    let own = own.as_object().unwrap();
    assert_eq!(own.len() + 1, list(&process["threads"]).len());
    for thread in &list(&process["threads"])[1..] {
        let expected = list(&own[&thread["tid"].to_string()]);
        assert_eq!(calls_in("python", thread), expected, "{}", thread["name"]);
        assert_eq!(thread["end"], "root", "{}", thread["name"]);
    }
}

#[test]
fn stacks_equal_the_interpreters_own_live_and_in_a_core() {
    let (target, own) = waiting_threads();
    let live = dump(&target);
    assert_same_stacks(&live, &own);
    assert_same_stacks(&dump(format!("--args --consistent {target}")), &own);

    let (_directory, core) = crate::cores::gcore(target.pid());
    let dead = dump(format!("--core {}", core.display()));
    assert_same_stacks(&dead, &own);
    for key in ["name", "wait"] {
        let values = |process: &Value| {
            Vec::from_iter(
                list(&process["threads"])[1..]
                    .iter()
                    .map(|it| it[key].clone()),
            )
        };
        assert_eq!(values(&dead), values(&live));
    }
}

#[test]
fn frames_stand_among_the_native_ones_as_inlined_calls() {
    let (target, _) = waiting_threads();
    let process = dump(&target);
    agree_with(by_eu_stack, target.pid());

    let thread = named(&process["threads"], "in_callbacks");
    let names = functions(thread);
    let position = |part: &str| names.iter().position(|name| name.contains(part)).unwrap();
    let outer = names
        .iter()
        .position(|&name| name == "in_callbacks")
        .unwrap();
    assert!(
        position("compare") < position("qsort") && position("qsort") < outer,
        "{names:?}"
    );

    let frames = list(&thread["frames"]);
    for (frame, next) in frames.iter().zip(&frames[1..]) {
        if frame["language"] == "python" {
            assert!(frame["inlined"] == true && frame["address"] == next["address"]);
        }
    }
    let text = rstack(&format!("{target}")).ok().stdout;
    assert!(
        text.contains("größe () at <🐍") && !text.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn threads_are_chosen_and_grouped_by_what_python_knows_of_them() {
    let (target, _) = waiting_threads();
    let chosen = dump(format!("--thread ^has_held$ {target}"));
    assert_eq!(list(&chosen["threads"]).len(), 1);
    assert_eq!(chosen["threads"][0]["name"], "has_held");
    assert!(chosen["threads"][0]["os_name"].is_string());

    // Several of them have the same machine frames.
    let grouped = dump(format!("--group {target}"));
    assert_eq!(
        list(&grouped["groups"]).len(),
        list(&grouped["threads"]).len()
    );
}

#[test]
fn each_wait_is_of_its_kind_and_has_its_holder() {
    let (target, _) = waiting_threads();
    let threads = dump(&target)["threads"].take();
    let (holder, nobody) = (&named(&threads, "holds")["tid"], &Value::Null);

    for (thread, kind, name, owner, likely_owner) in [
        ("lock", "mutex", Some("ledger_lock"), nobody, holder),
        ("attribute", "mutex", Some("Account.lock"), nobody, holder),
        ("rlock", "mutex", Some("index_lock"), holder, nobody),
        ("taken_bare", "mutex", Some("audit_lock"), nobody, nobody),
        ("join", "join", None, holder, nobody),
        ("in_generator", "condvar", Some("never"), nobody, nobody),
        ("queue", "channel", Some("orders"), nobody, nobody),
        (
            "simple_queue",
            "channel",
            Some("_queue.SimpleQueue"),
            nobody,
            nobody,
        ),
        ("semaphore", "semaphore", Some("Semaphore"), nobody, nobody),
        ("barrier", "barrier", Some("Barrier"), nobody, nobody),
        ("future", "future", Some("Future"), nobody, nobody),
    ] {
        let wait = &named(&threads, thread)["wait"];
        let found = ["kind", "name", "owner", "likely_owner"].map(|key| &wait[key]);
        assert_eq!(
            found,
            [&json!(kind), &json!(name), owner, likely_owner],
            "{thread}"
        );
    }
}

#[test]
fn arguments_and_locals_show_simple_values() {
    let (target, _) = waiting_threads();
    let process = dump(format!("--args --locals --thread with_values {target}"));
    let frames = list(&process["threads"][0]["frames"]);
    let frame = frames.iter().find(|it| it["function"] == "show").unwrap();

    for (part, name, value) in [
        ("args", "count", "42"),
        ("args", "ratio", "0.5"),
        ("args", "text", r"'it\'s ü\n'"),
        ("args", "rest", "(7,)"),
        ("args", "flag", "True"),
        ("locals", "nothing", "None"),
        ("locals", "large", "-1180591620717411303424"),
        ("locals", "raw", r"b'a\x00\xff'"),
        (
            "locals",
            "table",
            "{'key': [1, <tuple of 1>], 3: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ... 40 more]}",
        ),
    ] {
        assert_eq!(named(&frame[part], name)["value"], value);
    }
    let owner = named(&frame["locals"], "owner")["value"].as_str().unwrap();
    assert!(owner.starts_with("<Account at 0x"), "{owner}");
}

#[test]
fn deadlocks_are_proved_for_rlocks_and_likely_for_locks() {
    let target = python("waits.py", "deadlocks");
    let process = eventually("both cycles have closed", || {
        Some(dump(&target)).filter(|it| findings(it, "deadlock").len() == 2)
    });
    let tids = |names: [&str; 2]| json!([names.map(|it| &named(&process["threads"], it)["tid"])]);
    assert_eq!(process["deadlocks"], tids(["index", "cache"]));
    assert_eq!(process["likely_deadlocks"], tids(["post", "audit"]));
    rstack(&format!("--check {target}")).exits(3);

    let saved = Saved::of(format!("{target} -d 2"));
    for thread in ["post", "audit", "index", "cache"] {
        assert_has(
            &saved.first_lines(),
            &format!("\"{thread}\" in take_both at waits.py:"),
        );
    }
    assert_eq!(findings(&saved.summary(), "deadlock").len(), 2);
}

#[test]
fn the_gil_is_one_lock_with_its_holder() {
    let target = python("busy.py", "gil");
    let waits_for_gil = |thread: &&Value| thread["wait"]["kind"] == "gil";
    if python_program().contains("t/bin/") {
        let threads = dump(&target)["threads"].take();
        return assert_eq!(list(&threads).iter().find(waits_for_gil), None);
    }

    eventually("all wait for the thread that computes", || {
        let process = dump(&target);
        let hog = &named(&process["threads"], "hog")["tid"];
        let waiters = list(&process["threads"]).iter().filter(waits_for_gil);
        let behind_hog = waiters.filter(|it| it["wait"]["owner"] == *hog);
        (behind_hog.count() == 3)
            .then(|| finding(&process, "lock", "for the GIL, held by LWP").clone())
    });

    let profile = summary(format!("{target} -d 2"));
    assert_eq!(profile["locks"][0]["kind"], "gil");
    assert_eq!(
        list(&profile["locks"])
            .iter()
            .filter(|it| it["kind"] == "gil")
            .count(),
        1
    );
    assert!(functions(finding(&profile, "lock", "the GIL, held in")).contains(&"hog"));
}

/// A holder is in this state for a moment whenever the GIL changes hands. The fixture stays in it.
#[test]
fn the_holder_of_the_gil_is_not_counted_among_its_waiters() {
    let is_older = "import sys; print(sys.version_info < (3, 13))";
    let answer = run(command(python_program()).args(["-c", is_older])).ok();
    if !possible(answer.stdout.trim() == "True", "a Python before 3.13") {
        return;
    }
    let mut target = python("retaken_gil.py", "");
    target.nudge();

    let process = eventually("all wait for the main thread", || {
        let process = dump(&target);
        let mut waits = list(&process["threads"]).iter().map(|it| &it["wait"]);
        let is_stuck = waits.all(|it| it["kind"] == "gil" && it["owner"] == target.pid());
        is_stuck.then_some(process)
    });
    finding(&process, "lock", "3 threads wait for the GIL, held by LWP");
    finding(&process, "lock", "which is taking or releasing it");
}

/// Checks a hundred dumps of the scene `shares`, and returns how many have found its thread running.
fn check_stacks_of_shares(target: &Running, capture: &str) -> usize {
    let arguments = format!("-j --thread shares --repeat 100 --interval 1ms --capture {capture}");
    let output = rstack(&format!("{arguments} {target}")).ok();

    let (mut running, mut doubtful) = (0, Vec::new());
    for line in output.stdout.lines() {
        let dump: Value = serde_json::from_str(line).unwrap();
        let thread = &dump["processes"][0]["threads"][0];
        let calls = calls_in("python", thread);
        let names = Vec::from_iter(calls.iter().map(|call| call[0].as_str().unwrap()));

        running += usize::from(thread["state"] == "R");
        if !names.contains(&"shares") || !is_possible(&names) {
            doubtful.push(thread.clone());
        }
    }
    assert!(doubtful.len() <= 2, "{running} ran: {doubtful:?}");
    running
}

/// The thread naps between its rounds. How many dumps find it running depends on the interpreter's
/// speed, and on whether the two share a CPU, so they go on until enough have.
#[test]
fn a_running_thread_gets_a_stack_that_it_can_have_had() {
    let target = python("busy.py", "shares");
    for capture in CAPTURES {
        let mut running = 0;
        until("dumps find the thread running", || {
            running += check_stacks_of_shares(&target, capture);
            running > 10
        });
    }
}

#[test]
fn an_unknown_version_gets_its_native_frames_and_one_line() {
    let program = fixture_with("runtimes/future_python.c", "-rdynamic");
    let target = start(program, "").settled(0);
    let output = rstack(&format!("--args {target}")).ok();

    assert_has(&output.stdout, " in main (");
    assert_eq!(output.stderr.lines().count(), 1, "{}", output.stderr);
    assert_has(
        &output.stderr,
        "cannot read this Python (3.99), so stacks have only its native frames",
    );
}
