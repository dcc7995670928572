//! The signals that end or suspend rtop. They are blocked, and the main thread takes them when it
//! is ready to act on them.

use rstack_tools::sys::signal::{self, ENDING, Received, SUSPENDING};
use std::time::Duration;

/// Takes one such signal, waiting at most `timeout` for it.
pub fn take(timeout: Duration) -> Option<Received> {
    signal::take(&[ENDING.as_slice(), &SUSPENDING].concat(), timeout)
}

/// Whether a signal asks us to finish. The others that [`take`] gives ask us to suspend ourselves.
pub fn is_ending(received: Received) -> bool {
    ENDING.contains(&received.signal)
}
