//! What each blocked thread is said to wait for.

use crate::harness::*;
use serde_json::Value;
use std::path::Path;

/// A thread, its kind of wait, the name of what it waits for, and whether the thread "holder" is
/// named as the owner.
type Expected = (&'static str, &'static str, Option<&'static str>, bool);

const GLIBC: [Expected; 20] = [
    ("plain", "mutex", Some("plain_lock"), true),
    ("recursive", "mutex", Some("recursive_lock"), true),
    ("checked", "mutex", Some("checked_lock"), true),
    ("robust", "mutex", Some("robust_lock"), true),
    ("inheriting", "mutex", Some("inheriting_lock"), true),
    ("shared", "mutex", None, true),
    ("member", "mutex", Some("server+0x40"), true),
    ("timed", "mutex", Some("plain_lock"), true),
    ("retake", "mutex", Some("retaken_lock"), true),
    ("reader", "rwlock", Some("written"), true),
    ("writer", "rwlock", Some("written"), true),
    ("behind_readers", "rwlock", Some("being_read"), false),
    ("condvar", "condvar", Some("work"), false),
    ("semaphore", "semaphore", Some("tickets"), false),
    ("barrier", "barrier", Some("gate"), false),
    ("once", "once", Some("setup"), false),
    ("join", "join", None, true),
    ("sleeper", "sleep", None, false),
    ("epoller", "epoll", None, false),
    ("holder", "signal", None, false),
];

#[track_caller]
fn assert_waits(process: &Value, holder: &Value, expected: impl IntoIterator<Item = Expected>) {
    for (thread, kind, name, is_held) in expected {
        let wait = &named(&process["threads"], thread)["wait"];
        let is_right = wait["kind"] == kind
            && wait["name"].as_str() == name
            && &wait["owner"] == if is_held { holder } else { &Value::Null };
        assert!(
            is_right,
            "{thread}: {wait}\n{:?}",
            functions(named(&process["threads"], thread))
        );
    }
    assert!(list(&process["deadlocks"]).is_empty());
}

#[track_caller]
fn assert_held_by_holder(process: &Value, expected: impl IntoIterator<Item = Expected>) {
    assert_waits(
        process,
        &named(&process["threads"], "holder")["tid"],
        expected,
    );
}

fn start_waits(program: impl AsRef<Path>, directory: &Path) -> Running {
    start(
        program.as_ref(),
        &directory.join("lock").display().to_string(),
    )
    .settled(0)
}

#[test]
fn glibc_and_system_calls() {
    for flags in ["-O2", "-O0", "-static"] {
        let directory = scratch();
        let target = start_waits(fixture_with("waits/waits.c", flags), directory.path());
        let process = dump(&target);
        assert_held_by_holder(&process, GLIBC);
        let wait = |thread| &named(&process["threads"], thread)["wait"];
        assert_eq!(
            [&wait("reader")["access"], &wait("writer")["access"]],
            ["read", "write"]
        );
        let files = [
            ("pipe_read", "read", "pipe:["),
            ("pipe_write", "write", "pipe:["),
            ("poller", "poll", "pipe:["),
            ("file_lock", "file-lock", "/lock"),
        ];
        for (thread, kind, name) in files.into_iter().chain([
            ("socket_read", "read", " -> 127.0.0.1:"),
            ("accepter", "accept", "tcp 127.0.0.1:"),
        ]) {
            assert!(
                wait(thread)["kind"] == kind
                    && wait(thread)["name"].as_str().unwrap().contains(name),
                "{}",
                wait(thread)
            );
        }
        assert_eq!(
            [&wait("file_lock")["owner"], &wait("child")["owner"]],
            [target.child(); 2]
        );
        let address = wait("plain")["address"].as_str().unwrap();
        let header = format!(
            "\"plain\") waiting for mutex plain_lock ({address}), held by LWP {} \"holder\"\n",
            target.thread_named("holder")
        );
        assert_has(&rstack(&target.to_string()).stdout, &header);
    }
}

#[test]
fn after_another_debugger_has_restarted_the_calls() {
    let directory = scratch();
    let target = start_waits(fixture("waits/waits.c"), directory.path());
    run(command(fixture("harm/plain_stop.c"))
        .args(["timed", "sleeper", "poller"].map(|name| target.thread_named(name).to_string())))
    .ok();
    let process = dump(target.settled(0));
    assert_held_by_holder(&process, GLIBC);
    assert_eq!(named(&process["threads"], "poller")["wait"]["kind"], "poll");
}

#[test]
fn in_a_pid_namespace_and_without_libcs_symbols() {
    if with_namespaces() {
        let directory = scratch();
        let outer = spawn(
            command("unshare")
                .args(["-pf", "--mount-proc"])
                .arg(fixture("waits/waits.c"))
                .arg(directory.path().join("lock")),
        )
        .ready();
        settle(outer.child(), 0);
        // Our own view of the debug files and the target's both have to go, so both run in one
        // mount namespace.
        let script = format!(
            "mount -t tmpfs none /usr/lib/debug || true; unshare -pf --mount-proc {} {}/other-lock; true",
            fixture("waits/waits.c").display(),
            directory.path().display()
        );
        let bare = spawn(command("unshare").args(["-m", "sh", "-c", &script])).ready();
        let inner = children_of(bare.child())[0];
        settle(inner, 0);
        let output = run(command("nsenter").args([
            "-m",
            "-t",
            &bare.to_string(),
            RSTACK,
            "-j",
            &inner.to_string(),
        ]))
        .ok();
        // Some of the other builds of glibc keep their symbols in the library itself.
        if *system::SYSTEM == system::System::Host {
            assert_has(&output.stderr, "names are missing for");
        }
        assert_held_by_holder(&output.process(), GLIBC);
        assert_held_by_holder(&dump(outer.child()), GLIBC);
    }
}

#[test]
fn in_a_stripped_static_program_the_lock_itself_tells() {
    let directory = scratch();
    let process = dump(start_waits(
        fixture_with("waits/waits.c", "-static -s"),
        directory.path(),
    ));
    let mutexes =
        ["plain", "recursive", "robust", "inheriting"].map(|thread| (thread, "mutex", None, true));
    assert_held_by_holder(
        &process,
        mutexes.into_iter().chain([
            ("join", "join", None, true),
            ("condvar", "futex", None, false),
        ]),
    );
}

#[test]
fn a_condition_variable_is_named_whatever_its_past_and_its_neighbours() {
    const CELL_SIZE: usize = 64;
    const CONDVAR_OFFSET: usize = 8;
    let target = start(fixture("waits/condvars.c"), "").settled(0);

    for index in 0..48 {
        // Each has a dump of its own, so that the layout of one cannot stand in for that of
        // another.
        let name = format!("waiter {index}");
        let tids = threads_of(target.pid())
            .into_iter()
            .filter(|&tid| status_of(tid, "Name") == name);
        let tids: Vec<i32> = tids.collect();
        assert!(!tids.is_empty(), "{name}");

        for tid in tids {
            let wait =
                dump(format!("--names-only {target} --tid {tid}"))["threads"][0]["wait"].take();
            let variable = format!("cells+{:#x}", index * CELL_SIZE + CONDVAR_OFFSET);
            assert!(
                wait["kind"] == "condvar" && wait["name"] == variable,
                "{name}: {wait}"
            );
        }
    }
}

#[test]
fn the_objects_of_an_unknown_libc_are_not_guessed_at() {
    for flags in ["", "-DOWN_SYSCALL"] {
        let target = start(fixture_with("waits/strange_libc.c", flags), "").settled(0);
        let process = rstack(&format!("--json --check {target}")).ok().process();

        for kind in ["mutex", "rwlock", "join", "condvar", "barrier"] {
            let wait = &named(&process["threads"], kind)["wait"];
            assert!(
                wait["kind"] == kind && wait["owner"].is_null(),
                "{flags}: {wait}"
            );
            assert!(
                kind == "mutex" || wait["address"].is_null(),
                "{flags}: {wait}"
            );

            let has_holder = !["condvar", "barrier"].contains(&kind);
            assert_eq!(
                wait["description"].as_str().unwrap().contains("unknown"),
                has_holder,
                "{flags}: {wait}"
            );
        }
    }
}

#[test]
fn musl() {
    for flags in ["", "-static"] {
        let directory = scratch();
        let program = built_by(&format!(
            "musl-gcc -O2 -g {flags} $F/waits/waits.c -o fixture"
        ));
        let as_in_musl = |(thread, kind, name, is_held): Expected| match thread {
            "condvar" | "barrier" => (thread, kind, None, false),
            "plain" | "shared" | "member" | "timed" | "retake" | "reader" | "writer" => {
                (thread, kind, name, false)
            }
            _ => (thread, kind, name, is_held),
        };
        assert_held_by_holder(
            &dump(start_waits(program, directory.path())),
            GLIBC.map(as_in_musl),
        );
    }
}

#[test]
fn cpp() {
    let target = start(fixture("waits/waits.cpp"), "").settled(0);
    let process = dump(&target);
    let held = [
        ("mutex", "mutex", Some("shop::stock_lock"), true),
        ("reader", "rwlock", Some("catalogue"), true),
    ];
    assert_waits(
        &process,
        &target.pid().into(),
        held.into_iter().chain([
            ("condvar", "condvar", Some("work"), false),
            ("future", "future", None, false),
        ]),
    );
    assert_eq!(
        ["guard", "join"].map(|thread| named(&process["threads"], thread)["wait"]["kind"].clone()),
        ["once", "join"]
    );
}

#[test]
fn rust_records_no_owner_so_one_is_only_likely() {
    let target = spawn(&mut servers::attachable(example("rust_waits")))
        .ready()
        .settled(0);
    let process = dump(&target);
    let expected = [
        ("mutex", "mutex", Some("rust_waits::STOCK"), false),
        ("reader", "rwlock", Some("rust_waits::CATALOGUE"), false),
        ("writer", "rwlock", Some("rust_waits::CATALOGUE"), false),
        ("condvar", "condvar", Some("rust_waits::WORK"), false),
        ("once", "once", Some("rust_waits::SETUP"), false),
        ("barrier", "barrier", None, false),
        ("channel", "channel", None, false),
        (
            "lot_condvar",
            "condvar",
            Some("rust_waits::LOT_WORK"),
            false,
        ),
        ("lot_mutex", "mutex", Some("rust_waits::LOT_STOCK"), false),
        (
            "lot_reader",
            "rwlock",
            Some("rust_waits::LOT_CATALOGUE"),
            false,
        ),
    ];
    assert_waits(&process, &Value::Null, expected);
    assert_has(
        &rstack(&format!("{target} --thread lot_mutex")).stdout,
        &format!("), likely held by LWP {target} "),
    );
}
