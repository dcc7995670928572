//! Debug information, wherever it was put.

use crate::harness::*;
use crate::stacks::{CHAIN, assert_both_threads, assert_c_chain};
use std::io::Read;
use std::path::{Path, PathBuf};

const SPLIT: &str = "objcopy --only-keep-debug fixture fixture.debug; objcopy -S --add-gnu-debuglink=fixture.debug fixture";

/// A stripped program, with its debug file out of the way in `away/`.
pub fn stripped() -> PathBuf {
    built_by(&format!(
        "gcc -O2 -g -pthread $F/stacks/chain.c -o fixture; {SPLIT}; mkdir away; mv fixture.debug away"
    ))
}

/// Where the debug file belongs below a debug directory.
fn by_build_id(program: &Path) -> String {
    let id = shell(
        program.parent().unwrap(),
        "readelf -n fixture | sed -n 's/.*Build ID: //p'",
    );
    format!(".build-id/{}/{}.debug", &id[..2], id[2..].trim())
}

#[track_caller]
pub fn assert_found(output: Output) {
    assert_chain(
        named(&output.ok().process()["threads"], "blocked"),
        &["leaf", "folded_in", "middle", "outer"],
    );
}

#[test]
fn beside_the_program() {
    assert_c_chain("gcc -O2 -g", SPLIT);
    assert_c_chain(
        "gcc -O2 -g -Wl,--build-id=none",
        &format!("{SPLIT}; mkdir .debug; mv fixture.debug .debug"),
    );
}

#[test]
fn compressed() {
    for how in ["zlib", "zlib-gnu", "zstd"] {
        assert_c_chain(
            "gcc -O2 -g",
            &format!("objcopy --compress-debug-sections={how} fixture"),
        );
    }
}

#[test]
fn shared_by_dwz() {
    assert_c_chain(
        "gcc -O2 -g",
        "cp fixture twin; dwz -m common.debug fixture twin",
    );
    assert_c_chain(
        "gcc -O2 -g",
        &format!("cp fixture twin; dwz -m $PWD/common.debug fixture twin; {SPLIT}"),
    );
}

#[test]
fn split_into_dwo_and_dwp() {
    for (compiler, packer) in [
        ("gcc -gdwarf-4", "dwp"),
        ("gcc -gdwarf-5", ""),
        ("clang -gdwarf-5", "llvm-dwp"),
    ] {
        let build = format!(
            "{compiler} -O2 -gsplit-dwarf -c $F/stacks/chain.c; gcc -pthread chain.o -o fixture"
        );
        let packed = (!packer.is_empty())
            .then(|| format!("{build}; {packer} chain.dwo -o fixture.dwp; rm chain.dwo"));
        packed
            .iter()
            .chain([&build])
            .for_each(|script| assert_both_threads(script, "stacks/chain.c", CHAIN));
    }
}

#[test]
fn split_files_are_found_where_debuggers_look() {
    const COMPILE: &str =
        "gcc -O2 -g -gdwarf-4 -gsplit-dwarf -c $F/stacks/chain.c -o parts/chain.o";
    const PACK: &str = "dwp -o package parts/chain.dwo; rm parts/chain.dwo";

    // Each has the compiler's flags, what is done after linking, and whether `kept` has to be given.
    let cases = [
        ("-fdebug-prefix-map=$PWD=.", String::new(), false),
        ("-fdebug-prefix-map=$PWD=/gone", String::new(), false),
        (
            "-fdebug-prefix-map=$PWD=kept",
            "mv parts kept".into(),
            false,
        ),
        ("", "mv parts kept".into(), true),
        (
            "",
            format!("{PACK}; {SPLIT}; mv package fixture.debug.dwp"),
            false,
        ),
        (
            "",
            format!(
                "{PACK}; {SPLIT}; mv kept .debug; mv fixture.debug .debug; mv package .debug/fixture.dwp"
            ),
            false,
        ),
        (
            "",
            format!("{PACK}; {SPLIT}; mv fixture.debug kept/other; mv package kept/other.dwp"),
            true,
        ),
    ];
    for (flags, then, is_given) in cases {
        let program = built_by(&format!(
            "mkdir parts kept; {COMPILE} {flags}; gcc -pthread parts/chain.o -o fixture; {then}"
        ));
        let target = start(&program, "").settled(1);

        let mut option = String::new();
        if is_given {
            assert!(
                !rstack(&target.to_string())
                    .ok()
                    .stdout
                    .contains("folded_in")
            );
            option = format!(
                "--debuginfo-path {}",
                program.with_file_name("kept").display()
            );
        }
        println!("{flags} {then}");
        assert_found(rstack(&format!("-j {target} {option}")));
    }
}

