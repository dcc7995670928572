//! Core files.

use crate::harness::*;
use crate::values::oracle::Comparison;
use crate::values::{C_AT_ANY_LEVEL, assert_values, c_program, cpp_program, rust_program};
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

pub fn gcore(pid: i32) -> (TempDir, PathBuf) {
    let directory = scratch();
    let core = directory.path().join("core");
    let script = format!("gcore {}", core.display());
    run(command("gdb").args([
        "-batch",
        "-nx",
        "-iex",
        "set auto-load off",
        "-ex",
        &script,
        "-p",
        &pid.to_string(),
    ]))
    .ok();
    (directory, core)
}

/// Starts a program in a directory of its own, where the kernel will write its core. `None` if it
/// would not.
fn start_dumpable(program: &Path, arguments: &str) -> Option<(TempDir, Running)> {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    let may_dump = run(command("sh").args(["-c", "ulimit -c unlimited"])).code == Some(0);
    possible(
        may_dump && !pattern.contains(['|', '@', '/']),
        "cores that the kernel writes to the working directory",
    )
    .then(|| {
        let (directory, script) = (
            scratch(),
            format!(
                "ulimit -c unlimited; ulimit -s 8192; exec {} {arguments}",
                program.display()
            ),
        );
        let target = spawn(command("sh").args(["-c", &script]).current_dir(&directory));
        (directory, target)
    })
}

fn core_left_by((directory, target): (TempDir, Running)) -> (TempDir, PathBuf) {
    assert!(target.finish().signal.is_some());
    let core = fs::read_dir(&directory)
        .unwrap()
        .next()
        .expect("there is no core")
        .unwrap()
        .path();
    (directory, core)
}

/// The core of a program that crashes by itself.
pub fn crashed(program: &Path, arguments: &str) -> Option<(TempDir, PathBuf)> {
    start_dumpable(program, arguments).map(core_left_by)
}

fn read(core: &Path, options: &str) -> Output {
    rstack(&format!("--core {} {options}", core.display()))
}

