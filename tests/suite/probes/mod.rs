//! `--trace`, `--syscalls` and `--watch`, against the programs' own counts and against strace.

mod functions;
mod limits;
mod syscalls;
mod writes;

use crate::harness::answers::Saved;
use crate::harness::*;
use crate::refusals::{NOBODY, as_other};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;

const CALLS: &str = "probes/calls.c";
const WRITERS: &str = "probes/writers.c";

/// Root gets uprobes, and an ordinary user hardware breakpoints.
#[derive(Clone, Copy, Debug, PartialEq)]
enum User {
    Root,
    Ordinary,
}

fn with_root() -> bool {
    possible(is_root(), "root")
}

fn users() -> Vec<User> {
    let level = rstack_tools::sys::kernel::setting("perf_event_paranoid");
    let allows_users = level.is_some_and(|it| it.parse::<i32>().unwrap() <= 2);
    let has_breakpoints = possible(
        !system::IS_AARCH64,
        "a processor on which breakpoints are used",
    ) && possible(allows_users, "kernel.perf_event_paranoid at 2");
    let ordinary = has_breakpoints.then_some(User::Ordinary);
    with_root()
        .then_some(User::Root)
        .into_iter()
        .chain(ordinary)
        .collect()
}

/// A target, and a place for the runs of one user's rtop.
struct Scene {
    user: User,
    target: Running,
    saved: Saved,
}

impl Scene {
    fn new(user: User, program: impl AsRef<Path>, arguments: &str) -> Scene {
        let saved = Saved::new();
        shell(saved.0.path(), "chmod 777 .");
        let target = spawn(&mut command_as(
            user,
            saved.0.path(),
            program.as_ref(),
            arguments,
        ))
        .ready();
        Scene {
            user,
            target,
            saved,
        }
    }

    fn rtop(&self, options: &str) -> Command {
        let arguments = format!("{} {} {options}", self.target, self.saved.flag());
        command_as(self.user, self.saved.0.path(), RTOP.as_ref(), &arguments)
    }

    /// Returns once the probes are set.
    #[track_caller]
    fn attach(&self, options: &str) -> Running {
        let tool = spawn(&mut self.rtop(options));
        let is_sampling = |tid: &i32| status_of(*tid, "Name") == "tracer";
        until("rtop samples", || {
            !tool.is_alive() || threads_of(tool.pid()).iter().any(is_sampling)
        });
        assert!(tool.is_alive(), "{:?}", tool.finish());
        tool
    }

    #[track_caller]
    fn detach(&self, tool: Running) -> Value {
        signal(tool.pid(), libc::SIGTERM);
        tool.finish().ok();
        self.saved.summary()
    }

    /// Probes one round of the target. Returns the profile, and the target's answer.
    #[track_caller]
    fn round(&mut self, options: &str) -> (Value, Vec<f64>) {
        let tool = self.attach(&format!("--probe-budget 100 {options}"));
        let answer = self.target.ask_all();
        (self.detach(tool), answer)
    }
}

fn command_as(user: User, directory: &Path, program: &Path, arguments: &str) -> Command {
    if user == User::Ordinary && is_root() {
        // With the 64 KiB of older systems, a burst of hits overflows the rings.
        let inner = as_other(directory, NOBODY, program, arguments);
        let mut shell = command("sh");
        shell.args(["-c", r#"ulimit -l 8192; exec "$@""#, "sh"]);
        shell.arg(inner.get_program()).args(inner.get_args());
        return shell;
    }
    let mut command = servers::attachable(program);
    command.args(arguments.split_whitespace());
    command
}

fn notes(profile: &Value) -> String {
    profile["probes"][0]["notes"].to_string()
}

fn rust_program() -> PathBuf {
    built_by("rustc --edition 2024 -O -g $F/probes/calls.rs -o fixture")
}

fn go_program(flags: &str) -> PathBuf {
    built_by(&format!(
        "go build {flags} -o fixture $F/probes/go/calls.go"
    ))
}
