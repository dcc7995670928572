//! What rtop and its agent agree on. Both compile this file.
//!
//! The agent uses two pieces of the target's memory:
//!
//! - Its private *region* stays for good. It holds the agent's code, a [`Table`], and from
//!   [`SWITCH`] on the state that reads as zeros in a forked child. A call that is not sampled
//!   touches nothing else.
//! - The *shared* memory is a mapping of its own, which is there only while the heap is tracked. It
//!   holds a [`Control`] block, some tables, and the ring of [`Record`]s. For some checks it is
//!   longer, and has [their tables](super::check_tables) too.

use super::hookable::{FUNCTIONS, SYMBOL_SIZE};
use core::sync::atomic::AtomicU64;

/// The smallest page of any machine.
pub const PAGE: usize = 4096;
/// The largest page of this processor. The parts of the region that get rights of their own start at one.
const LARGEST_PAGE: usize = if cfg!(target_arch = "aarch64") {
    64 << 10
} else {
    PAGE
};
/// A bit that is clear in an address with 15 bits of something else on top of its 48.
pub const SPARE_BIT: u64 = if cfg!(target_arch = "aarch64") {
    1 << 63
} else {
    1 << 47
};
/// The multiplier of Fibonacci hashing, which spreads an address into the top bits.
pub const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
/// The same for the lower half of an address. An instruction has room for it, so the hooks use this.
pub const SHORT_SPREAD: u32 = 0x9e37_79b1;

// Offsets in the region.
pub const CODE_SIZE: usize = (80_usize << 10).next_multiple_of(LARGEST_PAGE);
/// The distance from one hook to the next.
pub const HOOK_SIZE: usize = 128;
/// A hook's jump to the real function has free room after it, up to this offset. rtop may put the start
/// of a built-in allocator's function there, which spares every call that jump.
pub const HOOK_EXIT_END: usize = 116;
/// The room among the code that rtop fills with the detours of a built-in allocator.
pub const DETOURS_SIZE: usize = 8 << 10;
pub const TABLE: usize = CODE_SIZE;
pub const SWITCH: usize = (TABLE + 6 * PAGE).next_multiple_of(LARGEST_PAGE);
/// A [`Slot`] for each thread, by a hash of its thread pointer. Two threads may share one.
pub const SLOTS: usize = SWITCH + PAGE;
pub const SLOT_BITS: u32 = 12;
/// The *filter*, by which a hook tells cheaply whether a freed block may have been sampled. It has
/// a byte for each of the [`BUCKETS`]. The low seven bits say which of the bucket's seven places
/// hold an address, and the top bit is [`REPORT_ALL`]. A free whose byte is 0 is not reported.
pub const FILTER: usize = SLOTS + (size_of::<Slot>() << SLOT_BITS);
pub const BUCKET_BITS: u32 = 16;
/// Every free of an address in this bucket is reported.
pub const REPORT_ALL: u8 = 0x80;
pub const REGION_SIZE: usize = (FILTER + (1 << BUCKET_BITS)).next_multiple_of(LARGEST_PAGE);

// Offsets in the shared memory, which starts with the `Control`.
/// Distances between samples, in bytes, from which the agent picks at random.
pub const DRAWS: usize = PAGE;
pub const DRAW_COUNT: usize = 4096;
/// The length of [`Table::outcomes`], which is in the region.
pub const OUTCOME_COUNT: usize = 8;
/// The set of *guards*: pages at which unreadable memory may start, and at which a hook therefore
/// stops copying a stack. Each page has a bit, by a hash of its address. No bit is ever cleared.
pub const GUARDS: usize = DRAWS + 8 * DRAW_COUNT;
const GUARD_BITS: u32 = 21;
/// A hash table of the addresses of the sampled blocks that are live.
pub const BUCKETS: usize = GUARDS + (1 << GUARD_BITS) / 8;
pub const BUCKET_SIZE: usize = 64;
/// Exact tracking needs no buckets, and has its [`Precedent`]s in their place.
pub const PRECEDENTS: usize = BUCKETS;
pub const PRECEDENT_WAYS: usize = 8;
const PRECEDENT_SET_BITS: u32 = 9;
pub const RING: usize = BUCKETS + (BUCKET_SIZE << BUCKET_BITS);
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

