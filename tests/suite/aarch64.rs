//! What would compile for aarch64 and be wrong there, and what is refused there.

use crate::harness::*;
use crate::stacks::assert_c_chain;

fn print(target: &Running, expression: &str) -> String {
    rstack(&format!("{target} --print {expression}"))
        .ok()
        .stdout
}

#[test]
fn stacks_with_and_without_frame_pointers_and_branch_protection() {
    for compiler in ["gcc", "clang -fuse-ld=lld"] {
        for flags in [
            "-fomit-frame-pointer",
            "-mbranch-protection=standard",
            "-mbranch-protection=pac-ret+leaf -fomit-frame-pointer",
        ] {
            assert_c_chain(&format!("{compiler} -O2 -g {flags}"), "");
        }
    }
}

#[test]
fn blocked_threads_agree_with_gdb_and_eu_stack() {
    let protected = "-mbranch-protection=standard -fomit-frame-pointer";
    let rust = |flags| {
        built_by(&format!(
            "RUSTC_BOOTSTRAP=1 rustc -g -O {flags} --edition 2021 $F/stacks/chain.rs -o fixture"
        ))
    };

    for program in [
        fixture("stacks/chain.c"),
        fixture_with("stacks/chain.cpp", protected),
        rust("-C force-frame-pointers=no"),
        rust("-Z branch-protection=bti,pac-ret -C unsafe-allow-abi-mismatch=branch-protection"),
    ] {
        let target = spawn(&mut servers::attachable(program)).ready().settled(1);
        assert_eq!(agree_with(by_gdb, target.pid()), 2);
    }

    let deadlocked = start(fixture("waits/deadlock.c"), "2").settled(0);
    assert!(agree_with(by_eu_stack, deadlocked.pid()) >= 3);
}

#[test]
fn a_thread_that_sleeps_in_a_leaf_function_is_not_woken() {
    let switches = |target: &Running| {
        let threads = threads_of(target.pid()).into_iter();
        Vec::from_iter(threads.map(|tid| status_of(tid, "voluntary_ctxt_switches")))
    };

    for compiler in [
        "gcc",
        "gcc -fno-plt",
        "gcc -static",
        "clang -mbranch-protection=standard",
    ] {
        let program = built_by(&format!(
            "{compiler} -O2 -g -pthread $F/stacks/leaves.c -o fixture"
        ));
        let target = start(program, "").settled(0);
        let before = switches(&target);
        let process = dump(&target);
        assert_eq!(switches(&target), before, "{compiler}");

        let thread = |name| named(&process["threads"], name);
        for (name, chain, guessed) in [
            ("direct", &["syscall", "calls_once", "direct"][..], None),
            ("by_jump", &["syscall", "calls_once", "by_jump"], None),
            ("by_pointer", &["syscall", "by_pointer"], None),
            (
                "unsure",
                &["syscall", "calls_twice", "unsure"],
                Some("calls_twice"),
            ),
        ] {
            assert_chain(thread(name), chain);
            let frames = list(&thread(name)["frames"]).iter();
            let marked = frames
                .filter(|it| it["guessed"] == true)
                .map(|it| it["function"].as_str().unwrap());
            assert_eq!(
                Vec::from_iter(marked),
                Vec::from_iter(guessed),
                "{compiler}: {name}"
            );
        }

        // A stop tells the link register, and so settles the guess.
        let stopped = dump(format!("--registers {target}"));
        for name in ["direct", "by_jump", "by_pointer"] {
            assert_eq!(
                named(&stopped["threads"], name)["frames"],
                thread(name)["frames"]
            );
        }
        let call = &named(&stopped["threads"], "unsure")["frames"][1];
        assert_eq!(call["line"], line_of("stacks/leaves.c", "the second call"));
        assert_eq!(call["guessed"], false);
    }
}

#[test]
fn vectors_of_every_length_come_through_attaches_and_kills() {
    // The longest do not fit a signal frame's own room.
    for bytes in ["0", "16", "256"] {
        let target = spawn(command(fixture("heap/registers.c")).env("VECTOR_BYTES", bytes)).ready();
        let mut random = fastrand::Rng::with_seed(1);
        (0..4).for_each(|round| heap::come_and_go(&target, round, &mut random));
        assert_has(
            &target.finish().ok().stdout,
            "vectors=0 red-zone=0 errno=0 signals=0 settings=0",
        );
    }
}

#[test]
fn a_signal_that_comes_while_we_hold_a_rewound_call_ends_the_call() {
    use rstack_tools::{inject::stopping, stop, target::Process};

    for (call, is_signalled) in [("plain", false), ("plain", true), ("masked", true)] {
        let mut target = start(fixture("harm/interruptible.c"), call).settled(0);
        let pid = target.pid();
        stop::trace(pid, move |watchdog| {
            let (mut stops, process) = (stop::Stops::new(watchdog), Process::open(pid).unwrap());
            let held = stopping::stop(&mut stops, &process, pid).unwrap().unwrap();
            assert_eq!(held.returning.unwrap().1, -i64::from(libc::EINTR));
            if is_signalled {
                signal(pid, libc::SIGUSR1);
            }
        })
        .unwrap();

        settle(pid, 0);
        let count = f64::from(u8::from(is_signalled));
        assert_eq!(
            target.ask(),
            [count, count],
            "{call}: signals, and calls that failed"
        );
    }
}

