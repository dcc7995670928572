//! Another process's open files.

use super::{Tid, check};
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

/// Our own descriptor for what `fd` is in the process. It needs Linux 5.6, and a main thread that
/// is alive.
pub fn copy(pid: Tid, fd: i32) -> io::Result<File> {
    // SAFETY: both calls take plain numbers, and both descriptors are new, so nothing else owns
    // them.
    unsafe {
        let process = File::from_raw_fd(check(libc::syscall(libc::SYS_pidfd_open, pid, 0))? as i32);
        Ok(File::from_raw_fd(check(libc::syscall(
            libc::SYS_pidfd_getfd,
            process.as_raw_fd(),
            fd,
            0,
        ))? as i32))
    }
}

/// Whether `SO_RCVTIMEO` or `SO_SNDTIMEO` is set.
pub fn has_timeout(socket: &File, option: i32) -> io::Result<bool> {
    let mut time = libc::timeval {
        tv_sec: 0,
        tv_usec: 0,
    };
    let mut size = size_of_val(&time) as libc::socklen_t;

    // SAFETY: the kernel writes at most `size` bytes to `time`.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            option,
            (&raw mut time).cast(),
            &mut size,
        )
    })?;
    Ok(time.tv_sec != 0 || time.tv_usec != 0)
}

/// Clears the error that the socket's next call would fail with.
pub fn clear_error(socket: &File) -> io::Result<()> {
    let mut error = 0_i32;
    let mut size = size_of_val(&error) as libc::socklen_t;
    let place = (&raw mut error).cast();

    // SAFETY: the kernel writes at most `size` bytes to `error`.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ERROR,
            place,
            &mut size,
        )
    })
    .map(drop)
}

pub fn terminal_settings(terminal: &File) -> io::Result<libc::termios> {
    // SAFETY: all zeros is a valid `termios`, and `tcgetattr` writes only to that.
    unsafe {
        let mut settings: libc::termios = std::mem::zeroed();
        check(libc::tcgetattr(terminal.as_raw_fd(), &mut settings))?;
        Ok(settings)
    }
}

/// The kernel's name for the protocol of the socket at a path such as `/proc/PID/fd/3`: "TCP",
/// "UDPv6" and so on.
pub fn socket_protocol(path: &CStr) -> io::Result<String> {
    let mut name = [0_u8; 32];
    let attribute = c"system.sockprotoname";

    // SAFETY: both strings end in NUL, and the kernel writes at most `name.len()` bytes to `name`.
    check(unsafe {
        libc::getxattr(
            path.as_ptr(),
            attribute.as_ptr(),
            name.as_mut_ptr().cast(),
            name.len(),
        )
    })?;
    Ok(CStr::from_bytes_until_nul(&name)
        .map_err(io::Error::other)?
        .to_string_lossy()
        .into_owned())
}

/// A file's type, device and size as the kernel has them cached. A plain `stat` would ask a network
/// file system's server, and hang if that does.
pub fn cached_status(path: &CStr) -> io::Result<libc::statx> {
    let wanted = libc::STATX_TYPE | libc::STATX_SIZE;

    // SAFETY: all zeros is a valid `statx`, the kernel writes only to that, and `path` ends in NUL.
    unsafe {
        let mut status: libc::statx = std::mem::zeroed();
        let flags = libc::AT_STATX_DONT_SYNC;
        check(libc::syscall(
            libc::SYS_statx,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            wanted,
            &raw mut status,
        ))?;
        Ok(status)
    }
}
