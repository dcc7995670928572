//! Code that is not where its file says, and what identifies a module's build.

use crate::cores::gcore;
use crate::harness::*;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// Where the libraries are in each archive, which is also the name of the thread in each.
const FIRST: &str = "4096";
const SECOND: &str = "65536";

/// A zip file with two libraries, and beside it `plain`, which has them with nothing in between.
fn archive(flags: &str) -> PathBuf {
    built_by(&format!(
        r#"for name in alpha gamma; do
            gcc -O2 -g -shared -fPIC -nostdlib -e enter -DNAME=in_$name {flags} $F/names/bare_library.c -o $name.so
        done
        python3 -c "
import zipfile
with zipfile.ZipFile('fixture', 'w') as archive, open('plain', 'wb') as plain:
    for name, offset in ('alpha.so', {FIRST}), ('gamma.so', {SECOND}):
        entry, library = zipfile.ZipInfo('lib/' + name), open(name, 'rb').read()
        entry.extra = bytes(offset - archive.fp.tell() - 30 - len(entry.filename))
        archive.writestr(entry, library)
        plain.seek(offset)
        plain.write(library)""#
    ))
}

fn load(way: &str, archive: &Path) -> Running {
    let arguments = format!("{way} {} {FIRST} {SECOND}", archive.display());
    start(fixture("names/own_loader.c"), &arguments).settled(0)
}

/// Checks the stacks in both libraries, and returns the frame in the second.
#[track_caller]
fn assert_libraries(process: &Value) -> &Value {
    let threads = list(&process["threads"]);
    assert_chain(&threads[1], &["block", "in_alpha", "enter"]);
    assert_chain(&threads[2], &["block", "in_gamma", "enter"]);

    let mut frames = list(&threads[2]["frames"]).iter();
    let frame = frames.find(|it| it["function"] == "in_gamma").unwrap();
    assert!(frame["line"].is_u64() && frame["guessed"] == false);
    frame
}

#[test]
fn libraries_inside_an_archive_have_names_live_and_in_a_core() {
    for flags in ["", "-Wl,--build-id=none", "-fuse-ld=lld"] {
        let zip = archive(flags);
        let plain = zip.with_file_name("plain");
        for (archive, suffix) in [(zip, "!/lib/gamma.so"), (plain, "@0x10000")] {
            let name = format!("{}{suffix}", archive.display());
            let target = load("map", &archive);
            assert_eq!(assert_libraries(&dump(&target))["module"], name);

            let (_directory, core) = gcore(target.pid());
            let output = rstack(&format!("-j --core {}", core.display())).ok();
            assert_eq!(assert_libraries(&output.process())["module"], name);
            assert_has(&output.stderr, "could not be checked");
        }
    }
}

#[test]
fn an_archive_that_was_replaced_is_never_used() {
    let directory = scratch();
    let copy = directory.path().join("archive");
    std::fs::copy(archive(""), &copy).unwrap();
    let target = load("map", &copy);

    std::fs::remove_file(&copy).unwrap();
    std::fs::copy(archive("-Din_alpha=wrong -Din_gamma=wrong -O0"), &copy).unwrap();
    assert_libraries(&dump_without_map_files(&target));
}

/// Only the privileged can open a deleted file by way of its mapping.
fn dump_without_map_files(target: &Running) -> Value {
    if !is_root() {
        return dump(target);
    }
    let mut tool = command("setpriv");
    tool.args([
        "--bounding-set=-sys_admin,-checkpoint_restore",
        RSTACK,
        "-j",
    ]);
    run(tool.arg(target.to_string())).ok().process()
}

#[test]
fn a_library_in_a_memfd_is_read_through_its_descriptor() {
    let target = load("memfd", &archive(""));
    let process = dump_without_map_files(&target);
    assert_eq!(
        assert_libraries(&process)["module"],
        "/memfd:bundle!/lib/gamma.so"
    );
}

#[test]
fn a_library_in_anonymous_memory_is_named_by_its_build_id() {
    let archive = archive("");
    let target = load("read", &archive);
    assert_chain(&dump(&target)["threads"][1], &["block", "?", "enter"]);

    let copies = archive.parent().unwrap().display();
    let process = dump(format!("{target} --debuginfo-path {copies}"));
    assert_eq!(assert_libraries(&process)["module"], "[anonymous]");
}

#[test]
fn code_that_is_mapped_a_second_time_has_its_names() {
    let library = archive("").with_file_name("alpha.so");
    let arguments = format!("twice {} 0", library.display());
    let target = start(fixture("names/own_loader.c"), &arguments).settled(0);
    assert_chain(
        &dump(&target)["threads"][1],
        &["block", "in_alpha", "enter"],
    );
}

#[test]
fn code_that_the_program_has_moved_keeps_its_names_and_its_globals() {
    for flags in ["", "-no-pie -Wl,-z,noseparate-code,--build-id=none"] {
        let flags = format!("-Wl,-z,now,-z,max-page-size=4096 {flags}");
        let program = fixture_with("names/mover.c", &flags);
        for memory in ["private", "shared", "memfd"] {
            for part in ["code", "head", "all"] {
                println!("{flags}: {memory} {part}");
                let target = start(&program, &format!("{memory} {part}")).settled(0);
                let process = dump(format!("{target} -n 99 -p stock"));

                assert_chain(&process["threads"][1], &["moved_wait", "waiter"]);
                assert_eq!(process["values"][0]["value"], "1207");

                // No frame is in the program here, so only the list of all modules can have it.
                let process = dump(format!("{target} -n 1 --modules"));
                let is_listed = |it: &Value| it["path"] == program.to_str().unwrap();
                assert!(list(&process["modules"]).iter().any(is_listed));
            }
        }
    }
}

