//! The ids that a core's threads had in their own pid namespace.
//!
//! `gcore` writes the ids that it sees from outside, but locks hold those from inside. glibc and
//! musl keep a thread's own id in the block that its thread pointer leads to.

use super::memory::Memory;
use crate::sys::Tid;
use crate::target::pthread;
use crate::target::source::SavedThread;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// The kernel's `PID_MAX_LIMIT`.
const MAX_TID: Tid = 1 << 22;

/// Each thread's own id by the id in the core. The map is empty if they are the same, or unknown.
pub fn find(memory: &Memory, threads: &BTreeMap<Tid, SavedThread>) -> FxHashMap<Tid, Tid> {
    let candidates: Vec<_> = [pthread::GLIBC_TID, pthread::MUSL_TID]
        .into_iter()
        .filter_map(|offset| ids_at(offset, memory, threads))
        .collect();

    let are_same = |ids: &FxHashMap<Tid, Tid>| ids.iter().all(|(outer, own)| outer == own);
    if candidates.iter().any(are_same) {
        return FxHashMap::default();
    }
    candidates.into_iter().next().unwrap_or_default()
}

/// `None` unless every thread has a plausible id at this offset in its block.
fn ids_at(
    offset: u64,
    memory: &Memory,
    threads: &BTreeMap<Tid, SavedThread>,
) -> Option<FxHashMap<Tid, Tid>> {
    let mut ids = FxHashMap::default();
    for (&tid, thread) in threads {
        let address = memory.control_block(thread)?.checked_add(offset)?;
        let mut bytes = [0; size_of::<Tid>()];
        memory.read(address, &mut bytes);

        let own = Tid::from_le_bytes(bytes);
        if !(1..=MAX_TID).contains(&own) {
            return None;
        }
        ids.insert(tid, own);
    }
    Some(ids)
}
