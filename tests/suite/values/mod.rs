//! Arguments, locals, registers and globals.

mod containers;
mod globals;
pub mod oracle;
mod unknowns;

use crate::harness::*;
use oracle::Comparison;
use serde_json::Value;
use std::path::PathBuf;

pub fn c_program(compiler: &str) -> PathBuf {
    built_by(&format!(
        "{compiler} -g -pthread $F/values/values.c -o fixture"
    ))
}

pub fn cpp_program(compiler: &str) -> PathBuf {
    built_by(&format!(
        "{compiler} -std=c++17 -g -pthread $F/values/values.cpp -o fixture"
    ))
}

pub fn rust_program(level: u8) -> PathBuf {
    built_by(&format!(
        "rustc --edition 2021 -g -C opt-level={level} $F/values/values.rs -o fixture"
    ))
}

/// The innermost frame of a function, whatever its scope and parameters.
#[track_caller]
pub fn frame_of<'a>(thread: &'a Value, function: &str) -> &'a Value {
    let is_it = |name: &&str| {
        !name.contains("operator()")
            && name.split(['(', '<']).next().unwrap().rsplit("::").next() == Some(function)
    };
    let names = functions(thread);
    &thread["frames"][names
        .iter()
        .position(is_it)
        .unwrap_or_else(|| panic!("{function} is not in {names:?}"))]
}

/// A value, with each address spelt `0x_`.
pub fn without_addresses(value: &str) -> String {
    regex::Regex::new("0x[0-9a-f]{5,}")
        .unwrap()
        .replace_all(value, "0x_")
        .into_owned()
}

/// Checks variables, given as lines of `function name = value`.
#[track_caller]
pub fn assert_values(thread: &Value, expected: &str) {
    for line in expected
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
    {
        let (place, value) = line.split_once(" = ").unwrap();
        let (function, name) = place.split_once(' ').unwrap();
        let frame = frame_of(thread, function);
        let found = list(&frame["locals"])
            .iter()
            .chain(list(&frame["args"]))
            .find(|variable| variable["name"] == name);
        let found = found.unwrap_or_else(|| panic!("{name} is not in {frame}"));
        assert_eq!(
            without_addresses(found["value"].as_str().unwrap()),
            value,
            "{place}"
        );
    }
}

/// Compares a fixture with gdb, and returns our dump of its worker.
#[track_caller]
fn compared(what: &str, program: PathBuf) -> Value {
    named(
        &compare(what, &start(program, "").settled(0))["threads"],
        "worker",
    )
    .clone()
}

#[track_caller]
fn compare(what: &str, target: &Running) -> Value {
    let process = dump(format!("--args --locals {target}"));
    let Comparison {
        theirs,
        ours,
        lacking,
        wrong,
    } = Comparison::of(&process, &["-p", &target.to_string()]);
    println!("{what}: {ours} of gdb's {theirs} scalars; lacking {lacking:#?}");
    assert!(wrong.is_empty(), "{what}: {wrong:#?}");
    assert!(
        theirs >= 50 && ours * 10 >= theirs * 9,
        "{what}: {ours} of {theirs}"
    );
    process
}

pub const C_AT_ANY_LEVEL: &str = r#"
    scalars tiny = -5 '\373'
    scalars large = -9000000000
    scalars text = 0x_ "hello, world"
    scalars colour = BLUE
    scalars calls = 42
    scalars huge = 8873554201597605810476922437632
    scalars precise = 1.75
    scalars wave = 7 + 2.5i
    folded_in doubled = 14
    aggregates split = {first = 30, second = 40}
    aggregates length = 99
    aggregates flags = {small = 5, negative = -7, on = true, wide = 549755813888, mode = WRITE}
    aggregates word = {number = 131073, halves = {1, 2}}
    aggregates squares = {0, 1, 4, 9}
    aggregates name = "bob"
    forgets constant = 250
    forgets kept_by_caller = 7000"#;

const C_UNOPTIMISED: &str = r#"
    scalars truth = true
    scalars part = 1.5
    scalars ratio = 0.1
    scalars byte = 200 '\310'
    scalars most = 18446744073709551608
    scalars access = (READ | RUN)
    scalars to_global = 0x_ <chosen>
    scalars nothing = 0x0
    scalars nowhere = 0x7 <unavailable>
    aggregates corner = {x = -1, y = 2}
    aggregates varying = {0, 10, 20}
    aggregates later = <unavailable>
    after_tail_call changed = 107"#;