/// A stack that rtop has unwound, by the words that it has read for that. A hook that finds the same
/// words sends the stack's number in place of a copy.
#[repr(C)]
pub struct Precedent {
    /// A [`precedent_key`], or 0 while rtop writes the rest.
    pub key: AtomicU64,
    /// `turn << 40 | count << 32 | number`, with the count of the reads. The turn is new each time.
    pub stack: AtomicU64,
    /// Each is `index << 48 | value`, for the word that is so many words above the stack pointer. The
    /// value is a return address, or [`IS_RELATIVE`] with what [`relative_to_stack`] gives.
    pub reads: [AtomicU64; 126],
}

pub const IS_RELATIVE: u64 = SPARE_BIT;

/// A precedent holds only for stacks of one depth, from the hook of one function.
#[inline(always)]
pub fn precedent_key(function: u64, depth: u64) -> u64 {
    depth << 8 | function
}

/// The offset of the first of the [`PRECEDENT_WAYS`] that may have a key.
#[inline(always)]
pub fn precedents_of(key: u64) -> usize {
    let set = (key.wrapping_mul(SPREAD) >> (64 - PRECEDENT_SET_BITS)) as usize;
    PRECEDENTS + set * PRECEDENT_WAYS * size_of::<Precedent>()
}

/// A word that is no return address steers the unwinder only if it points into the stack. This gives
/// one more than its offset there, and 0 for any other word.
#[inline(always)]
pub fn relative_to_stack(word: u64, sp: u64, depth: u64) -> u64 {
    let offset = word.wrapping_sub(sp);
    if offset <= depth { offset + 1 } else { 0 }
}

/// With less than this left of its stack, a thread's calls go straight to the allocator.
pub const STACK_RESERVE: usize = 2 << 10;
/// The length of a *tick*, the unit of a hook's waits, in microseconds. It has nothing to do with
/// the ticks of rtop's sampling loop.
pub const TICK_US: u64 = 100;

/// What a record tells.
pub mod event {
    pub const ALLOCATED: u8 = 1;
    pub const FREED: u8 = 2;
    /// The block is being passed to `realloc`. It is gone unless `KEPT` follows.
    pub const RESIZING: u8 = 3;
    /// `realloc` has failed, so the block is still live.
    pub const KEPT: u8 = 4;
    /// The thread's next allocation or free is on behalf of this function.
    pub const INTENT: u8 = 5;
    pub const MAPPED: u8 = 6;
    pub const UNMAPPED: u8 = 7;
    /// The size is the new one, of the mapping that the thread has just reported as `UNMAPPED`.
    pub const REMAPPED: u8 = 8;
    /// The mapping that the thread has just reported as `UNMAPPED` is still there.
    pub const STILL_MAPPED: u8 = 10;
    /// The process is exiting, and waits for rtop to let go.
    pub const EXITING: u8 = 9;
    /// The address and the size are a `Damage` of a block's tail. The block is about to be freed.
    pub const OVERFLOWED: u8 = 11;
    /// They are a `Damage` of a block that is leaving the quarantine.
    pub const WRITTEN: u8 = 12;
    /// The thread holds this lock, and a `TAKEN` follows. The address has the lock's marks, and the
    /// size is its life.
    pub const HOLDING: u8 = 13;
    /// The thread has taken this lock. Above its life, the size has the number of `HOLDING` records.
    pub const TAKEN: u8 = 14;
    /// The thread is releasing a lock that it was not seen to take.
    pub const RELEASING: u8 = 15;
}

