//! The children that have inherited uprobes with their parent's memory. No budget holds for them, since
//! their hits leave no record.

use crate::arch::exits::BREAKPOINT;
use crate::sys::Tid;
use crate::target::{ChildFinder, LoadFile};
use std::time::{Duration, Instant};

const SEARCH_INTERVAL: Duration = Duration::from_millis(50);

pub struct Heirs {
    finder: ChildFinder,
    load: LoadFile,
    next_search: Instant,
}

impl Heirs {
    pub fn new() -> Heirs {
        Heirs {
            finder: ChildFinder::default(),
            load: LoadFile::open(),
            next_search: Instant::now(),
        }
    }

    /// Whether a child that is new since the last search has a breakpoint at one of these addresses.
    pub fn has_new(&mut self, parent: Tid, addresses: impl Iterator<Item = u64> + Clone) -> bool {
        if Instant::now() < self.next_search {
            return false;
        }
        self.next_search = Instant::now() + SEARCH_INTERVAL;

        let newest_id = self.load.read().map(|it| it.newest_id);
        let children = self.finder.find_new(newest_id, |pid| pid == parent);
        children.iter().any(|child| {
            let mut addresses = addresses.clone();
            addresses.any(|it| child.read_array(it) == Some(BREAKPOINT))
        })
    }
}
