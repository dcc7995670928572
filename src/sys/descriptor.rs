//! Another process's open files: copying a descriptor, and reading what it is and how it is set up.

use super::Tid;
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::termios::{LocalModes, SpecialCodeIndex};
use std::ffi::CStr;
use std::fs::File;
use std::io;

pub use rustix::fs::FileType;
/// Chooses between `SO_RCVTIMEO` and `SO_SNDTIMEO`.
pub use rustix::net::sockopt::Timeout as SocketTimeout;

/// The parts of `statx` that we use.
pub struct FileStatus {
    pub file_type: FileType,
    pub size: u64,
    /// The device that a device file stands for.
    pub device: DeviceNumber,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

/// The parts of `termios` that decide when a read returns.
pub struct TerminalSettings {
    /// `ICANON`: input comes in lines, and the other two fields have no meaning.
    pub is_canonical: bool,
    /// `VMIN`.
    pub minimum_bytes: u8,
    /// `VTIME`, which is 0 for no timeout.
    pub timeout_deciseconds: u8,
}

/// Our own descriptor for what `fd` is in the process. It needs Linux 5.6, and a main thread that
/// is alive.
pub fn copy(pid: Tid, fd: i32) -> io::Result<File> {
    let pid = Pid::from_raw(pid).ok_or(Errno::INVAL)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;

    // The number comes from the target, and a debug build of rustix panics at a negative one.
    if fd < 0 {
        return Err(Errno::BADF.into());
    }
    Ok(pidfd_getfd(&process, fd, PidfdGetfdFlags::empty())?.into())
}

pub fn has_timeout(socket: &File, timeout: SocketTimeout) -> io::Result<bool> {
    Ok(sockopt::socket_timeout(socket, timeout)?.is_some())
}

/// Clears the error that the socket's next call would fail with.
pub fn clear_error(socket: &File) -> io::Result<()> {
    // Reading `SO_ERROR` clears it.
    let _pending_error = sockopt::socket_error(socket)?;
    Ok(())
}

pub fn terminal_settings(terminal: &File) -> io::Result<TerminalSettings> {
    let termios = rustix::termios::tcgetattr(terminal)?;
    Ok(TerminalSettings {
        is_canonical: termios.local_modes.contains(LocalModes::ICANON),
        minimum_bytes: termios.special_codes[SpecialCodeIndex::VMIN],
        timeout_deciseconds: termios.special_codes[SpecialCodeIndex::VTIME],
    })
}

/// The kernel's name for the protocol of the socket at a path such as `/proc/PID/fd/3`: "TCP",
/// "UDPv6" and so on.
pub fn socket_protocol(path: &str) -> io::Result<String> {
    let mut buffer = [0_u8; 32];
    rustix::fs::getxattr(path, c"system.sockprotoname", &mut buffer)?;

    let name = CStr::from_bytes_until_nul(&buffer).map_err(io::Error::other)?;
    Ok(name.to_string_lossy().into_owned())
}

/// A file's type, device and size as the kernel has them cached. A plain `stat` would ask a network
/// file system's server, and hang if that does.
pub fn cached_status(path: &str) -> io::Result<FileStatus> {
    let wanted = StatxFlags::TYPE | StatxFlags::SIZE;
    let status = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, wanted)?;

    Ok(FileStatus {
        file_type: FileType::from_raw_mode(status.stx_mode.into()),
        size: status.stx_size,
        device: DeviceNumber {
            major: status.stx_rdev_major,
            minor: status.stx_rdev_minor,
        },
    })
}
