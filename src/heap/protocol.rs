//! What rtop and its agent agree on. Both compile this file.
//!
//! The agent has a private *region* in the target, which stays for good: its code, a [`Table`], and
//! from [`SWITCH`] on what reads as zeros in a forked child. A call that is not sampled touches
//! nothing else. The *shared* memory is a mapping of its own, which is there only while the heap is
//! tracked.

use core::sync::atomic::AtomicU64;

pub const PAGE: usize = 4096;
/// Multiplying by it spreads an address into the top bits.
pub const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

// Offsets in the region.
pub const CODE_SIZE: usize = 32 << 10;
pub const TABLE: usize = CODE_SIZE;
pub const SWITCH: usize = TABLE + 2 * PAGE;
/// A [`Slot`] for each thread, by a hash of its thread pointer. Two threads may share one.
pub const SLOTS: usize = SWITCH + PAGE;
pub const SLOT_BITS: u32 = 12;
/// For each bucket of sampled addresses, a bit for each place that is taken, and [`REPORT_ALL`].
pub const FILTER: usize = SLOTS + (size_of::<Slot>() << SLOT_BITS);
pub const BUCKET_BITS: u32 = 16;
/// Every free of an address in this bucket is reported.
pub const REPORT_ALL: u8 = 0x80;
pub const REGION_SIZE: usize = FILTER + (1 << BUCKET_BITS);

// Offsets in the shared memory, which starts with the `Control`.
/// Distances between samples, in bytes, from which the agent picks at random.
pub const DRAWS: usize = PAGE;
pub const DRAW_COUNT: usize = 4096;
/// A set of pages at which unreadable memory may start, as bits by a hash of their addresses.
pub const GUARDS: usize = DRAWS + 8 * DRAW_COUNT;
const GUARD_BITS: u32 = 21;
pub const BUCKETS: usize = GUARDS + (1 << GUARD_BITS) / 8;
pub const RING: usize = BUCKETS + (64 << BUCKET_BITS);
pub const RING_SIZE: usize = 8 << 20;
/// The most that is copied of a stack. A record is never split: one that starts near the end runs
/// on past the ring.
pub const MAX_STACK: usize = 1 << 20;
pub const SHARED_SIZE: usize = RING + RING_SIZE + MAX_STACK + PAGE;

/// The offset of the word that has a page's bit among the [`GUARDS`], and that bit.
pub fn guard_bit(address: u64) -> (usize, u64) {
    let index = (address / PAGE as u64).wrapping_mul(SPREAD) >> (64 - GUARD_BITS);
    (GUARDS + 8 * (index / 64) as usize, 1 << (index % 64))
}

/// With less than this left of its stack, a thread's calls go straight to the allocator.
pub const STACK_RESERVE: usize = 2 << 10;
/// The unit of a hook's waits, in microseconds.
pub const TICK_US: u64 = 100;

/// The functions come in three groups: those whose first argument is the size, those whose first
/// argument is the block to free, and the rest. `malloc`, `free`, `realloc` and `calloc` are the
/// first of their groups.
pub const FIRST_FREE: usize = 12;
pub const FIRST_OTHER: usize = 30;
pub const FUNCTION_COUNT: usize = 43;

/// How a function's arguments and result are read.
pub mod role {
    /// The size is argument 0, 1, or the product of the two.
    pub const SIZE_FIRST: u64 = 0;
    pub const SIZE_SECOND: u64 = 1;
    pub const PRODUCT: u64 = 2;
    pub const POSIX_MEMALIGN: u64 = 3;
    pub const REALLOC: u64 = 4;
    pub const REALLOCARRAY: u64 = 5;
    pub const FREE: u64 = 6;
    /// A `new` or `delete` that passes the work on to another hooked function.
    pub const INTENT: u64 = 7;
    pub const MMAP: u64 = 8;
    pub const MUNMAP: u64 = 9;
    pub const MREMAP: u64 = 10;
    /// These two are watched only for the guard pages that they make.
    pub const MPROTECT: u64 = 11;
    pub const MADVISE: u64 = 12;
}

/// What a record tells.
pub mod event {
    pub const ALLOCATED: u8 = 1;
    pub const FREED: u8 = 2;
    /// The block is being passed to `realloc`. It is gone unless `KEPT` follows.
    pub const RESIZING: u8 = 3;
    pub const KEPT: u8 = 4;
    /// The thread's next allocation or free is on behalf of this function.
    pub const INTENT: u8 = 5;
    pub const MAPPED: u8 = 6;
    pub const UNMAPPED: u8 = 7;
    /// The size is the new one, of the mapping that the thread has just reported as `UNMAPPED`.
    pub const REMAPPED: u8 = 8;
    /// The process is exiting, and waits for rtop to let go.
    pub const EXITING: u8 = 9;
}

/// What a borrowed thread is sent to do.
pub mod command {
    pub const INSTALL: u64 = 1;
    /// The same, in a process that has not begun to run: it has time, and it reports its exit.
    pub const INSTALL_AT_BIRTH: u64 = 2;
    pub const REMOVE: u64 = 3;
}

