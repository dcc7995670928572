//! Debug information in each shape that the compilers' options give it.

use crate::harness::*;
use serde_json::Value;

const SOURCE: &str = "names/templates.cpp";

fn started(compiler: &str) -> Running {
    let script =
        format!("{compiler} -O2 -c $F/{SOURCE}; {compiler} -O2 -pthread templates.o -o fixture");
    start(built_by(&script), "").settled(0)
}

/// The frame of the worker whose name has this part.
#[track_caller]
fn frame_of<'a>(process: &'a Value, part: &str) -> &'a Value {
    let worker = named(&process["threads"], "worker");
    let index = functions(worker).iter().position(|it| it.contains(part));
    &worker["frames"][index.unwrap_or_else(|| panic!("no {part} in {worker:#}"))]
}

#[track_caller]
fn assert_calls_and_lines(target: &Running, compiler: &str) {
    let process = dump(target);
    for (function, is_inlined) in [
        ("stow", true),
        ("fill", false),
        ("push", true),
        ("worker", false),
    ] {
        let frame = frame_of(&process, function);
        assert!(
            frame["line"] == line_of(SOURCE, &format!("in {function}"))
                && frame["inlined"] == is_inlined,
            "{compiler}: {frame}"
        );
    }
}

#[track_caller]
fn assert_complete(compiler: &str) {
    let target = started(compiler);
    assert_calls_and_lines(&target, compiler);

    let printed = rstack(&format!("--print depot::shelf.items[1].weight {target}"));
    assert!(
        printed.stdout.contains("weight = 5"),
        "{compiler}: {printed:?}"
    );
}

#[test]
fn from_gcc() {
    for flags in [
        "-gdwarf-2",
        "-gdwarf-3",
        "-g3 -gdwarf64 -gsplit-dwarf",
        "-g -gz -gsplit-dwarf",
        "-gdwarf-4 -fdebug-types-section",
        "-gdwarf-4 -fdebug-types-section -gsplit-dwarf",
        "-gdwarf-5 -fdebug-types-section -gsplit-dwarf",
        "-g -flto",
    ] {
        assert_complete(&format!("g++ {flags}"));
    }
}

#[test]
fn from_clang() {
    for flags in [
        "-gdwarf-2",
        "-g -gdwarf64",
        "-g -gsplit-dwarf=single",
        "-gdwarf-4 -gsplit-dwarf=single -fdebug-types-section",
        "-g -gsimple-template-names -gsce",
        "-g -gembed-source",
        "-g -gsplit-dwarf -fbasic-block-sections=all",
    ] {
        assert_complete(&format!("clang++-19 {flags}"));
    }
}

#[test]
fn without_variables() {
    for compiler in ["g++ -g1", "clang++-19 -gline-tables-only"] {
        assert_calls_and_lines(&started(compiler), compiler);
    }
}

#[test]
fn with_nothing_but_line_tables() {
    let process = dump(started("clang++-19 -gline-directives-only"));

    // No entry tells of the inlined call, so the frame has the line within that.
    let frame = frame_of(&process, "fill");
    assert_eq!(frame["line"], line_of(SOURCE, "in stow"));
    assert_eq!(frame["file"], source(SOURCE).to_str().unwrap());
}
