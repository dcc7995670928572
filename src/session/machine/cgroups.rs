//! Which cgroup a sample is from.

use crate::budget::Allowance;
use crate::model::{MILLISECOND, Nanos};
use crate::perf::cgroup;
use crate::sys::Tid;
use rustc_hash::FxHashMap;
use std::path::PathBuf;

/// Listing the cgroups may take one part in so many of a CPU, and may save up this much.
const LISTING_SHARE: u64 = 500;
const LISTING_BURST: Nanos = 50 * MILLISECOND;

pub struct Cgroups {
    /// The directory that the run is limited to.
    top: Option<PathBuf>,
    paths: FxHashMap<u64, String>,
    listing: Allowance,
}

impl Cgroups {
    pub fn new(top: Option<PathBuf>) -> Cgroups {
        Cgroups {
            top,
            paths: FxHashMap::default(),
            listing: Allowance::new(LISTING_SHARE, LISTING_BURST),
        }
    }

    /// The path of the cgroup with this id. Where the kernel gives no id, a process that has gone is
    /// taken to have been with its nearest ancestor that lives.
    pub fn path(&mut self, id: Option<u64>, pid: Tid, ancestors: Vec<Tid>) -> Option<String> {
        let Some(id) = id else {
            return std::iter::once(pid)
                .chain(ancestors)
                .find_map(cgroup::path_of);
        };

        if !self.paths.contains_key(&id)
            && let Some(paths) = self
                .listing
                .spend(|| cgroup::paths_by_id(self.top.as_deref()))
        {
            self.paths = paths;
        }
        self.paths
            .get(&id)
            .cloned()
            .or_else(|| cgroup::path_of(pid))
    }
}
