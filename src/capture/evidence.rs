//! What must be read of a wait while it lasts. Making sense of it can come later, on another
//! thread.

use crate::arch::syscall::{POLLS, Syscall};
use crate::runtime::RuntimeWait;
use crate::sys::page_size;
use crate::target::Process;
use libc::*;
use std::path::PathBuf;

/// How many bytes are read on each side of a futex. Every lock and condition variable that we know
/// lies within them.
const AROUND: u64 = 48;

/// What a blocked thread is in.
#[derive(Clone, Debug)]
pub struct Evidence {
    /// The state as `ps` shows it.
    pub state: char,
    pub call: Option<Syscall>,
    /// 0 if the thread's position could not be read.
    pub sp: u64,
    /// Only for a wait on a futex.
    pub window: Option<Window>,
    /// The descriptor that the call works on, and what it is open on. Its number may soon be used
    /// again.
    pub file: Option<(i32, PathBuf)>,
    /// What an interpreter has told of the wait.
    pub runtime_wait: Option<RuntimeWait>,
}

impl Evidence {
    pub fn gather(process: &Process, state: char, call: Option<Syscall>, sp: u64) -> Evidence {
        let window = call.and_then(|call| Window::of_futex(&call, process));
        let file = call.and_then(|call| open_file(&call, process));
        Evidence {
            state,
            call,
            sp,
            window,
            file,
            runtime_wait: None,
        }
    }
}

/// The calls that read from their first argument.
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
/// The calls that write to their first argument.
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
/// The other calls that can wait on their first argument.
const OTHER_FILE_CALLS: [i64; 8] = [
    SYS_accept,
    SYS_accept4,
    SYS_connect,
    SYS_flock,
    SYS_fcntl,
    SYS_fsync,
    SYS_fdatasync,
    SYS_ioctl,
];

/// The descriptor that the call works on, and what it is open on.
fn open_file(call: &Syscall, process: &Process) -> Option<(i32, PathBuf)> {
    let fd = descriptor(call, process)?;
    let target = std::fs::read_link(process.path(&format!("fd/{fd}")))
        .inspect_err(|error| {
            log::trace!("cannot read descriptor {fd} of {}: {error}", process.pid())
        })
        .ok()?;
    Some((fd, target))
}

fn descriptor(call: &Syscall, process: &Process) -> Option<i32> {
    // A `pollfd` starts with its descriptor.
    let is_poll_of_one = POLLS.contains(&call.number) && call.int(1) == 1;
    if is_poll_of_one {
        return process.read_array(call.args[0]).map(i32::from_le_bytes);
    }

    let is_on_descriptor = READS.contains(&call.number)
        || WRITES.contains(&call.number)
        || OTHER_FILE_CALLS.contains(&call.number);
    is_on_descriptor.then(|| call.int(0))
}

/// The memory around a futex.
#[derive(Clone, Debug)]
pub struct Window {
    bytes: [u8; 2 * AROUND as usize],
    /// Which of the bytes could be read.
    known: std::ops::Range<usize>,
}

impl Window {
    /// `None` for another call.
    fn of_futex(call: &Syscall, process: &Process) -> Option<Window> {
        let futex = call.futex()?;
        let start = futex.checked_sub(AROUND)?;

        // The page before the futex's own may not be mapped. The second try leaves it out.
        let in_previous_page = AROUND.saturating_sub(futex % page_size()) as usize;
        let mut bytes = [0; 2 * AROUND as usize];
        for skipped in [0, in_previous_page] {
            let length = process.read(start + skipped as u64, &mut bytes[skipped..]);
            if length > 0 {
                let known = skipped..skipped + length;
                return Some(Window { bytes, known });
            }
        }
        None
    }

    /// The 32-bit word at `offset` bytes from the futex.
    pub fn word(&self, offset: i64) -> Option<u32> {
        let index = usize::try_from(offset + AROUND as i64).ok()?;
        if !self.known.contains(&index) {
            return None;
        }

        let bytes = self.bytes[index..self.known.end].first_chunk()?;
        Some(u32::from_le_bytes(*bytes))
    }
}
