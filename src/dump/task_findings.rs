//! The findings among the tasks of a dump.

use super::data::Finding;
use super::tasks::{DumpedTask, Tasks, count_of};
use crate::analysis::findings::{FindingKind, LEAST_TASK_GROWTH, unknown};
use crate::model::wait::Object;
use crate::symbol::ownership::Ownership;
use crate::text;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// At one instant, fewer waiters for locks may be chance.
const LEAST_WAITERS: usize = 2;
const MAX_NAMED_LOCKS: usize = 3;

pub fn of(tasks: &Tasks, ownership: &Ownership) -> Vec<Finding> {
    let mut findings = Vec::from_iter(growing(tasks, ownership));
    findings.extend(locks(tasks, ownership));

    let shortfalls = tasks.shortfalls.iter().cloned();
    findings.extend(shortfalls.map(|text| finding(FindingKind::Unknown, text, None)));
    findings
}

fn finding(kind: FindingKind, text: String, task: Option<usize>) -> Finding {
    Finding {
        kind,
        text,
        tid: None,
        task,
    }
}

fn growing(tasks: &Tasks, ownership: &Ownership) -> Option<Finding> {
    let growing = tasks.groups.iter().filter(|group| group.grows());
    let gains = growing.map(|group| (group, group.members.len() - group.history[0]));
    let (group, gain) = gains.max_by_key(|&(_, gain)| gain)?;

    (gain as u64 > LEAST_TASK_GROWTH).then(|| {
        let (what, gain) = (
            tasks.describe(group, ownership),
            text::thousands(gain as u64),
        );
        let activity = tasks.activity(&group.members);
        let text = format!("{what}, {gain} more than in the first dump, {activity}");
        finding(FindingKind::Growing, text, Some(group.members[0]))
    })
}

fn awaited_lock(task: &DumpedTask) -> Option<&Object> {
    let object = &task.task.wait()?.object;
    (object.kind.is_lock() && !task.task.stack.is_system).then_some(object)
}

/// Whether tasks wait for more than one lock.
pub fn could_be_deadlocked(tasks: &Tasks) -> bool {
    let mut locks = tasks.all.iter().filter_map(awaited_lock);
    let first = locks.next();
    locks.any(|lock| Some(lock) != first)
}

/// No lock of a task records its holder, so all that can be said is who waits where.
fn locks(tasks: &Tasks, ownership: &Ownership) -> Vec<Finding> {
    let mut by_lock: FxHashMap<&Object, Vec<usize>> = FxHashMap::default();
    for (index, task) in tasks.all.iter().enumerate() {
        if let Some(lock) = awaited_lock(task) {
            by_lock.entry(lock).or_default().push(index);
        }
    }
    let mut locks = Vec::from_iter(by_lock);
    locks.sort_by_key(|(_, waiters)| (Reverse(waiters.len()), waiters[0]));
    if locks
        .iter()
        .map(|(_, waiters)| waiters.len())
        .sum::<usize>()
        < LEAST_WAITERS
    {
        return Vec::new();
    }

    let describe = |(lock, waiters): &(&Object, Vec<usize>)| {
        let first = &tasks.all[waiters[0]];
        let who = match waiters.len() {
            1 => format!("{} waits", first.label()),
            count => format!("{} wait", count_of(count, first.task.runtime)),
        };
        let lock = lock.name_or_title();
        format!(
            "{who} for {lock} in {}",
            tasks.place_of(first).stack.place(ownership)
        )
    };
    let text = text::some_of(locks.iter().map(describe).collect(), MAX_NAMED_LOCKS);

    let first = locks[0].1[0];
    let holders = unknown::holders_of_tasks(tasks.all[first].task.runtime, locks.len() > 1);
    vec![
        finding(FindingKind::Lock, text, Some(first)),
        finding(FindingKind::Unknown, holders, None),
    ]
}
