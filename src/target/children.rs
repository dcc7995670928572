//! Finding in `/proc` the processes that descend from those that we follow.
//!
//! The kernel hands out ids in rising order, so only those since the last search need to be tried.

use super::{Process, Status};
use crate::sys::Tid;
use log::{debug, trace};
use std::fs;

/// With more new ids than this, listing all processes is cheaper than trying each.
const MAX_TRIED: Tid = 512;

#[derive(Default)]
pub struct ChildFinder {
    /// The newest id at the last search.
    searched_to: Option<Tid>,
    /// An id is handed out a moment before `/proc` shows it, so those not found get a second try.
    not_found: Vec<Tid>,
}

/// A new process, which may be anybody's child.
struct Candidate {
    pid: Tid,
    parent: Tid,
}

impl ChildFinder {
    /// All the descendants of these processes, parents first.
    pub fn all_below(ancestors: &[Tid]) -> Vec<Tid> {
        ChildFinder::default().new_pids(None, |pid| ancestors.contains(&pid))
    }

    /// The processes born since the last call whose parent `is_followed`, or is among them. At
    /// first, all such. Parents come before their children.
    pub fn find_new(
        &mut self,
        newest_id: Option<Tid>,
        is_followed: impl Fn(Tid) -> bool,
    ) -> Vec<Process> {
        let mut children = Vec::new();
        for pid in self.new_pids(newest_id, is_followed) {
            match Process::open(pid) {
                Ok(child) => children.push(child),
                Err(error) => debug!("child {pid} is not followed: {error}"),
            }
        }
        children
    }

    fn new_pids(&mut self, newest_id: Option<Tid>, is_followed: impl Fn(Tid) -> bool) -> Vec<Tid> {
        let ids = self.ids_to_try(newest_id);
        let candidates = self.candidates_among(&ids, &is_followed);

        // We ourselves may descend from the target, as from a shell.
        let mut pids = descendants(candidates, &is_followed);
        pids.retain(|&pid| pid != std::process::id() as Tid);
        pids
    }

    fn ids_to_try(&mut self, newest_id: Option<Tid>) -> Vec<Tid> {
        let searched_to = std::mem::replace(&mut self.searched_to, newest_id);
        match searched_to.zip(newest_id) {
            // The difference is negative when the ids have wrapped around.
            Some((from, to)) if (0..MAX_TRIED).contains(&(to - from)) => (from + 1..=to).collect(),
            _ => all_pids(),
        }
    }

    /// The processes that we do not follow, among `ids` and those that the last search did not
    /// find.
    fn candidates_among(
        &mut self,
        ids: &[Tid],
        is_followed: impl Fn(Tid) -> bool,
    ) -> Vec<Candidate> {
        let retried = std::mem::take(&mut self.not_found);
        let mut candidates = Vec::new();

        for (index, &id) in retried.iter().chain(ids).enumerate() {
            let Ok(status) = Status::read(&format!("/proc/{id}/status")) else {
                let is_first_try = index >= retried.len();
                if is_first_try {
                    self.not_found.push(id);
                }
                continue;
            };

            let is_process = status.number("Tgid") == Some(id);
            if is_process
                && !is_followed(id)
                && let Some(parent) = status.number("PPid")
            {
                candidates.push(Candidate { pid: id, parent });
            }
        }
        candidates
    }
}

/// The candidates that descend from a followed process, parents first.
fn descendants(mut candidates: Vec<Candidate>, is_followed: impl Fn(Tid) -> bool) -> Vec<Tid> {
    let mut found = Vec::new();
    loop {
        let descends = |one: &Candidate| is_followed(one.parent) || found.contains(&one.parent);
        let Some(index) = candidates.iter().position(descends) else {
            return found;
        };
        found.push(candidates.remove(index).pid);
    }
}

fn all_pids() -> Vec<Tid> {
    match fs::read_dir("/proc") {
        Ok(entries) => entries
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .collect(),
        Err(error) => {
            trace!("cannot search /proc for children: {error}");
            Vec::new()
        }
    }
}
