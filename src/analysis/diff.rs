//! Two profiles side by side. Functions are matched by name, and values are per second of each run.

use super::flat::Flat;
use super::names::{Label, NameStyle, Names};
use super::tree::{ROOT, Tree};
use crate::profile::Profile;
use crate::text::printable;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// One of the two runs. The first metric of its tree is compared.
pub struct Side<'a> {
    pub profile: &'a Profile,
    pub tree: &'a Tree,
}

impl Side<'_> {
    fn per_second(&self, value: u64) -> f64 {
        value as f64 / self.profile.seconds().max(1e-6)
    }

    fn node_per_second(&self, node: usize) -> f64 {
        self.per_second(self.tree.total(node)[0])
    }

    /// What a function or a thread is called in both runs. Ids, lines and paths change from build
    /// to build.
    fn key(&self, label: Label) -> &str {
        match label {
            Label::All => "",
            Label::Function(function) => &self.profile.code.functions[function].name,
            Label::Thread(thread) => &self.profile.threads[thread].name,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Run {
    Base,
    Now,
}

/// A value per second in each of the runs.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub base: f64,
    pub now: f64,
}

impl Rates {
    pub fn growth(self) -> f64 {
        self.now - self.base
    }

    fn of(&mut self, run: Run) -> &mut f64 {
        match run {
            Run::Base => &mut self.base,
            Run::Now => &mut self.now,
        }
    }
}

/// How one function or thread has changed.
#[derive(Default)]
pub struct Change {
    /// The name is safe to print.
    pub name: String,
    /// Its label in the later run, if it is there.
    pub label: Option<Label>,
    pub own: Rates,
    pub total: Rates,
}

/// The rates of the runs as a whole.
pub fn totals(base: &Side, now: &Side) -> Rates {
    Rates {
        base: base.node_per_second(ROOT),
        now: now.node_per_second(ROOT),
    }
}

/// The function whose own value grew most comes first.
pub fn changes(base: &Side, now: &Side, style: NameStyle) -> Vec<Change> {
    let mut changes: BTreeMap<&str, Change> = BTreeMap::new();
    for (run, side) in [(Run::Base, base), (Run::Now, now)] {
        let names = Names::new(side.profile, style);
        for row in Flat::new(side.tree).rows {
            let key = side.key(row.label);
            let change = changes.entry(key).or_default();

            // What tells namesakes apart within a run is wrong for a row that stands for them all.
            let is_merged = *change.total.of(run) > 0.0 || matches!(row.label, Label::Thread(_));
            change.name = if is_merged {
                printable(key).into()
            } else {
                names.of(row.label).into()
            };

            if run == Run::Now {
                change.label.get_or_insert(row.label);
            }
            *change.own.of(run) += side.per_second(row.own);
            *change.total.of(run) += side.per_second(row.total);
        }
    }

    let mut changes: Vec<Change> = changes.into_values().collect();
    changes.sort_by(|first, second| {
        let by_own = second.own.growth().total_cmp(&first.own.growth());
        by_own.then(second.total.growth().total_cmp(&first.total.growth()))
    });
    changes
}

/// For each node of `now`'s tree, the total that the same path of names has in each run.
pub fn by_path(base: &Side, now: &Side) -> Vec<Rates> {
    let mut paths = Paths {
        indices: FxHashMap::default(),
        rates: vec![totals(base, now)],
    };
    paths.add(Run::Base, base);
    let path_of_node = paths.add(Run::Now, now);
    path_of_node
        .into_iter()
        .map(|path| paths.rates[path])
        .collect()
}

/// The paths of names from the root that either run has.
struct Paths<'a> {
    /// The index of each path, by that of its parent and its last name.
    indices: FxHashMap<(usize, &'a str), usize>,
    rates: Vec<Rates>,
}

impl<'a> Paths<'a> {
    /// Adds the totals of one run, and returns the path of each of its nodes.
    fn add(&mut self, run: Run, side: &'a Side) -> Vec<usize> {
        let mut path_of_node = vec![ROOT];
        for (index, node) in side.tree.nodes.iter().enumerate().skip(1) {
            let key = (path_of_node[node.parent], side.key(node.label));
            let path = *self.indices.entry(key).or_insert_with(|| {
                self.rates.push(Rates::default());
                self.rates.len() - 1
            });
            *self.rates[path].of(run) += side.node_per_second(index);
            path_of_node.push(path);
        }
        path_of_node
    }
}
