//! rtop when it stays on: the flight recorder, runs of many processes, and pushing to a server.

mod examples;
mod incidents;
mod keeping;
mod many;
mod pushing;
mod pyroscope;

use crate::harness::answers::*;
use crate::harness::*;
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

fn troubles(steps: &str) -> Running {
    start(fixture("always/troubles.c"), steps)
}

fn take_step(target: &mut Running) {
    target.nudge();
    assert_eq!(target.line(), "done\n");
}

/// An endless rtop, whose messages are read as they come.
struct Recorder {
    rtop: Running,
    /// rtop's own, if `rtop` only leads to it.
    pid: i32,
    directory: TempDir,
    said: String,
}

impl Recorder {
    /// It works in a directory of its own, and leaves its incidents in `incidents` there.
    fn start(arguments: &str) -> Recorder {
        Recorder::start_by(command("env"), arguments)
    }

    /// `launcher` runs the command that it is given.
    fn start_by(mut launcher: Command, arguments: &str) -> Recorder {
        let directory = scratch();
        let script =
            format!("exec env --default-signal {RTOP} --incidents incidents 2>&1 {arguments}");
        let rtop = spawn(
            launcher
                .args(["sh", "-c", &script])
                .current_dir(directory.path()),
        );

        let mut recorder = Recorder {
            pid: rtop.pid(),
            rtop,
            directory,
            said: String::new(),
        };
        recorder.hear("keeping the last");
        recorder
    }

    /// Returns the next line that has `part`.
    #[track_caller]
    fn hear(&mut self, part: &str) -> String {
        loop {
            let line = self.rtop.line();
            self.said += &line;
            if line.contains(part) {
                return line;
            }
            eprint!("{line}");
        }
    }

    /// Waits for the next incident, and returns the path of its report.
    #[track_caller]
    fn incident(&mut self) -> PathBuf {
        let line = self.hear("rtop: saved ");
        let path = line.split([' ', ':']).find(|it| it.ends_with(".txt"));
        self.path(path.unwrap())
    }

    /// Asks for an incident. The run has gone on for two seconds when it is there.
    #[track_caller]
    fn save(&mut self) -> PathBuf {
        loop {
            signal(self.pid, libc::SIGUSR1);
            if self.hear("save").contains("nothing to save yet") {
                continue;
            }
            while !self.said.ends_with("SIGUSR1\n") {
                self.hear("rtop: saved ");
            }
            return self.files("-signal.txt").pop().unwrap();
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The files of incidents whose names end in this way, the oldest first.
    fn files(&self, ending: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("incidents")).unwrap();
        let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        paths.retain(|path| path.to_str().unwrap().ends_with(ending));
        paths.sort();
        paths
    }

    /// Ends it with Ctrl-C, and returns all that it has printed.
    fn stop(self) -> (String, TempDir) {
        signal(self.pid, libc::SIGINT);
        (self.said + &self.rtop.finish().ok().stdout, self.directory)
    }
}

/// The summary of the recording beside a report.
fn opened(report: &Path) -> Value {
    let profile = summary(format!(
        "--open {}",
        report.with_extension("rtop").display()
    ));
    assert_eq!(profile["complete"], true);
    profile
}

fn function_names(profile: &Value) -> Vec<&str> {
    let functions = list(&profile["functions"]).iter();
    functions.map(|it| it["name"].as_str().unwrap()).collect()
}

/// The files that a process has mapped or open.
fn files_held_by(pid: i32) -> String {
    shell(
        "/".as_ref(),
        &format!("cat /proc/{pid}/maps; ls -l /proc/{pid}/fd 2>&1 || true"),
    )
}
