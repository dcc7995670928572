//! The exit status of a process that is not our child. rustix lacks the `ioctl` for it.

use super::{Tid, check};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

const PIDFD_GET_INFO: u32 = 0xc040_ff0b;
const PIDFD_INFO_EXIT: u64 = 1 << 3;

/// The first version of `struct pidfd_info`.
#[repr(C)]
#[derive(Default)]
struct Info {
    mask: u64,
    cgroup: u64,
    ids: [u32; 11],
    exit_code: i32,
}

/// A handle on a process, for which Linux 6.15 and later keep its status.
pub struct StatusKeeper(OwnedFd);

impl StatusKeeper {
    pub fn open(pid: Tid) -> io::Result<StatusKeeper> {
        let pid = Pid::from_raw(pid).ok_or(Errno::INVAL)?;
        Ok(StatusKeeper(pidfd_open(pid, PidfdFlags::empty())?))
    }

    /// The status as wait(2) gives it, once the process's parent has collected it.
    pub fn status(&self) -> Option<i32> {
        let mut info = Info {
            mask: PIDFD_INFO_EXIT,
            ..Info::default()
        };

        // SAFETY: the request states the size of `info`, and the kernel writes no more than that.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), PIDFD_GET_INFO as _, &raw mut info) })
            .inspect_err(|error| log::trace!("the kernel keeps no exit status: {error}"))
            .ok()?;
        (info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
    }
}
