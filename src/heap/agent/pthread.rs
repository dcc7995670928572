//! What the hooks read and write in glibc's `pthread_mutex_t` and `pthread_rwlock_t`. A `lock` is an
//! address with its marks, and one that the calling thread holds.
//!
//! A C++ mutex is neither made nor destroyed by a call, so nothing tells when its address goes to
//! another. Each lock therefore gets a *life*: a number in a word of its own that glibc does not use,
//! and that every way of making a lock sets to zero.

use crate::check_tables::LOW_BITS;
use crate::check_tables::mark::RWLOCK;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// The offsets of `__count`, `__kind` and `__list.__next`. Only a robust mutex is in a list.
const MUTEX_COUNT: u64 = 4;
const MUTEX_KIND: u64 = 16;
const MUTEX_SPARE: u64 = 32;
/// The offsets of `__shared` and `__pad2`.
const RWLOCK_SHARED: u64 = 28;
const RWLOCK_SPARE: u64 = 40;

/// Bits of `__kind`.
const ROBUST: u32 = 16;
const PROCESS_SHARED: u32 = 128;
/// It stands above a life. No address starts so.
const LIFE_MARK: u64 = 0xa7d1 << 48;

/// Whether the caller has the lock after this result. It has if the last holder has died.
#[inline(always)]
pub fn is_taken(result: u64) -> bool {
    const EOWNERDEAD: u32 = 130;
    matches!(result as u32, 0 | EOWNERDEAD)
}

#[inline(always)]
fn field(lock: u64, offset: u64) -> u32 {
    // SAFETY: it lies within the lock, which the real function reads too.
    unsafe { (((lock & LOW_BITS) + offset) as *const u32).read_unaligned() }
}

/// Whether it is a recursive mutex that is held more than once.
#[inline(always)]
pub fn is_nested(lock: u64) -> bool {
    lock & RWLOCK == 0 && field(lock, MUTEX_COUNT) > 1
}

/// The lock's life, which it gets from `lives` if it has none. It is 0 for a lock that we do not write
/// to: a robust one, one that other processes may share, and one whose word is not spare after all.
#[inline(always)]
pub fn life_of(lock: u64, lives: &AtomicU64) -> u64 {
    let (is_private, offset) = if lock & RWLOCK == 0 {
        let kind = field(lock, MUTEX_KIND);
        (kind & (ROBUST | PROCESS_SHARED) == 0, MUTEX_SPARE)
    } else {
        (field(lock, RWLOCK_SHARED) == 0, RWLOCK_SPARE)
    };
    if !is_private || !lock.is_multiple_of(8) {
        return 0;
    }

    // SAFETY: the word is aligned, and lies within a lock that stays as long as it is held.
    let word = unsafe { &*(((lock & LOW_BITS) + offset) as *const AtomicU64) };
    if word.load(Relaxed) == 0 {
        let life = lives.fetch_add(1, Relaxed) & LOW_BITS;
        let _ = word.compare_exchange(0, LIFE_MARK | life, Relaxed, Relaxed);
    }

    let found = word.load(Relaxed);
    if found & !LOW_BITS == LIFE_MARK {
        found & LOW_BITS
    } else {
        0
    }
}
