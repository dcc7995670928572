//! The groups of tasks as every output lists them.

use super::growth::Rise;
use crate::model::record::{State, TaskGroup};
use crate::profile::Profile;
use crate::sys::Tid;
use std::cmp::Reverse;

/// A group as it was at the latest listing.
#[derive(Clone)]
pub struct TaskRow {
    pub pid: Tid,
    pub group: TaskGroup,
    /// `None` unless it grows steadily.
    pub rise: Option<Rise>,
}

/// The largest of the program's own groups comes first, and those of the runtime come last.
pub fn rows(profile: &Profile) -> Vec<TaskRow> {
    let row = |(pid, group): (Tid, &TaskGroup)| TaskRow {
        pid,
        group: group.clone(),
        rise: profile.tasks.counts_of(pid, group).and_then(Rise::of),
    };
    let mut rows = Vec::from_iter(profile.tasks.groups().map(row));
    rows.sort_by_key(|TaskRow { group, .. }| (group.is_system, Reverse(group.count), group.stack));
    rows
}

impl TaskRow {
    /// "waiting on a channel [chan receive]". It is not yet safe to print.
    pub fn activity(&self, profile: &Profile) -> String {
        let phrase = match profile.waits.object_of(self.group.state) {
            Some(object) => object.short_phrase(),
            None if self.group.state == State::RUNNING => "running".into(),
            None => "runnable".into(),
        };
        match &self.group.reason {
            Some(reason) => format!("{phrase} [{reason}]"),
            None => phrase,
        }
    }

    /// "+12.0/s". It is empty unless the group grows.
    pub fn growth(&self) -> String {
        let rate = self.rise.map(Rise::per_second);
        rate.map_or(String::new(), |rate| format!("+{rate:.1}/s"))
    }
}
