//! The same frames however a program was built, and whatever shape its stack has.

use crate::harness::*;
use serde_json::{Value, json};
use std::time::Duration;

pub const CHAIN: [&str; 4] = ["leaf", "folded_in", "middle", "outer"];

/// Checks names, lines and inlining, and that `chain`'s own frames are no guesses.
#[track_caller]
fn assert_lines(thread: &Value, file: &str, chain: [&str; 4], how: &str) {
    let start = functions(thread)
        .iter()
        .position(|&name| name == chain[0])
        .unwrap_or_else(|| panic!("{how}: {thread:#}"));
    for ((frame, name), plain) in list(&thread["frames"])[start..]
        .iter()
        .zip(chain)
        .zip(CHAIN)
    {
        let is_in_place = frame["line"] == line_of(file, &format!("in {plain}"))
            && frame["file"]
                .as_str()
                .is_some_and(|path| path.ends_with(file));
        // A running thread may be on any line of the innermost function.
        let is_innermost = plain == "leaf";
        assert!(
            frame["function"] == name && frame["inlined"] == (plain == "folded_in"),
            "{how}: {name}: {thread:#}"
        );
        assert!(
            (is_in_place || (is_innermost && thread["state"] == "R"))
                && (is_innermost || frame["guessed"] == false),
            "{how}: {name}: {frame}"
        );
    }
    assert_eq!(thread["end"], "root", "{how}: {thread:#}");
}

#[track_caller]
pub fn assert_both_threads(script: &str, file: &str, chain: [&str; 4]) {
    let target = start(built_by(script), "").settled(1);
    let (process, by_stop) = (
        dump(&target),
        dump(format!("--capture ptrace --thread running {target}")),
    );
    for thread in [
        named(&process["threads"], "blocked"),
        named(&process["threads"], "running"),
        &by_stop["threads"][0],
    ] {
        assert_lines(thread, file, chain, script);
    }
    assert!(
        named(&process["threads"], "blocked")["stopped_us"] == 0
            && list(&process["threads"])
                .iter()
                .all(|thread| thread["end"] == "root"),
        "{script}: {process:#}"
    );
}

#[track_caller]
pub fn assert_c_chain(compiler: &str, then: &str) {
    assert_both_threads(
        &format!("{compiler} -pthread $F/stacks/chain.c -o fixture; {then}"),
        "stacks/chain.c",
        CHAIN,
    );
}

#[test]
fn compilers_and_linkers() {
    for compiler in ["gcc", "clang"] {
        for linker in ["bfd", "gold", "lld", "mold"] {
            assert_c_chain(
                &format!(
                    "{compiler} -O2 -g -fuse-ld={linker} -ffunction-sections -Wl,--gc-sections"
                ),
                "",
            );
        }
    }
}

#[test]
fn link_modes() {
    for flags in [
        "-no-pie",
        "-static",
        "-static-pie",
        "-Wl,-z,noseparate-code",
        "-fno-plt -Wl,--build-id=none",
    ] {
        if flags != "-static-pie"
            || possible(system::can_link("rcrt1.o"), "a glibc with -static-pie")
        {
            assert_c_chain(&format!("gcc -O2 -g {flags}"), "");
        }
    }
}

#[test]
fn optimisation_and_dwarf_versions() {
    for compiler in ["gcc", "clang -fuse-ld=lld"] {
        for flags in [
            "-O0 -g",
            "-O2 -g -flto",
            "-O2 -gdwarf-4",
            "-Os -gdwarf-5 -fno-omit-frame-pointer",
        ] {
            assert_c_chain(&format!("{compiler} {flags}"), "");
        }
    }
}

#[test]
fn unwind_data_in_unusual_places() {
    assert_c_chain("gcc -O2 -g -fno-asynchronous-unwind-tables", "");
    assert_c_chain("gcc -O2 -g -Wl,--no-eh-frame-hdr", "");
}

#[test]
fn musl() {
    for flags in ["-O2", "-O2 -static", "-O0", "-O0 -static"] {
        assert_c_chain(&format!("musl-gcc -g {flags}"), "");
    }
}

