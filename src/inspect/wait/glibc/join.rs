//! `pthread_join`, which waits on a field of the other thread's `struct pthread`.

use crate::inspect::wait::Kind;
use crate::inspect::wait::futex::{Futex, Meaning, Owner};

/// The offsets of fields in `struct pthread`.
struct Layout {
    /// The field that the kernel clears when the thread ends.
    futex: u64,
    tid: u64,
}

/// Up to 2.42 the futex is the thread's id.
const WAITS_ON_TID: Layout = Layout {
    futex: 0x2d0,
    tid: 0x2d0,
};
/// From 2.43 on it is `joinstate`. That is a small number, which in a pid namespace is also the id
/// of some thread.
const WAITS_ON_STATE: Layout = Layout {
    futex: 0x628,
    tid: 0x2d0,
};

/// The fields `tcb` and `self`, with which the structure begins. Both point to the structure.
const SELF_POINTERS: [u64; 2] = [0, 16];
const ALIGNMENT: u64 = 64;

pub fn interpret(futex: &Futex) -> Option<Meaning> {
    let layouts = [WAITS_ON_TID, WAITS_ON_STATE];
    let layout = layouts.iter().find(|layout| layout.fits(futex))?;

    let tid_address = futex.within(layout.futex).field(layout.tid);
    Some(Meaning::unknown(Kind::Join).with_owner(Owner::At(tid_address)))
}

impl Layout {
    fn fits(&self, futex: &Futex) -> bool {
        let thread = futex.within(self.futex);
        let points_to_thread = |&offset: &u64| thread.long(offset) == Some(thread.start);
        futex.is_shared
            && thread.start.is_multiple_of(ALIGNMENT)
            && SELF_POINTERS.iter().all(points_to_thread)
    }
}
