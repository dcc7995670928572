//! Each format, read back by a real reader.

use crate::harness::*;
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools");

pub const FORMATS: [&str; 9] = [
    "callgrind",
    "pprof",
    "folded",
    "flamegraph",
    "firefox",
    "speedscope",
    "dot",
    "text",
    "json",
];

/// Options that write each format to a file of its name.
pub fn all_formats(directory: &Path) -> String {
    FORMATS
        .map(|format| format!("--export {format}={}/{format}", directory.display()))
        .join(" ")
}

/// The recording of a recursive C++ program.
static RECORDING: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = fixture("numbers/recursion.cpp").with_file_name("run.rtop");
    let target = start(fixture("numbers/recursion.cpp"), "");
    rtop(&format!("{target} -d 1.5 --save {}", path.display())).ok();
    path
});

fn exported(options: &str) -> tempfile::TempDir {
    let directory = scratch();
    rtop(&format!(
        "--open {} {options} {}",
        RECORDING.display(),
        all_formats(directory.path())
    ))
    .ok();
    directory
}

fn read(directory: &Path, format: &str) -> String {
    std::fs::read_to_string(directory.join(format)).unwrap()
}

/// The number in the given column of the line that has `part`.
#[track_caller]
fn column(text: &str, part: &str, column: usize) -> f64 {
    let line = text
        .lines()
        .find(|line| line.contains(part))
        .unwrap_or_else(|| panic!("no {part} in {text}"));
    line.split_whitespace()
        .nth(column)
        .unwrap()
        .trim_end_matches("us")
        .replace(',', "")
        .replace('.', "0")
        .parse()
        .unwrap()
}

fn pprof(directory: &Path, options: &str) -> String {
    by_readers(
        directory,
        &format!("go tool pprof -unit=us -nodefraction=0 {options} pprof 2>&1"),
    )
}

/// Checks that every reader finds the same total, and returns it.
fn agreed_total(directory: &Path) -> f64 {
    let total = Folded::parse(&read(directory, "folded")).total();
    let json: Value = serde_json::from_str(&read(directory, "json")).unwrap();
    assert_eq!(
        list(&json["functions"])
            .iter()
            .map(|function| number(&function["self"]))
            .sum::<f64>(),
        total
    );
    let annotated = by_readers(
        directory,
        "callgrind_annotate --auto=no callgrind 2>warnings",
    );
    assert_eq!(
        (
            column(&annotated, "PROGRAM TOTALS", 0),
            read(directory, "warnings").as_str()
        ),
        (total, "")
    );
    let top = pprof(directory, "-top");
    assert_has(
        &top,
        &if total == 0.0 {
            "of 0 total".into()
        } else {
            format!("of {total}us total")
        },
    );
    let svg = read(directory, "flamegraph");
    assert_eq!(
        roxmltree::Document::parse(&svg)
            .unwrap()
            .root_element()
            .attribute("data-total"),
        Some(total.abs().to_string().as_str())
    );
    let firefox: Value = serde_json::from_str(&read(directory, "firefox")).unwrap();
    let milliseconds: f64 = list(&firefox["threads"])
        .iter()
        .flat_map(|thread| list(&thread["samples"]["weight"]))
        .map(number)
        .sum();
    assert_near(
        "the weights for Firefox",
        milliseconds,
        total / 1000.0,
        1.0 + total / 1e5,
    );

    let speedscope: Value = serde_json::from_str(&read(directory, "speedscope")).unwrap();
    let profiles = list(&speedscope["profiles"]).iter();
    let weights = profiles.flat_map(|profile| list(&profile["weights"]));
    assert_eq!(weights.map(number).sum::<f64>(), total);
    by_readers(directory, "dot -Tsvg dot > graph.svg");
    total
}

#[test]
fn totals_agree_under_every_filter() {
    let total = |options| agreed_total(exported(options).path());
    let (all, worker) = (total(""), total("--thread work --by-thread"));
    assert_near("the worker's share", worker / all, 0.5, 0.05);
    assert_eq!(total("--focus ping") + total("--ignore ping"), all);
    assert_eq!(total("--to 0.7") + total("--from 700ms"), all);
    assert_eq!(total("--metric cpu") + total("--metric off-cpu"), all);
}

#[test]
fn a_profile_without_samples_is_a_valid_file() {
    assert_eq!(agreed_total(exported("--focus nothing").path()), 0.0);
}

#[test]
fn recursion_counts_once_and_overloads_stay_apart() {
    let directory = exported("");
    let (path, folded) = (
        directory.path(),
        Folded::parse(&read(directory.path(), "folded")),
    );
    let json: Value = serde_json::from_str(&read(path, "json")).unwrap();
    let (inclusive, top) = (
        by_readers(
            path,
            "callgrind_annotate --inclusive=yes --auto=no --threshold=100 callgrind",
        ),
        pprof(path, "-top"),
    );
    for function in [
        "nest(int)",
        "ping(int)",
        "pong(int)",
        "shapes::area(int)",
        "shapes::area(double)",
    ] {
        let expected = folded.under(function);
        assert!(
            expected > 0.0 && named(&json["functions"], function)["total"] == expected,
            "{function}"
        );
        assert_eq!(
            column(&inclusive, &format!("recursion.cpp:{function} ["), 0),
            expected,
            "{function}: {inclusive}"
        );
        assert_eq!(column(&top, function, 3), expected, "{function}: {top}");
    }
    let text = read(path, "text");
    [
        "  nest\n",
        "  shapes::area(int)\n",
        "  > ping\n",
        "  < nest\n",
        "percentages are of all",
    ]
    .iter()
    .for_each(|part| assert_has(&text, part));
    assert_has(
        &read(exported("--full-names").path(), "text"),
        "  nest(int)\n",
    );
}

