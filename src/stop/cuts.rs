//! The system calls that our stops have cut, or may have. The list is kept for the whole program,
//! whoever made the stop.

use super::history;
use crate::arch::syscall::{self, Syscall};
use crate::sys::Tid;
use std::sync::Mutex;

/// Further cuts are not listed until someone takes these.
const MAX_UNREPORTED: usize = 1 << 16;

/// A system call that returned early to the program because of our stop, or may have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub tid: Tid,
    /// The name of the call.
    pub call: &'static str,
}

static UNREPORTED: Mutex<Vec<Cut>> = Mutex::new(Vec::new());

pub(super) fn add(tid: Tid, call: &Syscall) {
    let name = syscall::name(call.number).unwrap_or("unknown");
    log::debug!("a stop may have cut a call of {name} in thread {tid}");

    history::update(tid, |restrictions| restrictions.is_cut = true);

    let mut unreported = crate::lock(&UNREPORTED);
    if unreported.len() < MAX_UNREPORTED {
        unreported.push(Cut { tid, call: name });
    }
}

/// The cuts that have been made since the last call.
pub fn take_new() -> Vec<Cut> {
    std::mem::take(&mut crate::lock(&UNREPORTED))
}

/// Makes these the cuts that [`take_new`] gives next, in place of any others.
pub(super) fn replace_new(cuts: Vec<Cut>) {
    *crate::lock(&UNREPORTED) = cuts;
}

/// Whether a call of this thread has been cut since we started. Such a thread must not be stopped
/// again, except that `inject` borrows it as a last resort while it sleeps in a call that a stop
/// does not harm.
pub fn was_cut(tid: Tid) -> bool {
    history::of(tid).is_cut
}

impl std::fmt::Display for Cut {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Cut { tid, call } = self;
        write!(
            f,
            "a stop cut a call of {call} short in LWP {tid}, or may have; \
             that thread is not stopped again"
        )
    }
}
