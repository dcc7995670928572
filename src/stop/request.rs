//! What a system call was asked to do: on which descriptor, and how much of it.
#![expect(non_upper_case_globals, reason = "libc's names for system calls")]

use super::descriptor::Descriptor;
use super::table::{self, Effect, Kind, Row, Timeout, message_flags};
use crate::arch::syscall::{SYS_IO_PGETEVENTS, Syscall};
use crate::sys::{self, Tid};
use libc::*;
use std::cell::OnceCell;
use std::mem::offset_of;

/// No call moves more bytes than this.
const MAX_RW_COUNT: u64 = 0x7fff_f000;
/// No call takes more buffers or messages than this.
const MAX_VECTOR: u64 = UIO_MAXIOV as u64;

const IORING_ENTER_EXT_ARG: i32 = 1 << 3;
const IORING_ENTER_REGISTERED_RING: i32 = 1 << 4;

/// A call that a thread sleeps in or is leaving.
pub struct Request<'a> {
    tid: Tid,
    call: &'a Syscall,
    /// For a call that has two, the one that it writes to.
    pub descriptor: Descriptor,
    size: OnceCell<Option<u64>>,
}

impl<'a> Request<'a> {
    pub fn new(tid: Tid, call: &'a Syscall) -> Request<'a> {
        let descriptor_argument = match call.number {
            SYS_splice | SYS_copy_file_range => 2,
            _ => 0,
        };

        Request {
            tid,
            call,
            descriptor: Descriptor::new(tid, call.int(descriptor_argument)),
            size: OnceCell::new(),
        }
    }

    /// The row of the table that holds for the call.
    pub fn row(&self) -> Option<&'static Row> {
        table::candidates(self.call).find(|row| self.fits(row))
    }

    /// Whether a candidate row holds, given the call's descriptor and size.
    pub fn fits(&self, row: &Row) -> bool {
        if !row.on.is_empty() && !row.on.iter().any(|&kind| self.descriptor.is(kind)) {
            return false;
        }

        match row.effect {
            Effect::Shortens { above } => {
                self.blocks() && self.awaited().is_none_or(|count| count > above)
            }
            _ => true,
        }
    }

    /// How many bytes, messages or events the call was asked for. `None` if that cannot be read.
    pub fn size(&self) -> Option<u64> {
        *self.size.get_or_init(|| self.read_size())
    }

    /// Whether the result is less than was asked for, for whatever reason. It looks at no
    /// descriptor but a ring.
    pub fn is_short(&self, result: u64) -> bool {
        let is_below_size = |count| self.size().is_none_or(|size| count < size);
        match self.call.number {
            // Its result counts submissions, and says nothing of the wait.
            SYS_io_uring_enter => self.ready_completions().is_none_or(is_below_size),
            SYS_fallocate => false,
            _ if result == 0 => false,
            // The last message that counts as sent may have been sent only in part.
            SYS_sendmmsg => {
                is_below_size(result) || self.is_sent_in_part(result - 1) != Some(false)
            }
            _ => is_below_size(result),
        }
    }

    /// Whether a short count has another reason than our stop: the file has ended, or the terminal
    /// has given what it waits for.
    pub fn has_other_reason_for(&self, result: u64) -> bool {
        match self.call.number {
            SYS_sendfile => self.has_reached_end(self.call.int(1), self.call.args[2]),
            SYS_copy_file_range => self.has_reached_end(self.call.int(0), self.call.args[1]),
            _ => self
                .terminal_minimum()
                .is_some_and(|minimum| result >= minimum),
        }
    }

    /// Whether the call has this timeout, or may have.
    pub fn has_timeout(&self, timeout: Timeout) -> bool {
        match timeout {
            Timeout::Kept => false,
            Timeout::Milliseconds(argument) => self.call.int(argument) >= 0,
            Timeout::Pointer(argument) => self.call.args[argument] != 0,
            Timeout::RingArgument => self.call.int(3) & IORING_ENTER_EXT_ARG != 0,
            Timeout::Terminal => self
                .descriptor
                .terminal_read()
                .is_none_or(|read| read.is_timed),
            Timeout::Socket(option) => self.descriptor.has_socket_timeout(option).unwrap_or(true),
        }
    }

    /// Whether the call is made on a descriptor that has been closed since, or that we may not look
    /// at.
    pub fn is_on_unknown_descriptor(&self) -> bool {
        self.has_descriptor() && self.descriptor.is_unknown()
    }

    fn has_descriptor(&self) -> bool {
        !matches!(
            self.call.number,
            SYS_io_getevents | SYS_IO_PGETEVENTS | SYS_io_uring_enter | SYS_getrandom
        )
    }

