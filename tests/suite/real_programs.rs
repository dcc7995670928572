//! Debian's own builds, against other tools and against our own slower unwinder.

use crate::harness::audit::audit;
use crate::harness::*;
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(20);

#[test]
fn blocked_threads_agree_with_eu_stack_and_gdb() {
    let directory = scratch();
    let (redis, python) = (
        servers::redis(directory.path()).0.settled(1),
        servers::python(false).settled(0),
    );
    for (target, peer) in [&redis, &python].into_iter().flat_map(|target| {
        [
            (target, by_eu_stack as fn(i32) -> Addresses),
            (target, by_gdb),
        ]
    }) {
        assert!(agree_with(peer, target.pid()) >= 4);
    }
}

#[test]
fn samples_under_load_reach_the_root() {
    let directory = scratch();
    let check = |name: &str, target: &Running| {
        let audit = audit(&[target.pid()], 1500, LIMIT);
        audit.assert_exact();
        assert!(
            audit.samples > 100 && audit.root_percent() >= 99.5,
            "{name}: {audit:?}"
        );
    };
    let (redis, port) = servers::redis(directory.path());
    let load = servers::redis_load(port, 20_000_000);
    check("redis", &redis);
    drop(load);
    check("python", &servers::python(true));
    check(
        "go",
        &spawn(
            servers::attachable(built_by(
                "go build -ldflags='-s -w' -o fixture $F/stacks/go/chain.go",
            ))
            .arg("busy"),
        )
        .ready(),
    );
}

/// rustc is rearranged by BOLT, which moves its program headers to the end of the file.
#[test]
fn a_waiting_rustc_agrees_with_gdb() {
    let directory = scratch();
    let compiler = format!(
        "{}/bin/rustc",
        shell(directory.path(), "rustc --print sysroot").trim()
    );
    let target = spawn(
        servers::attachable(compiler)
            .arg("-")
            .current_dir(directory.path()),
    );
    until("it has started its threads", || {
        threads_of(target.pid()).len() > 1
    });
    assert!(agree_with(by_gdb, target.settled(0).pid()) >= 2);
}

/// Node.js has some hundred thousand functions, but only some builds of it have frame pointers
/// throughout. The fixture always has them.
#[test]
fn a_frame_pointer_worked_out_from_the_code_is_never_wrong() {
    let script = "const work = () => { for (const name of require('module').builtinModules) try { \
                  new Function(require('util').inspect(require(name), {depth: 1}).replace(/.*/gs, 'return ' + Math.random()))() } catch {} }; \
                  setInterval(work, 0); console.log('ready')";
    let target = spawn(servers::attachable("node").args(["--no-warnings", "-e", script])).ready();
    audit(&[target.pid()], 4000, LIMIT).assert_exact();
    drop(target);

    let target = start(
        fixture_with("stacks/many_calls.cpp", "-fno-omit-frame-pointer"),
        "",
    );
    until("enough call sites have been checked", || {
        let audit = audit(&[target.pid()], 2000, LIMIT);
        audit.assert_exact();
        audit.checked_sites > 50
    });
}
