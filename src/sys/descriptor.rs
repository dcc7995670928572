//! Another process's open files.

use super::{Tid, check};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

/// Our own descriptor for what `fd` is in the process. It needs Linux 5.6, and a main thread that is alive.
pub fn copy(pid: Tid, fd: i32) -> io::Result<File> {
    // SAFETY: both calls take plain numbers, and both descriptors are new, so nothing else owns them.
    unsafe {
        let process = File::from_raw_fd(check(libc::syscall(libc::SYS_pidfd_open, pid, 0))? as i32);
        Ok(File::from_raw_fd(check(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0))? as i32))
    }
}

pub fn has_receive_timeout(socket: &File) -> bool {
    let mut time = libc::timeval { tv_sec: 0, tv_usec: 0 };
    let mut size = size_of_val(&time) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes to `time`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVTIMEO, (&raw mut time).cast(), &mut size)
    };
    result != 0 || (time.tv_sec, time.tv_usec) != (0, 0)
}
