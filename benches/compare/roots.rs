//! How many samples reach the thread's root on real programs under load, and whether blocked
//! threads agree with gdb.

use crate::harness::audit::audit;
use crate::harness::postgres::Postgres;
use crate::harness::servers::{self, attachable};
use crate::harness::*;
use std::path::Path;
use std::time::Duration;

fn report(name: &str, pids: &[i32]) {
    let by_perf = root_percent_by_perf(pids[pids.len() - 1]);
    let audit = audit(pids, 10_000, Duration::from_secs(10));
    let others: Vec<String> = audit
        .ends
        .iter()
        .filter(|(end, _)| **end != "root")
        .map(|(end, count)| format!("{count} {end}"))
        .collect();
    let (samples, rate, differ, sites) = (
        audit.samples,
        audit.root_percent(),
        audit.disagreements,
        audit.checked_sites,
    );
    println!(
        "{name:<13} {by_perf:>7.2}% {samples:>7} {rate:>7.2}% {differ:>10} {sites:>7} {:>5}  {}",
        audit.wrong_frame_pointers.len(),
        others.join(", ")
    );
    audit.assert_exact();
}

/// Of the CPU time that has a sample.
fn root_percent_by_perf(pid: i32) -> f64 {
    let profile = folded(format!("{pid} --capture perf -r 1000 -d 3 --metric cpu"));
    let cut: f64 = profile
        .0
        .iter()
        .filter(|(stack, _)| stack[0].starts_with("[stack cut"))
        .map(|(_, time)| time)
        .sum();
    100.0 * (1.0 - cut / (profile.total() - profile.under("[no stack: not-sampled]")))
}

fn against_gdb(pid: i32) {
    println!(
        "{:<13} {} blocked threads agree with gdb, frame by frame",
        "",
        agree_with(by_gdb, pid)
    );
}

pub fn run() {
    println!(
        "{:<13} {:>8} {:>7} {:>8} {:>10} {:>7} {:>5}  other ends",
        "", "by perf", "stops", "root", "fast!=full", "rbp at", "wrong"
    );
    let directory = scratch();
    let path = directory.path();
    redis(path);
    postgres(path);
    nginx(path);
    report("python3", &[servers::python(true).pid()]);
    against_gdb(servers::python(false).settled(0).pid());
    let go = spawn(
        attachable(built_by(
            "go build -ldflags='-s -w' -o fixture $F/stacks/go/chain.go",
        ))
        .arg("busy"),
    )
    .ready();
    report("Go, stripped", &[go.pid()]);
    drop(go);
    rustc(path);
    let node = servers::node();
    report("Node.js", &[node.pid()]);
    let _ = std::fs::remove_file(format!("/tmp/perf-{node}.map"));
}

fn redis(directory: &Path) {
    let (server, port) = servers::redis(directory);
    let load = servers::redis_load(port, 20_000_000);
    report("redis-server", &[server.pid()]);
    drop(load);
    against_gdb(server.pid());
}

fn postgres(directory: &Path) {
    let postgres = Postgres::start(directory);
    let load = postgres.load(3, 20);
    report("PostgreSQL", &children_of(postgres.pid()));
    drop(load);
    against_gdb(postgres.pid());
}

fn nginx(directory: &Path) {
    let port = servers::free_port();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"))
        .join(" ");
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; root .; }} }}"
    );
    std::fs::write(directory.join("nginx.conf"), settings).unwrap();
    let server = spawn(
        attachable("/usr/sbin/nginx")
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(directory),
    );
    servers::await_port(port);
    let load = spawn(command("wrk").args([
        "-t1",
        "-c16",
        "-d20s",
        &format!("http://127.0.0.1:{port}/nginx.conf"),
    ]));
    report("nginx", &[server.pid()]);
    drop(load);
    against_gdb(server.pid());
}

/// It compiles a made-up crate, large enough to keep the front end and LLVM busy.
fn rustc(directory: &Path) {
    let item = |number| {
        format!(
        "#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)] pub struct S{number}(String, Vec<u32>);
         pub fn f{number}(all: Vec<S{number}>) -> String {{ format!(\"{{:?}}\", all.into_iter().collect::<std::collections::BTreeSet<_>>()) }}\n"
    )
    };
    std::fs::write(
        directory.join("large.rs"),
        (0..400).map(item).collect::<String>(),
    )
    .unwrap();
    let compiling = spawn(servers::rustc(directory).args([
        "-O",
        "--crate-type=lib",
        "-Ccodegen-units=2",
        "large.rs",
    ]));
    compiling.thread_named("rustc");
    report("rustc", &[compiling.pid()]);
    drop(compiling);
    against_gdb(servers::waiting_rustc(directory).pid());
}