/// What a borrowed thread is sent to do. Each command comes with a *ticket*, a random number by
/// which both sides tell its answers from those of an earlier command.
pub mod command {
    pub const INSTALL: u64 = 1;
    /// Installs in a process that has not begun to run. The agent waits longer for rtop, and
    /// reports the process's exit.
    pub const INSTALL_AT_BIRTH: u64 = 2;
    pub const REMOVE: u64 = 3;
    /// Frees what is left in the quarantine too. The thread must be outside the allocator.
    pub const REMOVE_AND_DRAIN: u64 = 4;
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

/// What the agent knows of one of the [`FUNCTIONS`] in this process.
#[repr(C)]
pub struct Function {
    /// The function's address, or 0 if no module defines it. The hooks jump through the first word
    /// of this struct, so this field has to stay first.
    pub real: AtomicU64,
    /// What the hook calls when it needs the result. For a `new` that throws, it is the form that
    /// does not.
    pub callee: AtomicU64,
    /// The address of its `st_value` in the defining module's symbol table.
    pub symbol: AtomicU64,
    /// The same for an older version of the symbol that is the same function, or 0.
    pub old_symbol: AtomicU64,
    /// The bias of that module.
    pub bias: AtomicU64,
    /// A [`Role`](super::hookable::Role).
    pub role: AtomicU64,
    /// The [`traits`](super::hookable::traits) that hold in this run.
    pub traits: AtomicU64,
    /// 0 if the function is to be left without a hook.
    pub is_wanted: AtomicU64,
    /// What a call adds to [`Switch::skipped_allocations`] if its thread has too little stack left
    /// for the hook: 1 or 0.
    pub allocates: AtomicU64,
    /// What such a call adds to [`Switch::skipped_frees`]: 1 or 0.
    pub frees: AtomicU64,
    /// What such a call adds to [`Switch::skipped_locks`]: 1 or 0.
    pub locks: AtomicU64,
    /// In a built-in allocator: the instruction that a jump replaces, or 0. The next two are the five
    /// bytes that it starts with, and those of the jump.
    pub site: AtomicU64,
    pub site_bytes: AtomicU64,
    pub jump_bytes: AtomicU64,
    /// 1 if the symbol lies among code whose indirect branches the processor checks.
    #[cfg(target_arch = "aarch64")]
    pub is_guarded: AtomicU64,
    pub name: [u8; SYMBOL_SIZE],
}

/// What rtop tells the agent about the process, and what the agent answers.
#[repr(C)]
pub struct Table {
    pub functions: [Function; FUNCTIONS.len()],
    /// 0 in a static program, which has no slots to change.
    pub dl_iterate_phdr: AtomicU64,
    pub cxa_atexit: AtomicU64,
    /// An address in the dynamic loader.
    pub loader: AtomicU64,
    /// An address in the allocator's library, or 0 if that is libc.
    pub allocator: AtomicU64,
    /// Where the main thread's frames begin.
    pub stack_top: AtomicU64,
    /// The pages of code that have the sites. The size is 0 if there are none.
    pub code_start: AtomicU64,
    pub code_size: AtomicU64,
    /// The size of the shared memory that the next installation maps.
    pub shared_size: AtomicU64,
    /// 1 if the hooks should read the time stamp counter, provided that the program allows it.
    pub wants_clock: AtomicU64,
    /// The byte of `--perturb`, or 0.
    pub fill: AtomicU64,
    /// The address of `__errno_location`, or 0.
    pub errno_location: AtomicU64,
    #[cfg(target_arch = "aarch64")]
    pub page_size: AtomicU64,

