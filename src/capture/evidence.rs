//! What must be read of a wait while it lasts. Making sense of it can come later, on another
//! thread.

use crate::arch::syscall::Syscall;
use crate::sys::page_size;
use crate::target::Process;
use libc::*;
use std::path::PathBuf;

/// How many bytes are read on each side of a futex. Every lock and condition variable that we know
/// lies within them.
const AROUND: u64 = 48;

#[derive(Clone, Debug)]
pub struct Evidence {
    /// As `ps` shows it.
    pub state: char,
    pub call: Option<Syscall>,
    /// 0 if the thread's position could not be read.
    pub sp: u64,
    pub window: Option<Window>,
    /// The descriptor that the call works on, and what it is open on. Its number may soon be used
    /// again.
    pub file: Option<(i32, PathBuf)>,
}

impl Evidence {
    pub fn gather(process: &Process, state: char, call: Option<Syscall>, sp: u64) -> Evidence {
        let is_futex =
            |call: &Syscall| call.number == SYS_futex || call.number == SYS_restart_syscall;
        let window = call
            .filter(is_futex)
            .and_then(|call| Window::read(process, call.args[0]));
        let fd = call.as_ref().and_then(|call| descriptor(call, process));
        let file = fd.and_then(|fd| {
            Some((
                fd,
                std::fs::read_link(process.path(&format!("fd/{fd}"))).ok()?,
            ))
        });
        Evidence {
            state,
            call,
            sp,
            window,
            file,
        }
    }
}

pub const READS: [i64; 9] = [
    SYS_read,
    SYS_readv,
    SYS_pread64,
    SYS_preadv,
    SYS_preadv2,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_recvmmsg,
    SYS_mq_timedreceive,
];
pub const WRITES: [i64; 10] = [
    SYS_write,
    SYS_writev,
    SYS_pwrite64,
    SYS_pwritev,
    SYS_pwritev2,
    SYS_sendto,
    SYS_sendmsg,
    SYS_sendmmsg,
    SYS_sendfile,
    SYS_mq_timedsend,
];

fn descriptor(call: &Syscall, process: &Process) -> Option<i32> {
    let others = [
        SYS_accept,
        SYS_accept4,
        SYS_connect,
        SYS_flock,
        SYS_fcntl,
        SYS_fsync,
        SYS_fdatasync,
        SYS_ioctl,
    ];
    if (call.number == SYS_poll || call.number == SYS_ppoll) && call.int(1) == 1 {
        return process.read_array(call.args[0]).map(i32::from_le_bytes);
    }
    READS
        .iter()
        .chain(&WRITES)
        .chain(&others)
        .any(|&number| number == call.number)
        .then(|| call.int(0))
}

/// The memory around a futex.
#[derive(Clone, Debug)]
pub struct Window {
    bytes: [u8; 2 * AROUND as usize],
    /// Which of the bytes could be read.
    known: std::ops::Range<usize>,
}

impl Window {
    fn read(process: &Process, futex: u64) -> Option<Window> {
        let mut bytes = [0; 2 * AROUND as usize];
        let start = futex.checked_sub(AROUND)?;
        // The page before the futex's own may not be mapped.
        let known = [0, AROUND.saturating_sub(futex % page_size()) as usize]
            .into_iter()
            .find_map(|skip| {
                let length = process.read(start + skip as u64, &mut bytes[skip..]);
                (length > 0).then_some(skip..skip + length)
            })?;
        Some(Window { bytes, known })
    }

    /// The 32-bit word at `offset` bytes from the futex.
    pub fn word(&self, offset: i64) -> Option<u32> {
        let at = usize::try_from(offset + AROUND as i64)
            .ok()
            .filter(|at| self.known.contains(at))?;
        Some(u32::from_le_bytes(
            *self.bytes[at..self.known.end].first_chunk()?,
        ))
    }
}
