//! Opening files in ways that the standard library does not offer.

use super::check;
use std::ffi::CString;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens `name` below an open directory, for reading.
pub fn open_at(directory: &File, name: &str) -> io::Result<File> {
    let name = CString::new(name)?;
    // SAFETY: `name` is NUL-terminated and outlives the call.
    let fd = check(unsafe {
        libc::openat(
            directory.as_raw_fd(),
            name.as_ptr(),
            libc::O_RDONLY | libc::O_CLOEXEC,
        )
    })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// Opens a path that the target chose, if it is a regular file.
///
/// Opening a FIFO blocks and opening a device can act on it, so the type is checked on an `O_PATH`
/// handle first.
pub fn open_regular(path: &Path) -> io::Result<File> {
    reopen_regular(
        &OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(path)?,
    )
}

/// As [`open_regular`], with `root` standing for `/`, also in the symbolic links on the way.
///
/// Joining the two paths would send an absolute link inside a container to our own root.
pub fn open_regular_in(root: &Path, path: &Path) -> io::Result<File> {
    let directory = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_DIRECTORY)
        .open(root)?;
    let name = CString::new(path.as_os_str().as_bytes())?;
    let how: [u64; 3] = [
        (libc::O_PATH | libc::O_CLOEXEC) as u64,
        0,
        libc::RESOLVE_IN_ROOT,
    ];
    // SAFETY: `how` has the layout of `struct open_how`, and both pointers outlive the call.
    let opened = check(unsafe {
        libc::syscall(
            libc::SYS_openat2,
            directory.as_raw_fd(),
            name.as_ptr(),
            how.as_ptr(),
            size_of_val(&how),
        )
    });
    match opened {
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(fd) => reopen_regular(&unsafe { File::from_raw_fd(fd as i32) }),
        // Kernels before 5.6, and seccomp filters that do not know the call.
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::ENOSYS | libc::EPERM | libc::EAGAIN)
            ) =>
        {
            open_regular(&root.join(path.strip_prefix("/").unwrap_or(path)))
        }
        Err(error) => Err(error),
    }
}

fn reopen_regular(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}
