//! What cannot be known is said to be so, and no thread is harmed to learn it.

use super::{assert_values, frame_of};
use crate::harness::*;

#[test]
fn a_call_that_a_stop_would_break_is_left_alone() {
    let target = start(fixture("values/moments.c"), "").settled(0);
    let switches = || status_of(target.thread_named("polling"), "voluntary_ctxt_switches");
    let before = switches();
    let process = dump(format!("--args --locals --registers --print harm {target}"));
    let polling = named(&process["threads"], "polling");
    assert_values(polling, "polls in_register = <unavailable>");
    let [saved, argument] = if system::IS_AARCH64 {
        ["x19", "x2"]
    } else {
        ["rbx", "rdx"]
    };
    assert!(
        polling["registers"][saved].is_null() && polling["registers"][argument] == "0x1",
        "{polling}"
    );
    assert_eq!(
        (
            switches(),
            &polling["stopped_us"],
            &process["values"][0]["value"]
        ),
        (before, &0.into(), &"0".into())
    );
}

#[test]
fn sleeping_calls_come_through_unharmed() {
    let mut target = start(fixture("harm/blocking_calls.c"), "").settled(1);
    for _ in 0..5 {
        dump(format!("--args --locals --registers {target}"));
    }
    assert!(target.is_free());
    assert_eq!(target.ask(), [0.0, 7.0]);
}

#[test]
fn without_a_stop_the_stack_still_tells_much() {
    let target = start(super::c_program("gcc -O0"), "").settled(0);
    let process = dump(format!("--args --locals --no-stop {target}"));
    assert!(
        list(&process["threads"])
            .iter()
            .all(|thread| thread["stopped_us"] == 0)
    );
    assert_values(named(&process["threads"], "worker"), super::C_AT_ANY_LEVEL);
}

#[test]
fn a_callers_word_counts_only_by_the_one_way_from_its_call() {
    let target = start(fixture("values/moments.c"), "").settled(0);
    assert_values(
        named(&dump(format!("--args {target}"))["threads"], "bouncing"),
        "ping depth = <optimized out>",
    );
    assert_values(
        named(&dump(format!("--args {target}"))["threads"], "forking"),
        "joined number = <optimized out>",
    );
    assert_values(
        named(&dump(format!("--args {target}"))["threads"], "floating"),
        "given_float ratio = 2.25",
    );
    let target = start(super::c_program("gcc -O2"), "").settled(0);
    assert_values(
        named(&dump(format!("--args {target}"))["threads"], "worker"),
        "after_tail_call changed = 107",
    );
}

#[test]
fn a_half_built_frame_shows_no_leftovers() {
    for compiler in ["gcc", "clang"] {
        let target = start(
            built_by(&format!(
                "{compiler} -O0 -g -pthread $F/values/moments.c -o fixture"
            )),
            "calling",
        )
        .settled(1);
        let (mut known, mut unknown) = (0, 0);
        until(
            "it was seen both within and without a function's body",
            || {
                let output = rstack(&format!(
                    "-j --args -n 1 --thread calling --repeat 200 --interval 0 {target}"
                ))
                .ok();
                for line in output.stdout.lines() {
                    let dump: serde_json::Value = serde_json::from_str(line).unwrap();
                    let frame = &dump["processes"][0]["threads"][0]["frames"][0];
                    let Some(expected) = frame["function"]
                        .as_str()
                        .and_then(|name| name.strip_prefix("takes_"))
                    else {
                        continue;
                    };
                    for value in list(&frame["args"])
                        .iter()
                        .map(|argument| &argument["value"])
                    {
                        assert!(
                            *value == "<unavailable>" || *value == expected,
                            "{compiler}: {frame}"
                        );
                        *if *value == "<unavailable>" {
                            &mut unknown
                        } else {
                            &mut known
                        } += 1;
                    }
                }
                known > 10 && unknown > 10
            },
        );
    }
}

#[test]
fn vector_registers_are_known_where_a_thread_was_interrupted() {
    let target = start(fixture("values/moments.c"), "spinning").settled(1);
    let spinning = eventually("it spins", || {
        Some(dump(format!("--args {target}")))
            .filter(|process| functions(named(&process["threads"], "spinning"))[0] == "spins")
    });
    assert_values(
        named(&spinning["threads"], "trapped"),
        "traps ratio = 1.75\ntraps count = 7",
    );
    assert_values(
        named(&spinning["threads"], "spinning"),
        "spins ratio = 3.5\nspins on_heap = 0x_ \"may change\"",
    );
    // The thread ran on, so what it points to on the heap is from a later moment than the pointer.
    let arguments = &frame_of(named(&spinning["threads"], "spinning"), "spins")["args"];
    assert_eq!(
        ["ratio", "on_heap", "constant"].map(|name| named(arguments, name)["read_later"].clone()),
        [false, true, false]
    );
    assert_eq!(
        rstack(&format!("--args {target}"))
            .ok()
            .stdout
            .matches("\"may change\" [read later], ")
            .count(),
        1
    );
}

#[test]
fn threads_with_different_values_are_not_grouped() {
    let target = start(fixture("values/moments.c"), "").settled(0);
    assert!(
        rstack(&format!("-g --thread alike {target}"))
            .ok()
            .stdout
            .starts_with("2 threads")
    );
    let text = rstack(&format!("-g --args --thread alike {target}"))
        .ok()
        .stdout;
    assert!(
        text.contains("alike (argument=0x1)") && text.contains("alike (argument=0x2)"),
        "{text}"
    );
}

#[test]
fn our_own_stops_do_not_make_a_thread_move() {
    let target = start(super::c_program("gcc -O2"), "").settled(0);
    for options in ["--args", "--args --consistent", "--registers --kernel"] {
        // On a busy machine it can be preempted on its way back to sleep, which is a run too.
        let (output, worker) = eventually("it is found stuck", || {
            let output = rstack(&format!("-j {options} --repeat 2 --interval 20ms {target}")).ok();
            let last: serde_json::Value =
                serde_json::from_str(output.stdout.lines().last().unwrap()).unwrap();
            let worker = named(&last["processes"][0]["threads"], "worker").clone();
            (worker["stuck"] == true).then_some((output, worker))
        });
        assert!(
            worker["stopped_us"] != 0 && worker["wait"]["kind"] == "signal",
            "{worker}"
        );
        let has_kernel_frames =
            options.contains("--kernel") && !output.stderr.contains("no kernel frames");
        assert_eq!(
            worker["frames"][0]["module"] == "[kernel]",
            has_kernel_frames
        );
    }
}

#[test]
fn a_program_without_variables_gets_a_warning() {
    for (build, is_warned) in [("gcc -O2 -s", true), ("gcc -O2", false)] {
        let target = start(super::c_program(build), "").settled(0);
        let output = rstack(&format!("--args {target}")).ok();
        assert_eq!(
            output.stderr.contains("no variables are shown for "),
            is_warned,
            "{}",
            output.stderr
        );
    }
    let target = start(
        built_by("clang -O2 -gline-tables-only -pthread $F/values/values.c -o fixture"),
        "",
    )
    .settled(0);
    assert_has(
        &rstack(&format!("--locals {target}")).ok().stderr,
        "that takes full debug information",
    );
}
