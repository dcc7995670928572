//! Every function that can be hooked, as one row of [`FUNCTIONS`]. To hook another, add a row.
//!
//! rtop and the agent both compile this file. The agent may have no data that needs a relocation,
//! so it never reads the rows: it uses only [`Role`] and the positions that are derived here at
//! compile time. The rest reaches it through the table that rtop writes into the target.

use Action::{Allocates, Frees, Observes, Protects, Resizes};
use Family::{Lock, Malloc, Mmap, New, NewArray};
use traits::{ALIGNS, DEFERS, FILLS, GIVES_UP, READS, RWLOCK, WIDENS, ZEROES};

#[derive(Clone, Copy, Debug)]
pub struct Hookable {
    pub symbol: &'static str,
    pub family: Family,
    pub action: Action,
    pub role: Role,
    pub support: Support,
    /// For a `new` that throws, the symbol of the form that does not. A hook calls that one
    /// instead, because no exception can pass through a frame of the agent.
    pub nothrow_form: Option<&'static str>,
    /// The [`traits`] that it can have.
    pub traits: u64,
}

/// What a hook does beside reporting, and what it has to know of a lock's function.
pub mod traits {
    /// The table of tails and quarantined blocks is in use, and has to be kept right.
    pub const IS_CHECKED: u64 = 1;
    /// The block is uninitialised, so `--perturb` fills it and its tail gets a pattern.
    pub const FILLS: u64 = 1 << 1;
    /// The block is zeroed, and so is its tail.
    pub const ZEROES: u64 = 1 << 2;
    /// The allocator is asked for more, so that there is a whole tail.
    pub const WIDENS: u64 = 1 << 3;
    /// The block gets a tail.
    pub const HAS_TAILS: u64 = 1 << 4;
    /// A later `free` does the same, so the block can wait in the quarantine.
    pub const DEFERS: u64 = 1 << 5;
    pub const RWLOCK: u64 = 1 << 6;
    /// It takes an rwlock for reading.
    pub const READS: u64 = 1 << 7;
    /// It does not wait for ever, so it can close no deadlock.
    pub const GIVES_UP: u64 = 1 << 8;
    /// The block has an alignment, and may keep much more than its size from other uses.
    pub const ALIGNS: u64 = 1 << 9;
}

/// The functions that belong together: memory must be freed by the family that allocated it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Malloc,
    New,
    NewArray,
    Mmap,
    /// What only the check of locks hooks.
    Lock,
}

/// What a function does to the program's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allocates,
    Frees,
    /// It frees one block and allocates another.
    Resizes,
    /// It can make pages unreadable, which a hook must know before it copies a stack.
    Protects,
    /// It changes no block or mapping, and a check has to know of it.
    Observes,
}

/// How the agent reads a function's arguments and result. Each role has a handler in the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Role {
    /// The first argument is the size, and the result is the block.
    SizeFirst,
    /// The second argument is the size.
    SizeSecond,
    /// The size is the product of the first two arguments.
    Product,
    /// The first argument is the size in words.
    WordsFirst,
    /// The result is a string, whose length tells the size.
    Text,
    PosixMemalign,
    Realloc,
    ReallocArray,
    /// The first argument is the block to free.
    Free,
    /// A `new` or `delete` that passes the work on to another hooked function, and so only
    /// announces its family. No row has this role: it depends on who defines the operator.
    Intent,
    Mmap,
    Munmap,
    Mremap,
    Mprotect,
    Madvise,
    /// It tells the program the whole size of a block, which may then use its tail.
    Measure,
    /// The first argument is a lock, which is held if the result is 0.
    Take,
    Release,
    /// The second argument is a mutex, which is lent to a condition variable.
    Lend,
    /// It can forbid the time stamp counter.
    Prctl,
    /// A library may be unloaded, so rtop has to read the stacks that pass through it first.
    Unload,
}

/// Which allocators have a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    /// An allocator that does not define it cannot be tracked.
    Required,
    Optional,
    /// It is hooked only in a library or a program that replaces libc's allocator. Anywhere else it ends in
    /// `malloc` or `free`, and would be counted twice.
    Extension,
}