#[test]
fn c_values_equal_gdbs() {
    for compiler in [
        "gcc -O0",
        "gcc -O2",
        "gcc -O2 -gdwarf-4",
        "gcc -O2 -flto",
        "clang -O0",
        "clang -O2",
        "clang -O2 -gdwarf-4",
    ] {
        let worker = compared(compiler, c_program(compiler));
        assert_values(&worker, C_AT_ANY_LEVEL);
        assert_values(
            &worker,
            if compiler.contains("-O0") {
                C_UNOPTIMISED
            } else {
                ""
            },
        );
        let truth = &named(&frame_of(&worker, "scalars")["args"], "truth")["value"];
        assert!(
            truth == "true" || truth == "<optimized out>",
            "{compiler}: {truth}"
        );
    }
}

const CPP_AT_ANY_LEVEL: &str = r#"
    generic value = 21
    generic letter = 113 'q'
    generic state = State::Idle
    generic wide = 233 'é'
    library brief = "short"
    library empty = ""
    library numbers = {1, 2, 3}
    library owned = 0x_ -> 42
    library none = 0x0
    library ring = 0x_ -> {value = 1, next = 0x_ -> <cycle>}
    library some = 5
    library absent = std::nullopt
    library fixed = {8, 9}
    library words = {"one", "two"}
    serve this = 0x_ <shop::till>
    serve customer = @0x_: "a customer with a long name"
    serve item = @0x_: {id = 2, price = 0.75}
    serve total = 407"#;

#[test]
fn cpp_values_equal_gdbs() {
    for compiler in ["g++ -O0", "g++ -O2", "clang++ -O0", "clang++ -O2"] {
        let worker = compared(compiler, cpp_program(compiler));
        assert_values(&worker, CPP_AT_ANY_LEVEL);
        assert_values(
            &worker,
            &format!("library lengthy = \"{}\"... (300 bytes)", "x".repeat(200)),
        );
        assert_values(
            &worker,
            if compiler.contains("-O0") {
                "library view = \"a view\""
            } else {
                ""
            },
        );
    }
}

#[test]
fn the_types_of_libcxx() {
    let probe = "echo '#include <string>' | clang++ -stdlib=libc++ -x c++ -shared -o /dev/null -";
    if possible(
        run(command("sh").args(["-c", probe])).code == Some(0),
        "libc++",
    ) {
        let worker = compared("libc++", cpp_program("clang++ -O1 -stdlib=libc++"));
        assert_values(&worker, CPP_AT_ANY_LEVEL);
    }
}

#[test]
fn rust_values_equal_gdbs() {
    let expected = r#"
        scalars tiny = -5
        scalars letter = 'é'
        scalars colour = Colour::Green
        folded_in doubled = 42
        library text = "a str"
        library slice = [10, 20]
        library point = 0x_ -> Point {x: -1, y: 2}
        library owned = "héllo"
        library numbers = vec![1, 2, 3]
        library words = vec!["one", "two"]
        library some = Some(5)
        library none = None
        library niche = Some("inner")
        library good = Ok(1)
        library bad = Err("broken")
        library shapes = [Shape::Dot, Shape::Circle(1.5), Shape::Box {width: 3, label: "lid"}]
        library boxed = 0x_ -> Point {x: -1, y: 2}
        library counted = 0x_ -> 11
        library shared = 0x_ -> Colour::Red
        library tuple = (1, -2, ())"#;
    for level in [0, 2] {
        let worker = compared(&format!("rustc -O{level}"), rust_program(level));
        assert_values(&worker, expected);
        assert_values(
            &worker,
            &if level == 0 {
                format!("scalars huge = {}", u128::MAX)
            } else {
                String::new()
            },
        );
    }
}

#[test]
fn the_values_of_a_real_program_equal_gdbs() {
    let script = "import json, queue, sys, threading
threading.Thread(target=lambda: json.loads('[{}]', object_hook=lambda _: queue.Queue().get()), daemon=True).start()
print('ready', flush=True); sys.stdin.read()";
    let target = spawn(servers::attachable("python3").args(["-c", script]))
        .ready()
        .settled(0);
    let version = rstack(&format!("--print PyList_Type.tp_name {target}"));
    if possible(
        !version.stderr.contains("no debug information"),
        "a python3 with debug information",
    ) {
        assert_has(&version.ok().stdout, " \"list\"\n");
        compare("python3", &target);
        assert!(
            !rstack(&format!("--args {target}"))
                .ok()
                .stderr
                .contains("no variables are shown")
        );
    }
}

