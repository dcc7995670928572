//! The files that we have mapped, and that have been deleted since. Their disk space is not free until
//! we let go of them.

use crate::target::maps;
use rustc_hash::FxHashSet;

pub fn mapped_inodes() -> FxHashSet<u64> {
    let text = std::fs::read("/proc/self/maps")
        .inspect_err(|error| log::debug!("cannot read our own mappings: {error}"))
        .unwrap_or_default();

    let deleted = maps::parse(&text).into_iter().filter(|it| it.deleted);
    deleted.filter_map(|it| Some(it.file?.inode)).collect()
}
