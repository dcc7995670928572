//! Deadlocks, and the profile of contention.

use crate::harness::*;
use serde_json::Value;
use std::path::Path;

fn sorted_tids(tids: impl IntoIterator<Item = Value>) -> Vec<i64> {
    let mut tids: Vec<i64> = tids.into_iter().map(|tid| tid.as_i64().unwrap()).collect();
    tids.sort();
    tids
}

#[test]
fn deadlocks_are_named_exactly() {
    for (kind, flags) in [
        ("1", ""),
        ("2", ""),
        ("2", "-O0"),
        ("2", "-static -s"),
        ("3", ""),
        ("7", ""),
        ("mixed", ""),
        ("exited", ""),
    ] {
        let target = start(fixture_with("waits/deadlock.c", flags), kind).settled(0);
        let process = rstack(&format!("-j --check {target}")).exits(3).process();
        let stuck = sorted_tids(
            list(&process["threads"])
                .iter()
                .filter(|thread| thread["name"] == "stuck")
                .map(|thread| thread["tid"].clone()),
        );
        for deadlocks in [
            &process["deadlocks"],
            &summary(format!("{target} -d 0.1"))["deadlocks"],
            &dump(format!("{target} -t {}", stuck[0]))["deadlocks"],
        ] {
            assert!(
                matches!(list(deadlocks), [cycle] if sorted_tids(list(cycle).to_vec()) == stuck),
                "{kind} {flags}: {deadlocks}, not {stuck:?}"
            );
        }
    }
}

/// Checks each scene of `joins.c`. `launch` starts one, and also gives the pid of the fixture
/// itself.
fn assert_joins(launch: impl Fn(&Path, &str) -> (Running, i32)) {
    let scenes = [
        ("healthy", ""),
        ("cycle", ""),
        ("broadcast", ""),
        ("healthy", "-static -s"),
        ("cycle", "-static -s"),
    ];
    for (scene, flags) in scenes {
        let (_running, pid) = launch(&fixture_with("waits/joins.c", flags), scene);
        settle(pid, 0);

        let is_stuck = scene != "healthy";
        let process = rstack(&format!("--json --check {pid}"))
            .exits(if is_stuck { 3 } else { 0 })
            .process();
        let [supervisor, worker] =
            ["supervisor", "worker"].map(|name| named(&process["threads"], name));
        assert_eq!(
            supervisor["wait"]["owner"], worker["tid"],
            "{scene} {flags}: {supervisor}"
        );

        let cycle = sorted_tids([supervisor["tid"].clone(), worker["tid"].clone()]);
        let found: Vec<_> = list(&process["deadlocks"])
            .iter()
            .map(|tids| sorted_tids(list(tids).to_vec()))
            .collect();
        assert_eq!(
            found,
            Vec::from_iter(is_stuck.then_some(cycle)),
            "{scene} {flags}"
        );
    }
}

#[test]
fn a_join_names_its_thread_and_takes_part_in_deadlocks() {
    assert_joins(|program, scene| {
        let target = start(program, scene);
        let pid = target.pid();
        (target, pid)
    });
}

#[test]
fn a_join_names_its_thread_in_a_pid_namespace_where_small_numbers_are_thread_ids() {
    if with_namespaces() {
        assert_joins(|program, scene| {
            let outer = spawn(
                command("unshare")
                    .args(["-pf", "--mount-proc"])
                    .arg(program)
                    .arg(scene),
            )
            .ready();
            let pid = outer.child();
            (outer, pid)
        });
    }
}

#[test]
fn a_deadlock_is_explained_with_source_lines() {
    let target = start(fixture("waits/deadlock.c"), "2").settled(0);
    let place = format!(
        "deadlock.c:{}\n",
        line_of("waits/deadlock.c", "the second lock")
    );
    let text = rstack(&target.to_string()).ok().stdout;
    let explanation = text
        .split_once("Deadlock: 2 threads wait for each other\n")
        .unwrap()
        .1;
    assert!(
        explanation.matches(&place).count() == 2
            && explanation.contains(&format!(
                "mutex locks+{:#x}",
                size_of::<libc::pthread_mutex_t>()
            )),
        "{explanation}"
    );
    assert_has(
        &rtop(&format!("{target} -d 0.1")).ok().stdout,
        "Deadlock of 2 threads",
    );
}

