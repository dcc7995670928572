//! The signals that end or suspend rtop. They are blocked, and the main thread takes them when it
//! is ready to act on them.

use rstack_tools::sys::signal::{self, ENDING, Received, SAVING, SUSPENDING};
use std::time::Duration;

/// Takes one such signal, waiting at most `timeout` for it.
pub fn take(timeout: Duration) -> Option<Received> {
    signal::take(&[ENDING.as_slice(), &SUSPENDING].concat(), timeout)
}

/// As [`take`], for an endless run. The signal that asks for an incident goes to `save`.
pub fn take_or_save(timeout: Duration, save: impl FnOnce()) -> Option<Received> {
    let signals = [ENDING.as_slice(), &SUSPENDING, &[SAVING]].concat();
    let received = signal::take(&signals, timeout)?;
    if received.signal == SAVING {
        save();
        return None;
    }
    Some(received)
}

/// Whether a signal asks us to finish. The others that [`take`] gives ask us to suspend ourselves.
pub fn is_ending(received: Received) -> bool {
    ENDING.contains(&received.signal)
}
