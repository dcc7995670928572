//! `--stack-usage`.

use crate::cores::crashed;
use crate::harness::*;
use crate::values::frame_of;

#[test]
fn frame_sizes_agree_with_the_compilers() {
    for level in ["-O0", "-O2", "-O2 -fno-omit-frame-pointer"] {
        let program = built_by(&format!(
            "gcc {level} -g -fstack-usage -c $F/values/frames.c; gcc -pthread frames.o -o fixture"
        ));
        let table = std::fs::read_to_string(program.with_file_name("frames.su")).unwrap();
        let target = start(&program, "").settled(0);
        let process = dump(format!("--stack-usage {target}"));
        let sized =
            ["rest", "small", "medium", "large", "sized"].map(|function| ("sized", function));
        for (thread, function) in sized
            .into_iter()
            .chain([("nearly_full", "even"), ("nearly_full", "odd")])
        {
            let bytes = &frame_of(named(&process["threads"], thread), function)["stack_bytes"];
            assert_has(&table, &format!(":{function}\t{bytes}\tstatic\n"));
        }
    }
}

#[test]
fn used_is_set_against_available_without_a_stop() {
    let program = fixture("values/frames.c");
    let target =
        spawn(command("sh").args(["-c", &format!("ulimit -s 2048; exec {}", program.display())]))
            .ready()
            .settled(0);
    let process = dump(format!("--stack-usage {target}"));
    assert!(
        list(&process["threads"])
            .iter()
            .all(|thread| thread["stopped_us"] == 0)
    );
    assert_eq!(process["threads"][0]["stack"]["size_bytes"], 2 << 20);
    for (name, least, is_near) in [
        ("sized", 103_000.0, false),
        ("nearly_full", 450_000.0, true),
        ("on_alt_stack", 50_000.0, false),
    ] {
        let stack = &named(&process["threads"], name)["stack"];
        assert!(
            (least..1.1 * least + 8192.0).contains(&number(&stack["used_bytes"])),
            "{name}: {stack}"
        );
        assert_eq!(
            (&stack["size_bytes"], &stack["near_overflow"]),
            (&(512 << 10).into(), &is_near.into()),
            "{name}"
        );
    }
    // The distance from one stack to another is no frame's size.
    let mut frames = list(&named(&process["threads"], "on_alt_stack")["frames"]).iter();
    assert!(frames.find(|frame| frame["signal"] == true).unwrap()["stack_bytes"].is_null());
}

#[test]
fn a_stack_on_the_heap_has_no_size() {
    let target = start(fixture("stacks/shapes.c"), "").settled(0);
    let stack =
        dump(format!("--stack-usage --thread in_context {target}"))["threads"][0]["stack"].take();
    assert!(
        stack["size_bytes"].is_null()
            && stack["near_overflow"].is_null()
            && number(&stack["used_bytes"]) < 4096.0,
        "{stack}"
    );
}

#[test]
fn recursion_is_folded_in_the_text_only() {
    let target = start(fixture("values/frames.c"), "").settled(0);
    let text = rstack(&format!("--stack-usage --thread nearly_full {target}"))
        .ok()
        .stdout;
    assert_has(&text, "%), near overflow\n#0 ");
    assert_has(
        &text,
        "    ... recursion: the 2 frames above repeat 500 times in all; #",
    );
    assert_eq!(
        (
            text.matches(" in odd ").count(),
            text.matches(" in nearly_full ").count()
        ),
        (2, 1),
        "{text}"
    );
    let process = dump(format!("--stack-usage --thread nearly_full {target}"));
    assert_eq!(
        functions(&process["threads"][0])
            .iter()
            .filter(|&&name| name == "odd")
            .count(),
        500
    );
}

#[test]
fn an_overflow_is_plain_in_its_core() {
    for thread in ["main", "other"] {
        let Some((_directory, core)) = crashed(&fixture("values/frames.c"), thread) else {
            return;
        };
        let text = rstack(&format!("--stack-usage --core {}", core.display()))
            .ok()
            .stdout;
        let first = text.split("\n\n").nth(1).unwrap();
        assert!(
            first.contains("%), overflowed\n")
                && first.contains(" in runaway ")
                && first.lines().count() < 20,
            "{text}"
        );
    }
}

#[test]
fn stacks_that_share_a_mapping_have_their_own_sizes() {
    let target = start(fixture("heap/reachable.c"), "").settled(0);
    let process = dump(format!("--stack-usage --thread shares_mapping {target}"));

    assert_eq!(list(&process["threads"]).len(), 4);
    for thread in list(&process["threads"]) {
        let stack = &thread["stack"];
        assert!(
            stack["size_bytes"] == 256 << 10 && number(&stack["used_bytes"]) < 16_384.0,
            "{stack}"
        );
    }
}
