//! A name is right, or there is none.

use crate::harness::*;
use std::path::{Path, PathBuf};

fn plugin(name: &str, flags: &str) -> PathBuf {
    fixture_with(
        "names/plugin.c",
        &format!("-shared -fPIC -DNAME={name} {flags}"),
    )
}

fn host() -> PathBuf {
    fixture_with("names/host.c", "-ldl")
}

#[test]
fn a_function_that_never_ran_never_appears() {
    for flags in [
        "",
        "-ffunction-sections -fuse-ld=gold -Wl,--icf=all",
        "-ffunction-sections -fuse-ld=lld -Wl,--icf=all",
    ] {
        let target = start(fixture_with("names/twins.c", flags), "").settled(0);
        let process = dump(&target);
        assert_chain(
            named(&process["threads"], "direct"),
            &["settle", "func2", "direct"],
        );
        // Nothing tells which of two folded functions a pointer stood for, so both are named.
        let own = |name| {
            list(&named(&process["threads"], name)["frames"])
                .iter()
                .filter(|frame| frame["inlined"] == false)
                .nth(2)
                .unwrap()
        };
        let mut names: Vec<_> = list(&own("indirect")["shared_with"])
            .iter()
            .chain([&own("indirect")["function"]])
            .map(|name| name.as_str().unwrap())
            .collect();
        names.sort();
        assert_eq!(
            names,
            if flags.is_empty() {
                &["func2"][..]
            } else {
                &["func1", "func2"]
            },
            "{flags}"
        );
        assert_eq!(
            rstack(&target.to_string())
                .stdout
                .contains("identical code shared with"),
            !flags.is_empty()
        );
        if flags.is_empty() {
            assert_chain(
                named(&process["threads"], "through_inline"),
                &["settle", "inlined2", "through_inline"],
            );
        }
    }
}

#[test]
fn a_symbol_claims_no_code_beyond_its_size() {
    let target = start(host(), &plugin("alpha", "-s").display().to_string()).settled(0);
    let output = rstack(&format!("-j {target}")).ok();
    assert_chain(
        named(&output.process()["threads"], "guest"),
        &["?", "alpha_exported", "enter"],
    );
    assert_has(&rstack(&target.to_string()).stdout, " in fixture+0x");
    let module = list(&output.process()["modules"])
        .iter()
        .find(|module| Path::new(module["path"].as_str().unwrap()) == plugin("alpha", "-s"))
        .cloned()
        .unwrap();
    let lines: Vec<&str> = output
        .stderr
        .lines()
        .filter(|line| line.contains(module["build_id"].as_str().unwrap()))
        .collect();
    assert!(
        matches!(lines[..], [line] if line.contains("--debuginfo-path") && line.contains(module["path"].as_str().unwrap())),
        "{}",
        output.stderr
    );
}

#[test]
fn a_replaced_file_is_never_used() {
    for flags in ["", "-Wl,--build-id=none"] {
        let directory = scratch();
        shell(
            directory.path(),
            &format!(
                "cp {} host; cp {} library.so",
                host().display(),
                plugin("alpha", flags).display()
            ),
        );
        let target = start(
            directory.path().join("host"),
            &format!("{}/library.so", directory.path().display()),
        )
        .settled(0);
        shell(
            directory.path(),
            &format!(
                "rm host library.so; cp {} library.so",
                plugin("gamma", flags).display()
            ),
        );
        // Without these capabilities the deleted file is out of reach, and the library is read from
        // memory.
        let without_map_files = is_root().then(|| {
            run(command("setpriv").args([
                "--bounding-set=-sys_admin,-checkpoint_restore",
                RSTACK,
                "-j",
                &target.to_string(),
            ]))
        });
        for output in without_map_files
            .into_iter()
            .chain([rstack(&format!("-j {target}"))])
        {
            assert!(!output.stdout.contains("gamma"));
            assert_chain(
                named(&output.ok().process()["threads"], "guest"),
                &["alpha_exported", "enter", "run", "guest"],
            );
        }
    }
}

#[test]
fn a_library_is_read_from_the_targets_mount_namespace() {
    if with_namespaces() {
        let directory = scratch();
        shell(
            directory.path(),
            &format!("cp {} library.so", plugin("gamma", "").display()),
        );
        let (path, inside) = (directory.path().display(), plugin("alpha", ""));
        let script = format!(
            "mount -t tmpfs none {path}; cd {path}; objcopy --only-keep-debug {0} library.debug; objcopy -S --add-gnu-debuglink=library.debug {0} library.so; exec {1} {path}/library.so",
            inside.display(),
            host().display()
        );
        let target = spawn(command("unshare").args(["-m", "sh", "-ec", &script]))
            .ready()
            .settled(0);
        assert_chain(
            named(&dump(&target)["threads"], "guest"),
            &["alpha_hidden", "alpha_exported"],
        );
    }
}

