//! The cgroup by which events on whole CPUs are limited to the target and its neighbours.

use crate::sys::Tid;
use std::fs::{self, File};
use std::path::Path;

/// Where the hierarchy with the perf_event controller is mounted: in version 1, beside version 1,
/// and in version 2.
const MOUNTS: [&str; 3] = [
    "/sys/fs/cgroup/perf_event",
    "/sys/fs/cgroup/unified",
    "/sys/fs/cgroup",
];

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
        let path = path_of(pid).filter(|path| path != "/")?;

        // In a container, a mount may show another part of the hierarchy than the path counts from.
        let has_process = |directory: &Path| {
            let members = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
            members.lines().any(|member| member.parse() == Ok(pid))
        };
        let directories = MOUNTS.map(|mount| Path::new(mount).join(path.trim_start_matches('/')));
        let directory = directories
            .iter()
            .find(|directory| has_process(directory))?;

        Some(Cgroup {
            directory: File::open(directory).ok()?,
            pid,
            path,
        })
    }

    /// Whether the process has been moved to another cgroup.
    pub fn is_left(&self) -> bool {
        path_of(self.pid).is_some_and(|path| path != self.path)
    }
}

fn path_of(pid: Tid) -> Option<String> {
    let list = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let with_controller = |wanted: &str| {
        list.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers
                .split(',')
                .any(|controller| controller == wanted)
                .then(|| path.to_owned())
        })
    };

    // The line of version 2 names no controller.
    with_controller("perf_event").or_else(|| with_controller(""))
}
