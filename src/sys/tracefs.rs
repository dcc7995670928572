//! The numbers of the kernel's tracepoints, which only tracefs tells.

use super::fs::open_at;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use std::fs::File;
use std::io;

const USUAL_PLACES: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

/// `name` is as in `signal/signal_deliver`.
pub fn tracepoint_id(name: &str) -> io::Result<u64> {
    let path = format!("events/{name}/id");
    let mut mounted = USUAL_PLACES.iter().map(|root| format!("{root}/{path}"));
    let file = match mounted.find_map(|path| File::open(path).ok()) {
        Some(file) => file,
        None => open_at(&mount_nowhere()?, &path)?,
    };

    let text = io::read_to_string(file)?;
    text.trim().parse().map_err(io::Error::other)
}

/// A mount that is in no directory and no namespace, and lasts only as long as its descriptors.
fn mount_nowhere() -> io::Result<File> {
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;

    let flags = FsMountFlags::FSMOUNT_CLOEXEC;
    Ok(fsmount(&context, flags, MountAttrFlags::MOUNT_ATTR_RDONLY)?.into())
}
