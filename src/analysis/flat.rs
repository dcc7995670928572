//! A call tree by function: self and total, callers and callees. Recursion counts once for each
//! sample.

use super::names::Label;
use super::sums::ranked;
use super::tree::{ROOT, Step, Tree};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub label: Label,
    pub own: u64,
    pub total: u64,
    /// Some of its frames were found by guessing.
    pub guessed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Call {
    caller: Label,
    callee: Label,
}

pub struct Flat {
    /// The highest self value comes first.
    pub rows: Vec<Row>,
    /// The highest value comes first.
    calls: Vec<(Call, u64)>,
    pub total: u64,
}

/// A sum of the totals of nodes. A node below another that was counted is part of that one's total,
/// and is left out.
#[derive(Default)]
struct OutermostSum {
    sum: u64,
    depth: u32,
}

impl OutermostSum {
    fn step(&mut self, step: &Step, total: u64) {
        match step {
            Step::Enter(_) => {
                if self.depth == 0 {
                    self.sum += total;
                }
                self.depth += 1;
            }
            Step::Leave(_) => self.depth -= 1,
        }
    }
}

#[derive(Default)]
struct FunctionSums {
    own: u64,
    total: OutermostSum,
    guessed: bool,
}

impl Flat {
    /// Sums up the tree's first metric.
    pub fn new(tree: &Tree) -> Flat {
        let mut functions: FxHashMap<Label, FunctionSums> = FxHashMap::default();
        let mut calls: FxHashMap<Call, OutermostSum> = FxHashMap::default();
        for step in tree.walk() {
            let (Step::Enter(index) | Step::Leave(index)) = step;
            let node = tree.nodes[index];
            let total = tree.total(index)[0];

            let function = functions.entry(node.label).or_default();
            function.total.step(&step, total);
            if let Step::Enter(_) = step {
                function.own += tree.own(index)[0];
                function.guessed |= tree.guessed[index];
            }

            if node.parent != ROOT {
                let call = Call {
                    caller: tree.nodes[node.parent].label,
                    callee: node.label,
                };
                calls.entry(call).or_default().step(&step, total);
            }
        }

        let rows = functions.into_iter().map(|(label, sums)| Row {
            label,
            own: sums.own,
            total: sums.total.sum,
            guessed: sums.guessed,
        });
        let mut rows: Vec<Row> = rows.filter(|row| row.total > 0).collect();
        rows.sort_by_key(|row| (Reverse((row.own, row.total)), row.label));

        Flat {
            rows,
            calls: ranked(calls.into_iter().map(|(call, total)| (call, total.sum))),
            total: tree.total(ROOT)[0],
        }
    }

    /// Who calls a function, each with the value of those calls, the highest first.
    pub fn callers(&self, label: Label) -> impl Iterator<Item = (Label, u64)> {
        let calls = self
            .calls
            .iter()
            .filter(move |(call, _)| call.callee == label);
        calls.map(|&(call, value)| (call.caller, value))
    }

    /// Each caller with each of its callees.
    pub fn calls(&self) -> impl Iterator<Item = (Label, Label)> {
        self.calls
            .iter()
            .map(|(call, _)| (call.caller, call.callee))
    }

    /// What a function calls, each with the value of those calls, the highest first.
    pub fn callees(&self, label: Label) -> impl Iterator<Item = (Label, u64)> {
        let calls = self
            .calls
            .iter()
            .filter(move |(call, _)| call.caller == label);
        calls.map(|&(call, value)| (call.callee, value))
    }
}
