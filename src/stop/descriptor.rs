//! What one of the target's file descriptors is, and how it is set up. Nothing here waits for a
//! file system.

use super::table::Kind;
use crate::sys::{self, Tid};
use crate::target::Status;
use std::cell::OnceCell;
use std::ffi::CString;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;

/// Device numbers, from the kernel's `Documentation/admin-guide/devices.txt`.
const MEMORY_MAJOR: u32 = 1;
const NULL_MINOR: u32 = 3;
/// `zero`, `full`, `random` and `urandom`.
const GENERATOR_MINORS: [u32; 4] = [5, 7, 8, 9];
/// Consoles and serial ports, `/dev/tty`, pseudo-terminals, USB modems and USB serial ports.
const TERMINAL_MAJORS: [u32; 5] = [4, 5, 136, 166, 188];
const PTY_SLAVE_MAJOR: u32 = 136;
const PTY_MASTER: (u32, u32) = (5, 2);

/// A Unix socket is not among these, because older kernels give all its types one name.
const DATAGRAM_PROTOCOLS: [&str; 5] = ["UDP", "RAW", "PING", "NETLINK", "PACKET"];

/// Each fact is read only when it is asked for.
pub struct Descriptor {
    tid: Tid,
    number: i32,
    kind: OnceCell<Option<Kind>>,
}

/// When a read of a terminal returns.
pub struct TerminalRead {
    /// It waits for this many bytes, if it was asked for as many.
    pub minimum: u64,
    pub is_timed: bool,
}

impl Descriptor {
    pub fn new(tid: Tid, number: i32) -> Descriptor {
        Descriptor {
            tid,
            number,
            kind: OnceCell::new(),
        }
    }

    /// `None` if it has been closed, or we may not look at it.
    pub fn kind(&self) -> Option<Kind> {
        *self.kind.get_or_init(|| self.read_kind())
    }

    /// A descriptor that we cannot look at counts as a stream socket, which is the cautious guess.
    pub fn is(&self, kind: Kind) -> bool {
        let actual = self.kind().unwrap_or(Kind::Socket);
        match kind {
            Kind::Stream => actual == Kind::Socket && !self.carries_datagrams(),
            _ => actual == kind,
        }
    }

    /// Whether its user must expect short counts. `O_NONBLOCK` means nothing to a regular file.
    pub fn is_nonblocking(&self) -> bool {
        let flags = || i32::from_str_radix(self.info()?.words("flags").next()?, 8).ok();
        !self.is(Kind::File) && flags().is_some_and(|flags| flags & libc::O_NONBLOCK != 0)
    }

    pub fn position(&self) -> Option<u64> {
        self.info()?.number("pos")
    }

    /// Only a regular file has one. Those of `/proc` say 0, which means that it is not known.
    pub fn size(&self) -> Option<u64> {
        let status = self.status()?;
        let is_regular = u32::from(status.stx_mode) & libc::S_IFMT == libc::S_IFREG;
        Some(status.stx_size).filter(|&size| is_regular && size > 0)
    }

    /// How many completions of an io_uring the program has not yet taken.
    pub fn ready_completions(&self) -> Option<u64> {
        let info = self.info()?;
        let head: u32 = info.number("CqHead")?;
        let tail: u32 = info.number("CqTail")?;
        Some(tail.wrapping_sub(head).into())
    }

    pub fn terminal_read(&self) -> Option<TerminalRead> {
        const ANY_INPUT: TerminalRead = TerminalRead {
            minimum: 1,
            is_timed: false,
        };

        // A master would answer with the settings of its other side.
        let status = self.status()?;
        if (status.stx_rdev_major, status.stx_rdev_minor) == PTY_MASTER {
            return Some(ANY_INPUT);
        }

        // Where descriptors cannot be copied, a pseudo-terminal is opened anew. A serial port would
        // notice that.
        let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
        let reopen = || {
            OpenOptions::new()
                .read(true)
                .custom_flags(flags)
                .open(self.path())
                .ok()
        };
        let terminal = self
            .copy()
            .or_else(|| (status.stx_rdev_major == PTY_SLAVE_MAJOR).then(reopen)?)?;

        let settings = sys::descriptor::terminal_settings(&terminal).ok()?;
        if settings.c_lflag & libc::ICANON != 0 {
            return Some(ANY_INPUT);
        }
        Some(TerminalRead {
            minimum: settings.c_cc[libc::VMIN].into(),
            is_timed: settings.c_cc[libc::VTIME] != 0,
        })
    }