/// A function's position here is also its number in the agent's table and in the ring's records.
///
/// The rows with [`Role::WordsFirst`], [`Role::SizeFirst`] and [`Role::Free`] come first, in that order,
/// because the agent has a fast path for each of these groups. The compiler checks that.
pub const FUNCTIONS: &[Hookable] = &[
    extension("mi_wmalloc_small", Allocates, Role::WordsFirst),
    extension("mi_wzalloc_small", Allocates, Role::WordsFirst),
    row("malloc", Malloc, Allocates, Role::SizeFirst)
        .required()
        .with(PLAIN),
    row("valloc", Malloc, Allocates, Role::SizeFirst).with(FILLS | ALIGNS),
    row("pvalloc", Malloc, Allocates, Role::SizeFirst),
    extension("mallocx", Allocates, Role::SizeFirst),
    extension("je_malloc", Allocates, Role::SizeFirst),
    extension("je_mallocx", Allocates, Role::SizeFirst),
    extension("_rjem_malloc", Allocates, Role::SizeFirst),
    extension("_rjem_mallocx", Allocates, Role::SizeFirst),
    extension("tc_malloc", Allocates, Role::SizeFirst),
    extension("mi_malloc", Allocates, Role::SizeFirst),
    extension("mi_zalloc", Allocates, Role::SizeFirst),
    extension("mi_malloc_small", Allocates, Role::SizeFirst),
    extension("mi_zalloc_small", Allocates, Role::SizeFirst),
    extension("mi_malloc_aligned", Allocates, Role::SizeFirst),
    extension("mi_zalloc_aligned", Allocates, Role::SizeFirst),
    operator_new("_Znwm", New).throws_unlike("_ZnwmRKSt9nothrow_t"),
    operator_new("_Znam", NewArray).throws_unlike("_ZnamRKSt9nothrow_t"),
    operator_new("_ZnwmRKSt9nothrow_t", New),
    operator_new("_ZnamRKSt9nothrow_t", NewArray),
    operator_new("_ZnwmSt11align_val_t", New).throws_unlike("_ZnwmSt11align_val_tRKSt9nothrow_t"),
    operator_new("_ZnamSt11align_val_t", NewArray)
        .throws_unlike("_ZnamSt11align_val_tRKSt9nothrow_t"),
    operator_new("_ZnwmSt11align_val_tRKSt9nothrow_t", New),
    operator_new("_ZnamSt11align_val_tRKSt9nothrow_t", NewArray),
    // The first argument of these is the block to free.
    row("free", Malloc, Frees, Role::Free)
        .required()
        .with(DEFERS),
    extension("free_sized", Frees, Role::Free),
    extension("free_aligned_sized", Frees, Role::Free),
    extension("dallocx", Frees, Role::Free),
    extension("sdallocx", Frees, Role::Free),
    extension("cfree", Frees, Role::Free),
    extension("je_free", Frees, Role::Free),
    extension("je_dallocx", Frees, Role::Free),
    extension("je_sdallocx", Frees, Role::Free),
    extension("_rjem_free", Frees, Role::Free),
    extension("_rjem_dallocx", Frees, Role::Free),
    extension("_rjem_sdallocx", Frees, Role::Free),
    extension("tc_free", Frees, Role::Free),
    extension("tc_free_sized", Frees, Role::Free),
    extension("mi_free", Frees, Role::Free),
    extension("mi_free_size", Frees, Role::Free),
    extension("mi_free_size_aligned", Frees, Role::Free),
    extension("mi_free_aligned", Frees, Role::Free),
    extension("mi_free_sized", Frees, Role::Free),
    extension("mi_free_sized_aligned", Frees, Role::Free),
    extension("mi_free_small", Frees, Role::Free),
    extension("mi_free_small_nonnull", Frees, Role::Free),
    operator_delete("_ZdlPv", New),
    operator_delete("_ZdaPv", NewArray),
    operator_delete("_ZdlPvm", New),
    operator_delete("_ZdaPvm", NewArray),
    operator_delete("_ZdlPvRKSt9nothrow_t", New),
    operator_delete("_ZdaPvRKSt9nothrow_t", NewArray),
    operator_delete("_ZdlPvSt11align_val_t", New),
    operator_delete("_ZdaPvSt11align_val_t", NewArray),
    operator_delete("_ZdlPvmSt11align_val_t", New),
    operator_delete("_ZdaPvmSt11align_val_t", NewArray),
    operator_delete("_ZdlPvSt11align_val_tRKSt9nothrow_t", New),
    operator_delete("_ZdaPvSt11align_val_tRKSt9nothrow_t", NewArray),
    // These have no fast path.
    row("realloc", Malloc, Resizes, Role::Realloc)
        .required()
        .with(PLAIN),
    row("calloc", Malloc, Allocates, Role::Product).with(ZEROES | WIDENS),
    row("reallocarray", Malloc, Resizes, Role::ReallocArray),
    extension("rallocx", Resizes, Role::Realloc),
    row("memalign", Malloc, Allocates, Role::SizeSecond).with(PLAIN | ALIGNS),
    row("aligned_alloc", Malloc, Allocates, Role::SizeSecond).with(PLAIN | ALIGNS),
    row("posix_memalign", Malloc, Allocates, Role::PosixMemalign).with(PLAIN | ALIGNS),
    extension("je_realloc", Resizes, Role::Realloc),
    extension("je_rallocx", Resizes, Role::Realloc),
    extension("_rjem_realloc", Resizes, Role::Realloc),
    extension("_rjem_rallocx", Resizes, Role::Realloc),
    extension("tc_realloc", Resizes, Role::Realloc),
    extension("mi_realloc", Resizes, Role::Realloc),
    extension("mi_realloc_aligned", Resizes, Role::Realloc),
    extension("je_calloc", Allocates, Role::Product),
    extension("_rjem_calloc", Allocates, Role::Product),
    extension("tc_calloc", Allocates, Role::Product),
    extension("mi_calloc", Allocates, Role::Product),
    extension("mi_calloc_aligned", Allocates, Role::Product),
    extension("mi_mallocn", Allocates, Role::Product),
    extension("je_aligned_alloc", Allocates, Role::SizeSecond),
    extension("_rjem_aligned_alloc", Allocates, Role::SizeSecond),
    extension("tc_memalign", Allocates, Role::SizeSecond),
    extension("mi_aligned_alloc", Allocates, Role::SizeSecond),
    extension("je_posix_memalign", Allocates, Role::PosixMemalign),
    extension("_rjem_posix_memalign", Allocates, Role::PosixMemalign),
    extension("tc_posix_memalign", Allocates, Role::PosixMemalign),
    extension("mi_posix_memalign", Allocates, Role::PosixMemalign),
    extension("strdup", Allocates, Role::Text),
    extension("strndup", Allocates, Role::Text),
    extension("mi_strdup", Allocates, Role::Text),
    extension("mi_strndup", Allocates, Role::Text),
    row("mmap", Mmap, Allocates, Role::Mmap),
    row("mmap64", Mmap, Allocates, Role::Mmap),
    row("munmap", Mmap, Frees, Role::Munmap),
    row("mremap", Mmap, Resizes, Role::Mremap),
    row("mprotect", Mmap, Protects, Role::Mprotect),
    row("madvise", Mmap, Protects, Role::Madvise),
    row("dlclose", Mmap, Protects, Role::Unload),
    row("malloc_usable_size", Malloc, Observes, Role::Measure),
    lock("pthread_mutex_lock", Role::Take),
    lock("pthread_mutex_trylock", Role::Take).with(GIVES_UP),
    lock("pthread_mutex_timedlock", Role::Take).with(GIVES_UP),
    lock("pthread_mutex_clocklock", Role::Take).with(GIVES_UP),
    lock("pthread_mutex_unlock", Role::Release),
    lock("pthread_cond_wait", Role::Lend),
    lock("pthread_cond_timedwait", Role::Lend),
    lock("pthread_cond_clockwait", Role::Lend),
    lock("pthread_rwlock_wrlock", Role::Take).with(RWLOCK),
    lock("pthread_rwlock_trywrlock", Role::Take).with(RWLOCK | GIVES_UP),
    lock("pthread_rwlock_timedwrlock", Role::Take).with(RWLOCK | GIVES_UP),
    lock("pthread_rwlock_clockwrlock", Role::Take).with(RWLOCK | GIVES_UP),
    lock("pthread_rwlock_rdlock", Role::Take).with(RWLOCK | READS),
    lock("pthread_rwlock_tryrdlock", Role::Take).with(RWLOCK | READS | GIVES_UP),
    lock("pthread_rwlock_timedrdlock", Role::Take).with(RWLOCK | READS | GIVES_UP),
    lock("pthread_rwlock_clockrdlock", Role::Take).with(RWLOCK | READS | GIVES_UP),
    lock("pthread_rwlock_unlock", Role::Release).with(RWLOCK),
    lock("mtx_lock", Role::Take),
    lock("mtx_trylock", Role::Take).with(GIVES_UP),
    lock("mtx_timedlock", Role::Take).with(GIVES_UP),
    lock("mtx_unlock", Role::Release),
    lock("cnd_wait", Role::Lend),
    lock("cnd_timedwait", Role::Lend),
    lock("prctl", Role::Prctl),
];

