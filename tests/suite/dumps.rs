//! rstack's options and output.

use crate::harness::*;
use serde_json::json;

#[test]
fn text_has_gdbs_shape() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let (text, tid) = (
        rstack(&format!("{target} --thread blocked")).ok().stdout,
        target.thread_named("blocked"),
    );
    assert!(
        text.starts_with(&format!(
            "Thread 2 (LWP {tid} \"blocked\") waiting for a signal\n#0  0x0000"
        )),
        "{text}"
    );
    assert_has(
        &text,
        &format!(
            "chain.c:{} [inlined]\n",
            line_of("stacks/chain.c", "in folded_in")
        ),
    );
    let frame =
        regex::Regex::new(r"^#\d+ +0x[0-9a-f]{16} in \S+ \(\) (at \S+:\d+|from /\S+)").unwrap();
    assert!(
        text.lines().skip(1).all(|line| frame.is_match(line)),
        "{text}"
    );
}

#[test]
fn where_stops_are_used_only_a_running_thread_is_stopped() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let switches = || status_of(target.thread_named("blocked"), "voluntary_ctxt_switches");
    let before = switches();
    let (process, profile) = (
        dump(format!("--capture ptrace {target}")),
        summary(format!("{target} --capture ptrace -d 0.3")),
    );
    for threads in [&process["threads"], &profile["threads"]] {
        assert_eq!(named(threads, "blocked")["stopped_us"], 0);
        assert!(number(&named(threads, "running")["stopped_us"]) > 0.0);
    }
    assert_eq!(switches(), before);
    assert_eq!(
        (
            &named(&process["threads"], "running")["state"],
            &named(&process["threads"], "running")["wait"]
        ),
        (&json!("R"), &json!(null))
    );
}

#[test]
fn identical_stacks_are_grouped_commonest_first() {
    let target = start(fixture("parked.c"), "5 3 0").settled(0);
    let text = rstack(&format!("-g {target}")).ok().stdout;
    assert!(text.starts_with("5 threads (LWP "), "{text}");
    assert_has(
        text.lines().next().unwrap(),
        "waiting on condition variable work (0x",
    );
    assert_eq!(text.matches(" in parked ").count(), 1);
    let sizes: Vec<usize> = list(&dump(format!("-g {target}"))["groups"])
        .iter()
        .map(|group| list(group).len())
        .collect();
    assert_eq!(sizes, [5, 1]);
}

#[test]
fn threads_and_frames_can_be_chosen() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let tid = target.thread_named("running");
    let process = dump(format!("{tid} --tid {tid} --depth 2"));
    assert_eq!(
        (list(&process["threads"]).len(), &process["pid"]),
        (1, &json!(target.pid()))
    );
    assert_eq!(
        (
            functions(&process["threads"][0]),
            &process["threads"][0]["end"]
        ),
        (vec!["leaf", "folded_in"], &json!("depth-limit"))
    );
    let plain = dump(format!("{target} --thread ^run --names-only"));
    assert_chain(&plain["threads"][0], &["leaf", "middle", "outer"]);
    assert!(
        list(&plain["threads"][0]["frames"])
            .iter()
            .all(|frame| frame["line"].is_null())
    );
    rstack(&format!("{target} --thread nothing")).fails(1, "no thread");
}

#[test]
fn targets_go_by_name_and_one_failure_spares_the_others() {
    let (directory, name) = (scratch(), format!("long-name-of-{}", std::process::id()));
    shell(
        directory.path(),
        &format!("cp {} {name}", fixture("parked.c").display()),
    );
    let first = start(directory.path().join(&name), "1 1 0");
    assert_eq!(dump(&name)["pid"], first.pid());
    let second = start(directory.path().join(&name), "1 1 0");
    assert_has(
        &rstack(&name).fails(1, "matches 2 processes").stderr,
        &second.to_string(),
    );
    let both = rstack(&format!("-j --names-only {first} 4194305 {second}")).exits(1);
    assert_eq!(list(&both.json()["processes"]).len(), 2);
    assert_has(&both.stderr, "no such process: 4194305");
}

