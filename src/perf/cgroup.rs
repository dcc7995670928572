//! The cgroup by which events on whole CPUs are limited to the target and its neighbours.

use crate::sys::Tid;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// Where the hierarchy with the perf_event controller is mounted: in version 1, beside version 1,
/// and in version 2.
const MOUNTS: [&str; 3] = [
    "/sys/fs/cgroup/perf_event",
    "/sys/fs/cgroup/unified",
    "/sys/fs/cgroup",
];

/// A cgroup of the hierarchy that has the perf_event controller.
pub struct Cgroup {
    pub directory: File,
    /// The process that is expected to stay in it.
    pub pid: Tid,
    path: String,
}

impl Cgroup {
    /// `None` if the process is in the root, which limits nothing, or if its cgroup is not to be
    /// found.
    pub fn of(pid: Tid) -> Option<Cgroup> {
        let path = path_of(pid)?;
        if path == "/" {
            return None;
        }

        let Some(directory) = find_directory(&path, pid) else {
            log::debug!("no mount shows the cgroup {path} of process {pid}");
            return None;
        };
        let directory = File::open(&directory)
            .inspect_err(|error| log::debug!("cannot open {}: {error}", directory.display()))
            .ok()?;

        Some(Cgroup {
            directory,
            pid,
            path,
        })
    }

    /// Whether the process has been moved to another cgroup.
    pub fn has_lost_process(&self) -> bool {
        path_of(self.pid).is_some_and(|path| path != self.path)
    }
}

/// In a container, a mount may show another part of the hierarchy than the path counts from. So a
/// directory counts only if it lists the process.
fn find_directory(path: &str, pid: Tid) -> Option<PathBuf> {
    MOUNTS
        .iter()
        .map(|mount| Path::new(mount).join(path.trim_start_matches('/')))
        .find(|directory| lists_process(directory, pid))
}

fn lists_process(directory: &Path, pid: Tid) -> bool {
    let file = directory.join("cgroup.procs");
    match fs::read_to_string(&file) {
        Ok(members) => members.lines().any(|member| member.parse() == Ok(pid)),
        Err(error) => {
            log::debug!("cannot read {}: {error}", file.display());
            false
        }
    }
}

/// The path of the process's cgroup, from the root of the hierarchy.
fn path_of(pid: Tid) -> Option<String> {
    let list = fs::read_to_string(format!("/proc/{pid}/cgroup"))
        .inspect_err(|error| log::trace!("cannot read the cgroups of process {pid}: {error}"))
        .ok()?;

    // The line of version 2 names no controller.
    let path = path_with(&list, "perf_event").or_else(|| path_with(&list, ""))?;
    Some(path.to_owned())
}

/// The path in the line with this controller. Each line of `list` is `ID:CONTROLLERS:PATH`.
fn path_with<'a>(list: &'a str, controller: &str) -> Option<&'a str> {
    list.lines().find_map(|line| {
        let (_id, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        let has_controller = controllers.split(',').any(|name| name == controller);
        has_controller.then_some(path)
    })
}
