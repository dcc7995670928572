//! The part of the shared memory that only the checks need. rtop and the agent both compile this
//! file.
//!
//! It follows the ring. The check of locks needs the memory up to [`LOCKS_END`], and the checks for
//! stray writes need it up to [`STRAYS_END`].

use super::protocol::{CacheLine, PAGE, SHARED_SIZE, SPREAD};
use core::sync::atomic::AtomicU64;

/// The bits of a word that an address or the life of a lock takes. Marks go above them.
pub const LOW_BITS: u64 = (1 << 48) - 1;

// Offsets in the shared memory.
pub const CHECKS: usize = SHARED_SIZE;
pub const THREADS: usize = CHECKS + PAGE;
pub const THREAD_BITS: u32 = 12;
pub const LOCKS: usize = THREADS + (size_of::<Thread>() << THREAD_BITS);
pub const LOCK_BITS: u32 = 16;
pub const ORDERS: usize = LOCKS + (size_of::<Lock>() << LOCK_BITS);
pub const ORDER_BITS: u32 = 15;
/// Counts of the releases by a thread that was not seen to hold the lock, by a hash of its address.
pub const HANDOVERS: usize = ORDERS + (size_of::<Order>() << ORDER_BITS);
pub const HANDOVER_BITS: u32 = 14;
pub const LOCKS_END: usize = HANDOVERS + (8 << HANDOVER_BITS);

pub const GROUPS: usize = LOCKS_END;
pub const GROUP_COUNT: usize = 1 << 16;
pub const CELLS: usize = GROUPS + size_of::<Group>() * GROUP_COUNT;
pub const CELL_COUNT: usize = Class(CLASS_COUNT).first_cell();
pub const COPIES: usize = (CELLS + size_of::<Cell>() * CELL_COUNT).next_multiple_of(PAGE);
pub const STRAYS_END: usize = COPIES + CLASS_BYTES * CLASS_COUNT;

/// The position of a key in a table of `1 << bits` entries.
#[inline(always)]
pub fn position(key: u64, bits: u32) -> usize {
    (key.wrapping_mul(SPREAD) >> (64 - bits)) as usize
}

/// The state of the checks.
#[repr(C)]
pub struct Checks {
    /// One of the states of the [`quarantine`]. Only rtop writes it.
    pub quarantine: AtomicU64,
    /// The next cell to empty while the quarantine drains.
    pub drained: CacheLine,
    /// How many blocks each class of the quarantine has taken.
    pub turns: [CacheLine; CLASS_COUNT],
    /// The tails that have lost their place in the table to newer ones.
    pub displaced_tails: CacheLine,
    /// 1 once a block has lost its tail because the program has asked for its size.
    pub has_measured: AtomicU64,
    /// 1 once a lock without a life has been taken with another.
    pub has_lifeless: AtomicU64,
    /// How many hooks have had the mark [`mark::WANTS_PROOF`].
    pub proofs: CacheLine,
    /// The next life that a lock gets.
    pub lives: CacheLine,
    /// Acquisitions that found no room among the [`LOCKS`].
    pub uncounted: CacheLine,
    /// Acquisitions whose order was not checked or not told, for lack of room.
    pub unordered: CacheLine,
    /// Releases of which rtop had to be told and was not. The order cannot be judged after one.
    pub lost_releases: CacheLine,
}

pub mod quarantine {
    pub const OPEN: u64 = 1;
    /// It takes no block, and the next hook frees those that it has.
    pub const DRAINING: u64 = 2;
}

/// The locks that a thread holds. Only that thread touches it, once it has set the key.
#[repr(C, align(64))]
pub struct Thread {
    /// The thread pointer, which a later thread may get too.
    pub key: AtomicU64,
    pub tid: AtomicU64,
    pub count: AtomicU64,
    pub holds: [Hold; MAX_HOLDS],
}

pub const MAX_HOLDS: usize = 31;