#[test]
fn debug_information_in_every_packaging() {
    let packagings = [
        ("-gsplit-dwarf", ""),
        ("-gsplit-dwarf -gdwarf-4", ""),
        (
            "-gsplit-dwarf -gdwarf-4 -fdebug-types-section",
            "dwp -e fixture; rm *.dwo",
        ),
        ("-fdebug-types-section", ""),
        ("-fdebug-types-section -gdwarf-4", ""),
        (
            "-gdwarf-2 -gz",
            "objcopy --only-keep-debug fixture f.debug; objcopy -S --add-gnu-debuglink=f.debug fixture",
        ),
        ("", "cp fixture twin; dwz -m shared fixture twin"),
    ];
    let clang = (
        "clang",
        "-gsplit-dwarf",
        "llvm-dwp fixture.dwo -o fixture.dwp; rm *.dwo",
    );
    for (compiler, flags, then) in packagings
        .map(|(flags, then)| ("gcc", flags, then))
        .into_iter()
        .chain([clang])
    {
        let compile = format!("{compiler} -O2 -g {flags} -c $F/values/values.c -o fixture.o");
        let target = start(
            built_by(&format!(
                "{compile}; {compiler} -pthread fixture.o -o fixture; {then}"
            )),
            "",
        )
        .settled(0);
        let process = dump(format!(
            "--args --locals --print server.clients[1]->at {target}"
        ));
        assert_eq!(process["values"][0]["value"], "{x = 3, y = 4}", "{compile}");
        assert_values(named(&process["threads"], "worker"), C_AT_ANY_LEVEL);
    }
}

#[test]
fn text_has_arguments_in_the_frame_and_locals_below() {
    let target = start(c_program("gcc -O0"), "").settled(0);
    let text = rstack(&format!("--args --locals --thread worker {target}"))
        .ok()
        .stdout;
    assert_has(&text, " forgets (constant=250, kept_by_caller=7000) at ");
    assert_has(
        &without_addresses(&text),
        " in folded_in (depth=7, where=0x_) at ",
    );
    assert_has(&text, " [inlined]\n        doubled = 14\n#");
    let only_locals = rstack(&format!("--locals {target}")).ok().stdout;
    assert!(
        only_locals.contains(" in forgets () at ") && only_locals.contains("doubled = 14"),
        "{only_locals}"
    );
    assert!(
        dump(&target)["threads"][0]["frames"][0]
            .get("args")
            .is_none()
    );
}

#[test]
fn registers_equal_gdbs() {
    let target = start(c_program("gcc -O2"), "").settled(0);
    let ours = dump(format!("--registers {target}"))["threads"][0]["registers"].take();
    let theirs = run(command("gdb").args([
        "-batch",
        "-nx",
        "-ex",
        "info registers",
        "-ex",
        if system::IS_AARCH64 {
            "info registers tpidr"
        } else {
            "info registers fs_base"
        },
        "-p",
        &target.to_string(),
    ]));
    for (name, value) in ours.as_object().unwrap() {
        // The thread sleeps in a call. See `system::is_same_pc`.
        let value = hex(value.as_str().unwrap()) - if name == "pc" { 4 } else { 0 };
        assert_has(&theirs.stdout, &format!("\n{name:<15}{value:#x} "));
    }
    assert_eq!(
        ours.as_object().unwrap().len(),
        if system::IS_AARCH64 { 35 } else { 19 }
    );
}

#[test]
fn the_ui_gets_one_threads_frames_with_arguments() {
    use rstack_tools::{dump::frames_with_arguments, module::Catalog, target::Process};
    let target = start(c_program("gcc -O2"), "").settled(0);
    let (process, catalog) = (
        Process::open(target.pid()).unwrap().into(),
        Catalog::new(Default::default()),
    );
    let lines = frames_with_arguments(&process, target.thread_named("worker"), &catalog).unwrap();
    assert!(
        lines[0].starts_with("#0  pause ()") && target.is_free(),
        "{lines:?}"
    );
    assert_has(
        &lines.join("\n"),
        " forgets (constant=250, kept_by_caller=7000) at ",
    );
    assert!(frames_with_arguments(&process, 1, &catalog).is_err());
}
