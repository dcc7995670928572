//! What the user has drilled into: the stacks of a thread, a lock or an allocation site, or a
//! function's source.

use super::Subject;
use super::summary::Summary;
use rstack_tools::analysis::annotate::{Annotation, FunctionCosts};
use rstack_tools::analysis::sums;
use rstack_tools::model::record::State;
use rstack_tools::model::{FunctionId, ObjectId, StackId, ThreadId};
use rstack_tools::module::Catalog;
use rstack_tools::profile::Profile;
use rstack_tools::text;
use rustc_hash::{FxHashMap, FxHasher};
use std::cmp::Reverse;
use std::hash::{Hash, Hasher};

/// Only so many of the heaviest stacks are listed.
const MAX_STACKS: usize = 2000;
/// How many lines of source are shown around those with a cost.
const CONTEXT_LINES: u64 = 40;

/// One entry in a list of stacks.
pub struct StackRow {
    /// This is the same for stacks of the same calls, also from one summary to the next.
    pub id: u64,
    pub stack: StackId,
    /// What the thread was doing there.
    pub what: String,
    pub amount: String,
    /// In percent.
    pub share: f64,
}

/// The figures for one [`Subject`]. A function has an annotation, and the others have stacks.
#[derive(Default)]
pub struct Detail {
    pub title: String,
    pub stacks: Vec<StackRow>,
    pub annotation: Option<Annotation>,
}

impl Detail {
    pub fn new(summary: &Summary, subject: Subject, catalog: &Catalog) -> Detail {
        match subject {
            Subject::Function(function) => Detail::of_function(summary, function, catalog),
            Subject::Thread(thread) => Detail::of_thread(summary, thread),
            Subject::Lock(object) => Detail::of_lock(summary, object),
            Subject::Site(stack) => Detail::of_site(summary, stack),
            Subject::Stack(stack) => Detail::of_stack(stack, "the finding"),
            Subject::Hit(stack) => Detail::of_stack(stack, "the call or the write"),
        }
    }

    fn of_function(summary: &Summary, function: FunctionId, catalog: &Catalog) -> Detail {
        let profile = &*summary.profile;
        let mut costs = FunctionCosts::new(profile, &summary.cells, summary.metric, function);
        // A task that waits is on no thread, so no sample has it.
        for row in &summary.tasks {
            costs.include_lines_of(profile, row.group.stack);
        }

        Detail {
            title: summary.names.of(function).into(),
            stacks: Vec::new(),
            annotation: Some(costs.annotate(profile, CONTEXT_LINES, catalog)),
        }
    }

    fn of_thread(summary: &Summary, thread: ThreadId) -> Detail {
        let profile = &*summary.profile;
        let mut costs = Vec::new();
        for &id in &summary.cells {
            let cell = profile.cells[id];
            if cell.thread == thread {
                costs.push(StackCost {
                    stack: cell.stack,
                    state: Some(cell.state),
                    value: profile.value(summary.metric, id),
                });
            }
        }

        let thread = &profile.threads[thread];
        Detail {
            title: thread.title(),
            stacks: merged_rows(profile, costs, "", |value| summary.amount(value)),
            annotation: None,
        }
    }

    fn of_lock(summary: &Summary, object: ObjectId) -> Detail {
        let profile = &*summary.profile;
        let mut stacks = Vec::new();
        if let Some(lock) = summary.locks.iter().find(|lock| lock.object == object) {
            let is_likely = |&(stack, _): &_| profile.code.is_of_likely_holder(stack);
            let holding = if lock.holders.iter().any(is_likely) {
                "likely holding it"
            } else {
                "holding it"
            };
            stacks.extend(lock_rows(profile, &lock.holders, holding));
            stacks.extend(lock_rows(profile, &lock.waiters, "waiting for it"));
        }

        Detail {
            title: profile.waits.objects[object].title(),
            stacks,
            annotation: None,
        }
    }

    fn of_stack(stack: StackId, title: &str) -> Detail {
        let row = StackRow {
            id: 0,
            stack,
            what: String::new(),
            amount: String::new(),
            share: 100.0,
        };
        Detail {
            title: title.into(),
            stacks: vec![row],
            annotation: None,
        }
    }

    fn of_site(summary: &Summary, stack: StackId) -> Detail {
        let profile = &*summary.profile;
        let cells = summary.cells.iter();
        let total = cells
            .filter(|&&cell| profile.cells[cell].stack == stack)
            .map(|&cell| profile.value(summary.metric, cell))
            .sum();

        let row = StackRow {
            id: 0,
            stack,
            what: "allocating".into(),
            amount: summary.amount(total),
            share: 100.0,
        };
        Detail {
            title: "the allocation site".into(),
            stacks: vec![row],
            annotation: None,
        }
    }
}

/// What was spent in one stack.
struct StackCost {
    stack: StackId,
    /// The stacks of a lock have no state. Their role says what the thread was doing.
    state: Option<State>,
    value: u64,
}

/// The rows for the holders or for the waiters of a lock.
fn lock_rows(profile: &Profile, times: &[(StackId, u64)], role: &str) -> Vec<StackRow> {
    let cost = |&(stack, value): &(StackId, u64)| StackCost {
        stack,
        state: None,
        value,
    };
    let costs = times.iter().map(cost).collect();
    merged_rows(profile, costs, role, |value| text::time(value as f64))
}

/// The heaviest rows, in order. Stacks that differ only in the instruction or the line of their
/// innermost call share a row, which shows the heaviest of them.
fn merged_rows(
    profile: &Profile,
    mut costs: Vec<StackCost>,
    role: &str,
    format_amount: impl Fn(u64) -> String,
) -> Vec<StackRow> {
    costs.retain(|cost| cost.value > 0);
    costs.sort_unstable_by_key(|cost| (Reverse(cost.value), cost.stack));
    let total = costs.iter().map(|cost| cost.value).sum();

    let mut heaviest = FxHashMap::default();
    let mut values = Vec::new();
    for cost in &costs {
        let id = row_id(profile, cost, role);
        heaviest.entry(id).or_insert(cost);
        values.push((id, cost.value));
    }

    let mut rows = Vec::new();
    for (id, value) in sums::ranked(values).into_iter().take(MAX_STACKS) {
        let shown = heaviest[&id];
        let what = match shown.state {
            Some(state) => profile.waits.describe(state),
            None => role.into(),
        };
        rows.push(StackRow {
            id,
            stack: shown.stack,
            what,
            amount: format_amount(value),
            share: text::percent(value, total),
        });
    }
    rows
}

/// A hash of all that sets a row apart. Of the innermost frame, that is only its functions.
fn row_id(profile: &Profile, cost: &StackCost, role: &str) -> u64 {
    let innermost = &profile.code.stacks[cost.stack];

    let mut hasher = FxHasher::default();
    (role, cost.state, innermost.caller()).hash(&mut hasher);
    for line in profile.code.locations[innermost.location].lines.iter() {
        line.function.hash(&mut hasher);
    }
    hasher.finish()
}
