//! What the followed processes hold and are called, as it is read twice a second: their memory,
//! their [`super::descriptors`] and their titles.

use super::descriptors::DescriptorCensus;
use super::emitter::Emitter;
use crate::budget::{Budget, CpuTimer};
use crate::model::record::{Children, Record};
use crate::model::{MICROSECOND, Nanos};
use crate::sys::{Tid, clock};
use crate::target::{ChildFinder, Process};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// A census may take one part in so many of a CPU, and so may the search for children.
const CENSUS_SHARE: u64 = 100;
const SEARCH_SHARE: u64 = 1000;

#[derive(Default)]
pub struct Census {
    pub descriptors: DescriptorCensus,
    titles: FxHashMap<Tid, String>,
    /// `None` if the children are followed.
    unfollowed: Option<UnfollowedChildren>,
    budget: Budget,
}

impl Census {
    pub fn new(follows_children: bool) -> Census {
        Census {
            unfollowed: (!follows_children).then(UnfollowedChildren::default),
            ..Census::default()
        }
    }

    pub fn take(&mut self, emitter: &mut Emitter) {
        if let Some(unfollowed) = &mut self.unfollowed {
            unfollowed.read(emitter);
        }
        if !self.budget.allows(clock::now()) {
            return;
        }

        let timer = CpuTimer::start();
        let processes = emitter.followed_processes();
        if let Some(bytes) = resident_bytes(&processes) {
            emitter.push(Record::Resident(bytes));
        }
        self.descriptors.take(&processes, emitter);
        self.read_titles(&processes, emitter);
        self.budget.charge(timer, CENSUS_SHARE);
    }

    fn read_titles(&mut self, processes: &[Arc<Process>], emitter: &mut Emitter) {
        let earlier = std::mem::take(&mut self.titles);
        for process in processes {
            let pid = process.pid();
            let Some(title) = process.title() else {
                continue;
            };

            if earlier.get(&pid) != Some(&title) {
                let title = title.clone();
                emitter.push(Record::Title { pid, title });
            }
            self.titles.insert(pid, title);
        }
    }
}

/// The pages of files and of shared memory are mostly the same in all the processes of a service.
/// So they count once, with the most that any process has.
fn resident_bytes(processes: &[Arc<Process>]) -> Option<u64> {
    let mut private = 0;
    let mut shareable = None;
    for resident in processes.iter().filter_map(|process| process.resident()) {
        private += resident.all.saturating_sub(resident.shareable);
        shareable = shareable.max(Some(resident.shareable));
    }
    Some(private + shareable?)
}

/// Measures how busy the descendants of the root are, so that the user can be told to follow them.
#[derive(Default)]
struct UnfollowedChildren {
    pids: Vec<Tid>,
    /// When their CPU time was last read, and its sum then.
    last_reading: Option<(Nanos, Nanos)>,
    totals: Children,
    budget: Budget,
}

impl UnfollowedChildren {
    fn read(&mut self, emitter: &mut Emitter) {
        let root = &emitter.root;
        let now = clock::now();
        let Some(stat) = root.stat(root.pid()) else {
            return;
        };
        if self.budget.allows(now) {
            let timer = CpuTimer::start();
            self.pids = ChildFinder::all_below(&[root.pid()]);
            self.budget.charge(timer, SEARCH_SHARE);
        }

        // The time of a child that has been collected is in its parent's `stat`.
        let mut used = stat.children_ns;
        self.pids.retain(|&pid| {
            let time = clock::of_process(pid);
            used += time.unwrap_or_default().as_nanos() as Nanos;
            time.is_some()
        });

        let totals = &mut self.totals;
        totals.count = totals.count.max(self.pids.len() as u32);
        if let Some((then, used_then)) = self.last_reading.replace((now, used)) {
            totals.cpu += used.saturating_sub(used_then) / MICROSECOND;
            totals.watched += (now - then) / MICROSECOND;
        }
        if totals.count > 0 || totals.cpu > 0 {
            emitter.push(Record::Children(*totals));
        }
    }
}
