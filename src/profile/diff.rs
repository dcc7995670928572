//! Two profiles side by side. Functions are matched by name, and values are per second of each run.

use super::flat::Flat;
use super::names::Names;
use super::tree::{ROOT, Tree};
use super::{Id, Profile};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// One of the two runs.
pub struct Side<'a> {
    pub profile: &'a Profile,
    pub tree: &'a Tree,
}

impl Side<'_> {
    pub fn per_second(&self, value: u64) -> f64 {
        if value == 0 {
            0.0
        } else {
            value as f64 / self.profile.seconds().max(1e-6)
        }
    }

    /// What a function or a thread is called in both runs. Ids, lines and paths change from build
    /// to build.
    fn key(&self, label: Id) -> &str {
        let functions = &self.profile.functions;
        functions.get(label as usize).map_or_else(
            || &self.profile.threads[label as usize - functions.len()].name,
            |function| &function.name,
        )
    }
}

#[derive(Default)]
pub struct Change {
    pub name: String,
    /// What it is in the later run, if it is there.
    pub label: Option<Id>,
    /// In the base, and now.
    pub own: [f64; 2],
    pub total: [f64; 2],
}

/// The function whose own value grew most comes first.
pub fn changes(base: &Side, now: &Side, whole_names: bool) -> Vec<Change> {
    let mut changes: BTreeMap<&str, Change> = BTreeMap::new();
    for (index, side) in [base, now].into_iter().enumerate() {
        let names = Names::new(side.profile, whole_names);
        for row in Flat::new(side.tree).rows {
            let change = changes.entry(side.key(row.label)).or_default();
            let is_merged =
                change.total[index] > 0.0 || row.label as usize >= side.profile.functions.len();
            change.name = if is_merged {
                crate::text::printable(side.key(row.label)).into()
            } else {
                names.of(row.label).into()
            };
            change.label = change.label.or((index == 1).then_some(row.label));
            change.own[index] += side.per_second(row.own);
            change.total[index] += side.per_second(row.total);
        }
    }
    let mut changes: Vec<Change> = changes.into_values().collect();
    let growth = |values: [f64; 2]| values[1] - values[0];
    changes.sort_by(|a, b| {
        growth(b.own)
            .total_cmp(&growth(a.own))
            .then(growth(b.total).total_cmp(&growth(a.total)))
    });
    changes
}

/// For each node of `now`'s tree, the total per second that the same path of names has in the base,
/// and now.
pub fn by_path(base: &Side, now: &Side) -> Vec<[f64; 2]> {
    let mut paths: FxHashMap<(usize, &str), usize> = FxHashMap::default();
    let mut totals = vec![[base, now].map(|side| side.per_second(side.tree.total(ROOT)[0]))];
    let mut path_of = Vec::new();
    for (index, side) in [base, now].into_iter().enumerate() {
        path_of = vec![ROOT];
        for (id, node) in side.tree.nodes.iter().enumerate().skip(1) {
            let path = *paths
                .entry((path_of[node.parent], side.key(node.label)))
                .or_insert_with(|| {
                    totals.push([0.0; 2]);
                    totals.len() - 1
                });
            totals[path][index] += side.per_second(side.tree.total(id)[0]);
            path_of.push(path);
        }
    }
    path_of.into_iter().map(|path| totals[path]).collect()
}