const PLAIN: u64 = FILLS | WIDENS;

/// The room for a symbol in the agent's table, with its terminator.
pub const SYMBOL_SIZE: usize = 48;

/// Where the groups with a fast path end.
pub const WORDS_FIRST_END: usize = count_of(Role::WordsFirst);
pub const SIZE_FIRST_END: usize = WORDS_FIRST_END + count_of(Role::SizeFirst);
pub const FREE_END: usize = SIZE_FIRST_END + count_of(Role::Free);

/// The positions of the functions that the agent has to tell from the others.
pub const MALLOC: usize = position_of("malloc");
pub const FREE: usize = position_of("free");
pub const REALLOC: usize = position_of("realloc");
pub const CALLOC: usize = position_of("calloc");
pub const USABLE_SIZE: usize = position_of("malloc_usable_size");

impl Hookable {
    /// Whether it is a form of C++'s `new` or `delete`.
    pub const fn is_operator(&self) -> bool {
        matches!(self.family, New | NewArray)
    }

    /// The allocator whose prefix its name has. That allocator can be there beside libc's.
    pub fn prefixed_by(&self) -> Option<&'static str> {
        match self.symbol.trim_start_matches('_').split_once('_')?.0 {
            "je" | "rjem" => Some("jemalloc"),
            "mi" => Some("mimalloc"),
            "tc" => Some("tcmalloc"),
            _ => None,
        }
    }

    /// Whether it is `malloc`, with a prefix or without.
    pub fn is_malloc(&self) -> bool {
        self.symbol.rsplit('_').next() == Some("malloc")
    }

    pub const fn allocates(&self) -> bool {
        matches!(self.action, Allocates | Resizes)
    }

    pub const fn frees(&self) -> bool {
        matches!(self.action, Frees | Resizes)
    }

    const fn required(mut self) -> Hookable {
        self.support = Support::Required;
        self
    }

    const fn with(mut self, traits: u64) -> Hookable {
        self.traits = traits;
        self
    }

    const fn throws_unlike(mut self, nothrow_form: &'static str) -> Hookable {
        self.nothrow_form = Some(nothrow_form);
        self
    }
}

