//! The holders of locks that record none, from their guards: Rust's locks, and C++'s readers.

use super::*;
use crate::cores::gcore;
use crate::harness::servers::rust_scene;

const SOURCE: &str = "waits/guards.rs";
/// As `cargo build --release` with `debug = true` has it, with std's locks and with parking_lot's.
const RELEASE: [&str; 2] = ["-O -g", "-O -g --cfg lot"];
/// Such a program has no cleanup code.
const ABORTING: &str = "-O -g -C panic=abort";

fn lock_waiters(process: &Value) -> impl Iterator<Item = &Value> {
    let is_lock = |kind: &Value| kind == "mutex" || kind == "rwlock";
    let threads = list(&process["threads"]).iter();
    threads.filter(move |thread| is_lock(&thread["wait"]["kind"]))
}

/// Returns once so many threads wait for locks, and all the others sleep too.
fn with_waiters(target: Running, count: usize) -> Running {
    until("the scene is set", || {
        lock_waiters(&dump(format!("{target} --no-stop"))).count() == count
    });
    target.settled(0)
}

fn thread<'a>(process: &'a Value, tid: &Value) -> &'a Value {
    let mut threads = list(&process["threads"]).iter();
    threads.find(|thread| thread["tid"] == *tid).unwrap()
}

/// The names of each thread that waits for a lock and of its likely holders, without repeats.
fn likely_holders(process: &Value) -> Vec<String> {
    let name = |tid: &Value| thread(process, tid)["name"].as_str().unwrap();
    let describe = |waiter: &Value| {
        let holders = list(&waiter["wait"]["likely_owners"]).iter().map(name);
        format!(
            "{}: {}",
            name(&waiter["tid"]),
            Vec::from_iter(holders).join(" ")
        )
    };

    let mut entries: Vec<String> = lock_waiters(process).map(describe).collect();
    entries.sort();
    entries.dedup();
    entries
}

/// Checks that there is one likely deadlock, of so many threads, and no proved one.
#[track_caller]
fn assert_likely_deadlock(process: &Value, length: usize) {
    let lengths = list(&process["likely_deadlocks"])
        .iter()
        .map(|cycle| list(cycle).len());
    assert_eq!(Vec::from_iter(lengths), [length], "{process}");
    assert!(list(&process["deadlocks"]).is_empty(), "{process}");
    finding(process, "deadlock", "likely: ");
}

#[test]
fn deadlocks_are_named_with_their_lines_live_and_in_cores() {
    let scenes = [
        ("two", 2, ["wants SECOND", "wants FIRST"].as_slice()),
        ("three", 3, &["wants the target"]),
        (
            "reader-and-writer",
            2,
            &["the reader wants FIRST", "wants to write"],
        ),
    ];
    for flags in [RELEASE[0], RELEASE[1], ABORTING, "-g --cfg lot"] {
        for (scene, length, comments) in scenes {
            let target = with_waiters(rust_scene(flags, scene), length);
            let live = rstack(&format!("--json --check=likely {target}"))
                .exits(3)
                .process();
            let cycle = list(&live["likely_deadlocks"][0]);
            for (tid, next) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
                let wait = &thread(&live, tid)["wait"];
                assert!(
                    wait["likely_owner"] == *next && wait["owner"].is_null(),
                    "{wait}"
                );
                assert_has(wait["evidence"].as_str().unwrap(), " at guards.rs:");
            }

            let profile = summary(format!("{target} -d 0.1"));
            let one_thread = dump(format!("{target} -t {}", cycle[0]));
            let (_directory, core) = gcore(target.pid());
            let saved = dump(format!("--core {}", core.display()));
            for process in [&live, &profile, &one_thread, &saved] {
                assert_likely_deadlock(process, length);
                for comment in comments {
                    finding(
                        process,
                        "deadlock",
                        &format!("guards.rs:{}", line_of(SOURCE, comment)),
                    );
                }
            }
        }
    }
}

