//! Which part of a profile a view or an export is about.

use super::programs::Group;
use crate::model::filter::ThreadFilter;
use crate::model::{CellId, FunctionId, StackId, Table, ThreadId};
use crate::profile::{Cell, Code, Profile, Thread};
use regex::Regex;

#[derive(Clone, Default)]
pub struct Filter {
    pub threads: ThreadFilter,
    /// In a run of many processes, only these.
    pub group: Option<Group>,
    /// Only the stacks that have a function matching one of these are kept.
    pub focus: Vec<Regex>,
    /// The stacks that have a function matching one of these are dropped.
    pub ignore: Vec<Regex>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
            && self.group.is_none()
            && self.focus.is_empty()
            && self.ignore.is_empty()
    }

    /// For each thread, whether it passes.
    pub fn threads(&self, profile: &Profile) -> Table<ThreadId, bool> {
        let in_group = self.group.as_ref().map(|group| group.threads(profile));
        let passes = |(id, thread): (ThreadId, &Thread)| {
            self.threads.admits(thread.tid, || &thread.name)
                && in_group.as_ref().is_none_or(|in_group| in_group[id])
        };
        profile.threads.entries().map(passes).collect()
    }

    /// The cells that pass, in the order of their ids.
    pub fn cells(&self, profile: &Profile) -> Vec<CellId> {
        let admitted = self.threads(profile);
        let focused = matching_stacks(&profile.code, &self.focus);
        let ignored = matching_stacks(&profile.code, &self.ignore);
        let passes = |cell: &Cell| {
            admitted[cell.thread]
                && focused.as_ref().is_none_or(|focused| focused[cell.stack])
                && ignored.as_ref().is_none_or(|ignored| !ignored[cell.stack])
        };

        let cells = profile.cells.entries();
        cells
            .filter(|(_, cell)| passes(cell))
            .map(|(id, _)| id)
            .collect()
    }
}

/// For each stack, whether any of its functions matches a pattern. `None` without patterns.
fn matching_stacks(code: &Code, patterns: &[Regex]) -> Option<Table<StackId, bool>> {
    if patterns.is_empty() {
        return None;
    }

    let matches = |name: &str| patterns.iter().any(|pattern| pattern.is_match(name));
    let functions: Table<FunctionId, bool> = code
        .functions
        .iter()
        .map(|function| matches(&function.name))
        .collect();

    // A caller comes before its callees, so its answer is already there.
    let mut stacks = Table::default();
    for stack in code.stacks.iter() {
        let lines = &code.locations[stack.location].lines;
        let matches_here = lines.iter().any(|line| functions[line.function]);
        let matches_further_out = stack.caller().is_some_and(|caller| stacks[caller]);
        stacks.push(matches_here || matches_further_out);
    }
    Some(stacks)
}