#[test]
fn thread_locals_are_found_by_their_symbols() {
    let compile = "gcc -g -O1 -pthread $F/values/thread_locals.c";
    let program = built_by(&format!(
        "{compile} -DSECOND -c -o second.o && {compile} second.o -o fixture"
    ));

    for model in ["", "-mtls-dialect=trad"] {
        let [old, new] = ["in_old", "in_new"].map(|name| {
            fixture_with(
                "values/thread_locals.c",
                &format!("-shared -fPIC {model} -DLIBRARY={name}"),
            )
        });
        let target = spawn(command(&program).args([old, new])).ready();
        let worker = threads_of(target.pid())[1];

        assert_eq!(
            print(&target, "next"),
            format!("[LWP {target}] next = 42\n[LWP {worker}] next = 42\n")
        );
        assert_eq!(
            print(&target, "in_each_file"),
            "in_each_file = <unavailable>\n"
        );
        assert_has(
            &print(&target, "in_new"),
            &format!("[LWP {target}] in_new = 222\n"),
        );
    }
}

#[test]
fn a_static_thread_local_of_cpp_is_found_by_its_mangled_symbol() {
    let build = |flags| fixture_with("values/containers.cpp", &format!("-std=c++17 {flags}"));
    let library = build("-DLIBRARY -shared -fPIC");
    let target = spawn(command(build("")).env("LIBRARY", library)).ready();
    assert_has(&print(&target, "hidden"), "hidden = {5, 46}\n");
}

#[test]
fn floats_that_callers_keep_in_registers_are_shown() {
    for compiler in ["gcc", "clang"] {
        let program = built_by(&format!(
            "{compiler} -O2 -g -pthread $F/values/floats.c -o fixture"
        ));
        let target = start(program, "").settled(0);
        crate::values::assert_values(
            named(&dump(format!("--args {target}"))["threads"], "worker"),
            "innermost untouched = 10.5\nmiddle single = 7.5\n\
             outer first = 1.5\nouter second = 3\nouter third = 4.5",
        );
    }
}

#[test]
fn a_pointer_with_a_tag_leads_where_it_does_without() {
    let mut target = start(fixture("values/tagged.c"), "").settled(0);
    let (_directory, core) = crate::cores::gcore(target.pid());
    for source in [target.to_string(), format!("--core {}", core.display())] {
        let process = dump(&source);
        let wait = &process["threads"][1]["wait"];
        assert_eq!(wait["owner"], target.pid(), "{source}: {wait}");

        let node = rstack(&format!("{source} --print *head->next")).ok().stdout;
        assert_has(&node, "\"tagged\"");
        assert_has(&node, "number = 1999");

        let heap = &dump(format!("{source} --memory"))["memory"]["heap"];
        let holder = &heap["holders"][0];
        assert!(
            holder["root"] == "head" && holder["blocks"] == 4000,
            "{heap}"
        );
    }

    let tool = heap::track(&target, "--export json=- --leaks");
    target.nudge();
    assert_eq!(target.line(), "ready\n");
    let totals = &heap::end(tool).json()["totals"];
    assert!(number(&totals["inuse_space"]) > 2e6, "{totals}");
    assert_eq!(totals["leaked_space"], 0, "{totals}");
}

#[test]
fn what_cannot_be_made_safe_is_refused() {
    let target = start(fixture_with("heap/plain.c", "-static"), "");
    rtop(&format!("{target} {} -d 10ms", heap::flag()))
        .fails(1, "on aarch64, code cannot be changed");

    let target = start(fixture("values/moments.c"), "");
    rtop(&format!("{target} --watch harm -d 10ms")).fails(1, "watchpoints are not used on aarch64");
    rstack(&format!("{target} --on-crash")).fails(1, "cannot wait for a crash on aarch64");
    assert!(target.is_free());
}

#[test]
fn a_thread_that_enters_waits_again_and_again_is_harmed_only_if_that_is_said() {
    let mut target = start(fixture("harm/wait_loops.c"), "");
    let output = rtop(&format!("{target} --capture ptrace -r 1000 -d 3")).ok();

    // No thread is stopped again after a cut, and the fixture has three.
    let cuts = output.stderr.matches("a stop cut a call").count() as f64;
    let [harm, rounds] = target.ask();
    assert!(
        harm <= cuts && cuts <= 3.0 && rounds > 100.0,
        "{harm} of {rounds}: {}",
        output.stderr
    );
}