#[test]
fn a_likely_deadlock_is_explained_and_fails_only_the_check_that_asks_for_it() {
    let target = with_waiters(rust_scene(RELEASE[0], "three"), 3);
    let output = rstack(&format!("--check {target}")).ok();
    assert_has(&output.stderr, "only --check=likely fails for");
    let text = output.stdout;
    let (_, explanation) = text.split_once("Likely deadlock: 3 threads wait").unwrap();
    assert_has(explanation, "is waiting for mutex Mutex<Ledger> (0x");
    assert_has(explanation, "likely held by LWP");
    assert_has(
        explanation,
        "has a live guard for it in guards::transfer at guards.rs:",
    );

    assert_has(
        &rtop(&format!("{target} -d 0.1")).ok().stdout,
        "Likely deadlock of 3 threads",
    );
}

#[test]
fn a_thread_that_takes_a_lock_twice_is_deadlocked() {
    for flags in RELEASE {
        for (scene, length) in [("itself", 1), ("reads-twice", 2)] {
            let target = with_waiters(rust_scene(flags, scene), length);
            assert_likely_deadlock(&dump(&target), length);
        }
    }
}

#[test]
fn a_stripped_program_has_its_mutexes_and_their_holders() {
    let target = with_waiters(rust_scene("-O -C strip=symbols", "two"), 2);
    let process = dump(&target);
    assert_eq!(likely_holders(&process), ["one: other", "other: one"]);
    assert_likely_deadlock(&process, 2);
}

#[test]
fn a_guard_counts_in_any_shape() {
    for flags in [RELEASE[0], RELEASE[1], "-g --cfg lot"] {
        let target = with_waiters(rust_scene(flags, "shapes"), 4);
        let process = dump(&target);
        let mut expected =
            ["boxed", "listed", "nested", "temporary"].map(|it| format!("{it}?: {it}"));

        // It cannot always be told which mutex a condition variable of parking_lot's has unlocked.
        if flags.contains("lot") && likely_holders(&process).contains(&"nested?: ".into()) {
            expected[2] = "nested?: ".into();
        }
        assert_eq!(likely_holders(&process), expected, "{flags}");
        assert!(
            lock_waiters(&process).all(|it| it["wait"]["name"] == "Mutex<u64>"),
            "{flags}"
        );
    }
}

#[test]
fn all_readers_are_named() {
    for flags in RELEASE {
        let target = with_waiters(rust_scene(flags, "readers"), 1);
        let process = rstack(&format!("-j --check=likely {target}"))
            .ok()
            .process();
        assert_eq!(likely_holders(&process), ["writer: reader reader"]);
    }
}

#[test]
fn the_readers_of_a_shared_mutex_are_named() {
    for flags in ["-O2", "-O0"] {
        let program = fixture_with("waits/readers.cpp", flags);
        let target = with_waiters(start(&program, "rest"), 1);
        assert_eq!(likely_holders(&dump(&target)), ["writer: reader reader"]);

        let target = with_waiters(start(&program, "cycle"), 2);
        assert_likely_deadlock(&dump(&target), 2);
    }
}

/// Each of those threads would close a cycle if it still held `FIRST`.
#[test]
fn a_guard_that_was_moved_dropped_or_lent_holds_nothing() {
    for flags in [
        RELEASE[0],
        RELEASE[1],
        ABORTING,
        "-g --cfg lot",
        "-O -C strip=symbols",
    ] {
        for (scene, holder) in [("parted", "second: holder"), ("parted-unseen", "second: ")] {
            let target = with_waiters(rust_scene(flags, scene), 7);
            let process = rstack(&format!("-j --check=likely {target}"))
                .ok()
                .process();

            let entries = likely_holders(&process);
            let parted = entries.iter().filter(|entry| entry.ends_with(": second"));
            assert!(
                entries.contains(&holder.into()) && parted.count() == 6,
                "{flags}: {entries:?}"
            );
        }
    }
}