#[test]
fn cpp() {
    let middle = "shop::middle(std::string const&, bool)";
    let leaf = "shop::Queue<std::string>::leaf(std::string const&, bool) const";
    for (compiler, folded_in) in [("g++", ""), ("clang++", "(std::string const&, bool)")] {
        let folded_in = format!("shop::(anonymous namespace)::folded_in{folded_in}");
        let script = format!("{compiler} -O2 -g -pthread $F/stacks/chain.cpp -o fixture");
        assert_both_threads(
            &script,
            "stacks/chain.cpp",
            [leaf, &folded_in, middle, "outer(bool)"],
        );
    }
}

#[test]
fn rust() {
    for (flags, leaf) in [
        ("-O", "chain::leaf"),
        ("-C opt-level=0", "chain::leaf"),
        ("-O -C symbol-mangling-version=v0", "chain::leaf::<[u8; 2]>"),
    ] {
        let program = built_by(&format!(
            "rustc -g {flags} --edition 2021 $F/stacks/chain.rs -o fixture"
        ));
        let target = spawn(&mut servers::attachable(program)).ready().settled(1);
        let process = dump(&target);
        for name in ["blocked", "running"] {
            assert_lines(
                named(&process["threads"], name),
                "stacks/chain.rs",
                [leaf, "chain::folded_in", "chain::middle", "chain::outer"],
                flags,
            );
        }
        assert!(folded(format!("{target} -d 0.2")).under(&leaf.replace(';', ",")) > 0.0);
    }
}

#[test]
fn go_also_stripped_and_with_cgo() {
    for (flags, with_c) in [
        ("", false),
        ("-ldflags='-s -w'", false),
        ("-buildmode=pie -ldflags=-s", false),
        ("", true),
        ("-ldflags='-s -w'", true),
    ] {
        let program = built_by(&format!(
            "go build {flags} -o fixture $F/stacks/go/chain.go {}",
            if with_c { "$F/stacks/go/cgo.go" } else { "" }
        ));
        let target = spawn(&mut servers::attachable(program)).ready();
        with_c.then(|| target.thread_named("in_c"));
        let process = eventually("it has blocked", || {
            Some(dump(&target))
                .filter(|process| named(&process["threads"], "blocked")["wait"]["kind"] == "signal")
        });
        assert_lines(
            named(&process["threads"], "blocked"),
            "stacks/go/chain.go",
            ["main.leaf", "main.foldedIn", "main.middle", "main.outer"],
            flags,
        );
        if with_c {
            assert_chain(named(&process["threads"], "in_c"), &["main.callC"]);
        }
    }
}

#[test]
fn hard_shapes() {
    const SIGNAL: &str = "<signal handler called>";
    for flags in ["-O2", "-O0"] {
        let target = start(fixture_with("stacks/shapes.c", flags), "").settled(0);
        let process = dump(&target);
        let thread = |name| named(&process["threads"], name);
        for (name, signals) in [("in_handler", 1), ("nested", 2), ("on_alt_stack", 1)] {
            assert_chain(thread(name), &["settle", "on_signal", SIGNAL]);
            assert_chain(thread(name), &["raise", name]);
            assert_eq!(
                list(&thread(name)["frames"])
                    .iter()
                    .filter(|frame| frame["signal"] == true)
                    .count(),
                signals
            );
        }
        assert_chain(
            thread("first_fault"),
            &[SIGNAL, "faults_at_once", "first_fault"],
        );
        assert_chain(
            thread("other_rule"),
            &["settle", "odd_register", "other_rule"],
        );
        assert_chain(
            thread("after_noreturn"),
            &["never_returns", "ends_in_call", "after_noreturn"],
        );
        ["with_alloca", "large_frame", "realigned"]
            .iter()
            .for_each(|name| assert_chain(thread(name), &["settle", "use", name]));
        assert_chain(thread("bare_code"), &["settle", "without_cfi", "bare_code"]);
        let guessed: Vec<_> = list(&process["threads"])
            .iter()
            .flat_map(|thread| list(&thread["frames"]))
            .filter(|frame| frame["guessed"] == true)
            .collect();
        assert_eq!(
            guessed
                .iter()
                .map(|frame| &frame["function"])
                .collect::<Vec<_>>(),
            ["bare_code"],
            "{flags}"
        );
        assert_chain(thread("deep"), &["recurse", "deep"]);
        assert_eq!(
            functions(thread("deep"))
                .iter()
                .filter(|&&name| name == "recurse")
                .count(),
            50_000
        );
        assert_chain(thread("in_context"), &["settle", "coroutine"]);
        assert_eq!(
            (
                functions(thread("smashed")).last(),
                &thread("smashed")["end"]
            ),
            (Some(&"smash"), &json!("bad-return-address")),
            "{flags}"
        );

        if !possible(
            !system::is_emulated(),
            "a real CPU, for the part that measures time",
        ) {
            continue;
        }
        let profile = summary(format!("{target} -d 0.5"));
        let ends: Vec<&String> = profile["stack_ends_us"]
            .as_object()
            .unwrap()
            .keys()
            .collect();
        assert_eq!(ends, ["root", "bad-return-address"]);
        assert_eq!(
            named(&profile["functions"], "recurse")["total"],
            named(&profile["threads"], "deep")["wall_us"]
        );
        assert_eq!(named(&profile["functions"], "bare_code")["guessed"], true);
    }
}

