//! What is kept on disk of large compressed debug files. It must never change an answer.

use crate::harness::*;
use rstack_tools::sys;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// A script that builds a program whose compressed sections are large enough to be kept.
fn large(packing: &str) -> String {
    format!(
        "gcc -O2 -g -pthread $F/stacks/chain.c -o fixture
        head -c 9M /dev/urandom | base64 >filler
        objcopy --add-section .debug_filler=filler fixture
        objcopy --compress-debug-sections={packing} fixture"
    )
}

/// It is not in the directory for temporary files, which may be in memory.
fn home() -> TempDir {
    tempfile::tempdir_in(run_directory()).unwrap()
}

/// Runs what a script builds, if this machine lets the cache be written where the tests have it.
fn target_to_cache(script: &str) -> Option<Running> {
    let directory = File::open(run_directory()).unwrap();
    let owners = run_directory().ancestors();
    let mut owners = owners.map(|path| path.metadata().unwrap().uid());

    let is_usable = sys::fs::free_space(&directory) > Some(3 << 30)
        && !sys::fs::is_in_memory(&directory)
        && owners.all(|owner| owner == 0 || owner == sys::own::uid());
    possible(is_usable, "a disk of our own with 3 GiB free")
        .then(|| start(built_by(script), "").settled(1))
}

fn files_in(home: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(home.join("rstack")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[track_caller]
fn only_file_in(home: &Path) -> PathBuf {
    let [file] = files_in(home).try_into().unwrap();
    file
}

/// Runs rstack after a line of the shell, and checks that it has what only DWARF tells.
#[track_caller]
fn dump_after(line: &str, home: &Path, flags: &str, target: &Running) -> Output {
    let script = format!("set -e; {line}\nexec {RSTACK} -v {flags} --thread blocked {target}");
    let mut shell = command("sh");
    shell.args(["-c", &script]).env("XDG_CACHE_HOME", home);

    let output = run(shell.current_dir(home)).ok();
    let place = format!("chain.c:{}", line_of("stacks/chain.c", "in folded_in"));
    assert_has(&output.stdout, &format!("{place} [inlined]"));
    output
}

#[test]
fn a_second_dump_takes_all_that_it_needs_from_the_cache() {
    for packing in ["zlib", "zlib-gnu", "zstd"] {
        let Some(target) = target_to_cache(&large(packing)) else {
            return;
        };
        let home = home();
        let dump = |flags| dump_after("", home.path(), flags, &target).stdout;

        let expected = dump("--no-cache");
        assert!(!home.path().join("rstack").exists());

        assert_eq!(dump(""), expected);
        let file = only_file_in(home.path());
        let first = file.metadata().unwrap();
        assert!(first.len() > 1000 && first.mode() & 0o077 == 0, "{first:?}");

        // A part that had been expanded again would have been added again.
        assert_eq!(dump(""), expected);
        assert_eq!(file.metadata().unwrap().len(), first.len());

        assert_has(&dump("--args --no-stop"), "leaf (");
        assert!(file.metadata().unwrap().len() > first.len());
    }
}

#[test]
fn a_small_program_leaves_nothing() {
    let program = fixture_with("stacks/chain.c", "-gz");
    let (target, home) = (start(program, "").settled(1), home());
    dump_after("", home.path(), "", &target);
    assert!(!home.path().join("rstack").exists());
}

#[test]
fn a_damaged_file_is_replaced_and_changes_no_answer() {
    let Some(target) = target_to_cache(&large("zlib")) else {
        return;
    };
    let home = home();
    let dump = || dump_after("", home.path(), "", &target).stdout;
    let expected = dump();
    let path = only_file_in(home.path());
    let sound = fs::read(&path).unwrap();

    let name = memchr::memmem::find(&sound, b"folded_in").unwrap() as u64;
    let damages: [&dyn Fn(File); 3] = [
        &|file| file.write_all_at(b"F", name).unwrap(),
        &|file| file.set_len(sound.len() as u64 - 1).unwrap(),
        &|file| file.write_all_at(&vec![0; sound.len()], 0).unwrap(),
    ];
    for damage in damages {
        damage(File::options().write(true).open(&path).unwrap());
        assert_eq!(dump(), expected);
        assert!(!path.exists());

        assert_eq!(dump(), expected);
        assert_eq!(path.metadata().unwrap().len(), sound.len() as u64);
    }
}

#[test]
fn a_file_that_another_run_is_writing_is_left_alone() {
    let Some(target) = target_to_cache(&large("zlib")) else {
        return;
    };
    let home = home();
    dump_after("", home.path(), "", &target);

    let path = only_file_in(home.path());
    let writer = File::options().write(true).open(&path).unwrap();
    writer.lock().unwrap();
    writer.set_len(100).unwrap();

    dump_after("", home.path(), "", &target);
    assert_eq!(path.metadata().unwrap().len(), 100);
}

#[test]
fn another_file_with_the_same_build_id_gets_its_own_names() {
    let same_id = large("zlib").replace("-O2", "-O2 -Wl,--build-id=0x0123456789abcdef");
    let renamed = same_id.replace("-O2", "-O2 -Dfolded_in=tucked_in");
    let home = home();

    for (script, name) in [(same_id, "folded_in"), (renamed, "tucked_in")] {
        let Some(target) = target_to_cache(&script) else {
            return;
        };
        assert_has(&dump_after("", home.path(), "", &target).stdout, name);
    }
    assert_eq!(files_in(home.path()).len(), 2);
}

#[test]
fn the_files_that_were_used_longest_ago_make_room() {
    let Some(target) = target_to_cache(&large("zlib")) else {
        return;
    };
    let home = home();
    let fill = "mkdir -m 700 rstack; cd rstack; truncate -s 300M old.parts new.parts other.txt
        truncate -s 1M small.parts
        touch -d '2 days ago' old.parts other.txt; touch -d '3 days ago' small.parts";
    dump_after(fill, home.path(), "", &target);

    let is_left = |name| home.path().join("rstack").join(name).exists();
    let left = ["old.parts", "new.parts", "small.parts", "other.txt"].map(is_left);
    assert_eq!(left, [false, true, true, true]);
}

#[test]
fn nothing_is_written_where_that_is_unsafe() {
    let Some(target) = target_to_cache(&large("zlib")) else {
        return;
    };
    let mut cases = vec![
        ("mkdir -m 777 rstack", "others may write to it"),
        ("touch rstack", "not using the cache"),
        ("ulimit -f 1", "the size of files is limited"),
    ];
    if possible(is_root(), "root") {
        cases.push(("chown 65534 .", "it is another user's"));
        cases.push((
            "mkdir ours; ln -s ours rstack; chown -h 65534 rstack",
            "it is another user's",
        ));
    }

    for (line, why) in cases {
        let home = home();
        assert_has(&dump_after(line, home.path(), "", &target).stderr, why);
        assert_eq!(files_in(home.path()), [""; 0].map(PathBuf::from), "{line}");
    }

    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let output = dump_after("", in_memory.path(), "", &target);
    assert_has(&output.stderr, "its directory is in memory");
    assert!(files_in(in_memory.path()).is_empty());
}
