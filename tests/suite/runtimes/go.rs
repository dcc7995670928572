//! Goroutines.

use super::*;
use crate::harness::runtimes::{go, go_program};
use std::collections::BTreeMap;

const SOURCE: &str = "runtimes/go/scenes.go";
const STRIPPED: &str = "-ldflags='-s -w'";

/// One entry of what `runtime.Stack` writes.
#[derive(Debug, PartialEq)]
struct Traceback {
    state: String,
    /// Each is "file:line", innermost first. The last is that of the `go` statement.
    places: Vec<String>,
}

/// By their ids, without the main goroutine, which writes them.
fn own_tracebacks(target: &mut Running) -> BTreeMap<u64, Traceback> {
    target.nudge();
    let lines = std::iter::repeat_with(|| target.line()).take_while(|line| line != "end\n");
    let text = String::from_iter(lines);

    let parse = |entry: &str| {
        let (id, rest) = entry.strip_prefix("goroutine ")?.split_once(" [")?;
        let places = entry
            .lines()
            .filter(|line| line.trim_start().starts_with('/'));
        let traceback = Traceback {
            state: rest.split([']', ',']).next()?.into(),
            places: places
                .filter_map(|it| it.split_whitespace().next())
                .map(String::from)
                .collect(),
        };
        Some((id.parse().ok()?, traceback)).filter(|(id, _)| *id != 1)
    };
    text.split("\n\n").filter_map(parse).collect()
}

/// Go leaves out the unexported functions of its runtime, and the wrappers that its compiler makes.
fn traceback_of(task: &Value) -> Traceback {
    let is_shown = |frame: &&Value| {
        let name = frame["function"].as_str().unwrap();
        let is_hidden = name
            .strip_prefix("runtime.")
            .is_some_and(|it| !it.starts_with(char::is_uppercase));
        !is_hidden && !name.starts_with("main.waits.")
    };
    let frames = list(&task["frames"])
        .iter()
        .filter(is_shown)
        .chain([&task["created_by"]]);
    let state = task["wait"]["reason"].as_str().or(task["state"].as_str());
    Traceback {
        state: state.unwrap().into(),
        places: frames
            .map(|it| format!("{}:{}", it["file"].as_str().unwrap(), it["line"]))
            .collect(),
    }
}

#[test]
fn stacks_equal_the_runtimes_own_stripped_or_not() {
    for flags in ["", STRIPPED, "-buildmode=pie -ldflags='-s -w'"] {
        let mut target = go(flags, "waits");
        let process = eventually("the reader waits too", || {
            Some(tasks_at_rest(&target, 13))
                .filter(|it| task_in(it, "main.read")["wait"]["kind"] == "rwlock")
        });

        let own = list(&process["tasks"])
            .iter()
            .filter(|it| it["system"] == false && it["id"] != 1);
        let found =
            BTreeMap::from_iter(own.map(|it| (it["id"].as_u64().unwrap(), traceback_of(it))));
        assert_eq!(found.len(), 12);
        assert_eq!(found, own_tracebacks(&mut target), "{flags}");
    }
}

#[test]
fn each_has_its_channel_or_lock_live_and_in_a_core() {
    let target = go("", "waits");
    let process = eventually("the reader waits too", || {
        Some(tasks_at_rest(&target, 13))
            .filter(|it| task_in(it, "main.read")["wait"]["kind"] == "rwlock")
    });
    let wait = |function: &str| &task_in(&process, &format!("main.{function}"))["wait"];

    for (function, kind, name) in [
        ("receive", "channel", None),
        ("send", "channel", None),
        ("lock", "mutex", Some("main.ledger")),
        ("write", "rwlock", Some("main.table")),
        ("read", "rwlock", Some("main.table")),
        ("join", "wait-group", Some("main.workers")),
        ("await", "condvar", None),
        ("accept", "accept", None),
        ("dive", "sleep", None),
    ] {
        assert_eq!(
            [&wait(function)["kind"], &wait(function)["name"]],
            [&json!(kind), &json!(name)],
            "{function}"
        );
    }
    let orders = wait("receive")["address"].as_str().unwrap();
    assert_ne!(wait("send")["address"].as_str().unwrap(), orders);
    assert_has(wait("choose")["description"].as_str().unwrap(), orders);

    let caller = task_in(&process, "main.call");
    assert!(threads_of(target.pid()).contains(&(number(&caller["tid"]) as i32)));
    assert_eq!(caller["created_by"]["line"], line_of(SOURCE, "the start"));
    assert_core_has_same_tasks(&target, &process);
}

#[test]
fn a_plain_dump_counts_them_and_tells_of_their_locks() {
    let target = go("", "deadlock");
    let listed = eventually("both wait", || {
        Some(dump(format!("--tasks {target}"))).filter(|it| !findings(it, "lock").is_empty())
    });
    let plain = dump(&target);
    assert_eq!(plain["goroutines"], list(&listed["tasks"]).len());
    assert!(plain["tasks"].is_null());
    let count = format!(
        "The process has {} goroutines; --tasks lists them",
        plain["goroutines"]
    );
    let checked = rstack(&format!("--check {target}")).ok();
    assert_has(&checked.stdout, &count);
    assert_has(&checked.stderr, "--check cannot rule a deadlock out");

    let place = place("main.takeBoth", SOURCE, "the second lock");
    for profile in [plain, summary(format!("{target} -d 1"))] {
        for lock in ["main.ledger", "main.audit"] {
            finding(&profile, "lock", &format!("for {lock} in {place}"));
        }
        finding(
            &profile,
            "unknown",
            "whether the goroutines that wait for locks are deadlocked",
        );
    }
}

