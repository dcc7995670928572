//! The layouts of glibc's primitives, as tables. A mutex is longer on aarch64 than on x86-64, but
//! the fields that we read are in the same places.
//!
//! A version number does not tell the layout: RHEL's 2.34 has the algorithm of 2.41's condition
//! variable, in the fields of 2.25's. So an object is checked against each layout, by the rules
//! that hold among its fields while a thread waits. An object that fits none is reported as
//! unknown.

mod barrier;
mod condvar;
mod join;
mod mutex;
mod rwlock;

pub use mutex::MUTEX_FUTEX;

use super::Kind;
use super::futex::{Futex, Meaning, Owner};

/// The layouts that a process's objects have been seen to fit.
///
/// An object that is read in the middle of a change, or just after the wait has ended, fits no
/// layout. What others of its process have fitted still tells where it starts.
#[derive(Clone, Copy, Default)]
pub struct Layouts {
    condvar: Option<&'static condvar::Layout>,
    rwlock: Option<&'static rwlock::Layout>,
}

impl Layouts {
    /// A wait inside one of glibc's functions for this kind of primitive. `None` if the object fits
    /// no layout.
    pub fn interpret(&mut self, futex: &Futex, kind: Kind) -> Option<Meaning> {
        match kind {
            Kind::Mutex if mutex::is_refused(futex) => {
                Some(Meaning::unknown(kind).with_owner(Owner::Refused))
            }
            Kind::Mutex => mutex::interpret(futex).or(Some(Meaning::at(kind, futex.address))),
            Kind::Condvar => condvar::interpret(futex, &mut self.condvar),
            Kind::Rwlock => rwlock::interpret(futex, &mut self.rwlock),
            Kind::Barrier => barrier::interpret(futex),
            Kind::Join => join::interpret(futex),
            _ => None,
        }
    }
}

/// A mutex or a join, known by its contents alone. It has to name a thread that the process has.
pub fn recognise(futex: &Futex, is_thread: impl FnMut(u32) -> bool) -> Option<Meaning> {
    let meaning = mutex::in_use(futex).or_else(|| join::interpret(futex))?;
    let Owner::At(address) = meaning.owner else {
        return None;
    };
    let names_thread = futex.word_at(address).is_some_and(is_thread);
    names_thread.then_some(meaning)
}

/// Whether the wait is that of `lll_lock`, the lock that plain mutexes are built on.
pub fn is_low_level_lock(futex: &Futex) -> bool {
    futex.operation == libc::FUTEX_WAIT && futex.value == mutex::CONTENDED
}

/// Whether the futex is a `pthread_once_t` whose initialiser is running.
pub fn is_once(futex: &Futex) -> bool {
    const STATE_MASK: u32 = 3;
    const IN_PROGRESS: u32 = 1;
    futex.value & STATE_MASK == IN_PROGRESS
}

/// The one item, if there is exactly one.
fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let first = items.next()?;
    items.next().is_none().then_some(first)
}
