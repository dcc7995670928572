//! Source text, for a program that was built somewhere else.

use crate::harness::*;
use std::path::{Path, PathBuf};

/// A line of `middle`, which is on the stack of both threads.
const LINE: &str = "folded_in(spins); /* in middle */";

/// A program whose debug information has its source in `directory`, where there is none.
fn built_in(directory: &str, compiler: &str) -> PathBuf {
    built_by(&format!(
        "mkdir stacks; cp $F/stacks/chain.c stacks
         {compiler} -O2 -g -pthread -I$F/stacks '-fdebug-prefix-map='$PWD'={directory}' stacks/chain.c -o fixture
         rm -r stacks"
    ))
}

/// Whether rstack shows the line, and whether `--annotate` of a recording does.
fn is_shown(program: &Path, options: &str, environment: &[(&str, &str)]) -> [bool; 2] {
    let target = start(program, "").settled(1);
    let empty = scratch();
    let empty = empty.path().display();
    rtop(&format!(
        "{target} -d 0.1 --save {empty}/run.rtop --export json=/dev/null"
    ))
    .ok();

    let commands = [
        (RSTACK, format!("{target} --source-path {empty}")),
        (RTOP, format!("--open {empty}/run.rtop --annotate middle")),
    ];
    commands.map(|(tool, arguments)| {
        let mut tool = command(tool);
        tool.args(arguments.split(' ').chain(options.split_whitespace()));
        let output = run(tool.envs(environment.iter().copied())).ok();
        output.stdout.contains(LINE)
    })
}

#[test]
fn under_the_source_path_and_the_sysroot() {
    let root = scratch();
    shell(
        root.path(),
        "install -D $F/stacks/chain.c gone/stacks/chain.c",
    );
    let root = root.path().display();

    let program = built_in("/gone", "gcc");
    assert_eq!(is_shown(&program, "", &[]), [false; 2]);
    for options in [
        format!("--sysroot {root}"),
        format!("--source-path {root}/gone"),
        format!("--source-path /gone={root}/gone"),
    ] {
        assert_eq!(is_shown(&program, &options, &[]), [true; 2], "{options}");
    }

    let options = format!("--source-path .={root}/gone");
    assert_eq!(is_shown(&built_in(".", "gcc"), &options, &[]), [true; 2]);
}

#[test]
fn embedded_text_comes_before_a_file_that_has_changed() {
    let changed = scratch();
    shell(changed.path(), "seq 100 > chain.c");

    let program = built_in("/gone", "clang-19 -gembed-source");
    let options = format!("--source-path {}", changed.path().display());
    assert_eq!(is_shown(&program, &options, &[]), [true; 2]);
}

#[test]
fn from_debuginfod() {
    let program = built_by(
        "mkdir 'a b#c+'; cp $F/stacks/chain.c 'a b#c+'
         gcc -O2 -g -pthread -I$F/stacks \"$PWD/a b#c+/chain.c\" -o fixture",
    );
    let home = program.parent().unwrap();
    let port = servers::free_port();
    let _server = spawn(
        command("debuginfod")
            .args(["-d", ":memory:", "-p", &port.to_string(), "-F"])
            .arg(home),
    );
    servers::await_port(port);

    // The server reads the source from where it was built, so only we must not find it there.
    let hidden = format!(
        "mount -t tmpfs none '{}/a b#c+'; exec \"$@\"",
        home.display()
    );
    if !with_namespaces() {
        return;
    }
    let in_hiding = |program: &Path| {
        let mut hiding = command("unshare");
        hiding.args(["-m", "sh", "-ec", &hidden, "sh"]).arg(program);
        hiding
    };
    let target = spawn(&mut in_hiding(&program)).ready().settled(1);

    let output = eventually("the server has indexed the program", || {
        let cache = scratch();
        let mut tool = in_hiding(RSTACK.as_ref());
        tool.env("DEBUGINFOD_URLS", format!("http://127.0.0.1:{port}"))
            .env("DEBUGINFOD_CACHE_PATH", cache.path())
            .env("no_proxy", "*");
        tool.arg("--source-path")
            .arg(cache.path())
            .arg(target.to_string());
        Some(run(&mut tool).ok()).filter(|output| output.stdout.contains(LINE))
    });
    assert_has(&output.stderr, "downloading the source file chain.c");
}

#[test]
fn from_debuginfod_for_a_recording() {
    let program = built_in("/gone/a b", "gcc");
    let (server, cache) = (scratch(), scratch());
    let script = format!(
        "id=$(readelf -n {} | sed -n 's/.*Build ID: //p')
         install -D $F/stacks/chain.c \"buildid/$id/source/gone/a b/stacks/chain.c\"",
        program.display()
    );
    shell(server.path(), &script);

    let url = format!("file://{}", server.path().display());
    let environment = [
        ("DEBUGINFOD_URLS", &*url),
        ("DEBUGINFOD_CACHE_PATH", cache.path().to_str().unwrap()),
    ];
    assert_eq!(is_shown(&program, "", &environment), [true; 2]);
}