#[repr(C)]
pub struct Hold {
    /// The lock's address, with [`mark`]s.
    pub lock: AtomicU64,
    /// What tells the lock from others that have had its address, or 0 if nothing does.
    pub life: AtomicU64,
    /// The time stamp counter, or 0.
    pub since: AtomicU64,
    /// The lock's count among the [`HANDOVERS`] when it was taken.
    pub handovers: AtomicU64,
}

/// What is said of a lock above its address.
pub mod mark {
    pub const RWLOCK: u64 = 1 << 48;
    pub const FOR_READING: u64 = 1 << 49;
    /// Another thread may have released it.
    pub const DOUBTFUL: u64 = 1 << 50;
    /// The hold began before the attach, and was first seen when the mutex was lent. It may end by a
    /// call that has no hook, since a cleanup handler can have a copy of the pointer to that function.
    pub const INHERITED: u64 = 1 << 51;
    /// The thread that has taken this lock stands still until rtop has looked at its inherited holds.
    pub const WANTS_PROOF: u64 = 1 << 52;
}

/// The counts of the locks at one address.
#[repr(C, align(64))]
pub struct Lock {
    /// The address, with [`mark::RWLOCK`].
    pub key: AtomicU64,
    pub acquisitions: AtomicU64,
    /// How many holds were timed, their sum, and the longest since rtop last took that. The unit
    /// is that of the time stamp counter.
    pub timed: AtomicU64,
    pub held: AtomicU64,
    pub longest: AtomicU64,
}

/// An order of locks of which rtop has been told, and the first threads that it was told for. A
/// newer order may take its place.
#[repr(C)]
pub struct Order {
    pub hash: AtomicU64,
    pub tids: [AtomicU64; 3],
}

/// A part of the table of the blocks that have a tail or are in the quarantine.
#[repr(C, align(64))]
pub struct Group {
    /// Each is 0, [`BUSY`], or an address with [`HAS_TAIL`] or [`IS_HELD`].
    pub keys: [AtomicU64; 8],
    /// The [`Tail`] that goes with each key.
    pub tails: [AtomicU64; 8],
}

pub const HAS_TAIL: u64 = 1;
pub const IS_HELD: u64 = 2;
/// A hook is changing this key, or this cell.
pub const BUSY: u64 = 3;

/// The offset of a block's group. Blocks of one page have neighbouring groups, which spares the
/// cache.
#[inline(always)]
pub fn group_of(address: u64) -> usize {
    let first = position(address / PAGE as u64, GROUP_COUNT.ilog2());
    let index = (first + address as usize % PAGE / 64) % GROUP_COUNT;
    GROUPS + index * size_of::<Group>()
}

/// The most bytes of a tail.
pub const TAIL_LENGTH: u64 = 16;
/// What a tail is filled with, unless its block is zeroed. It is in no valid UTF-8.
const TAIL_BYTE: u8 = 0xfb;

/// The spare bytes after a block, which the program has no right to. It is
/// `size << 16 | is_zeroed << 15 | is_aligned << 14 | spare`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tail(pub u64);

impl Tail {
    const MAX_SPARE: u64 = (1 << 14) - 1;

    pub const IS_ZEROED: u64 = 1 << 15;
    /// The program has asked for an alignment.
    pub const IS_ALIGNED: u64 = 1 << 14;

    #[inline(always)]
    pub fn new(size: u64, usable: u64, marks: u64) -> Tail {
        Tail(size << 16 | marks | usable.saturating_sub(size).min(Tail::MAX_SPARE))
    }

    /// Whether its block had this usable size.
    #[inline(always)]
    pub fn fits(self, usable: u64) -> bool {
        Tail::new(
            self.size(),
            usable,
            self.0 & (Tail::IS_ZEROED | Tail::IS_ALIGNED),
        ) == self
    }

    /// The size that the program has asked for.
    #[inline(always)]
    pub fn size(self) -> u64 {
        self.0 >> 16
    }

    #[inline(always)]
    pub fn length(self) -> u64 {
        (self.0 & Tail::MAX_SPARE).min(TAIL_LENGTH)
    }

