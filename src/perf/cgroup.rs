//! The cgroup by which events on whole CPUs are limited to some processes.

use crate::sys::Tid;
use rustc_hash::FxHashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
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
        .find(|directory| own_members(directory).contains(&pid))
}

fn own_members(directory: &Path) -> Vec<Tid> {
    let file = directory.join("cgroup.procs");
    let members = fs::read_to_string(&file)
        .inspect_err(|error| log::debug!("cannot read {}: {error}", file.display()))
        .unwrap_or_default();
    members.lines().filter_map(|pid| pid.parse().ok()).collect()
}

/// The directory of a cgroup that the user has named: by that directory, or by the path that
/// `/proc/PID/cgroup` has.
pub fn directory_named(name: &Path) -> Option<PathBuf> {
    let from_root = name.strip_prefix("/").unwrap_or(name);
    let in_mounts = MOUNTS.iter().map(|mount| Path::new(mount).join(from_root));
    let mut candidates = std::iter::once(name.to_owned()).chain(in_mounts);
    candidates.find(|directory| directory.join("cgroup.procs").exists())
}

/// The directory of a cgroup, and those of all below it.
fn subtree(directory: &Path) -> Vec<PathBuf> {
    let mut directories = vec![directory.to_owned()];
    let mut read = 0;
    while let Some(directory) = directories.get(read) {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        directories.extend(below.map(|entry| entry.path()));
        read += 1;
    }
    directories
}

/// The processes of a cgroup and of those below it.
pub fn members(directory: &Path) -> Vec<Tid> {
    let directories = subtree(directory);
    directories.iter().flat_map(|it| own_members(it)).collect()
}

/// The path of each cgroup from the root of the hierarchy, by the id that a sample has. With a
/// directory, only that cgroup and those below it are listed.
pub fn paths_by_id(directory: Option<&Path>) -> FxHashMap<u64, String> {
    let mut mounts = MOUNTS.iter().map(Path::new);
    let Some(mount) = mounts.find(|mount| mount.join("cgroup.procs").exists()) else {
        return FxHashMap::default();
    };
    let top = directory.and_then(|it| it.canonicalize().ok());

    let entry_of = |directory: PathBuf| {
        let path = Path::new("/").join(directory.strip_prefix(mount).ok()?);
        Some((
            directory.metadata().ok()?.ino(),
            crate::text::from_path(&path),
        ))
    };
    let directories = subtree(top.as_deref().unwrap_or(mount));
    directories.into_iter().filter_map(entry_of).collect()
}

/// The path of the process's cgroup, from the root of the hierarchy.
pub fn path_of(pid: Tid) -> Option<String> {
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
