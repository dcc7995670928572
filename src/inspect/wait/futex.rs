//! A futex wait as the kernel knows it, the memory around it, and what can be concluded from them.

use super::Kind;
use crate::arch::syscall::Syscall;
use crate::capture::Evidence;
use crate::target::Process;
use libc::{FUTEX_CMD_MASK, FUTEX_LOCK_PI, FUTEX_LOCK_PI2, FUTEX_PRIVATE_FLAG};

/// The arguments of `futex(uaddr, futex_op, val, timeout, ...)`.
const ADDRESS_ARGUMENT: usize = 0;
const OPERATION_ARGUMENT: usize = 1;
const VALUE_ARGUMENT: usize = 2;
const TIMEOUT_ARGUMENT: usize = 3;

/// The size in bytes of a futex, and of most fields around one.
pub const WORD: u64 = 4;
/// The alignment of a structure that has a pointer or a `long` in it.
pub const LONG_ALIGNMENT: u64 = 8;

/// Whether threads of other processes may wake a thread in this call of `futex`.
pub fn is_shared(call: &Syscall) -> bool {
    call.int(OPERATION_ARGUMENT) & FUTEX_PRIVATE_FLAG == 0
}

pub fn has_timeout(call: &Syscall) -> bool {
    call.args[TIMEOUT_ARGUMENT] != 0
}

/// A wait as the kernel knows it, and the memory that explains it.
pub struct Futex<'a> {
    pub address: u64,
    /// `FUTEX_WAIT` or one of its kin, without flags.
    pub operation: i32,
    /// What the futex held when the thread went to sleep.
    pub value: u32,
    /// Threads of other processes may wake it.
    pub is_shared: bool,
    process: &'a Process,
    evidence: &'a Evidence,
}

impl<'a> Futex<'a> {
    pub fn new(process: &'a Process, call: &Syscall, evidence: &'a Evidence) -> Futex<'a> {
        Futex {
            address: crate::arch::without_tag(call.args[ADDRESS_ARGUMENT]),
            operation: call.int(OPERATION_ARGUMENT) & FUTEX_CMD_MASK,
            value: call.args[VALUE_ARGUMENT] as u32,
            is_shared: is_shared(call),
            process,
            evidence,
        }
    }

    /// A word near the futex is as it was during the wait. One further away is as it is now.
    pub fn word_at(&self, address: u64) -> Option<u32> {
        let read_now = || self.process.read_array(address).map(u32::from_le_bytes);
        self.word_during_wait(address).or_else(read_now)
    }

    fn word_during_wait(&self, address: u64) -> Option<u32> {
        let offset = i32::try_from(address.wrapping_sub(self.address) as i64).ok()?;
        self.evidence.window.as_ref()?.word(offset.into())
    }

    /// The structure that has the futex at this offset.
    pub fn within(&self, offset: u64) -> Structure<'_> {
        self.structure_at(self.address.wrapping_sub(offset))
    }

    pub fn structure_at(&self, start: u64) -> Structure<'_> {
        Structure { start, futex: self }
    }

    /// Whether the futex is a variable of the function that waits, so that nobody else can wake it.
    pub fn is_in_own_frame(&self) -> bool {
        const FRAME_SIZE: u64 = 256;
        self.address.wrapping_sub(self.evidence.sp) < FRAME_SIZE
    }

    pub fn inherits_priority(&self) -> bool {
        self.operation == FUTEX_LOCK_PI || self.operation == FUTEX_LOCK_PI2
    }
}

/// A structure in the target, whose fields are read by their offsets.
#[derive(Clone, Copy)]
pub struct Structure<'a> {
    pub start: u64,
    futex: &'a Futex<'a>,
}

impl Structure<'_> {
    /// Whether it starts where a structure with a pointer or a `long` in it can.
    pub fn is_aligned(self) -> bool {
        self.start.is_multiple_of(LONG_ALIGNMENT)
    }

    /// The address of a field.
    pub fn field(self, offset: u64) -> u64 {
        self.start.wrapping_add(offset)
    }

    pub fn word(self, offset: u64) -> Option<u32> {
        self.futex.word_at(self.field(offset))
    }

    pub fn long(self, offset: u64) -> Option<u64> {
        let low = u64::from(self.word(offset)?);
        let high = u64::from(self.word(offset + WORD)?);
        Some(high << u32::BITS | low)
    }
}

/// Where the holder's id is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    NotRecorded,
    /// The object fits no layout that we know.
    Unknown,
    /// At this address.
    At(u64),
    Readers,
    /// See [`super::Holder::Refused`].
    Refused,
}

/// The primitive that a futex belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meaning {
    pub kind: Kind,
    /// Where the primitive starts.
    pub address: Option<u64>,
    pub owner: Owner,
}

impl Meaning {
    /// An object that records no holder.
    pub fn at(kind: Kind, address: u64) -> Meaning {
        Meaning {
            kind,
            address: Some(address),
            owner: Owner::NotRecorded,
        }
    }

    /// Only the kind is known: neither where the object starts, nor who can end the wait.
    pub fn unknown(kind: Kind) -> Meaning {
        let owner = if kind == Kind::Join {
            Owner::Unknown
        } else {
            Owner::NotRecorded
        };
        Meaning {
            kind,
            address: None,
            owner,
        }
    }

    pub fn with_owner(self, owner: Owner) -> Meaning {
        Meaning { owner, ..self }
    }
}