    #[inline(always)]
    pub fn byte(self) -> u8 {
        if self.0 & Tail::IS_ZEROED != 0 {
            0
        } else {
            TAIL_BYTE
        }
    }
}

/// A place in the quarantine. A copy of the block goes with it.
#[repr(C)]
pub struct Cell {
    /// The block's address, 0 or [`BUSY`].
    pub block: AtomicU64,
    /// `turn << 32 | size`. The turn tells this stay from a later one of the same address.
    pub stay: AtomicU64,
}

pub const CLASS_COUNT: usize = 6;
/// The copies of each class take this much, and so do its blocks at most.
const CLASS_BYTES: usize = 1 << 20;
/// On aarch64 an address has no bit to spare, so the offset of a [`Damage`] gives up its highest.
pub const MAX_HELD_SIZE: u64 =
    Class(CLASS_COUNT - 1).size() as u64 >> cfg!(target_arch = "aarch64") as u32;

/// The quarantine has a queue for each class of sizes, so that small blocks do not push large ones
/// out. Each class has blocks four times as large as the one before.
#[derive(Clone, Copy)]
pub struct Class(pub usize);

impl Class {
    /// The size is at most [`MAX_HELD_SIZE`].
    #[inline(always)]
    pub fn of_size(size: u64) -> Class {
        let bits = 64 - (size.saturating_sub(1) / 64).leading_zeros();
        Class((bits.div_ceil(2) as usize).min(CLASS_COUNT - 1))
    }

    #[inline(always)]
    pub const fn size(self) -> usize {
        64 << (2 * self.0)
    }

    /// It is a power of two.
    #[inline(always)]
    pub const fn cells(self) -> usize {
        (CLASS_BYTES / 64) >> (2 * self.0)
    }

    /// The sum of the cells of the classes before it, which is a geometric series.
    #[inline(always)]
    pub const fn first_cell(self) -> usize {
        (Class(0).cells() - self.cells()) / 3 * 4
    }

    /// The offsets of one of its cells, and of that cell's copy.
    #[inline(always)]
    pub fn place(self, turn: u64) -> (usize, usize) {
        let index = turn as usize & (self.cells() - 1);
        let cell = CELLS + (self.first_cell() + index) * size_of::<Cell>();
        (cell, COPIES + self.0 * CLASS_BYTES + index * self.size())
    }
}

/// The first bytes that a stray write has changed, as a record has them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Damage {
    /// `offset << 48 | block | (length - 1)`, or 0 if there is none. The offset counts from the
    /// start of a freed block, or from the start of a tail.
    pub place: u64,
    /// Up to eight, the first in the lowest bits.
    pub bytes: u64,
}

impl Damage {
    pub const NONE: Damage = Damage { place: 0, bytes: 0 };

    /// Compares the bytes at the offsets from `start` to `end` with what they should be.
    #[inline(always)]
    pub fn find(
        block: u64,
        (start, end): (u64, u64),
        found: impl Fn(u64) -> u8,
        expected: impl Fn(u64) -> u8,
    ) -> Damage {
        let Some(first) = (start..end).find(|&offset| found(offset) != expected(offset)) else {
            return Damage::NONE;
        };

        let (mut bytes, mut last) = (0, 0);
        for index in 0..(end - first).min(8) {
            let byte = found(first + index);
            bytes |= u64::from(byte) << (8 * index);
            if byte != expected(first + index) {
                last = index;
            }
        }
        Damage {
            place: first << 48 | block | last,
            bytes,
        }
    }

    /// The block of a [`Damage::place`].
    #[inline(always)]
    pub fn block(place: u64) -> u64 {
        place & LOW_BITS & !7
    }
}

const _: () = assert!(size_of::<Checks>() <= PAGE && LOCKS_END.is_multiple_of(PAGE));
const _: () = assert!(Class(1).first_cell() == Class(0).cells() && MAX_HELD_SIZE <= 1 << 16);