/// How the agent comes by the shared memory.
pub mod sharing {
    /// It maps shared anonymous memory, and offers that.
    pub const ANONYMOUS: u64 = 1;
    /// It attaches a System V segment that rtop has filled.
    pub const SEGMENT: u64 = 2;
    /// It makes a memfd, and offers that.
    pub const MEMFD: u64 = 3;
}

#[repr(C)]
pub struct Function {
    /// 0 if no module defines it.
    pub real: AtomicU64,
    /// What the hook calls when it needs the result. For a `new` that throws, it is the form that
    /// does not.
    pub callee: AtomicU64,
    /// The address of its `st_value` in the defining module's symbol table, and that module's bias.
    pub symbol: AtomicU64,
    pub bias: AtomicU64,
    pub role: AtomicU64,
    pub is_wanted: AtomicU64,
    /// Each is 1 or 0: what is lost if a call goes unseen.
    pub allocates: AtomicU64,
    pub frees: AtomicU64,
    pub name: [u8; 48],
}

#[repr(C)]
pub struct Table {
    pub functions: [Function; FUNCTION_COUNT],
    /// The addresses of `dl_iterate_phdr` and `__cxa_atexit`.
    pub iterate: AtomicU64,
    pub at_exit: AtomicU64,
    /// An address in the dynamic loader, and one in the allocator's library unless that is libc.
    pub loader: AtomicU64,
    pub allocator: AtomicU64,
    /// Where the main thread's frames begin.
    pub stack_top: AtomicU64,
    /// From here on the agent writes, but for `answer`. This is the ticket of the command that
    /// installed the hooks.
    pub session: AtomicU64,
    /// `ticket << 32 | descriptor` while the agent offers new shared memory, which rtop fills and
    /// then answers for.
    pub offer: AtomicU64,
    pub answer: AtomicU64,
    /// `ticket << 32 | errno` once a command is over.
    pub outcome: AtomicU64,
    /// Where a thread's control block has its id, and the bounds of its stack.
    pub tid_offset: AtomicU64,
    pub bounds_offset: AtomicU64,
}

#[repr(C)]
pub struct Switch {
    pub is_on: AtomicU64,
    pub is_running_command: AtomicU64,
    /// The address of the shared memory, or 0.
    pub shared: AtomicU64,
    /// A copy of [`Control::is_exact`].
    pub is_exact: AtomicU64,
    /// Calls of threads that had less than [`STACK_RESERVE`] left.
    pub skipped_allocations: Line,
    pub skipped_frees: Line,
}

#[repr(C, align(64))]
pub struct Line(pub AtomicU64);

#[repr(C)]
pub struct Control {
    /// A robust futex with the id of a thread of rtop. The kernel clears the id when that thread
    /// ends.
    pub owner: AtomicU64,
    /// Every allocation is reported, and a hook waits for room in the ring as long as rtop makes
    /// some.
    pub is_exact: AtomicU64,
    pub wants_free_stacks: AtomicU64,
    /// That of the command which the memory is for. Each side makes sure by it that it has the
    /// other's memory.
    pub ticket: AtomicU64,
    pub seed: AtomicU64,
    /// How many `pause` instructions take a tick.
    pub pauses_per_tick: AtomicU64,
    /// It counts the ticks in which any hook has waited.
    pub clock: Line,
    /// Positions in the ring. They only grow.
    pub head: Line,
    pub tail: Line,
    /// One more than the `tail` at which a hook gave up waiting.
    pub stalled_at: Line,
    /// The first changes whenever rtop looks at the ring, and the second often unless rtop is
    /// suspended.
    pub heartbeat: Line,
    pub pulse: Line,
    pub dropped_allocations: Line,
    pub dropped_frees: Line,
}

pub const OWNER_MASK: u64 = 0x3fff_ffff;

#[repr(C, align(64))]
pub struct Slot {
    /// Bytes until the next sample.
    pub countdown: AtomicU64,
    /// 0 until the first distance has been drawn.
    pub random: AtomicU64,
    /// How many hooks are using the shared memory, which is not unmapped under them.
    pub users: AtomicU64,
}

/// The head of a record in the ring. The stack follows.
#[repr(C, align(64))]
pub struct Record {
    /// The record's position combined with [`BEGUN`] once its length is set, and with [`WHOLE`]
    /// once all is. With [`WAITING`] all is set too, and the hook stands still until rtop has read
    /// the rest of its stack.
    pub stamp: AtomicU64,
    /// `copied << 32 | length`: the bytes of stack, and those of the whole record.
    pub lengths: AtomicU64,
    /// `tid << 32 | pages << 16 | function << 8 | event`, with the pages of stack that the hook
    /// could not copy.
    pub what: AtomicU64,
    pub address: AtomicU64,
    pub size: AtomicU64,
    pub pc: AtomicU64,
    pub sp: AtomicU64,
    pub fp: AtomicU64,
}

pub const BEGUN: u64 = 0x9d3c_51a7_0000_0001;
pub const WHOLE: u64 = 0x9d3c_51a7_0000_0002;
pub const WAITING: u64 = 0x9d3c_51a7_0000_0003;

const _: () = assert!(TABLE + size_of::<Table>() <= SWITCH && RING.is_multiple_of(PAGE));
