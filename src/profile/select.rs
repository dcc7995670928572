//! Which part of a profile a view or an export is about.

use super::{Id, Profile};
use crate::model::filter::ThreadFilter;
use regex::Regex;

#[derive(Clone, Default)]
pub struct Filter {
    pub threads: ThreadFilter,
    /// Keep only the stacks that have a function matching one of these.
    pub focus: Vec<Regex>,
    /// Drop the stacks that have one.
    pub ignore: Vec<Regex>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.threads.is_empty() && self.focus.is_empty() && self.ignore.is_empty()
    }

    /// For each thread, whether it passes.
    pub fn threads(&self, profile: &Profile) -> Vec<bool> {
        profile
            .threads
            .iter()
            .map(|thread| self.threads.admits(thread.tid, || &thread.name))
            .collect()
    }

    pub fn cells(&self, profile: &Profile) -> Vec<usize> {
        let matching = |patterns: &[Regex]| {
            (!patterns.is_empty()).then(|| {
                stacks_with(profile, |name| {
                    patterns.iter().any(|pattern| pattern.is_match(name))
                })
            })
        };
        let (threads, focused, ignored) = (
            self.threads(profile),
            matching(&self.focus),
            matching(&self.ignore),
        );
        let passes = |&index: &usize| {
            let (thread, stack) = (
                profile.cells[index].thread as usize,
                profile.cells[index].stack as usize,
            );
            threads[thread]
                && focused.as_ref().is_none_or(|has| has[stack])
                && ignored.as_ref().is_none_or(|has| !has[stack])
        };
        (0..profile.cells.len()).filter(passes).collect()
    }
}

/// For each stack, whether any of its functions has a name that passes the test.
fn stacks_with(profile: &Profile, test: impl Fn(&str) -> bool) -> Vec<bool> {
    let functions: Vec<bool> = profile
        .functions
        .iter()
        .map(|function| test(&function.name))
        .collect();
    let mut stacks: Vec<bool> = Vec::with_capacity(profile.stacks.len());
    for stack in &profile.stacks {
        let is_here = profile.locations[stack.location as usize]
            .lines
            .iter()
            .any(|line| functions[line.function as usize]);
        stacks.push(is_here || stack.caller.is_some_and(|caller| stacks[caller as usize]));
    }
    stacks
}

/// The value of each of the profile's metrics for each thread, in these cells.
pub fn by_thread(profile: &Profile, cells: &[usize]) -> Vec<Vec<u64>> {
    let mut sums = vec![vec![0; profile.metrics.len()]; profile.threads.len()];
    for &cell in cells {
        for (metric, sum) in (0 as Id..).zip(&mut sums[profile.cells[cell].thread as usize]) {
            *sum += profile.value(metric, cell);
        }
    }
    sums
}

/// A metric by the reason that stacks ended for, the commonest first.
pub fn by_end<'a>(profile: &'a Profile, cells: &[usize], metric: Id) -> Vec<(&'a str, u64)> {
    let mut ends: Vec<&str> = Vec::with_capacity(profile.stacks.len());
    for stack in &profile.stacks {
        let own = || {
            profile.locations[stack.location as usize]
                .cut
                .as_deref()
                .unwrap_or("root")
        };
        ends.push(
            stack
                .caller
                .map_or_else(own, |caller| ends[caller as usize]),
        );
    }
    ranked(cells.iter().map(|&cell| {
        (
            ends[profile.cells[cell].stack as usize],
            profile.value(metric, cell),
        )
    }))
}

/// How much of a metric fell in the kernel.
pub fn in_kernel(profile: &Profile, cells: &[usize], metric: Id) -> u64 {
    let innermost = |cell: usize| {
        &profile.locations[profile.stacks[profile.cells[cell].stack as usize].location as usize]
    };
    let is_kernels =
        |&&cell: &&usize| profile.module_path(innermost(cell).module) == Some(super::KERNEL);
    cells
        .iter()
        .filter(is_kernels)
        .map(|&cell| profile.value(metric, cell))
        .sum()
}

/// Sums the values of equal keys, drops the zeros, and puts the largest first.
pub fn ranked<K: Ord + std::hash::Hash>(
    values: impl IntoIterator<Item = (K, u64)>,
) -> Vec<(K, u64)> {
    let mut sums = rustc_hash::FxHashMap::default();
    values
        .into_iter()
        .filter(|&(_, value)| value > 0)
        .for_each(|(key, value)| *sums.entry(key).or_insert(0) += value);
    let mut sums: Vec<(K, u64)> = sums.into_iter().collect();
    sums.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    sums
}