#[test]
fn libraries_that_take_turns_at_one_address_are_never_confused() {
    let mut target = start(
        host(),
        &format!(
            "{} {}",
            plugin("alpha", "").display(),
            plugin("gamma", "").display()
        ),
    );
    let tool = start_rtop(&format!("{target} -r 1000 -d 2 --export folded=-")).sampling();
    let has_read_a_stack = || {
        std::fs::read_to_string(format!("/proc/{tool}/maps"))
            .unwrap()
            .contains(&*host().to_string_lossy())
    };
    until(
        "it knows what was there before the libraries",
        has_read_a_stack,
    );
    target.nudge();
    let profile = Folded::parse(&tool.finish().ok().stdout);
    for (name, other) in [("alpha", "gamma"), ("gamma", "alpha")] {
        assert!(
            profile.percent(&format!("{name}_hidden"), "swapper") > 20.0,
            "{profile:?}"
        );
        let mixes = |stack: &[String]| {
            stack.contains(&format!("via_{name}"))
                && stack.iter().any(|function| function.starts_with(other))
        };
        assert!(
            !profile.0.iter().any(|(stack, _)| mixes(stack)),
            "{profile:?}"
        );
    }
}

#[test]
fn static_functions_of_one_name_stay_apart() {
    let program = built_by(
        "for side in left right; do
             printf '#include <unistd.h>\\nstatic void idle(void) { for (;;) pause(); }\\nvoid *%s(void *p) { idle(); return p; }' $side > $side.c
         done
         printf '#include \"fixture.h\"\\nvoid *left(void *), *right(void *);\\nint main() { START(left), START(right), serve(); }' > main.c
         gcc -g -I$F -pthread main.c left.c right.c -o fixture; objcopy --strip-debug --keep-file-symbols fixture bare",
    );
    for program in [program.with_file_name("bare"), program] {
        let target = start(program, "").settled(0);
        let profile = folded(format!("{target} -d 0.2"));
        assert!(
            profile.under("idle [left.c]") == profile.under("left")
                && profile.under("idle [right.c]") > 0.0,
            "{profile:?}"
        );
    }
}

#[test]
fn names_that_cannot_be_demangled_come_from_dwarf() {
    for flags in [
        "",
        "-gsimple-template-names",
        "-fdebug-types-section",
        "-gsimple-template-names -fdebug-types-section -gsplit-dwarf",
    ] {
        let program = built_by(&format!(
            "clang++-19 -std=c++20 -O1 -g {flags} -c $F/names/constrained.cpp
             g++ -pthread constrained.o -o fixture"
        ));
        let process = dump(start(program, "").settled(0));

        let worker = named(&process["threads"], "worker");
        assert_chain(
            worker,
            &[
                "depot::rest<const depot::Crate *, int (*)(char), long[2]>",
                "depot::lift<char>",
                "depot::Truck<depot::Crate, true>::load<7U>",
                "depot::Truck<depot::Crate, true>::Truck<double>",
                "worker(void*)",
            ],
        );
    }
}

#[test]
fn d_and_fortran_functions_have_the_names_of_their_source() {
    let d = dump(start(built_by("gdc -g $F/names/depot.d -o fixture"), "").settled(0));
    assert_chain(
        &d["threads"][0],
        &[
            "exported",
            "yard.depot.Crane.lift.hold",
            "yard.depot.Crane.lift",
            "D main",
        ],
    );

    for (flags, then) in [
        ("-O0", ""),
        (
            "-O2 -fno-optimize-sibling-calls",
            "cp fixture twin; dwz -m $PWD/common fixture twin",
        ),
    ] {
        let program = built_by(&format!(
            "printf '#include \"fixture.h\"\\nvoid serve_for_fortran(void) {{ serve(); }}' > serve.c
             gcc -I$F -c serve.c; gfortran -g {flags} $F/names/depot.f90 serve.o -o fixture; {then}"
        ));
        assert_chain(
            &dump(start(program, "").settled(0))["threads"][0],
            &["outside", "depot::lift::hold", "depot::lift", "yard"],
        );
    }
}

#[test]
fn the_parts_of_a_function_have_its_name() {
    for (compiler, part, name) in [
        ("gcc -g", "sort_out.cold", "sort_out"),
        ("gcc", "sort_out.cold", "sort_out"),
        (
            "clang -g -fbasic-block-sections=all",
            "sort_out.__part",
            "sort_out",
        ),
        (
            "clang++ -xc++ -fbasic-block-sections=all",
            "sort_outl.__part",
            "sort_out(long)",
        ),
    ] {
        let program = built_by(&format!(
            "{compiler} -O2 -pthread $F/names/parts.c -o fixture; nm fixture | grep -qF {part}"
        ));
        let target = start(program, "").settled(0);

        // One thread waits in the first part, and one in another.
        let profile = folded(format!("{target} -d 0.1 --full-names"));
        let stacks = profile.0.iter().map(|(stack, _)| stack);
        let in_function = stacks.filter(|stack| stack.iter().any(|function| function == name));
        assert!(in_function.count() >= 2, "{compiler}: {profile:?}");
    }
}