#[test]
fn wrong_usage_is_one_line_and_status_2() {
    for arguments in [
        "",
        "--bogus 1",
        "1 --depth 0",
        "1 --thread (",
        "1 --interval soon",
        "1 --no-stop --consistent",
        "1 --no-stop --capture ptrace",
        "1 --consistent --capture perf",
        "1 --capture gdb",
        "1 --sysroot /nowhere",
    ] {
        rstack(arguments).fails(2, "rstack --help");
    }
    for arguments in [
        "",
        "1 --export svg",
        "1 --rate 0",
        "1 --metric heat",
        "1 -p 1",
        "1 --from 2 --to 1",
        "1 --export json --export text -o x",
        "1 --export json=x --export text=x",
    ] {
        rtop(arguments).fails(2, "rtop --help");
    }
    rstack("99999999999").fails(1, "no such process");
    rtop("--attach no-such-program").fails(1, "no such process");
}

#[test]
fn a_closed_pipe_is_a_quiet_exit() {
    let target = start(fixture("parked.c"), "300 25 0");
    let script = format!("{{ {RSTACK} {target}; echo status $? >&2; }} | head -c 1");
    assert_eq!(
        run(command("sh").args(["-c", &script])).stderr,
        "status 0\n"
    );
}

#[test]
fn no_stop_says_which_stacks_it_cost() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let switches = || status_of(target.thread_named("running"), "voluntary_ctxt_switches");
    let before = switches();
    let output = without_perf(RSTACK, &format!("-j --no-stop {target}")).ok();
    assert_has(&output.stderr, "--no-stop cost all or part of 1 stack");
    assert_eq!(
        named(&output.process()["threads"], "running")["end"],
        "not-stopped"
    );
    assert_chain(
        named(&output.process()["threads"], "blocked"),
        &["leaf", "folded_in", "middle"],
    );
    assert!(folded(format!("{target} --no-stop -d 0.3")).total() > 750_000.0);
    assert_eq!(switches(), before);
}

#[test]
fn a_consistent_dump_never_shows_two_holders_of_one_lock() {
    let target = start(fixture("numbers/turns.c"), "50");
    for _ in 0..20 {
        let process = dump(format!("--consistent --names-only {target}"));
        let holders = list(&process["threads"])
            .iter()
            .filter(|thread| functions(thread).contains(&"use_turn"))
            .count();
        assert!(process["consistent"] == true && holders <= 1, "{process}");
    }
    assert!(target.is_free());
}

#[test]
fn kernel_frames_come_first_where_permitted() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let output = rstack(&format!("-j --kernel --thread blocked {target}")).ok();
    if std::fs::read(format!("/proc/{target}/stack")).is_ok() {
        assert_eq!(
            output.process()["threads"][0]["frames"][0]["module"],
            "[kernel]"
        );
    } else {
        assert_has(&output.stderr, "no kernel frames");
    }
}

#[test]
fn repeated_dumps_tell_stuck_from_moving() {
    let target = start(fixture("stacks/chain.c"), "").settled(1);
    let text = rstack(&format!("{target} --repeat 3 --interval 20ms"))
        .ok()
        .stdout;
    assert_has(
        &text,
        &format!("stuck  LWP {} \"blocked\"", target.thread_named("blocked")),
    );
    assert_has(
        &text,
        &format!("moving LWP {} \"running\"", target.thread_named("running")),
    );
    let lines = rstack(&format!("-j {target} --repeat 2 --interval 20ms"))
        .ok()
        .stdout;
    let last: serde_json::Value = serde_json::from_str(lines.lines().nth(1).unwrap()).unwrap();
    assert_eq!(
        ["blocked", "running"]
            .map(|name| named(&last["processes"][0]["threads"], name)["stuck"].clone()),
        [true, false]
    );
}

#[test]
fn many_sleepers_are_read_side_by_side_and_a_running_thread_after_them() {
    let target = start(fixture("parked.c"), "600 3 1").settled(1);
    let process = dump(format!("--capture ptrace {target}"));
    let (threads, modules) = (list(&process["threads"]), list(&process["modules"]));
    assert_eq!(
        threads
            .iter()
            .map(|thread| number(&thread["tid"]) as i32)
            .collect::<Vec<_>>(),
        threads_of(target.pid())
    );
    assert!(threads.iter().all(|thread| thread["end"] == "root"
        && (thread["stopped_us"] != 0) == (thread["name"] == "busy")));
    assert_eq!(modules.len(), 2, "{modules:?}");
    assert_eq!(agree_with(by_eu_stack, target.pid()), 601);
}