#[test]
fn every_instruction_of_stubs_the_vdso_signals_and_throws() {
    // With LD_BIND_NOT every call takes the lazy path through the PLT again.
    for (flags, bind_not) in [
        ("-fuse-ld=bfd", ""),
        ("-fuse-ld=lld", ""),
        ("-fuse-ld=mold", ""),
        ("-fuse-ld=bfd", "1"),
        ("-fuse-ld=lld", "1"),
    ] {
        let program = fixture_with("stacks/restless.cpp", &format!("{flags} -Wl,-z,lazy"));
        let target = spawn(command(program).env("LD_BIND_NOT", bind_not)).ready();
        let audit = audit::audit(&[target.pid()], 1500, Duration::from_secs(20));
        audit.assert_exact();

        // Before libgcc jumps to a handler, it overwrites its own return address. About one sample
        // in 200 falls there.
        let is_cut_in_libgcc_alone = audit
            .cut_in
            .iter()
            .all(|module| module.contains("libgcc_s"));
        assert!(
            is_cut_in_libgcc_alone && audit.root_percent() >= 98.0,
            "{flags} {bind_not}: {audit:?}"
        );
        if bind_not.is_empty() {
            until("a stub is sampled", || {
                folded(format!("{target} -r 2000 -d 0.3")).under("pthread_getconcurrency@plt") > 0.0
            });
        }
    }
}

#[test]
fn a_stack_that_goes_on_beyond_the_end_of_the_last_one_is_whole() {
    let target = start(fixture("stacks/shifting.c"), "");
    // The kernel's copy ends at a page that nobody has touched yet, as the stops' copies then have.
    for capture in ["ptrace", "auto"] {
        let profile = folded(format!("{target} --capture {capture} -d 1.5"));
        assert!(profile.under("small") > 0.0 && profile.under("wide_frame") > 0.0);
        for (stack, _) in &profile.0 {
            let has = |function: &str| stack.iter().any(|name| name == function);
            assert!(has("large") || !has("wide_frame"), "{capture}: {stack:?}");
        }
    }
}

#[test]
fn a_call_that_is_being_bound_by_the_loader_has_its_callers() {
    let program = built_by(
        "gcc -O2 -g -shared -fPIC -DLIBRARY $F/stacks/lazy.c -o liblazy.so
         gcc -O2 -g -fomit-frame-pointer $F/stacks/lazy.c -o fixture -L. -llazy -Wl,-z,lazy,-rpath,$PWD",
    );
    let process = dump(start(program, "").settled(0));

    let thread = &process["threads"][0];
    assert!(functions(thread).contains(&"choose"), "{thread}");
    assert_chain(thread, &["inner", "outer", "main"]);
}

#[test]
fn generated_code_is_crossed_and_named() {
    let target = servers::node();
    let profile = folded(format!("{target} -d 1 --tid {target}"));
    let _ = std::fs::remove_file(format!("/tmp/perf-{target}.map"));
    let in_script = profile.0.iter().filter(|(stack, _)| {
        stack.iter().any(|name| name.contains("fibonacci")) && stack.contains(&"uv_run".into())
    });
    assert!(
        in_script.map(|(_, value)| value).sum::<f64>() > profile.total() / 2.0,
        "{profile:?}"
    );
    assert_has(
        &rtop(&format!("{target} -d 0.3")).ok().stderr,
        "no names for generated code",
    );
}
