//! Tasks that wait for locks, groups of them that grow, and tasks that could not be listed.

use super::growing::{LEAST_TASK_GROWTH, is_above_noise};
use super::slow::MIN_LOCK_WAITERS;
use super::{Finder, Finding, FindingKind, Subject, unknown};
use crate::analysis::locks::{self, Lock};
use crate::analysis::tasks;
use crate::model::CellId;
use crate::text;

const MAX_NAMED_LOCKS: usize = 3;

impl Finder<'_> {
    pub(super) fn find_among_tasks(&mut self) {
        let mut findings = self.locks_of_tasks().unwrap_or_default();
        findings.extend(self.growing_tasks());

        let listings = self.profile.tasks.by_process.values();
        let mut shortfalls = Vec::from_iter(listings.flat_map(|it| it.shortfalls.iter().cloned()));
        shortfalls.sort();
        shortfalls.dedup();
        findings.extend(
            shortfalls
                .into_iter()
                .map(|text| Finding::new(FindingKind::Unknown, text)),
        );
        self.findings.append(&mut findings);
    }

    /// Whether a cell has the time of tasks, and not of a thread.
    pub(super) fn is_of_tasks(&self, cell: CellId) -> bool {
        let row = self.profile.cells[cell].thread;
        self.profile.tasks.runtime_of_row(row).is_some()
    }

    fn locks_of_tasks(&self) -> Option<Vec<Finding>> {
        let profile = self.profile;
        let mut cells = self.case.cells.to_vec();
        cells.retain(|&cell| self.is_of_tasks(cell));
        let runtime = profile
            .tasks
            .runtime_of_row(profile.cells[*cells.first()?].thread)?;

        let mut locks = locks::locks(profile, &cells);
        locks.retain(|lock| lock.mean_waiters >= MIN_LOCK_WAITERS && !lock.waiters.is_empty());
        let first = locks.first()?;

        let describe = |lock: &Lock| {
            let (waiters, noun) = (lock.mean_waiters, runtime.noun());
            let place = self.describe_place(lock.waiters[0].0);
            format!(
                "{waiters:.1} {noun}s wait for {} in {place}",
                self.lock_name(lock)
            )
        };
        let text = text::some_of(locks.iter().map(describe).collect(), MAX_NAMED_LOCKS);
        let mut finding = Finding::new(FindingKind::Lock, text).about(Subject::Lock(first.object));
        finding.stack = Some(first.waiters[0].0);

        let holders = unknown::holders_of_tasks(runtime, locks.len() > 1);
        Some(vec![finding, Finding::new(FindingKind::Unknown, holders)])
    }

    fn growing_tasks(&self) -> Option<Finding> {
        let rows = tasks::rows(self.profile);
        let rising = rows
            .iter()
            .filter_map(|row| Some((row, row.rise.as_ref()?)));
        let rising = rising.filter(|(_, rise)| is_above_noise(rise, LEAST_TASK_GROWTH));
        let (row, _) = rising.max_by_key(|(_, rise)| rise.amount)?;

        let group = &row.group;
        let (noun, count) = (group.runtime.noun(), text::thousands(group.count.into()));
        let place = self.describe_place(group.stack);
        let activity = row.activity(self.profile);
        let mut text = format!(
            "{noun}s {}, {count} now, in {place}, {activity}",
            row.growth()
        );
        if let Some(creator) = group.creator {
            text += &format!("; created by {}", self.describe_place(creator));
        }

        let mut finding = Finding::new(FindingKind::Growing, text);
        finding.stack = Some(group.stack);
        Some(finding)
    }
}
