use super::*;
use std::collections::BTreeMap;

const SYSCALLS: &str = "probes/syscalls.c";

/// By name, the calls and the errors.
type Counts = BTreeMap<String, [f64; 2]>;

/// Where libraries are aligned to more than a page, as on aarch64, how often the loader calls `munmap`
/// depends on their addresses. So both tools run the program with `setarch -R`, which fixes those.
fn by_strace(program: &str) -> Counts {
    let table = shell(
        scratch().path(),
        &format!(
            "env --default-signal setarch -R strace -c -f -U name,calls,errors -o out {program} >/dev/null; cat out"
        ),
    );
    let row = |line: &str| {
        let mut words = line.split_whitespace();
        let name = words.next()?.to_owned();
        let calls = words.next()?.parse().ok()?;
        Some((
            name,
            [calls, words.next().map_or(0.0, |it| it.parse().unwrap())],
        ))
    };

    let mut counts: Counts = table.lines().filter_map(row).collect();
    // The first `execve` is over before a command can be probed.
    counts.retain(|name, _| !["total", "execve"].contains(&name.as_str()));
    counts
}

#[test]
fn counts_equal_those_of_strace() {
    if !with_root() {
        return;
    }
    let own = fixture(SYSCALLS).display().to_string();
    for program in [
        own.as_str(),
        "/bin/dd if=/dev/zero of=/dev/null bs=1 count=3000 status=none",
    ] {
        let rtop = format!("{RTOP} --export json=- --syscalls --probe-budget 100 -- {program}");
        let arguments = format!("--default-signal setarch -R {rtop}");
        let profile = run(command("env").args(arguments.split(' '))).ok().json();
        let row = |it: &Value| {
            (
                it["name"].as_str().unwrap().into(),
                [&it["calls"], &it["errors"]].map(number),
            )
        };
        let ours: Counts = list(&profile["syscalls"]).iter().map(row).collect();
        assert!(ours.len() > 10);
        assert_eq!(ours, by_strace(program), "{program}: {}", notes(&profile));
    }
}

#[test]
fn errors_times_and_leaks_have_their_stacks() {
    if !with_root() {
        return;
    }
    let mut scene = Scene::new(User::Root, fixture(SYSCALLS), "serve");
    let (profile, _) = scene.round("--syscalls");
    let call = |name| named(&profile["syscalls"], name);

    assert_eq!(call("close")["errnos"], serde_json::json!({"EBADF": 10}));
    let stacks = |metric: &str| folded(format!("{} --metric {metric}", scene.saved.opened()));
    assert_eq!(stacks("syscall-errors").under("try_missing"), 20.0);
    assert!(stacks("syscall-time").under("rest") >= 60_000.0);
    // These come too fast for each to have its whole stack.
    assert_eq!(call("getppid")["calls"], 2000);
    assert!(stacks("syscalls").under("asker") >= 2000.0);

    if !possible(
        !system::IS_AARCH64,
        "a kernel that shows what `close` has closed",
    ) {
        return;
    }
    let unclosed = list(&profile["unclosed"]);
    assert_eq!(unclosed.len(), 2, "{unclosed:?}");
    for (entry, (function, count)) in unclosed.iter().zip([("open_log", 10), ("half_a_pipe", 3)]) {
        assert!(
            functions(entry).contains(&function) && entry["count"] == count,
            "{entry}"
        );
    }
    let leak = format!(
        "{} < one_round",
        answers::place("open_log", SYSCALLS, "leaks")
    );
    let report = rtop(&scene.saved.opened()).ok().stdout;
    assert_has(report.split_once("not closed").unwrap().1, &leak);
}

#[test]
fn they_are_counted_from_inside_a_pid_namespace_too() {
    if !with_namespaces() {
        return;
    }
    let program = fixture(SYSCALLS);
    let arguments = format!(
        "-pf --mount-proc {RTOP} --syscalls --probe-budget 100 --export json=- -- {}",
        program.display()
    );
    let profile = run(command("unshare").args(arguments.split(' ')))
        .ok()
        .json();
    assert_eq!(named(&profile["syscalls"], "getppid")["calls"], 2000);
}

#[test]
fn a_tracepoint_is_an_event_by_perfs_name() {
    if !with_root() {
        return;
    }
    let mut scene = Scene::new(User::Root, fixture(SYSCALLS), "serve");
    let tool = scene.attach("-e sched:sched_switch");
    for _ in 0..5 {
        scene.target.ask_all();
    }
    scene.detach(tool);
    let switches = folded(format!(
        "{} --metric sched:sched_switch",
        scene.saved.opened()
    ));
    assert!(switches.under("rest") >= 3.0, "{switches:?}");

    run(&mut scene.rtop("-e sched:nothing:10")).fails(1, "no such tracepoint");
}