#[test]
fn callgrind_has_edges_lines_objects_and_events() {
    let directory = exported("");
    let (path, text) = (directory.path(), read(directory.path(), "callgrind"));
    ["events: wall cpu off-cpu", "no call counts", "libc.so.6"]
        .iter()
        .for_each(|part| assert_has(&text, part));
    assert_has(
        &by_readers(
            path,
            "callgrind_annotate callgrind ${F}numbers/recursion.cpp",
        ),
        "OWN_FRAME void area(int)",
    );
    assert_has(
        &by_readers(
            path,
            &format!("'{TOOLS}'/bin/gprof2dot -f callgrind callgrind"),
        ),
        "\"nest(int)\" -> \"ping(int)\"",
    );
}

#[test]
fn pprof_has_lines_inlined_calls_mappings_and_labels() {
    let directory = exported("");
    let top = pprof(directory.path(), "-top");
    assert_has(&top, "spin_us (inline)");
    assert_has(&top, "File: fixture\n");
    assert_has(
        &pprof(directory.path(), "-top -lines -sample_index=cpu"),
        "recursion.cpp:5",
    );
    assert_has(&pprof(directory.path(), "-tags"), "worker");
    ["lock-blame/microseconds", "libc.so.6"]
        .iter()
        .for_each(|part| assert_has(&pprof(directory.path(), "-raw"), part));
}

#[test]
fn graphviz_draws_the_functions_and_their_calls() {
    let directory = exported("");
    let svg = by_readers(directory.path(), "dot -Tsvg dot");
    ["ping", "shapes::area(double)"]
        .iter()
        .for_each(|name| assert_has(&svg, &format!(">{name}</text>")));

    let calls = r#"gvpr 'E { printf("%s > %s\n", tail.label, head.label) }' dot"#;
    let is_nest_to_ping = |call: &str| call.starts_with("nest\\n") && call.contains("> ping\\n");
    assert!(
        by_readers(directory.path(), calls)
            .lines()
            .any(is_nest_to_ping)
    );
}

#[test]
fn speedscope_has_the_stacks_of_each_thread_and_fits_its_schema() {
    let directory = exported("--by-thread");
    let schema = format!(
        "'{TOOLS}'/speedscope/node_modules/speedscope/dist/release/file-format-schema.json"
    );
    let validate = format!("'{TOOLS}'/bin/check-jsonschema --schemafile {schema} speedscope");
    by_readers(directory.path(), &validate);

    let file: Value = serde_json::from_str(&read(directory.path(), "speedscope")).unwrap();
    let profiles = list(&file["profiles"]);
    let name = |frame: &Value| file["shared"]["frames"][number(frame) as usize]["name"].to_string();
    let stacks = profiles
        .iter()
        .flat_map(|profile| list(&profile["samples"]));
    let mut stacks = stacks.map(|stack| list(stack).iter().map(name).collect::<String>());
    assert!(stacks.any(|stack| stack.contains(r#""nest(int)""ping(int)""#)));
    assert_eq!(profiles.len(), 2);
}

#[test]
fn pprof_knows_the_heap_by_its_usual_names() {
    let directory = scratch();
    std::fs::write(directory.path().join("run"), crate::recordings::released(2)).unwrap();
    shell(
        directory.path(),
        &format!("{RTOP} --open run --export pprof=pprof"),
    );

    for option in ["-inuse_space", "-sample_index=inuse-space"] {
        let top = format!("go tool pprof -top -unit=B {option} pprof 2>&1");
        let top = by_readers(directory.path(), &top);
        let is_kept = |line: &str| line.trim().starts_with("10000B") && line.ends_with(" keep");
        assert!(top.lines().any(is_kept), "{top}");
    }
}

#[test]
fn an_export_is_whole_or_absent() {
    let (directory, target) = (scratch(), start(fixture("parked.c"), "1 1 1").settled(1));
    let switches = || status_of(target.thread_named("busy"), "voluntary_ctxt_switches");
    let before = switches();
    for place in [
        "--export json=/nowhere/x",
        "--export json -o /tmp",
        "--save /nowhere/x",
    ] {
        rtop(&format!("{target} {place}")).fails(1, "cannot write /");
    }
    assert_eq!(switches(), before);
    let script = format!(
        "echo old > graph; ulimit -f 1; {RTOP} --open {} --export flamegraph=graph 2>&1 || true; ls -A; cat graph",
        RECORDING.display()
    );
    assert!(
        shell(directory.path(), &script).starts_with("rtop: cannot write graph: File too large\n")
    );
    assert_eq!(shell(directory.path(), "ls -A; cat graph"), "graph\nold\n");
    shell(
        directory.path(),
        &format!("{RTOP} {target} -d 0.1 --export callgrind; test -s callgrind.out.{target}"),
    );
}
