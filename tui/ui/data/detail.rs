//! What the user has drilled into: the stacks of a thread, a lock or an allocation site, or a
//! function's source.

use super::Subject;
use super::summary::Summary;
use rstack_tools::analysis::annotate::{Annotation, FunctionCosts};
use rstack_tools::analysis::sums;
use rstack_tools::model::StackId;
use rstack_tools::model::record::State;
use rstack_tools::module::Catalog;
use rustc_hash::FxHashMap;
use std::hash::{Hash, Hasher};

/// How many of the heaviest stacks are listed, and how many lines of source are shown around those
/// with a cost.
const STACKS: usize = 2000;
const MARGIN: u64 = 40;

pub struct StackRow {
    /// The same for stacks of the same calls.
    pub id: u64,
    pub stack: StackId,
    pub what: String,
    pub amount: String,
    pub share: f64,
}

#[derive(Default)]
pub struct Detail {
    pub title: String,
    pub stacks: Vec<StackRow>,
    pub annotation: Option<Annotation>,
}

impl Detail {
    pub fn new(summary: &Summary, subject: Subject, catalog: &Catalog) -> Detail {
        let profile = &*summary.profile;
        let (title, stacks) = match subject {
            Subject::Function(function) => {
                let costs = FunctionCosts::new(profile, &summary.cells, summary.metric, function);
                let annotation = Some(costs.annotate(profile, MARGIN, catalog));
                return Detail {
                    title: summary.names.of(function).into(),
                    stacks: Vec::new(),
                    annotation,
                };
            }
            Subject::Thread(id) => {
                let (thread, cells) = (
                    &profile.threads[id],
                    summary
                        .cells
                        .iter()
                        .map(|&index| (index, profile.cells[index])),
                );
                let own = cells.filter(|(_, cell)| cell.thread == id);
                let values = own.map(|(index, cell)| {
                    (
                        cell.stack,
                        Some(cell.state),
                        profile.value(summary.metric, index),
                    )
                });
                (
                    format!("LWP {} \"{}\"", thread.tid, thread.name),
                    merged(summary, values, "", |value| summary.amount(value)),
                )
            }
            Subject::Lock(object) => {
                let lock = summary.locks.iter().find(|lock| lock.object == object);
                let roles = lock.into_iter().flat_map(|lock| {
                    [
                        ("holding it", &lock.holders),
                        ("waiting for it", &lock.waiters),
                    ]
                });
                let rows = roles.flat_map(|(role, stacks)| {
                    let values = stacks.iter().map(|&(stack, value)| (stack, None, value));
                    merged(summary, values, role, |value| {
                        rstack_tools::text::time(value as f64)
                    })
                });
                (profile.waits.objects[object].title(), rows.collect())
            }
            Subject::Site(stack) => {
                let cells = summary
                    .cells
                    .iter()
                    .filter(|&&cell| profile.cells[cell].stack == stack);
                let amount =
                    summary.amount(cells.map(|&cell| profile.value(summary.metric, cell)).sum());
                (
                    "the allocation site".into(),
                    vec![StackRow {
                        id: 0,
                        stack,
                        what: "allocating".into(),
                        amount,
                        share: 100.0,
                    }],
                )
            }
        };
        Detail {
            title,
            stacks,
            annotation: None,
        }
    }
}

/// Stacks that differ only in the instruction or line of their innermost call are one. The heaviest
/// stands for them.
fn merged(
    summary: &Summary,
    values: impl Iterator<Item = (StackId, Option<State>, u64)>,
    role: &str,
    amount: impl Fn(u64) -> String,
) -> Vec<StackRow> {
    let profile = &*summary.profile;
    let mut values: Vec<_> = values.filter(|&(.., value)| value > 0).collect();
    values.sort_unstable_by_key(|&(stack, _, value)| (std::cmp::Reverse(value), stack));
    let (whole, mut heaviest) = (
        values.iter().map(|&(.., value)| value).sum(),
        FxHashMap::default(),
    );
    let keyed = values.into_iter().map(|(stack, state, value)| {
        let mut hasher = rustc_hash::FxHasher::default();
        let innermost = &profile.code.stacks[stack];
        (role, state, innermost.caller).hash(&mut hasher);
        profile.code.locations[innermost.location]
            .lines
            .iter()
            .for_each(|line| line.function.hash(&mut hasher));
        heaviest.entry(hasher.finish()).or_insert((stack, state));
        (hasher.finish(), value)
    });
    let ranked = sums::ranked(keyed);
    let row = |(id, value): (u64, u64)| {
        let (stack, state) = heaviest[&id];
        let what = state.map_or(role.into(), |state| profile.waits.describe(state));
        StackRow {
            id,
            stack,
            what,
            amount: amount(value),
            share: rstack_tools::text::percent(value, whole),
        }
    };
    ranked.into_iter().take(STACKS).map(row).collect()
}