    // rtop writes the fields above, and `answer`. The agent writes the others.
    /// The ticket of the command that installed the hooks.
    pub session: AtomicU64,
    /// `ticket << 32 | descriptor` while the agent *offers* new shared memory, that is, waits for
    /// rtop to map it and write its settings there. The descriptor is 0 unless it is a memfd.
    pub offer: AtomicU64,
    /// The ticket, once rtop has filled the memory that is offered.
    pub answer: AtomicU64,
    /// `ticket << 32 | errno` of the last commands that have ended. One word would not do: the
    /// command of an rtop that was killed can end just after ours, and overwrite our outcome.
    pub outcomes: [AtomicU64; OUTCOME_COUNT],
    /// Where glibc's control block of a thread has the thread's id, from the thread pointer.
    pub tid_offset: AtomicU64,
    /// Where it has the bounds of the thread's stack, or 0 while that is not known.
    pub bounds_offset: AtomicU64,
}

/// Whether the hooks are active. A forked child finds zeros here, so its hooks are off.
#[repr(C)]
pub struct Switch {
    /// The hooks test the first byte of this struct, so this field has to stay first.
    pub is_on: AtomicU64,
    /// 1 while a borrowed thread runs a command. A second command fails with `EAGAIN` meanwhile.
    pub is_running_command: AtomicU64,
    /// How many commands have ended. It picks the word of [`Table::outcomes`] for the next one.
    pub commands_ended: AtomicU64,
    /// The address of the shared memory, or 0.
    pub shared: AtomicU64,
    pub shared_size: AtomicU64,
    /// 1 while the hooks may read the time stamp counter.
    pub has_clock: AtomicU64,
    /// A copy of [`Control::is_exact`].
    pub is_exact: AtomicU64,
    /// Calls of threads that had less than [`STACK_RESERVE`] left.
    pub skipped_allocations: CacheLine,
    pub skipped_frees: CacheLine,
    pub skipped_locks: CacheLine,
}

/// A word that is written often, alone in its cache line.
#[repr(C, align(64))]
pub struct CacheLine(pub AtomicU64);

/// The start of the shared memory: rtop's settings, and the state of the ring.
#[repr(C)]
pub struct Control {
    /// A robust futex with the id of a thread of rtop. The kernel clears the id when that thread
    /// ends, which tells the hooks that nobody listens.
    pub owner: AtomicU64,
    /// Every allocation is reported, and a hook waits for room in the ring as long as rtop makes
    /// some.
    pub is_exact: AtomicU64,
    pub wants_free_stacks: AtomicU64,
    /// The ticket of the command that this memory is for. By it, each side makes sure that it has
    /// the other's memory.
    pub ticket: AtomicU64,
    pub seed: AtomicU64,
    /// How many `pause` instructions take a tick.
    pub pauses_per_tick: AtomicU64,
    /// The number of ticks in which any hook has waited.
    pub clock: CacheLine,
    /// The position in the ring up to which hooks have reserved room. Positions only grow.
    pub head: CacheLine,
    /// The position up to which rtop has read.
    pub tail: CacheLine,
    /// One more than the `tail` at which a hook gave up waiting, so that 0 means never. While
    /// `tail` stays there, no other hook waits.
    pub stalled_at: CacheLine,
    /// rtop adds 1 whenever it looks at the ring. A process that rtop has started watches this
    /// while it waits for rtop, at its start and at its exit.
    pub heartbeat: CacheLine,
    /// A timer thread of rtop keeps adding 1. By this, a waiting hook tells an rtop that is busy
    /// from one that is suspended.
    pub pulse: CacheLine,
    pub dropped_allocations: CacheLine,
    pub dropped_frees: CacheLine,
    /// The next hook whose record has this [`hold_key`] stands still until rtop has read it, so
    /// that rtop can set a watchpoint on its block. That hook clears the word.
    pub hold: CacheLine,
    /// So does a hook that finds damage in this block, so that it is not yet used again.
    pub watched: CacheLine,
}

/// The depth of a stack is a cheap sign of the place that has made a record.
#[inline(always)]
pub fn hold_key(event: u8, stack_bytes: u64) -> u64 {
    stack_bytes << 8 | u64::from(event)
}

/// The kernel's `FUTEX_TID_MASK`: the bits of [`Control::owner`] that hold the id.
pub const OWNER_MASK: u64 = 0x3fff_ffff;

/// A thread's sampling state.
#[repr(C, align(64))]
pub struct Slot {
    /// Bytes until the next sample. The hooks' fast path needs this field to stay first.
    pub countdown: AtomicU64,
    /// The state of the random generator. It is 0 until the first distance has been drawn.
    pub random: AtomicU64,
    /// How many hooks are using the shared memory, which is not unmapped under them.
    pub users: AtomicU64,
}

/// The head of a record in the ring. The stack follows.
#[repr(C, align(64))]
pub struct Record {
    /// The record's position XORed with [`BEGUN`], [`WHOLE`] or [`WAITING`]. What an earlier lap
    /// left here has another position, and so is no stamp.
    pub stamp: AtomicU64,
    /// `copied << 32 | length`: the bytes of stack, and those of the whole record.
    pub lengths: AtomicU64,
    /// `tid << 32 | pages << 16 | function << 8 | event`, with the pages of stack that the hook
    /// could not copy.
    pub what: AtomicU64,
    pub address: AtomicU64,
    pub size: AtomicU64,
    /// It is 0 for a stack that has a [`Precedent`]. `fp` is then the number of that stack, and `sp` is
    /// not set.
    pub pc: AtomicU64,
    pub sp: AtomicU64,
    pub fp: AtomicU64,
}

/// A record's position and its length are multiples of this.
pub const RECORD_ALIGNMENT: usize = align_of::<Record>();

/// Only the record's lengths are set.
pub const BEGUN: u64 = 0x9d3c_51a7_0000_0001;
/// The record is complete.
pub const WHOLE: u64 = 0x9d3c_51a7_0000_0002;
/// The record is complete, and its hook stands still until rtop has read the rest of the stack. If
/// nothing of that is missing, it stands still until rtop has dealt with the record.
pub const WAITING: u64 = 0x9d3c_51a7_0000_0003;

const _: () =
    assert!(PRECEDENTS + ((PRECEDENT_WAYS * size_of::<Precedent>()) << PRECEDENT_SET_BITS) <= RING);
const _: () = assert!(TABLE + size_of::<Table>() <= SWITCH && RING.is_multiple_of(PAGE));
