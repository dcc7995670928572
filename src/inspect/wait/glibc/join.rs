//! `pthread_join`, which waits on a field of the other thread's `struct pthread`.

use crate::inspect::wait::Kind;
use crate::inspect::wait::futex::{Futex, Meaning, Owner};
use crate::target::pthread;

/// The offsets of fields in `struct pthread`.
struct Layout {
    /// The field that the kernel clears when the thread ends.
    futex: u64,
    tid: u64,
}

/// Up to 2.42 the futex is the thread's id.
const WAITS_ON_TID: Layout = Layout {
    futex: pthread::GLIBC_TID,
    tid: pthread::GLIBC_TID,
};
/// From 2.43 on it is `joinstate`. That is a small number, which in a pid namespace is also the id
/// of some thread.
const WAITS_ON_STATE: Layout = Layout {
    futex: pthread::GLIBC_JOIN_STATE,
    tid: pthread::GLIBC_TID,
};

const ALIGNMENT: u64 = if cfg!(target_arch = "x86_64") { 64 } else { 16 };

pub fn interpret(futex: &Futex) -> Option<Meaning> {
    let layouts = [WAITS_ON_TID, WAITS_ON_STATE];
    let layout = layouts.iter().find(|layout| layout.fits(futex))?;

    let tid_address = futex.within(layout.futex).field(layout.tid);
    Some(Meaning::unknown(Kind::Join).with_owner(Owner::At(tid_address)))
}

impl Layout {
    fn fits(&self, futex: &Futex) -> bool {
        let thread = futex.within(self.futex);
        let word = |address: u64| thread.long(address.wrapping_sub(thread.start));
        futex.is_shared
            && thread.start.is_multiple_of(ALIGNMENT)
            && pthread::is_glibc_block(thread.start, word)
    }
}