/// Whether a thread of the scene "lively" is where it holds a lock, by the lines of its stack.
fn holds(thread: &Value, lock: &str) -> bool {
    let line = |comment| line_of(SOURCE, comment);
    let sections = match lock {
        "guards::FIRST" => vec![
            line("nests FIRST")..=line("nested ends"),
            line("plain begins")..=line("plain ends"),
            line("partings begin")..=line("partings end"),
            line("awaits a change")..=line("awaits a change"),
        ],
        _ => vec![
            line("parted begins")..=line("parted ends"),
            line("nested begins")..=line("nested ends"),
        ],
    };

    let frames = list(&thread["frames"]).iter();
    let own = frames.filter(|frame| {
        frame["file"]
            .as_str()
            .is_some_and(|it| it.ends_with(SOURCE))
    });
    let lines: Vec<u64> = own.filter_map(|frame| frame["line"].as_u64()).collect();
    let is_past_parting = lines
        .iter()
        .any(|it| (line("parted begins")..=line("parted ends")).contains(it));
    let waits_for_it = thread["wait"]["name"] == lock || thread["wait"]["kind"] == "condvar";
    let is_within = lines
        .iter()
        .any(|it| sections.iter().any(|section| section.contains(it)));
    is_within && !waits_for_it && !(lock == "guards::FIRST" && is_past_parting)
}

#[test]
fn busy_programs_get_no_cycle_and_no_wrong_holder() {
    for flags in RELEASE {
        let target = rust_scene(flags, "lively");
        let arguments = format!("--check=likely --json --repeat 500 --interval 0 {target}");

        let mut named = 0;
        for line in rstack(&arguments).ok().stdout.lines() {
            let process = &serde_json::from_str::<Value>(line).unwrap()["processes"][0];
            let waits = lock_waiters(process).map(|waiter| &waiter["wait"]);
            let mut told: Vec<_> = waits
                .filter(|wait| !wait["likely_owner"].is_null())
                .collect();
            told.dedup_by_key(|wait| &wait["name"]);

            for wait in &told {
                let holder = thread(process, &wait["likely_owner"]);
                assert!(
                    holds(holder, wait["name"].as_str().unwrap()),
                    "{wait}\n{holder}"
                );
            }
            named += told.len().min(1);
        }
        assert!(named > 100, "{flags}: only {named} dumps have a holder");
        assert!(list(&summary(format!("{target} -d 1"))["likely_deadlocks"]).is_empty());
    }
}

#[test]
fn a_chain_of_holders_is_followed_to_its_end() {
    let end = format!("guards.rs:{}", line_of(SOURCE, "the end of the chain"));
    for flags in RELEASE {
        let target = with_waiters(rust_scene(flags, "chain"), 4);
        let process = dump(&target);
        let jam = finding(&process, "lock", "4 threads are likely held up by LWP");
        assert_eq!(jam["tid"], target.thread_named("root"));
        finding(
            &process,
            "lock",
            "which waits for guards::TABLE, likely held by",
        );

        let profile = summary(format!("{target} -d 0.5"));
        let jam = finding(
            &profile,
            "lock",
            "threads are likely held up by guards::rest",
        );
        assert_has(jam["text"].as_str().unwrap(), &end);
    }
}

/// Returns the profile, once it is known that the blame is on `section`, and is marked. On an
/// overloaded machine much of it is unknown, so the benchmark `locks` checks how much.
#[track_caller]
pub fn assert_likely_blame(arguments: &str, section: &str) -> Value {
    let saved = Saved::of(format!("{arguments} -d 3"));
    let blamed = folded(format!("{} --metric lock-blame", saved.opened()));
    let profile = saved.summary();

    let waited = number(&profile["totals"]["lock_wait_us"]);
    let [likely, right] = ["[likely holder]", section].map(|frame| blamed.under(frame));
    assert!(
        likely >= right && right > 0.4 * waited,
        "{arguments}: {right} of {waited}"
    );
    assert!(
        blamed.under("unlocked_work") < 0.1 * right,
        "{arguments}: {blamed:?}"
    );
    profile
}

#[test]
fn a_convoy_is_blamed_on_its_slow_section_without_wakers() {
    for flags in RELEASE {
        for scene in ["convoy", "convoy-asleep"] {
            let target = rust_scene(flags, scene);
            let arguments = format!("{target} --capture ptrace");
            let profile = assert_likely_blame(&arguments, "guards::slow_section");
            assert!(profile["totals"].get("wake_blame_us").is_none());

            let lock = named(&profile["locks"], "guards::FIRST");
            assert!(functions(&lock["likely_holders"][0]).contains(&"guards::slow_section"));
            assert!(
                list(&lock["holders"])
                    .iter()
                    .all(|it| functions(it) == ["[holder unknown]"])
            );
            finding(&profile, "lock", "guards::FIRST, likely held in");
        }
    }
}
