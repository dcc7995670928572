//! What one of the target's file descriptors is, and how it is set up. Nothing here waits for a
//! file system.

use super::table::Kind;
use crate::sys::descriptor::{DeviceNumber, FileStatus, FileType, SocketTimeout};
use crate::sys::{self, Tid};
use crate::target::Status;
use std::cell::{Cell, OnceCell};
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
const PTY_MASTER: DeviceNumber = DeviceNumber { major: 5, minor: 2 };

/// A Unix socket is not among these, because older kernels give all its types one name.
const DATAGRAM_PROTOCOLS: [&str; 5] = ["UDP", "RAW", "PING", "NETLINK", "PACKET"];

/// A descriptor of a thread of the target. Each fact is read only when it is asked for.
pub struct Descriptor {
    tid: Tid,
    number: i32,
    kind: OnceCell<Option<Kind>>,
    /// Its `fdinfo` was gone when we came to read it.
    has_vanished: Cell<bool>,
}

/// When a read of a terminal returns.
pub struct TerminalRead {
    /// It waits for this many bytes, if it was asked for as many.
    pub minimum: u64,
    /// It returns after a time, even with fewer bytes.
    pub is_timed: bool,
}

impl Descriptor {
    pub fn new(tid: Tid, number: i32) -> Descriptor {
        Descriptor {
            tid,
            number,
            kind: OnceCell::new(),
            has_vanished: Cell::new(false),
        }
    }

    /// `None` if it has been closed, or we may not look at it.
    pub fn kind(&self) -> Option<Kind> {
        *self.kind.get_or_init(|| self.read_kind())
    }

    /// Whether we may not look at it, or it was closed before we had read all that we asked for.
    pub fn is_unknown(&self) -> bool {
        self.kind().is_none() || self.has_vanished.get()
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
        !self.is(Kind::File)
            && self
                .flags()
                .is_some_and(|flags| flags & libc::O_NONBLOCK != 0)
    }

    fn flags(&self) -> Option<i32> {
        let info = self.info()?;
        let octal = info.words("flags").next()?;
        i32::from_str_radix(octal, 8).ok()
    }

    pub fn position(&self) -> Option<u64> {
        self.info()?.number("pos")
    }

    /// Only a regular file has one. Those of `/proc` say 0, which means that it is not known.
    pub fn size(&self) -> Option<u64> {
        let status = self.status()?;
        let is_known = status.file_type == FileType::RegularFile && status.size > 0;
        is_known.then_some(status.size)
    }

    /// How many completions of an io_uring the program has not yet taken.
    pub fn ready_completions(&self) -> Option<u64> {
        let info = self.info()?;
        let head: u32 = info.number("CqHead")?;
        let tail: u32 = info.number("CqTail")?;
        Some(tail.wrapping_sub(head).into())
    }

    /// When a read of this terminal returns. `None` if its settings cannot be read.
    pub fn terminal_read(&self) -> Option<TerminalRead> {
        const ANY_INPUT: TerminalRead = TerminalRead {
            minimum: 1,
            is_timed: false,
        };

        // A master would answer with the settings of its other side.
        let device = self.status()?.device;
        if device == PTY_MASTER {
            return Some(ANY_INPUT);
        }

        let terminal = self.or_log("open", self.open_terminal(device))?;
        let settings = sys::descriptor::terminal_settings(&terminal);
        let settings = self.or_log("read the settings of", settings)?;
        if settings.is_canonical {
            return Some(ANY_INPUT);
        }

        Some(TerminalRead {
            minimum: settings.minimum_bytes.into(),
            is_timed: settings.timeout_deciseconds != 0,
        })
    }

    fn open_terminal(&self, device: DeviceNumber) -> io::Result<File> {
        match self.copy() {
            // Where descriptors cannot be copied, a pseudo-terminal is opened anew. A serial port
            // would notice that.
            Err(_) if device.major == PTY_SLAVE_MAJOR => OpenOptions::new()
                .read(true)
                .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
                .open(self.path()),
            copy => copy,
        }
    }

    /// Whether this socket has the timeout. `None` if that cannot be read.
    pub fn has_socket_timeout(&self, timeout: SocketTimeout) -> Option<bool> {
        // A descriptor of unknown kind may be a file, which must not be copied.
        self.kind()?;

        let socket = self.or_log("copy", self.copy())?;
        let has_timeout = sys::descriptor::has_timeout(&socket, timeout);
        self.or_log("read the timeout of", has_timeout)
    }

    /// Our own descriptor for it. This is for sockets and terminals only: to close a copy of a file
    /// would flush it.
    pub fn copy(&self) -> io::Result<File> {
        let status = Status::read(&format!("/proc/{}/status", self.tid))?;
        let pid = status.number("Tgid").ok_or(io::ErrorKind::InvalidData)?;
        sys::descriptor::copy(pid, self.number)
    }

    /// Why the timeouts of this socket or terminal cannot be read, if they cannot.
    pub fn why_timeouts_are_unknown(&self) -> Option<io::Error> {
        match self.kind()? {
            Kind::Socket => self.copy().err(),
            Kind::Terminal if self.terminal_read().is_none() => self.copy().err(),
            _ => None,
        }
    }

    fn read_kind(&self) -> Option<Kind> {
        let status = self.status()?;
        match status.file_type {
            FileType::Socket => Some(Kind::Socket),
            FileType::Fifo => Some(Kind::Pipe),
            FileType::CharacterDevice => Some(device_kind(status.device)),
            // An anonymous file has no type, or on some kernels that of a regular file. But its
            // link is a name such as `anon_inode:[eventfd]`, and no absolute path.
            _ => {
                let link = self.or_log("follow", fs::read_link(self.path()))?;
                Some(if link.is_relative() {
                    Kind::Event
                } else {
                    Kind::File
                })
            }
        }
    }

    fn carries_datagrams(&self) -> bool {
        let protocol = sys::descriptor::socket_protocol(&self.path());
        let Some(protocol) = self.or_log("read the protocol of", protocol) else {
            return false;
        };
        DATAGRAM_PROTOCOLS
            .iter()
            .any(|name| protocol.starts_with(name))
    }

    fn status(&self) -> Option<FileStatus> {
        self.or_log("stat", sys::descriptor::cached_status(&self.path()))
    }

    fn info(&self) -> Option<Status> {
        let path = format!("/proc/{}/fdinfo/{}", self.tid, self.number);
        let info = Status::read(&path);
        if info.as_ref().is_err_and(sys::is_gone) {
            self.has_vanished.set(true);
        }
        self.or_log("read the fdinfo of", info)
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", self.tid, self.number)
    }

    /// The value, or else a line in the log that says which `action` has failed.
    fn or_log<T>(&self, action: &str, result: io::Result<T>) -> Option<T> {
        result
            .inspect_err(|error| log::trace!("cannot {action} {}: {error}", self.path()))
            .ok()
    }
}

fn device_kind(DeviceNumber { major, minor }: DeviceNumber) -> Kind {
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
    fn one_that_is_closed_between_two_questions_is_unknown() {
        // Other tests open files meanwhile, and get the lowest numbers.
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let copy = rustix::io::fcntl_dupfd_cloexec(&socket, 900).unwrap();
        let descriptor = own(&copy);
        assert!(descriptor.is(Kind::Socket) && !descriptor.is_unknown());

        drop(copy);
        assert!(!descriptor.is_nonblocking() && descriptor.is_unknown());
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
