//! How many samples reach the thread's root on real programs under load, and whether blocked threads agree with gdb.

use crate::harness::audit::audit;
use crate::harness::servers::{self, attachable};
use crate::harness::*;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

fn report(name: &str, pids: &[i32]) {
    let audit = audit(pids, 10_000, Duration::from_secs(10));
    let others: Vec<String> =
        audit.ends.iter().filter(|(end, _)| **end != "root").map(|(end, count)| format!("{count} {end}")).collect();
    let (samples, rate, differ, sites) =
        (audit.samples, audit.root_percent(), audit.disagreements, audit.checked_sites);
    println!(
        "{name:<13} {samples:>7} {rate:>7.2}% {differ:>10} {sites:>7} {:>5}  {}",
        audit.wrong_frame_pointers.len(),
        others.join(", ")
    );
    audit.assert_exact();
}

fn against_gdb(pid: i32) {
    println!("{:<13} {} blocked threads agree with gdb, frame by frame", "", agree_with(by_gdb, pid));
}

pub fn run() {
    println!(
        "{:<13} {:>7} {:>8} {:>10} {:>7} {:>5}  other ends",
        "", "samples", "root", "fast!=full", "rbp at", "wrong"
    );
    let directory = scratch();
    let path = directory.path();
    redis(path);
    postgres(path);
    nginx(path);
    report("python3", &[servers::python(true).pid()]);
    against_gdb(servers::python(false).settled(0).pid());
    let go =
        spawn(attachable(built_by("go build -ldflags='-s -w' -o fixture $F/stacks/go/chain.go")).arg("busy")).ready();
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
    let programs =
        std::fs::read_dir("/usr/lib/postgresql").unwrap().map(|entry| entry.unwrap().path().join("bin")).max().unwrap();
    let (data, port) = (directory.join("postgres"), servers::free_port());
    std::fs::create_dir(&data).unwrap();
    std::fs::set_permissions(&data, std::fs::Permissions::from_mode(0o777)).unwrap();
    // It refuses to run as root.
    let program = |name: &str, arguments: &str| {
        let mut setpriv = command("setpriv");
        setpriv.args(if is_root() { &["--reuid=65534", "--regid=65534", "--clear-groups"][..] } else { &[] });
        setpriv.arg(programs.join(name)).args(arguments.split(' ')).current_dir(&data);
        setpriv
    };
    crate::harness::run(&mut program("initdb", "-N -A trust -U bench -D db")).ok();
    let server = spawn(&mut program("postgres", &format!("-D db -F -h 127.0.0.1 -p {port} -k {}", data.display())));
    let client = format!("-h 127.0.0.1 -p {port} -U bench");
    until("it takes the tables", || {
        crate::harness::run(&mut program("pgbench", &format!("{client} -i postgres"))).code == Some(0)
    });
    let load = spawn(&mut program("pgbench", &format!("{client} -n -c 3 -T 15 postgres")));
    let serves_client = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|title| title.contains("127.0.0.1("))
    };
    until("the clients are served", || children_of(server.pid()).into_iter().filter(serves_client).count() == 3);
    report("PostgreSQL", &children_of(server.pid()));
    drop(load);
    against_gdb(server.pid());
    // Its processes have sessions of their own, so only it can end them.
    signal(server.pid(), libc::SIGINT);
    server.finish();
}

fn nginx(directory: &Path) {
    let port = servers::free_port();
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path .;")).join(" ");
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; root .; }} }}"
    );
    std::fs::write(directory.join("nginx.conf"), settings).unwrap();
    let server = spawn(attachable("/usr/sbin/nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory));
    servers::await_port(port);
    let load = spawn(command("wrk").args(["-t1", "-c16", "-d15s", &format!("http://127.0.0.1:{port}/nginx.conf")]));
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
    std::fs::write(directory.join("large.rs"), (0..400).map(item).collect::<String>()).unwrap();
    let compiling = spawn(servers::rustc(directory).args(["-O", "--crate-type=lib", "-Ccodegen-units=2", "large.rs"]));
    compiling.thread_named("rustc");
    report("rustc", &[compiling.pid()]);
    drop(compiling);
    against_gdb(servers::waiting_rustc(directory).pid());
}
