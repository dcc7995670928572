//! The numbers and the fields of the kernel's tracepoints, which only tracefs tells.

use super::fs::open_at;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

const USUAL_PLACES: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];
/// The inode of the pid namespace that the machine starts with, in every release of Linux.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// `name` is as in `signal/signal_deliver`.
pub fn tracepoint_id(name: &str) -> io::Result<u64> {
    let text = read(name, "id")?;
    text.trim().parse().map_err(io::Error::other)
}

/// Where a tracepoint's records have a field. Each has a line like `field:pid_t pid; offset:24;`.
pub fn field_offset(name: &str, field: &str) -> io::Result<usize> {
    let text = read(name, "format")?;
    let offset = || {
        let (_, rest) = text.split_once(&format!(" {field};\toffset:"))?;
        rest.split_once(';')?.0.parse().ok()
    };
    offset().ok_or_else(|| io::Error::other(format!("{name} has no field {field}")))
}

/// Whether the ids in the fields of tracepoints are those that we see. In a container they are not.
pub fn has_our_ids() -> bool {
    let namespace = std::fs::metadata("/proc/self/ns/pid");
    namespace.is_ok_and(|namespace| namespace.ino() == FIRST_PID_NAMESPACE)
}

fn read(tracepoint: &str, file: &str) -> io::Result<String> {
    let path = format!("events/{tracepoint}/{file}");
    let mut mounted = USUAL_PLACES.iter().map(|root| format!("{root}/{path}"));
    let file = match mounted.find_map(|path| File::open(path).ok()) {
        Some(file) => file,
        None => open_at(&mount_nowhere()?, &path)?,
    };
    io::read_to_string(file)
}

/// A mount that is in no directory and no namespace, and lasts only as long as its descriptors.
fn mount_nowhere() -> io::Result<File> {
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;

    let flags = FsMountFlags::FSMOUNT_CLOEXEC;
    Ok(fsmount(&context, flags, MountAttrFlags::MOUNT_ATTR_RDONLY)?.into())
}
