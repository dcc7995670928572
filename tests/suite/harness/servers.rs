//! Real programs as targets. Servers listen on loopback only.

use super::{Running, command, shell, source, spawn, threads_of, until};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

pub const PYTHON: &str = "/usr/bin/python3";

/// A command whose process we may attach to under Yama too, as the fixtures arrange for themselves.
pub fn attachable(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut wrapper = command(super::fixture("attachable.c"));
    wrapper.arg(program);
    wrapper
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

pub fn await_port(port: u16) {
    until("the server listens", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
}

pub fn redis(directory: &Path) -> (Running, u16) {
    let port = free_port();
    let server = spawn(
        attachable("redis-server")
            .args([
                "--bind",
                "127.0.0.1",
                "--save",
                "",
                "--port",
                &port.to_string(),
            ])
            .current_dir(directory),
    );
    await_port(port);
    (server, port)
}

/// It ends by itself after `requests` of each kind, and at the first error.
pub fn redis_load(port: u16, requests: u64) -> Running {
    let arguments = format!(
        "-h 127.0.0.1 -p {port} -c 8 -P 16 -r 10000 -n {requests} -t set,get,incr,zadd --csv"
    );
    spawn(command("redis-benchmark").args(arguments.split(' ')))
}

/// With threads in several waits, and with `busy` one that computes.
pub fn python(busy: bool) -> Running {
    spawn(
        attachable(PYTHON)
            .arg(source("stacks/threads.py"))
            .args(busy.then_some("busy")),
    )
    .ready()
}

/// The compiler itself, not rustup's stand-in.
pub fn rustc(directory: &Path) -> Command {
    let mut compiler = attachable(format!(
        "{}/bin/rustc",
        shell(directory, "rustc --print sysroot").trim()
    ));
    compiler.current_dir(directory);
    compiler
}

/// It waits for its source on standard input.
pub fn waiting_rustc(directory: &Path) -> Running {
    let waiting = spawn(rustc(directory).arg("-"));
    until("it has started its threads", || {
        threads_of(waiting.pid()).len() > 1
    });
    waiting.settled(0)
}

pub fn node() -> Running {
    let directory = super::run_directory();
    let flags = [
        "--perf-basic-prof",
        "--no-logfile-per-isolate",
        "--logfile=node.log",
    ];
    spawn(
        attachable("node")
            .args(flags)
            .arg(source("stacks/hot.js"))
            .current_dir(directory),
    )
    .ready()
}

/// `waits/guards.rs`, built with these flags of rustc.
fn rust_fixture(flags: &str) -> std::path::PathBuf {
    let libraries = super::built_by(
        "printf '[workspace]\\n[package]\\nname = \"locks\"\\n[dependencies]\\n' >Cargo.toml
        grep ^parking_lot $F/../Cargo.toml >>Cargo.toml
        cp $F/../Cargo.lock . && mkdir src && touch src/lib.rs
        CARGO_PROFILE_RELEASE_DEBUG=true cargo build -q --offline --release --target-dir built
        ln -s built/release/deps fixture",
    );
    let libraries = libraries.display();
    super::built_by(&format!(
        "rustc --edition 2024 {flags} $F/waits/guards.rs -o fixture -L {libraries} \
         --extern parking_lot=$(echo {libraries}/libparking_lot-*.rlib)"
    ))
}

/// Starts one of its scenes.
pub fn rust_scene(flags: &str, scene: &str) -> Running {
    spawn(attachable(rust_fixture(flags)).arg(scene)).ready()
}

pub fn memcached() -> (Running, u16) {
    let port = free_port();
    let arguments = format!("-l 127.0.0.1 -U 0 -p {port} -t 4 -m 64 -u root");
    let server = spawn(attachable("memcached").args(arguments.split(' ')));
    await_port(port);
    (server, port)
}

/// Stores values of many sizes over a new connection, and checks that they come back.
pub fn use_memcached(port: u16, client: usize, random: &mut fastrand::Rng) {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(super::DEADLINE)).unwrap();

    for _ in 0..100 {
        let key = format!("{client}-{}", random.u32(..500));
        let value = random.alphabetic().to_string().repeat(random.usize(1..400));
        let size = value.len();
        let request = format!("set {key} 0 0 {size}\r\n{value}\r\nget {key}\r\n");
        stream.write_all(request.as_bytes()).unwrap();

        let expected = format!("STORED\r\nVALUE {key} 0 {size}\r\n{value}\r\nEND\r\n");
        let mut answer = vec![0; expected.len()];
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(String::from_utf8_lossy(&answer), expected);
    }
}
