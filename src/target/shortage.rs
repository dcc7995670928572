//! Noticing that we have run out of descriptors. A file of `/proc` that cannot be opened for that
//! reason looks like that of a thread that has exited, so whoever concludes an exit checks here
//! first.

use crate::sys;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

static FAILED_OPENS: AtomicU64 = AtomicU64::new(0);

/// Every failure to open a file of `/proc` is to be passed to this.
pub(super) fn note(error: &io::Error) {
    if sys::is_out_of_descriptors(error) {
        FAILED_OPENS.fetch_add(1, Ordering::Relaxed);
    }
}

/// Tells whether an open has failed for lack of descriptors since this value was created.
#[derive(Clone, Copy)]
pub struct DescriptorShortage(u64);

impl DescriptorShortage {
    pub fn watch() -> DescriptorShortage {
        DescriptorShortage(FAILED_OPENS.load(Ordering::Relaxed))
    }

    pub fn has_occurred(self) -> bool {
        FAILED_OPENS.load(Ordering::Relaxed) != self.0
    }

    pub fn check(self) -> crate::Result<()> {
        if self.has_occurred() {
            Err(crate::Error::OutOfDescriptors)
        } else {
            Ok(())
        }
    }
}
