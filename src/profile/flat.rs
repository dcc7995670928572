//! A call tree by function: self and total, callers and callees. Recursion counts once for each
//! sample.

use super::Id;
use super::select::ranked;
use super::tree::{ROOT, Step, Tree};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, Default)]
pub struct Row {
    pub label: Id,
    pub own: u64,
    pub total: u64,
    /// Some of its frames were found by guessing.
    pub guessed: bool,
}

pub struct Flat {
    /// The highest self value first.
    pub rows: Vec<Row>,
    /// Caller and callee, the highest value first.
    edges: Vec<((Id, Id), u64)>,
    pub total: u64,
}

impl Flat {
    /// Of the tree's first metric.
    pub fn new(tree: &Tree) -> Flat {
        let mut rows: FxHashMap<Id, (Row, u32)> = FxHashMap::default();
        let mut edges: FxHashMap<(Id, Id), (u64, u32)> = FxHashMap::default();
        for step in tree.walk() {
            let (Step::Enter(index) | Step::Leave(index)) = step;
            let (node, total) = (tree.nodes[index], tree.total(index)[0]);
            let (row, open) = rows.entry(node.label).or_insert((
                Row {
                    label: node.label,
                    ..Row::default()
                },
                0,
            ));
            let edge = (node.parent != ROOT).then(|| {
                edges
                    .entry((tree.nodes[node.parent].label, node.label))
                    .or_default()
            });
            if let Step::Enter(_) = step {
                (row.own, row.guessed) = (
                    row.own + tree.own(index)[0],
                    row.guessed || tree.guessed[index],
                );
            }
            for (sum, open) in edge
                .map(|(sum, open)| (sum, open))
                .into_iter()
                .chain([(&mut row.total, open)])
            {
                match step {
                    Step::Enter(_) => {
                        (*sum, *open) = (*sum + if *open == 0 { total } else { 0 }, *open + 1)
                    }
                    Step::Leave(_) => *open -= 1,
                }
            }
        }
        let mut rows: Vec<Row> = rows
            .into_values()
            .map(|(row, _)| row)
            .filter(|row| row.total > 0)
            .collect();
        rows.sort_by_key(|row| (std::cmp::Reverse((row.own, row.total)), row.label));
        Flat {
            rows,
            edges: ranked(edges.into_iter().map(|(edge, (sum, _))| (edge, sum))),
            total: tree.total(ROOT)[0],
        }
    }

    pub fn callers(&self, label: Id) -> impl Iterator<Item = (Id, u64)> {
        self.edges
            .iter()
            .filter(move |((_, callee), _)| *callee == label)
            .map(|&((caller, _), value)| (caller, value))
    }

    pub fn callees(&self, label: Id) -> impl Iterator<Item = (Id, u64)> {
        self.edges
            .iter()
            .filter(move |((caller, _), _)| *caller == label)
            .map(|&((_, callee), value)| (callee, value))
    }
}
