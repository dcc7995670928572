//! What Rust's locks tell through their code: their type, and in a stripped program their kind.

use super::futex::Futex;
use crate::arch::machine::{Step, Update};
use crate::inspect::flow::{self, Reached};
use crate::symbol::{Die, Symbolizer};
use crate::unwind::Frame;
use gimli::Operation;
use regex::Regex;
use std::sync::LazyLock;

/// The futex of std's `Mutex` while it has waiters.
const CONTENDED: u32 = 2;
/// The wait is in `syscall`, which `lock_contended` calls directly or through `futex_wait`.
const FRAMES_OF_WAIT: usize = 3;
/// How many instructions of each of those are followed.
const MAX_STEPS: usize = 128;

/// Parts of the paths of the sources that have the locks which users see. A program that has only
/// line tables does not give their methods whole names.
const LIBRARIES: [&str; 2] = ["library/std/src/sync/", "/lock_api"];
const LOCKS: [(&str, &str); 2] = [("/mutex.rs", "Mutex"), ("/rwlock.rs", "RwLock")];
const MAX_TYPE_LENGTH: usize = 120;

/// Whether the kernel sees what it would of std's `Mutex`. A condition variable that has been
/// notified twice looks the same.
pub fn waits_as_mutex(futex: &Futex) -> bool {
    futex.operation == libc::FUTEX_WAIT_BITSET && futex.value == CONTENDED && !futex.is_shared
}

/// Whether the function that waits goes on to mark a lock as contended, as std's `Mutex` does.
pub fn is_in_mutex(frames: &[Frame]) -> bool {
    let mut updates = frames.iter().take(FRAMES_OF_WAIT).map(atomic_updates);
    let nearest = updates.find(|updates| !updates.is_empty());
    nearest.is_some_and(|updates| updates.contains(&Update::Swap(Some(CONTENDED.into()))))
}

/// Those that a frame's own function can make before it returns.
fn atomic_updates(frame: &Frame) -> Vec<Update> {
    let update = |reached: Reached| match reached.step {
        Step::Atomic { update, .. } => Some(update),
        _ => None,
    };
    flow::reachable(frame, MAX_STEPS)
        .into_iter()
        .filter_map(update)
        .collect()
}

/// `Mutex<Ledger>`, if the frame is within a method of that lock.
pub fn lock_type(frame: &Frame, symbols: &mut Symbolizer) -> Option<String> {
    let module = &frame.placed.as_ref()?.module;
    let address = frame.svma()?;
    let calls = &symbols.at(module, address).calls;

    let (index, lock) = calls.iter().enumerate().find_map(|(index, call)| {
        let path = &call.at.file.as_ref()?.path;
        let (_, lock) = LOCKS.iter().find(|(file, _)| path.ends_with(file))?;
        let is_of_library = LIBRARIES.iter().any(|library| path.contains(library));
        is_of_library.then_some((index, lock))
    })?;
    let entries = symbols.function_entry(module, address)?.calls_at(address);
    let method = entries.get(index)?;

    // An optimiser keeps one copy of the methods that it does not inline, for all types alike.
    if index + 1 == entries.len() && !is_unoptimised(method) {
        return None;
    }
    let content = last_type_argument(&method.name()?)?;
    Some(format!("{lock}<{content}>"))
}

/// Only then does an argument have one slot in the frame throughout its function.
fn is_unoptimised(function: &Die) -> bool {
    let has_slot = |die: &Die| {
        let location = die.location_operations().next();
        die.tag() == gimli::DW_TAG_formal_parameter
            && matches!(location, Some(Operation::FrameOffset { .. }))
    };
    function.children().iter().any(has_slot)
}

/// `Ledger` for `lock<parking_lot::RawMutex, bank::Ledger>`.
fn last_type_argument(method: &str) -> Option<String> {
    static NOISE: LazyLock<Regex> = LazyLock::new(|| {
        let defaults = ", alloc::alloc::Global|, std::[a-z_:]+RandomState";
        let raw_lock = "^[a-z_:]+Raw(Fair)?(Mutex|RwLock), ";
        Regex::new(&format!("{defaults}|{raw_lock}|[A-Za-z0-9_]+::")).expect("it is valid")
    });

    let arguments = method.split_once('<')?.1.strip_suffix('>')?;
    let short = NOISE.replace_all(arguments, "");
    if short.len() <= MAX_TYPE_LENGTH {
        return Some(short.into_owned());
    }
    let (outermost, _) = short.split_once('<')?;
    Some(format!("{outermost}<…>"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_written_as_its_user_would() {
        for (method, expected) in [
            ("lock<bank::Ledger>", Some("Ledger")),
            (
                "read<parking_lot::raw_rwlock::RawRwLock, (u8, u64)>",
                Some("(u8, u64)"),
            ),
            (
                "lock<std::collections::hash::map::HashMap<u64, alloc::vec::Vec<u8, \
                 alloc::alloc::Global>, std::hash::random::RandomState>>",
                Some("HashMap<u64, Vec<u8>>"),
            ),
            ("lock", None),
        ] {
            assert_eq!(last_type_argument(method).as_deref(), expected);
        }
    }
}