impl Family {
    pub fn allocator_name(self) -> &'static str {
        match self {
            Malloc => "malloc",
            New => "new",
            NewArray => "new[]",
            Mmap => "mmap",
            Lock => "lock",
        }
    }

    pub fn deallocator_name(self) -> &'static str {
        match self {
            Malloc => "free",
            New => "delete",
            NewArray => "delete[]",
            Mmap => "munmap",
            Lock => "unlock",
        }
    }
}

impl Role {
    /// Every number up to this one's is a role.
    pub const LAST: Role = Role::Unload;

    /// How many of the first arguments its handler reads in full. It reads flags only as an `int`.
    pub const fn arguments(self) -> usize {
        match self {
            Role::Text | Role::Unload => 0,
            Role::SizeFirst | Role::WordsFirst | Role::Free | Role::Intent => 1,
            Role::Measure | Role::Take | Role::Release => 1,
            Role::SizeSecond | Role::Product | Role::Realloc | Role::Munmap => 2,
            Role::Lend | Role::Prctl => 2,
            Role::PosixMemalign | Role::ReallocArray | Role::Mprotect | Role::Madvise => 3,
            Role::Mremap => 3,
            Role::Mmap => 4,
        }
    }

    /// `==` cannot be used in a constant.
    const fn is(self, other: Role) -> bool {
        self as u64 == other as u64
    }
}