    /// Our own descriptor for it. This is for sockets and terminals only: to close a copy of a file
    /// would flush it.
    pub fn copy(&self) -> Option<File> {
        self.try_copy().ok()
    }

    /// Why the timeouts of this socket or terminal cannot be read, if they cannot.
    pub fn why_timeouts_are_unknown(&self) -> Option<io::Error> {
        let needs_copy = match self.kind()? {
            Kind::Terminal => self.terminal_read().is_none(),
            kind => kind == Kind::Socket,
        };
        needs_copy.then(|| self.try_copy().err())?
    }

    fn try_copy(&self) -> io::Result<File> {
        let status = Status::read(&format!("/proc/{}/status", self.tid))?;
        let pid = status.number("Tgid").ok_or(io::ErrorKind::InvalidData)?;
        sys::descriptor::copy(pid, self.number)
    }

    fn read_kind(&self) -> Option<Kind> {
        let status = self.status()?;
        let kind = match u32::from(status.stx_mode) & libc::S_IFMT {
            libc::S_IFSOCK => Kind::Socket,
            libc::S_IFIFO => Kind::Pipe,
            libc::S_IFCHR => device_kind(status.stx_rdev_major, status.stx_rdev_minor),
            // An anonymous file has no type, or on some kernels that of a regular file.
            _ if fs::read_link(self.path()).ok()?.is_relative() => Kind::Event,
            _ => Kind::File,
        };
        Some(kind)
    }

    fn carries_datagrams(&self) -> bool {
        let protocol = CString::new(self.path())
            .ok()
            .and_then(|path| sys::descriptor::socket_protocol(&path).ok());
        protocol.is_some_and(|protocol| {
            DATAGRAM_PROTOCOLS
                .iter()
                .any(|name| protocol.starts_with(name))
        })
    }

    fn status(&self) -> Option<libc::statx> {
        sys::descriptor::cached_status(&CString::new(self.path()).ok()?).ok()
    }

    fn info(&self) -> Option<Status> {
        Status::read(&format!("/proc/{}/fdinfo/{}", self.tid, self.number)).ok()
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", self.tid, self.number)
    }
}

fn device_kind(major: u32, minor: u32) -> Kind {
    match major {
        MEMORY_MAJOR if minor == NULL_MINOR => Kind::File,
        MEMORY_MAJOR if GENERATOR_MINORS.contains(&minor) => Kind::Generator,
        _ if TERMINAL_MAJORS.contains(&major) => Kind::Terminal,
        _ => Kind::Device,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{TcpListener, UdpSocket};
    use std::os::fd::AsRawFd;

    fn own(file: &impl AsRawFd) -> Descriptor {
        Descriptor::new(std::process::id() as Tid, file.as_raw_fd())
    }

    #[test]
    fn files_and_devices_are_told_apart() {
        let kind = |path| own(&File::open(path).unwrap()).kind();

        assert_eq!(kind("/proc/self/exe"), Some(Kind::File));
        assert_eq!(kind("/dev/null"), Some(Kind::File));
        assert_eq!(kind("/dev/urandom"), Some(Kind::Generator));
        assert_eq!(own(&std::io::pipe().unwrap().0).kind(), Some(Kind::Pipe));
    }

    #[test]
    fn sockets_are_told_apart() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        udp.set_nonblocking(true).unwrap();

        assert!(own(&tcp).is(Kind::Stream) && !own(&tcp).is_nonblocking());
        assert!(
            own(&udp).is(Kind::Socket) && !own(&udp).is(Kind::Stream) && own(&udp).is_nonblocking()
        );
    }
}
