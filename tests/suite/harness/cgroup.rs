//! A cgroup of a test's own, which keeps a run of many processes from seeing any other.

use super::{Running, command, possible, signal, spawn, until, with_perf_by_cpu};
use rstack_tools::perf::cgroup;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

/// All its processes are killed when it is dropped.
pub struct Cgroup {
    pub directory: PathBuf,
    /// From the root of the hierarchy.
    pub path: String,
}

impl Cgroup {
    /// `None`, which is said aloud, if we cannot make one or cannot sample it.
    pub fn new() -> Option<Cgroup> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("rtop-test-{}-{number}", std::process::id());

        let root = cgroup::directory_named("/".as_ref()).filter(|_| with_perf_by_cpu());
        let made = root.and_then(|directory| {
            let root = std::mem::ManuallyDrop::new(Cgroup {
                directory,
                path: String::new(),
            });
            root.try_below(&name)
        });
        possible(made.is_some(), "cgroups");
        made
    }

    fn try_below(&self, name: &str) -> Option<Cgroup> {
        let directory = self.directory.join(name);
        std::fs::create_dir(&directory).ok()?;
        let path = format!("{}/{name}", self.path);
        Some(Cgroup { directory, path })
    }

    /// It has to be dropped before this one.
    pub fn below(&self, name: &str) -> Cgroup {
        self.try_below(name).unwrap()
    }

    /// A command that runs in it from its first instruction.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut shell = command("sh");
        shell
            .args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#])
            .arg(&self.directory)
            .arg(program);
        shell
    }

    /// Starts shell commands in a directory.
    pub fn start_script(&self, directory: &Path, script: &str) -> Running {
        spawn(
            self.command("sh")
                .args(["-ec", script])
                .current_dir(directory),
        )
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        until("the cgroup is removed", || {
            for pid in cgroup::members(&self.directory) {
                signal(pid, libc::SIGKILL);
            }
            std::fs::remove_dir(&self.directory).is_ok()
        });
    }
}
