//! Tasks as text: each with its stack, or in groups, and how the groups have grown.

use super::style::{BOLD, DIM};
use super::{Addresses, Grouping, Printer};
use crate::dump::data::ProcessDump;
use crate::dump::tasks::{Tasks, count_of};
use crate::model::task::Runtime;
use crate::text::{self, printable};
use std::io::Result;

const MAX_NAMED_MEMBERS: usize = 8;
/// A plain dump names the largest group of goroutines if it has so many.
const LEAST_NAMED_GROUP: usize = 10;

impl Printer<'_> {
    pub(super) fn tasks(&mut self, dumped: &ProcessDump) -> Result<()> {
        let tasks = &dumped.tasks;
        if self.look.grouping == Grouping::None {
            return (0..tasks.all.len()).try_for_each(|it| self.task_entry(tasks, &[it], it == 0));
        }

        let mut groups = tasks.groups.iter().enumerate();
        groups.try_for_each(|(index, group)| self.task_entry(tasks, &group.members, index == 0))
    }

    fn task_entry(&mut self, tasks: &Tasks, members: &[usize], is_first: bool) -> Result<()> {
        if !is_first {
            writeln!(self.out)?;
        }
        let title = self.paint(BOLD, printable(&title_of(tasks, members)).into_owned());
        write!(self.out, "{title} {}", printable(&tasks.activity(members)))?;
        let thread = tasks.all[members[0]]
            .tid
            .and_then(|tid| self.dump.thread(tid));
        match thread.filter(|thread| thread.wait.is_some() && members.len() == 1) {
            Some(thread) => writeln!(self.out, ", which is {}", self.activity(thread))?,
            None => writeln!(self.out)?,
        }

        let place = tasks.place_of(&tasks.all[members[0]]);
        self.stack(&place.stack, Addresses::Shown)?;
        let creator = place.creator.as_ref().and_then(|it| it.lines().next());
        match creator {
            Some(mut line) => {
                line.is_inlined = false;
                writeln!(self.out, "    created by {}", self.describe_line(&line))
            }
            None => Ok(()),
        }
    }

    /// Writes the one line that a dump without `--tasks` has of them.
    pub(super) fn count_of_goroutines(&mut self, dumped: &ProcessDump) -> Result<()> {
        let tasks = &dumped.tasks;
        let Some(count) = tasks.goroutines else {
            return Ok(());
        };

        let mut text = format!("The process has {}", count_of(count, Runtime::Go));
        if let Some(largest) = tasks
            .groups
            .first()
            .filter(|it| it.members.len() >= LEAST_NAMED_GROUP)
        {
            let what = tasks.describe(largest, &self.dump.ownership);
            text += &format!(", among them {what}, {}", tasks.activity(&largest.members));
        }
        let hint = self.paint(DIM, "--tasks lists them");
        writeln!(self.out, "\n{}; {hint}", printable(&text))
    }

    /// Writes a line for each group that has grown over several dumps, the fastest first.
    pub(super) fn growth_of_tasks(&mut self, tasks: &Tasks) -> Result<()> {
        let mut growing = Vec::from_iter(tasks.groups.iter().filter(|group| group.grows()));
        growing.sort_by_key(|group| std::cmp::Reverse(group.members.len() - group.history[0]));
        if growing.is_empty() {
            return writeln!(self.out, "  no group of tasks grows");
        }

        for group in growing {
            let first = text::thousands(group.history[0] as u64);
            let what = tasks.describe(group, &self.dump.ownership);
            let line = format!("from {first} to {what}: {}", tasks.activity(&group.members));
            writeln!(self.out, "  grows  {}", printable(&line))?;
        }
        Ok(())
    }
}

/// `Goroutine 18`, or `200 goroutines (18, 19 and 198 more)`.
fn title_of(tasks: &Tasks, members: &[usize]) -> String {
    let first = &tasks.all[members[0]];
    if members.len() == 1 {
        let label = first.label();
        return label[..1].to_uppercase() + &label[1..];
    }

    let ids = members.iter().map(|&index| tasks.all[index].id_or_name());
    let ids = text::some_of(ids.collect(), MAX_NAMED_MEMBERS);
    format!("{} ({ids})", count_of(members.len(), first.task.runtime))
}