#[test]
fn moved_code_has_its_names_in_a_core_and_in_a_profile() {
    let program = fixture_with("names/mover.c", "-Wl,-z,now,-z,max-page-size=4096");
    for way in [
        "private code",
        "private head",
        "private all",
        "memfd code",
        "memfd head",
    ] {
        println!("{way}");
        let directory = scratch();
        let copy = directory.path().join("program");
        std::fs::copy(&program, &copy).unwrap();
        let target = start(&copy, way).settled(0);
        assert!(folded(format!("{target} -d 0.1")).under("moved_wait") > 0.0);

        let (_directory, core) = gcore(target.pid());
        std::fs::remove_file(&copy).unwrap();
        let (core, program) = (core.display(), program.display());
        let process = dump(format!("--core {core} --exe {program}"));
        assert_chain(&process["threads"][1], &["moved_wait", "waiter"]);
    }
}

#[test]
fn a_program_that_the_loader_has_started_is_told_from_its_libraries() {
    // Of two variables of one name, `--print` takes the program's.
    let program = built_by(
        r#"for n in 31 77; do echo "static volatile int tally __attribute__((used)) = $n;" > $n.c; done
        gcc -g -shared -fPIC 77.c -o other.so
        gcc -g -pthread -fuse-ld=lld -pie -Wl,-z,rodynamic,--no-as-needed 31.c $F/heap/plain.c $PWD/other.so -o fixture"#,
    );
    let target = spawn(command(system::LOADER).arg(program)).ready();
    assert_has(&rstack(&format!("{target} -p tally")).stdout, "tally = 31");
}

#[test]
fn a_perf_map_that_is_written_anew_is_read_anew() {
    for way in ["truncate", "overwrite", "rename"] {
        let mut target = start(fixture("names/rewriter.c"), way).settled(0);
        let mut tool = start_tool(
            RSTACK,
            &format!("-j --repeat 100000 --interval 50ms {target}"),
        );
        let mut next_stack = || {
            let dump: Value = serde_json::from_str(&tool.line()).unwrap();
            functions(&dump["processes"][0]["threads"][0]).join(" ")
        };
        assert_has(&next_stack(), "before old_method main");

        target.nudge();
        let target = target.ready();
        let stack = eventually("the second wait is seen", || {
            Some(next_stack()).filter(|stack| stack.contains("after"))
        });
        target.finish().ok();
        assert_has(&stack, "after new_method main");
    }
}

/// A program with a package note, a commit id that would clear a terminal, and two more sections.
fn labelled() -> PathBuf {
    built_by(
        r#"cat > note.s <<'END'
            .section .note.package, "a", @note
            .balign 4
            .long 4, 2f - 1f, 0xcafe1a7e
            .asciz "FDO"
        1:  .asciz "{\"type\":\"deb\",\"name\":\"shop\\u001b[2J\",\"version\":\"1.2-3\"}"
            .balign 4
        2:  .section .note.GNU-stack, ""
END
        gcc -O2 -g -pthread $F/heap/plain.c note.s -o plain
        echo 4f2a9c1 > commit; printf '\001\377' > binary; yes | head -c 5000 > long
        objcopy --add-section .commit=commit --add-section .binary=binary --add-section .long=long plain fixture"#,
    )
}

fn module<'a>(output: &'a Value, path: &Path) -> &'a Value {
    let mut modules = list(&output["modules"]).iter();
    modules.find(|it| it["path"] == json!(path)).unwrap()
}

#[test]
fn modules_show_their_package_and_the_sections_that_are_asked_for() {
    let program = labelled();
    let target = start(&program, "").settled(0);
    let package = json!({"type": "deb", "name": "shop\x1b[2J", "version": "1.2-3"});

    let plain = dump(&target);
    assert_eq!(module(&plain, &program)["package"], package);
    assert_eq!(module(&plain, &program).get("sections"), None);

    let asked = "--section .commit --section .absent --section .binary --section .long";
    let process = dump(format!("{target} {asked}"));
    let sections = list(&module(&process, &program)["sections"]);
    assert_eq!(
        sections[..2],
        [
            json!({"name": ".commit", "size": 8, "truncated": false, "text": "4f2a9c1", "hex": null}),
            json!({"name": ".binary", "size": 2, "truncated": false, "text": null, "hex": "01ff"}),
        ]
    );
    assert!(sections[2]["size"] == 5000 && sections[2]["truncated"] == true);

    let text = rstack(&format!("{target} {asked}")).ok().stdout;
    assert_has(
        &text,
        "    package: type=deb name=shop\\x1b[2J version=1.2-3\n",
    );
    assert_has(&text, "    .commit: 4f2a9c1\n    .binary: (hex) 01ff\n");
    assert_has(&text, "y... (5,000 bytes)\n");
    assert_has(&text, "/ld-");

    let directory = scratch();
    let recording = directory.path().join("run.rtop");
    let recording = recording.display();
    rtop(&format!(
        "{target} -d 0.1 --no-tui {asked} --save {recording}"
    ))
    .ok();
    let profile = summary(format!("--open {recording}"));
    assert_eq!(module(&profile, &program), module(&process, &program));
}

#[test]
fn a_core_tells_the_package_of_a_file_that_is_gone() {
    let directory = scratch();
    let program = directory.path().join("program");
    std::fs::copy(labelled(), &program).unwrap();
    let target = start(&program, "").settled(0);
    let (_directory, core) = gcore(target.pid());
    std::fs::remove_file(&program).unwrap();

    let output = rstack(&format!("-j --section .commit --core {}", core.display())).ok();
    assert_eq!(
        module(&output.process(), &program)["package"]["version"],
        "1.2-3"
    );
    assert_has(&output.stderr, "program: its sections are unknown");
}