#[test]
fn a_thread_that_was_refused_an_inheriting_mutex_is_reported() {
    let target = start(fixture_with("waits/deadlock.c", "-DINHERITING"), "2").settled(0);
    let text = rstack(&format!("--check {target}")).exits(3).stdout;
    assert_has(&text, "Deadlock: a thread was refused a lock");
    assert_has(&text, "\"stuck\" is waiting for a mutex for ever");
}

#[test]
fn a_shared_mutex_whose_holder_is_a_zombie_is_a_deadlock() {
    let target = start(fixture("waits/zombie_holder.c"), "").settled(0);
    let text = rstack(&format!("--check {target}")).exits(3).stdout;
    assert_has(&text, "a thread waits for a lock whose holder has exited");
}

#[test]
fn locks_on_the_heap_are_named_by_their_objects() {
    let expected = ["Account::lock", "Table::shards[2].lock"];
    for flags in ["-O2", "-O0"] {
        let target = start(fixture_with("waits/accounts.cpp", flags), "");
        until("a dump has both names", || {
            let text = rstack(&target.to_string()).ok().stdout;
            expected.iter().all(|name| text.contains(name))
        });

        let profile = summary(format!("{target} -d 2"));
        let mut names = Vec::from_iter(list(&profile["locks"]).iter().map(|lock| &lock["name"]));
        names.retain(|name| !name.is_null());
        names.sort_by_key(|name| name.as_str());
        assert_eq!(names, expected, "{}", profile["locks"]);
    }
}

#[test]
fn a_cycle_with_a_timeout_in_it_is_no_deadlock() {
    let target = start(fixture("waits/deadlock.c"), "timed").settled(0);
    rstack(&format!("--check {target}")).ok();
}

#[test]
fn file_locks_between_the_processes_named() {
    let directory = scratch();
    let (a, b) = (directory.path().join("a"), directory.path().join("b"));
    let mut pair = [(&a, &b), (&b, &a)].map(|(own, other)| {
        start(
            fixture("waits/deadlock.c"),
            &format!("files {} {}", own.display(), other.display()),
        )
    });
    pair.iter_mut().for_each(Running::nudge);
    let [first, second] = pair.map(|process| process.settled(0));
    let process = rstack(&format!("-j --check {first} {second}"))
        .exits(3)
        .process();
    assert_eq!(
        sorted_tids(list(&process["deadlocks"][0]).to_vec()),
        sorted_tids([first.pid().into(), second.pid().into()])
    );
    rstack(&format!("--check {first}")).ok();
}

#[test]
fn heavy_contention_is_never_called_a_deadlock() {
    let target = start(fixture("waits/lively.c"), "");
    let dumps = rstack(&format!(
        "--check --json --names-only --repeat 500 --interval 0 {target}"
    ))
    .ok()
    .stdout;
    assert!(dumps.lines().count() == 500 && dumps.matches("held by LWP").count() > 100);
    assert!(list(&summary(format!("{target} -d 1"))["deadlocks"]).is_empty());
}

#[test]
fn the_hot_lock_is_first_and_its_slow_holder_is_blamed() {
    for holder in ["", "sleeps"] {
        let (mut target, directory) = (start(fixture("waits/contention.c"), holder), scratch());
        let recording = directory.path().join("run").display().to_string();
        let tool = start_rtop(&format!("{target} --save {recording} --export json=-")).sampling();
        target.nudge();
        std::thread::sleep(std::time::Duration::from_secs(4));
        let [hot, _] = target.ask();
        let profile = tool.finish().ok().json();
        let names: Vec<&Value> = list(&profile["locks"])
            .iter()
            .map(|lock| &lock["name"])
            .filter(|name| name.as_str().is_some_and(|name| name.ends_with("_lock")))
            .collect();
        assert_eq!(names[..2], ["hot_lock", "cold_lock"]);
        let lock = &profile["locks"][0];
        assert_near("the wait", number(&lock["wait_us"]), hot, hot / 10.0);
        assert!(
            (3.0..=4.0).contains(&number(&lock["peak_waiters"]))
                && number(&lock["mean_waiters"]) > 1.5,
            "{lock}"
        );
        let [waited, blamed] = ["lock-wait", "lock_blame"].map(|metric| {
            folded(format!(
                "--open {recording} --metric {metric} --ignore ^cold"
            ))
        });
        assert!(
            waited.under("quick_section") > 0.9 * waited.total(),
            "{waited:?}"
        );
        assert!(waited.under("idler") < 0.01 * hot, "{waited:?}");
        assert!(
            blamed.under("slow_section") > 0.9 * number(&lock["wait_us"]),
            "{blamed:?}"
        );
    }
}