/// Of nine goroutines, one holds the lock at any time.
#[test]
fn a_profile_has_the_time_that_they_wait_for_a_lock() {
    let target = go(STRIPPED, "convoy");
    let saved = Saved::of(format!("{target} -d 4"));
    let place = place("main.hold", SOURCE, "the convoy");
    assert_has(&saved.first_lines(), "goroutines wait for mutex 0x");
    assert_has(&saved.first_lines(), &place);

    let waited = folded(format!("{} --metric lock-wait", saved.opened())).under("main.hold");
    assert_near("the waiters", waited / 4e6, 8.0, 2.0);
}

#[test]
fn a_leak_is_one_entry_that_grows() {
    let target = go(STRIPPED, "leak");
    let (waits, starts) = (
        place("main.forgotten", SOURCE, "the leak"),
        place("main.leak", SOURCE, "the spawn"),
    );
    let text = rstack(&format!(
        "--tasks --group --repeat 2 --interval 500ms {target}"
    ))
    .ok()
    .stdout;

    let first = text.lines().nth(2).unwrap();
    assert!(
        first.contains(" goroutines (") && first.contains("different ones) [chan receive]"),
        "{text}"
    );
    let verdict = text.split_once("Over 2 dumps").unwrap().1;
    assert_has(
        verdict,
        &format!("goroutines in {waits}, created by {starts}"),
    );

    let profile = summary(format!("{target} -d 5"));
    finding(&profile, "growing", &format!("in {waits}"));
    assert!(number(&profile["tasks"][0]["growth_per_s"]) > 0.0);
    assert_eq!(profile["tasks"][0]["created_by"]["function"], "main.leak");
}

#[test]
fn fifty_thousand_are_all_listed_and_no_thread_is_stopped() {
    let target = go(STRIPPED, "many 50000");
    let process = eventually("they have all started", || {
        Some(dump(format!("--tasks --group -n 1 {target}")))
            .filter(|it| it["task_groups"][0]["count"] == 50_000)
    });
    assert_eq!(dump(&target)["goroutines"], list(&process["tasks"]).len());

    let unstopped = dump(format!("--tasks --group --no-stop -n 1 {target}"));
    assert_eq!(unstopped["task_groups"][0]["count"], 50_000);
    assert!(
        list(&unstopped["threads"])
            .iter()
            .all(|it| it["stopped_us"] == 0)
    );
}

#[test]
fn a_report_of_their_memory_leads_to_them() {
    let target = go(STRIPPED, "many 20000");
    assert_has(
        &rstack(&format!("--memory {target}")).ok().stdout,
        "`rstack --tasks --group` shows whether goroutines pile up",
    );
}

#[test]
fn stacks_that_change_as_they_are_read_are_right_or_marked() {
    let target = go("", "churn");
    let output = rstack(&format!("-j --tasks --repeat 60 --interval 1ms {target}")).ok();

    let (mut all, mut whole) = (0, 0);
    for line in output.stdout.lines() {
        let dump: Value = serde_json::from_str(line).unwrap();
        for task in list(&dump["processes"][0]["tasks"]) {
            let mut names = functions(task);
            all += 1;
            whole += usize::from(task["end"] == "root");

            names.dedup();
            if let Some(index) = names
                .iter()
                .position(|&it| it == "main.dive")
                .filter(|_| task["end"] == "root")
            {
                assert_eq!(
                    names[index + 1..],
                    ["main.churn.func1", "runtime.goexit"],
                    "{task}"
                );
            }
        }
    }
    assert!(whole * 10 > all * 8, "{whole} of {all} are whole");
}

#[test]
fn the_time_of_growing_a_stack_is_under_the_function_that_needs_it() {
    let target = go("", "grow");
    for capture in CAPTURES {
        let stacks = folded(format!(
            "{target} -d 2 -r 300 --metric cpu --capture {capture}"
        ));
        let has = |stack: &[String], name: &str| stack.iter().any(|it| it == name);
        let growing = stacks
            .0
            .iter()
            .filter(|(stack, _)| has(stack, "runtime.copystack") && has(stack, "runtime.newstack"));
        let (placed, lost): (Vec<_>, Vec<_>) =
            growing.partition(|(stack, _)| has(stack, "main.dive"));

        let time =
            |stacks: &[&(Vec<String>, f64)]| stacks.iter().map(|(_, time)| time).sum::<f64>();
        assert!(time(&placed) > 10.0 * time(&lost), "{capture}: {lost:?}");
    }
}

/// The program would not start with the mark of Go 1.16 on its table of functions, so a core is read.
#[test]
fn a_version_that_is_not_known_is_said() {
    let directory = scratch();
    let program = directory.path().join("old");
    let mut bytes = std::fs::read(go_program(STRIPPED)).unwrap();
    let target = {
        std::fs::copy(go_program(STRIPPED), &program).unwrap();
        spawn(servers::attachable(&program).arg("waits")).ready()
    };
    let (_directory, core) = crate::cores::gcore(target.pid());
    drop(target);

    let header = regex::bytes::Regex::new(r"(?-u)[\xf0\xf1]\xff\xff\xff\x00\x00\x01\x08").unwrap();
    let starts = Vec::from_iter(header.find_iter(&bytes).map(|found| found.start()));
    starts.into_iter().for_each(|start| bytes[start] = 0xfa);
    std::fs::remove_file(&program).unwrap();
    std::fs::write(&program, bytes).unwrap();

    for options in ["", "--tasks"] {
        let process = dump(format!("{options} --core {}", core.display()));
        finding(&process, "unknown", "could not list the goroutines");
        assert!(process["goroutines"].is_null());
    }
}
