//! Opening files in ways that the standard library does not offer.

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens `name` below an open directory, for reading.
pub fn open_at(directory: &File, name: &str) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = rustix::fs::openat(directory, name, flags, Mode::empty())?;
    Ok(file.into())
}

/// Opens a path that the target chose, if it is a regular file.
///
/// Opening a FIFO blocks and opening a device can act on it, so the type is checked on an `O_PATH`
/// handle first.
pub fn open_regular(path: &Path) -> io::Result<File> {
    reopen_regular(&open_handle(path)?)
}

/// Opens a path without acting on the file.
pub fn open_handle(path: &Path) -> io::Result<File> {
    open_with_flags(path, libc::O_PATH)
}

/// As [`open_regular`], with `root` standing for `/`, also in the symbolic links on the way.
///
/// Joining the two paths would send an absolute link inside a container to our own root.
pub fn open_regular_in(root: &Path, path: &Path) -> io::Result<File> {
    let directory = open_with_flags(root, libc::O_PATH | libc::O_DIRECTORY)?;
    let flags = OFlags::PATH | OFlags::CLOEXEC;

    match rustix::fs::openat2(
        &directory,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::IN_ROOT,
    ) {
        Ok(handle) => reopen_regular(&handle.into()),
        // Kernels before 5.6 lack the call, and a seccomp filter may not know it. `EAGAIN` says
        // that a rename or a mount came during the lookup.
        Err(error @ (Errno::NOSYS | Errno::PERM | Errno::AGAIN)) => {
            let joined = root.join(path.strip_prefix("/").unwrap_or(path));
            log::debug!("openat2: {error}; opening {} plainly", joined.display());
            open_regular(&joined)
        }
        Err(error) => Err(error.into()),
    }
}

/// The bytes that any user may still write to a file's file system. `None` if it does not tell.
pub fn free_space(file: &File) -> Option<u64> {
    let sizes = rustix::fs::fstatvfs(file).ok()?;
    (sizes.f_blocks > 0).then(|| sizes.f_bavail.saturating_mul(sizes.f_frsize))
}

/// Whether a file is on a file system that keeps it in memory.
pub fn is_in_memory(file: &File) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    rustix::fs::fstatfs(file).is_ok_and(|it| matches!(it.f_type as u32, TMPFS | RAMFS))
}

/// Opens the file behind an `O_PATH` handle for reading.
fn reopen_regular(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }

    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    open_with_flags(path.as_ref(), libc::O_NONBLOCK)
}

fn open_with_flags(path: &Path, flags: i32) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(flags).open(path)
}