const fn row(symbol: &'static str, family: Family, action: Action, role: Role) -> Hookable {
    Hookable {
        symbol,
        family,
        action,
        role,
        support: Support::Optional,
        nothrow_form: None,
        traits: 0,
    }
}

const fn extension(symbol: &'static str, action: Action, role: Role) -> Hookable {
    let mut function = row(symbol, Malloc, action, role);
    function.support = Support::Extension;
    function
}

/// The forms with an alignment have `St11align_val_t` after the five letters of `_Znwm`.
const fn operator_new(symbol: &'static str, family: Family) -> Hookable {
    let aligns = if matches!(symbol.as_bytes(), [_, _, _, _, _, b'S', ..]) {
        ALIGNS
    } else {
        0
    };
    row(symbol, family, Allocates, Role::SizeFirst).with(FILLS | aligns)
}

const fn operator_delete(symbol: &'static str, family: Family) -> Hookable {
    row(symbol, family, Frees, Role::Free).with(DEFERS)
}

const fn lock(symbol: &'static str, role: Role) -> Hookable {
    row(symbol, Lock, Observes, role)
}

const fn count_of(role: Role) -> usize {
    let mut count = 0;
    let mut index = 0;
    while index < FUNCTIONS.len() {
        if FUNCTIONS[index].role.is(role) {
            count += 1;
        }
        index += 1;
    }
    count
}

/// The first row with this symbol. Without one, the constant does not compile.
const fn position_of(symbol: &str) -> usize {
    let mut index = 0;
    while !are_equal(FUNCTIONS[index].symbol.as_bytes(), symbol.as_bytes()) {
        index += 1;
    }
    index
}

const fn are_equal(one: &[u8], other: &[u8]) -> bool {
    let mut index = 0;
    while index < one.len() && index < other.len() && one[index] == other[index] {
        index += 1;
    }
    index == one.len() && index == other.len()
}

/// Whether the agent looks at a symbol when it goes through a module's relocations. To be quick, it
/// skips all that start with an underscore, but for C++'s operators and Rust's jemalloc.
const fn passes_name_filter(symbol: &str) -> bool {
    matches!(
        symbol.as_bytes(),
        [b'_', b'Z', b'n' | b'd', ..] | [b'_', b'r', b'j', ..]
    ) || symbol.as_bytes()[0] != b'_'
}

// What the agent takes for granted about the rows.
const _: () = {
    assert!(FUNCTIONS.len() <= 256, "a record has one byte for it");

    let mut index = 0;
    while index < FUNCTIONS.len() {
        let Hookable { symbol, role, .. } = FUNCTIONS[index];
        assert!(position_of(symbol) == index, "a symbol has two rows");
        assert!(symbol.len() < SYMBOL_SIZE && passes_name_filter(symbol));
        assert!(role as u64 <= Role::LAST as u64);
        assert!(role.is(Role::WordsFirst) == (index < WORDS_FIRST_END));
        assert!(role.is(Role::SizeFirst) == (index >= WORDS_FIRST_END && index < SIZE_FIRST_END));
        assert!(role.is(Role::Free) == (index >= SIZE_FIRST_END && index < FREE_END));
        index += 1;
    }
};