/// All that a core and a live process have in common, by thread.
fn essence(process: &Value) -> Value {
    let thread = |thread: &Value| {
        let wait = ["kind", "address", "owner"].map(|key| &thread["wait"][key]);
        // On a busy machine, a thread that we stopped can be late to go back to sleep.
        let frames = thread["frames"]
            .to_string()
            .replace(r#""read_later":true"#, r#""read_later":false"#);
        (
            thread["tid"].to_string(),
            json!([thread["state"], thread["end"], wait, frames]),
        )
    };
    json!([
        process["pid"],
        process["command"],
        process["deadlocks"],
        list(&process["threads"])
            .iter()
            .map(thread)
            .collect::<Value>()
    ])
}

#[test]
fn a_core_by_gcore_equals_the_live_dump_before_it() {
    let with_musl = system::can_build_with("musl-gcc").then(|| c_program("musl-gcc -O2"));
    let programs = [
        c_program("gcc -O2"),
        c_program("gcc -O2 -static"),
        c_program("clang -O0 -no-pie -fuse-ld=lld"),
        cpp_program("g++ -O2"),
        rust_program(2),
        fixture("stacks/shapes.c"),
    ];
    for program in programs.into_iter().chain(with_musl) {
        let target = start(&program, "").settled(0);
        let live = dump(format!("--args --locals {target}"));
        let (_directory, core) = gcore(target.pid());
        drop(target);
        let dead = read(&core, "-j --args --locals").ok().process();
        assert!(
            essence(&dead) == essence(&live),
            "{}:\n{:.9000}\n{:.9000}",
            program.display(),
            dead.to_string(),
            live.to_string()
        );
        assert!(dead["signal"].is_null() && dead["threads"][1]["name"].is_null());
    }
}

#[test]
fn a_core_by_the_kernel_equals_the_live_dump_before_it() {
    let program = c_program("gcc -O2");
    let Some((directory, target)) = start_dumpable(&program, "") else {
        return;
    };
    let target = target.ready().settled(0);
    let live = dump(format!("--args --locals {target}"));
    settle(target.pid(), 0);
    signal(target.pid(), libc::SIGABRT);
    until("it has died", || !target.is_alive());
    let (_directory, core) = core_left_by((directory, target));
    let dead = read(&core, "-j --args --locals --print first.name")
        .ok()
        .process();
    assert_eq!(essence(&dead), essence(&live));
    assert_eq!(
        (&dead["signal"]["name"], &dead["signal"]["sender"]),
        (&json!("SIGABRT"), &json!(std::process::id()))
    );
    assert_has(dead["values"][0]["value"].as_str().unwrap(), " \"ada\"");
    let comparison = Comparison::of(&dead, &[program.to_str().unwrap(), core.to_str().unwrap()]);
    assert!(
        comparison.wrong.is_empty() && comparison.ours > 50,
        "{comparison:#?}"
    );
}

#[test]
fn the_fatal_signal_and_its_thread_come_first() {
    let program = fixture("cores/crash.c");
    let directory = scratch();
    let script = format!(
        "gdb -batch -nx -ex 'run < /dev/null' -ex 'gcore core' {}",
        program.display()
    );
    shell(directory.path(), &script);
    let by_gdb = directory.path().join("core");
    for (_directory, core) in [(directory, by_gdb)]
        .into_iter()
        .chain(crashed(&program, ""))
    {
        let process = read(&core, "-j --args").ok().process();
        let (signal, first) = (&process["signal"], &process["threads"][0]);
        assert_eq!(
            (&signal["number"], &signal["address"], &signal["tid"]),
            (&json!(11), &json!("0x18"), &first["tid"])
        );
        assert_eq!(
            first["frames"][0]["line"],
            line_of("cores/crash.c", "the fault")
        );
        assert_values(first, "store place = 0x18\nstore number = 42");
        let (pid, tid) = (&process["pid"], &first["tid"]);
        let start = format!(
            "Process {pid} \"fixture\" received SIGSEGV, Segmentation fault, at address 0x18, in LWP {tid}\n\n\
             Thread 4 (LWP {tid}) received SIGSEGV\n#0 "
        );
        for options in ["", "--group"] {
            let text = read(&core, options).ok().stdout;
            assert!(text.starts_with(&start), "{text}");
        }
    }
}

#[test]
fn lock_owners_deadlocks_and_groups() {
    for (kind, is_deadlock) in [
        ("3", true),
        ("exited", true),
        ("mixed", true),
        ("timed", false),
    ] {
        let target = start(fixture("waits/deadlock.c"), kind).settled(0);
        // On aarch64 only a stop tells which of several calls in glibc a sleeper has made.
        let stopping = if system::IS_AARCH64 {
            "--registers"
        } else {
            ""
        };
        let live = rstack(&format!("-j {stopping} {target}")).ok().process();
        let (_directory, core) = gcore(target.pid());
        drop(target);
        assert_eq!(essence(&read(&core, "-j").ok().process()), essence(&live));
        let text = read(&core, "--check --group")
            .exits(if is_deadlock { 3 } else { 0 })
            .stdout;
        assert!(
            text.contains("Deadlock: ") == is_deadlock && text.contains("waiting for mutex locks"),
            "{text}"
        );
    }
}

#[test]
fn a_core_taken_from_outside_a_container_has_its_lock_owners() {
    if !with_namespaces() {
        return;
    }
    let outer = spawn(
        command("unshare")
            .arg("-pf")
            .arg(fixture("waits/deadlock.c"))
            .arg("2"),
    )
    .ready();
    let pid = outer.child();
    settle(pid, 0);
    let live = dump(pid);
    let (_directory, core) = gcore(pid);
    assert_eq!(list(&live["deadlocks"][0]).len(), 2);
    assert_eq!(essence(&read(&core, "-j").ok().process()), essence(&live));
}

#[test]
fn files_are_checked_by_build_id() {
    let (directory, right, wrong) = (scratch(), c_program("gcc -O2"), c_program("gcc -O0"));
    let in_directory = |script: &str| shell(directory.path(), script);
    in_directory(&format!("cp {} program", right.display()));
    let target = start(directory.path().join("program"), "").settled(0);
    let (_core_directory, core) = gcore(target.pid());
    drop(target);
    in_directory(&format!("rm program; cp {} program", wrong.display()));
    let replaced = read(&core, "-j").ok();
    assert_has(&replaced.stderr, "program: it is from another build");
    assert_has(&replaced.stderr, "give --exe FILE");
    assert!(
        !replaced.stdout.contains("scalars") && replaced.stdout.contains("pause"),
        "{}",
        replaced.stdout
    );
    let given_wrong = read(&core, &format!("--exe {}", wrong.display())).ok();
    assert_has(
        &given_wrong.stderr,
        &format!("ignored {}: it is from another build", wrong.display()),
    );
    let path = directory.path().display();
    in_directory(&format!(
        "mkdir -p root{path} copies; cp {0} root{path}/program; cp {0} copies/program",
        right.display()
    ));
    for option in [
        format!("--exe {}", right.display()),
        format!("--sysroot {path}/root"),
        format!("--debuginfo-path {path}/copies"),
    ] {
        assert_values(
            &read(&core, &format!("-j --args --locals {option}"))
                .ok()
                .process()["threads"][1],
            C_AT_ANY_LEVEL,
        );
    }
}

#[test]
fn a_truncated_core_gives_what_it_can() {
    let Some((_directory, core)) = crashed(&fixture("cores/crash.c"), "") else {
        return;
    };
    let whole = read(&core, "-j").ok().process();
    let (file, length) = (
        fs::OpenOptions::new().write(true).open(&core).unwrap(),
        fs::metadata(&core).unwrap().len(),
    );
    let mut ends = std::collections::HashSet::new();
    for kept in (1..20).rev().map(|part| length * part / 20) {
        file.set_len(kept).unwrap();
        let output = read(&core, "-j").ok();
        assert_has(&output.stderr, &format!("truncated ({kept} of "));
        let process = output.process();
        assert_eq!(
            (&process["signal"], functions(&process["threads"][0])[0]),
            (&whole["signal"], "store")
        );
        for (ours, all) in list(&process["threads"])
            .iter()
            .zip(list(&whole["threads"]))
        {
            assert!(functions(all).starts_with(&functions(ours)), "{ours}");
            ends.insert(ours["end"].to_string());
        }
    }
    assert_eq!(
        ends,
        ["\"root\"".to_owned(), "\"not-in-core\"".to_owned()].into()
    );
}

#[test]
fn a_huge_core_is_not_read_into_memory() {
    let Some((_directory, core)) = crashed(&fixture("cores/crash.c"), "huge") else {
        return;
    };
    assert!(fs::metadata(&core).unwrap().len() > 4 << 30);
    let script = format!(
        "ulimit -v 1000000; exec {RSTACK} --args --print huge[0x100000000] --core {}",
        core.display()
    );
    let text = run(command("sh").args(["-c", &script])).ok().stdout;
    assert!(
        text.contains("huge[0x100000000] = 120 'x'\n") && text.contains(" in store (place=0x18, "),
        "{text}"
    );
}

#[test]
fn more_segments_than_the_header_can_count() {
    let target = start(c_program("gcc -O2"), "").settled(0);
    let (_directory, core) = gcore(target.pid());
    let (before, mut bytes) = (read(&core, "").ok().stdout, fs::read(&core).unwrap());
    // `e_phnum` moves to `sh_info` of a first section, which `e_shoff` leads to.
    let (mut section, end) = ([0; 64], bytes.len() as u64);
    section[44..46].copy_from_slice(&bytes[56..58]);
    bytes[56..58].fill(0xff);
    bytes[40..48].copy_from_slice(&end.to_le_bytes());
    fs::write(&core, [&bytes[..], &section].concat()).unwrap();
    assert_has(&before, " in scalars ");
    assert_eq!(read(&core, "").ok().stdout, before);
}

#[test]
fn what_is_no_core_says_what_it_is() {
    let target = start(fixture("cores/crash.c"), "").settled(1);
    let (directory, core) = gcore(target.pid());
    shell(
        directory.path(),
        ": > empty; echo words > words; mkfifo fifo; for n in 30 100 100000; do head -c $n core > $n; done; gzip < 100 > packed",
    );
    for (name, why) in [
        ("absent", "No such file"),
        ("empty", "it is empty"),
        ("words", "it is not an ELF file"),
        ("fifo", "not a regular file"),
        ("packed", "it is compressed; expand it with `gzip -d`"),
        ("30", "truncated within its header"),
        ("100", "truncated within its headers"),
        ("100000", "it is truncated (100000 of "),
    ] {
        read(&directory.path().join(name), "").fails(1, why);
    }
    read(&fixture("cores/crash.c"), "").fails(1, "it is an ELF file, but no core");
    for options in ["1", "--repeat 2", "--kernel", "--exe /nowhere"] {
        read(&core, options).fails(2, "rstack --help");
    }
    rstack("1 --exe /bin/sh").fails(2, "rstack --help");
}

#[test]
fn exe_stands_for_a_program_that_was_started_through_the_loader() {
    // The second name makes it look like a library.
    for name in ["program", "program.solver"] {
        read_with_exe_after_the_loader(name);
    }
}

fn read_with_exe_after_the_loader(name: &str) {
    let directory = scratch();
    let [program, moved] = [name, "moved"].map(|name| directory.path().join(name));
    std::fs::copy(fixture("heap/plain.c"), &program).unwrap();
    let target = spawn(command(system::LOADER).arg(&program)).ready();
    let (_directory, core) = gcore(target.settled(0).pid());
    std::fs::rename(&program, &moved).unwrap();

    let process = dump(format!(
        "--core {} --exe {}",
        core.display(),
        moved.display()
    ));
    assert_chain(&process["threads"][0], &["await_line", "main"]);
}
