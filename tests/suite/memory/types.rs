//! What the blocks are, and by which way they are held.

use super::*;
use rstack_tools::memory::{self, Progress};
use rstack_tools::module::Catalog;
use rstack_tools::symbol::Symbolizer;
use rstack_tools::target::Process;
use std::sync::Arc;

/// Each global holds 5,000 objects of a type, by a way that passes through a step.
#[track_caller]
fn assert_held(heap: &Value, expected: &[(&str, &str, &str)]) {
    for (root, step, held) in expected {
        let holder = row(&heap["holders"], "root", root);
        assert_has(holder["path"].as_str().unwrap(), step);
        assert_eq!(
            row(&holder["steps"], "type", held)["blocks"],
            5000,
            "{holder}"
        );
        assert_eq!(
            row(&heap["types"], "type", held)["guessed"],
            false,
            "{held}"
        );
        assert_eq!(holder["also_reached_from"], serde_json::json!([]), "{root}");
    }
}

#[test]
fn types_are_carried_through_the_containers_of_both_cpp_libraries() {
    for compiler in ["g++", "clang++", "clang++ -stdlib=libc++"] {
        let program = built_by(&format!(
            "{compiler} -std=c++17 -O2 -g -pthread $F/memory/grown.cpp -o fixture"
        ));
        let target = start(program, "containers 5000").settled(0);
        let heap = &explain(&target)["memory"]["heap"];
        println!("{compiler}");
        assert_held(
            heap,
            &[
                ("in_vector", "[] -> ", "Plain<1>"),
                ("in_hash", "hash node", "Plain<2>"),
                ("in_list", "list node", "Plain<3>"),
                ("in_deque", "*[] -> ", "Plain<4>"),
                ("in_shared", "map node", "Plain<5>"),
                ("in_forward_list", "list node", "Plain<6>"),
                ("by_base", "Document*[]", "Invoice"),
                ("server", "server.sessions", "Link"),
            ],
        );
        assert_eq!(
            row(&heap["holders"], "root", "untyped")["path"],
            "untyped -> text?"
        );
    }
}

#[test]
fn types_are_carried_through_rusts_containers() {
    let program = built_by("rustc --edition 2024 -O -g $F/memory/grown.rs -o fixture");
    let target = start(program, "").settled(0);
    assert_held(
        &explain(&target)["memory"]["heap"],
        &[
            ("grown::ORDERS", "hash table", "grown::Order"),
            ("grown::SESSIONS", "ArcInner<grown::Session>", "text"),
            ("grown::ROWS", "map node", "grown::Row"),
            ("grown::STATE", "[] -> ", "grown::Job"),
        ],
    );
}

#[test]
fn a_class_is_named_without_debug_information_or_without_rtti() {
    for (flags, root) in [("-s", "globals of fixture"), ("-g0 -fno-rtti", "archive")] {
        let target = grown(flags, "archive 20000").settled(0);
        let heap = &explain(&target)["memory"]["heap"];
        assert_eq!(heap["types"][0]["type"], "Invoice");
        assert_eq!(heap["types"][0]["blocks"], 20_000);
        assert_eq!(heap["holders"][0]["root"], root);
    }
}

#[test]
fn an_old_leak_is_found_and_named() {
    let target = grown("", "leak 10000").settled(0);
    let process = explain(&target);
    assert_has(
        &findings(&process, "memory"),
        "is leaked, since nothing points to it: Letter -> text",
    );
    let lost = &process["memory"]["heap"]["unreachable"][0];
    assert_near("blocks", number(&lost["blocks"]), 20_000.0, 20.0);

    let text = rstack(&format!("--memory {target}")).ok().stdout;
    assert!(text.find("MEMORY").unwrap() < text.find("Memory: ").unwrap());
    assert_has(&text, "What nothing points to");
}

#[test]
fn what_grows_between_two_dumps_is_named() {
    let mut target = grown("", "growing 20000").settled(0);
    let mut tool = start_tool(
        RSTACK,
        &format!("--memory --json --repeat 600 --interval 100ms {target}"),
    );
    tool.line();
    target.ask();

    let process = eventually("a dump has all the new blocks", || {
        let dump: Value = serde_json::from_str(&tool.line()).unwrap();
        let process = dump["processes"][0].clone();
        (process["memory"]["growth"]["holders"][0]["blocks"] == 40_000).then_some(process)
    });
    assert_eq!(process["memory"]["growth"]["types"][0]["name"], "Invoice");
    assert_has(
        &findings(&process, "growing"),
        "what archive holds has grown by 4.6 MiB",
    );
}

#[test]
fn under_another_allocator_objects_are_counted_and_the_rest_is_said_to_be_missing() {
    for (allocator, library) in [
        ("jemalloc", "jemalloc"),
        ("mimalloc", "mimalloc"),
        ("tcmalloc", "tcmalloc_minimal"),
    ] {
        let target = grown(&format!("-Wl,--no-as-needed -l{library}"), "archive 100000").settled(0);
        let process = explain(&target);
        let heap = &process["memory"]["heap"];
        assert_eq!(heap["allocator"], allocator);
        assert_eq!(heap["types"][0]["type"], "Invoice");
        assert_near("objects", number(&heap["types"][0]["blocks"]), 1e5, 100.0);
        assert_eq!(
            (&heap["used_bytes"], &heap["unreachable_bytes"]),
            (&Value::Null, &Value::Null)
        );
        assert_has(&findings(&process, "unknown"), "blocks are not walked");

        if allocator == "tcmalloc" {
            assert!(number(&named(&heap["statistics"], "taken")["bytes"]) > 20e6);
        }
    }
}

#[test]
fn a_heap_that_we_have_no_room_for_is_still_counted() {
    let target = grown("", "archive 20000").settled(0);
    let process = Arc::new(Process::open(target.pid()).unwrap());
    let options = memory::Options {
        consistent: false,
        budget: Some(100_000),
    };
    let (catalog, progress) = (Catalog::new(Default::default()), Progress::new(drop));
    let report = memory::explain(
        &process,
        &catalog,
        &mut Symbolizer::for_values(),
        options,
        &progress,
    )
    .unwrap();

    let heap = report.heap.unwrap();
    assert_eq!(
        (heap.types[0].name.as_str(), heap.types[0].blocks),
        ("Invoice", 20_000)
    );
    assert!(heap.holders.is_empty() && heap.unreachable_bytes.is_none());
    assert!(
        report
            .findings
            .iter()
            .any(|(_, text)| text.contains("holders were not looked for"))
    );
}
