//! What a futex wait means. The kernel knows only an address and a value; the frames above tell
//! which primitive it is, and that tells where the primitive keeps its holder.

use super::clues::{Clues, Family, Rule};
use super::glibc::{self, Layouts};
use super::{Access, Kind, musl};
use crate::arch::syscall::Syscall;
use crate::capture::Evidence;
use crate::module::Libc;
use crate::target::Process;
use libc::{FUTEX_CMD_MASK, FUTEX_LOCK_PI, FUTEX_LOCK_PI2, FUTEX_PRIVATE_FLAG};
use std::ops::Range;

/// Where the writers' futex is in the `RwLock` of Rust's std. The readers' is at its start.
const RUST_WRITER_NOTIFY: u64 = 4;
/// In parking_lot each thread sleeps on a futex of its own, this far into a record that starts with
/// the lock's address.
const PARKING_LOT_FUTEX: u64 = 32;
const USER_ADDRESSES: Range<u64> = 1 << 16..1 << 47;

/// A wait as the kernel knows it, and the memory that explains it.
pub struct Futex<'a> {
    pub address: u64,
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
            address: call.args[0],
            operation: call.int(1) & FUTEX_CMD_MASK,
            value: call.args[2] as u32,
            is_shared: call.int(1) & FUTEX_PRIVATE_FLAG == 0,
            process,
            evidence,
        }
    }

    /// A word near the futex is as it was during the wait. One further away is as it is now.
    pub fn word_at(&self, address: u64) -> Option<u32> {
        let offset = i32::try_from(address.wrapping_sub(self.address) as i64).ok();
        let during_wait =
            offset.and_then(|offset| self.evidence.window.as_ref()?.word(offset.into()));
        during_wait.or_else(|| self.process.read_array(address).map(u32::from_le_bytes))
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
    pub fn field(self, offset: u64) -> u64 {
        self.start.wrapping_add(offset)
    }

    pub fn word(self, offset: u64) -> Option<u32> {
        self.futex.word_at(self.field(offset))
    }

    pub fn long(self, offset: u64) -> Option<u64> {
        Some(u64::from(self.word(offset)?) | u64::from(self.word(offset + 4)?) << 32)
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
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meaning {
    pub kind: Kind,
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

/// `is_thread` says whether the process has a thread with an id.
pub fn interpret(
    futex: &Futex,
    clues: Clues,
    layouts: &mut Layouts,
    is_thread: impl FnMut(u32) -> bool,
) -> Meaning {
    let is_musl = clues.libc == Libc::Musl;

    // The kernel itself requires such a futex to hold the id of its holder.
    if futex.inherits_priority() {
        let start = futex
            .within(if is_musl { musl::MUTEX_FUTEX } else { 0 })
            .start;
        return Meaning::at(Kind::Mutex, start).with_owner(Owner::At(futex.address));
    }

    // An initialiser is the user's own code, and may wait for anything while `pthread_once` is on
    // the stack.
    let is_inside_initialiser =
        |rule: &&Rule| rule.0 == "pthread_once" && !is_musl && !glibc::is_once(futex);
    let Some(&Rule(_, kind, access, family)) =
        clues.rule.filter(|rule| !is_inside_initialiser(rule))
    else {
        return by_contents(futex, clues, is_thread);
    };

    match (clues.outer, family) {
        (_, Family::Opaque) => Meaning::unknown(clues.outer.unwrap_or(kind)),
        // The inner primitive's address is near the outer one's, and serves to tell one from
        // another.
        (Some(outer), _) => Meaning::at(outer, futex.address),
        (None, Family::Plain) => Meaning::at(kind, futex.address),
        (None, Family::Pthread) => match clues.libc {
            Libc::Glibc => layouts
                .interpret(futex, kind)
                .unwrap_or(Meaning::unknown(kind)),
            Libc::Musl => musl::interpret(futex, kind, is_thread),
            Libc::Unknown => Meaning::unknown(kind),
        },
        (None, Family::RustStd) => {
            let offset = if access == Some(Access::Write) {
                RUST_WRITER_NOTIFY
            } else {
                0
            };
            Meaning::at(kind, futex.within(offset).start)
        }
        (None, Family::ParkingLot) => {
            let key = futex
                .within(PARKING_LOT_FUTEX)
                .long(0)
                .filter(|key| USER_ADDRESSES.contains(key));
            // A writer that waits for readers parks on the address after the lock's.
            let address = key.map(|key| if kind == Kind::Rwlock { key & !1 } else { key });
            Meaning {
                address,
                ..Meaning::unknown(kind)
            }
        }
    }
}

/// For a wait in no function that we know. In a stripped static program, the object itself may tell
/// what it is.
fn by_contents(futex: &Futex, clues: Clues, is_thread: impl FnMut(u32) -> bool) -> Meaning {
    let recognised = clues
        .is_nameless
        .then(|| glibc::recognise(futex, is_thread))
        .flatten();

    // glibc's own locks, in malloc and stdio, wait just as a mutex does, and record no thread id.
    let is_lock = clues.libc != Libc::Musl && glibc::is_low_level_lock(futex);
    recognised.unwrap_or(Meaning::at(
        if is_lock { Kind::Mutex } else { Kind::Futex },
        futex.address,
    ))
}