    fn blocks(&self) -> bool {
        if message_flags(self.call) & MSG_DONTWAIT != 0 {
            return false;
        }
        !(self.has_descriptor() && self.descriptor.is_nonblocking())
    }

    /// How much the call waits for before it returns by itself.
    fn awaited(&self) -> Option<u64> {
        let size = self.size()?;
        Some(size.min(self.terminal_minimum().unwrap_or(u64::MAX)))
    }

    /// For a read of a terminal, how many bytes it waits for.
    fn terminal_minimum(&self) -> Option<u64> {
        let is_read = matches!(self.call.number, SYS_read | SYS_readv);
        if !is_read || !self.descriptor.is(Kind::Terminal) {
            return None;
        }
        Some(self.descriptor.terminal_read()?.minimum)
    }

    fn ready_completions(&self) -> Option<u64> {
        // A registered ring is named by an index, which is no descriptor.
        if self.call.int(3) & IORING_ENTER_REGISTERED_RING != 0 {
            return None;
        }
        self.descriptor.ready_completions()
    }

    /// Whether a copy has reached the end of its source file.
    ///
    /// `offset_address` is where the call keeps its place in the source, or null if it uses the
    /// file's position.
    fn has_reached_end(&self, source: i32, offset_address: u64) -> bool {
        let source = Descriptor::new(self.tid, source);
        let offset = if offset_address == 0 {
            source.position()
        } else {
            self.word(offset_address, 0)
        };

        offset
            .zip(source.size())
            .is_some_and(|(offset, size)| offset >= size)
    }

    /// Whether `sendmmsg` has sent only a part of the message with this index.
    fn is_sent_in_part(&self, index: u64) -> Option<bool> {
        let offset = index.wrapping_mul(size_of::<mmsghdr>() as u64);
        let message = self.call.args[1].wrapping_add(offset);
        let sent = self.word(message, offset_of!(mmsghdr, msg_len))? as u32;

        Some(u64::from(sent) < self.message_size(message)?)
    }

    fn read_size(&self) -> Option<u64> {
        let args = self.call.args;
        let size = match self.call.number {
            SYS_getrandom | SYS_io_getevents | SYS_IO_PGETEVENTS => args[1],
            SYS_read | SYS_pread64 | SYS_recvfrom | SYS_write | SYS_pwrite64 | SYS_sendto => {
                args[2]
            }
            SYS_sendfile => args[3],
            SYS_splice | SYS_copy_file_range => args[4],
            SYS_readv | SYS_preadv | SYS_preadv2 => self.vector_size(args[1], args[2])?,
            SYS_writev | SYS_pwritev | SYS_pwritev2 => self.vector_size(args[1], args[2])?,
            SYS_recvmsg | SYS_sendmsg => self.message_size(args[1])?,
            SYS_recvmmsg | SYS_io_uring_enter => u64::from(args[2] as u32),
            SYS_sendmmsg => u64::from(args[2] as u32).min(MAX_VECTOR),
            SYS_fallocate => return Some(args[3]),
            _ => return None,
        };
        Some(size.min(MAX_RW_COUNT))
    }

    /// The total size of the buffers of the `msghdr` at this address.
    fn message_size(&self, header: u64) -> Option<u64> {
        let vector = self.word(header, offset_of!(msghdr, msg_iov))?;
        let count = self.word(header, offset_of!(msghdr, msg_iovlen))?;
        self.vector_size(vector, count)
    }

    /// The total size of the buffers of an array of `iovec`.
    fn vector_size(&self, address: u64, count: u64) -> Option<u64> {
        let mut bytes = vec![0; count.min(MAX_VECTOR) as usize * size_of::<iovec>()];
        self.read(address, &mut bytes)?;

        // Each `iovec` is an address and then a length.
        let (words, _) = bytes.as_chunks();
        let lengths = words.iter().skip(1).step_by(2);
        let lengths = lengths.map(|&word| u64::from_ne_bytes(word));
        Some(lengths.fold(0, u64::saturating_add))
    }

    fn word(&self, structure: u64, offset: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(structure.wrapping_add(offset as u64), &mut bytes)?;
        Some(u64::from_ne_bytes(bytes))
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let tid = self.tid;
        match sys::memory::read(tid, address, bytes) {
            Ok(length) => (length == bytes.len()).then_some(()),
            Err(error) => {
                log::trace!("cannot read the arguments of the call of thread {tid}: {error}");
                None
            }
        }
    }
}