#[test]
fn mini_debug_info() {
    let script = "gcc -O2 -pthread $F/stacks/chain.c -o fixture; objcopy --only-keep-debug fixture mini; xz mini
                  objcopy -S --add-section .gnu_debugdata=mini.xz fixture";
    assert_chain(
        named(
            &dump(start(built_by(script), "").settled(1))["threads"],
            "blocked",
        ),
        &["leaf", "middle", "outer"],
    );
}

#[test]
fn under_debuginfo_path_and_sysroot() {
    let (program, target) = (stripped(), start(stripped(), "").settled(1));
    let (home, id) = (program.parent().unwrap().display(), by_build_id(&program));
    let places = [
        ("--debuginfo-path", "any-name".to_owned()),
        ("--debuginfo-path", id.clone()),
        ("--sysroot", format!("usr/lib/debug/{id}")),
        ("--sysroot", format!("usr/lib/debug/{home}/fixture.debug")),
    ];
    for (option, place) in places {
        let directory = scratch();
        shell(
            directory.path(),
            &format!("install -D {home}/away/fixture.debug {place}"),
        );
        assert_found(rstack(&format!(
            "-j {target} {option} {}",
            directory.path().display()
        )));
        assert!(
            folded(format!(
                "{target} -d 0.1 {option} {}",
                directory.path().display()
            ))
            .under("folded_in")
                > 0.0
        );
    }
}

#[test]
fn a_file_from_another_build_is_refused() {
    for flags in ["", "-Wl,--build-id=none"] {
        let build = |level| format!("gcc {level} {flags} -g -pthread $F/stacks/chain.c");
        let target = start(
            built_by(&format!(
                "{} -o fixture; {SPLIT}; {} -o fixture.debug",
                build("-O2"),
                build("-O1")
            )),
            "",
        )
        .settled(1);
        let output = rstack(&target.to_string()).ok();
        assert_has(&output.stderr, "fixture.debug: it is from another build");
        assert!(!output.stdout.contains("middle"));
    }
}

fn with_server(target: &Running, port: u16, cache: &Path) -> Output {
    let mut tool = command(RSTACK);
    tool.env("DEBUGINFOD_URLS", format!("http://127.0.0.1:{port}"))
        .env("DEBUGINFOD_CACHE_PATH", cache)
        .env("DEBUGINFOD_TIMEOUT", "2");
    run(tool
        .env("NO_PROXY", "127.0.0.1")
        .args(["-j", &target.to_string()]))
}

#[test]
fn from_debuginfod_and_then_its_cache() {
    let (target, cache, port) = (
        start(stripped(), "").settled(1),
        scratch(),
        servers::free_port(),
    );
    let server = spawn(
        command("debuginfod")
            .args(["-d", ":memory:", "-p", &port.to_string(), "-F"])
            .arg(stripped().with_file_name("away")),
    );
    servers::await_port(port);
    // The server indexes its files after it starts, and our cache would remember a miss.
    let output = eventually("the server has the file", || {
        shell(cache.path(), "rm -rf ./*");
        Some(with_server(&target, port, cache.path()))
            .filter(|output| output.stdout.contains("folded_in"))
    });
    assert_has(&output.stderr, "downloading debug information for fixture");
    drop(server);
    assert_found(with_server(&target, port, cache.path()));
    assert_eq!(
        shell(cache.path(), "find . -name debuginfo -size +0 | wc -l").trim(),
        "1"
    );
}

#[test]
fn a_silent_or_lying_server_costs_only_the_names() {
    let target = start(stripped(), "").settled(1);
    for (answer, complaint) in [
        ("", "no answer for 2 s"),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>",
            "not an ELF file",
        ),
    ] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            let (mut client, _) = listener.accept().unwrap();
            let _ = client
                .read(&mut [0; 4096])
                .and_then(|_| std::io::Write::write_all(&mut client, answer.as_bytes()));
            let _ = client.read_to_end(&mut Vec::new());
        });
        let output = with_server(&target, port, scratch().path()).ok();
        assert_has(&output.stderr, complaint);
        assert_eq!(
            named(&output.process()["threads"], "blocked")["end"],
            "root"
        );
    }
}

#[test]
fn the_password_in_a_servers_url_is_in_no_message() {
    let target = start(stripped(), "").settled(1);
    let cache = scratch();
    let server = format!("127.0.0.1:{}", servers::free_port());

    let mut tool = command(RSTACK);
    tool.env("DEBUGINFOD_URLS", format!("http://user:secret@{server}"));
    tool.env("DEBUGINFOD_CACHE_PATH", cache.path())
        .env("NO_PROXY", "127.0.0.1");
    let messages = run(tool.args(["-vv", &target.to_string()])).ok().stderr;

    assert_has(&messages, &format!("debuginfod server http://{server}: "));
    assert!(!messages.contains("secret"), "{messages}");
}
