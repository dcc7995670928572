//! The part of a profile that an export is about.

use crate::analysis::diff::{self, Change, Side};
use crate::analysis::names::{NameStyle, Names};
use crate::analysis::select::Filter;
use crate::analysis::tree::{Shape, Tree};
use crate::model::{CellId, MetricId};
use crate::profile::Profile;
use crate::profile::heap::Snapshot;
use crate::text::printable;
use crate::{Error, Result};

/// What the user chose to see.
#[derive(Clone, Default)]
pub struct Choices {
    pub metric: String,
    pub filter: Filter,
    /// Each thread is an outermost frame.
    pub by_thread: bool,
    /// Tables have whole names too.
    pub full_names: bool,
}

/// The user's choices, applied to one profile.
pub struct Selection<'a> {
    pub profile: &'a Profile,
    pub choices: &'a Choices,
    /// These are in the order of their ids.
    pub cells: Vec<CellId>,
    /// The metric for the formats that hold only one.
    pub metric: MetricId,
}

impl<'a> Selection<'a> {
    pub fn new(profile: &'a Profile, choices: &'a Choices) -> Result<Selection<'a>> {
        let Some(metric) = profile.metrics.named(&choices.metric) else {
            let known: Vec<&str> = profile.metrics.iter().map(|metric| &*metric.name).collect();
            return Err(Error::Other(format!(
                "there is no metric \"{}\"; there are {}",
                choices.metric,
                known.join(", ")
            )));
        };
        Ok(Selection {
            profile,
            choices,
            cells: choices.filter.cells(profile),
            metric,
        })
    }

    /// The same cells under another metric.
    pub fn with_metric(&self, metric: MetricId) -> Selection<'a> {
        Selection {
            cells: self.cells.clone(),
            metric,
            ..*self
        }
    }

    pub(super) fn sum(&self, metric: MetricId) -> u64 {
        self.profile.sum(metric, &self.cells)
    }

    /// The top-down tree of the chosen metric.
    pub(super) fn tree(&self) -> Tree {
        self.tree_of(&[self.metric])
    }

    pub(super) fn tree_of(&self, metrics: &[MetricId]) -> Tree {
        Tree::new(self.profile, &self.cells, metrics, self.shape())
    }

    pub(super) fn shape(&self) -> Shape {
        Shape {
            by_thread: self.choices.by_thread,
            ..Shape::default()
        }
    }

    /// How each function has changed since `base`. `tree` is this selection's own.
    pub(super) fn changes(&self, tree: &Tree, base: &Selection, style: NameStyle) -> Vec<Change> {
        diff::changes(&base.side(&base.tree()), &self.side(tree), style)
    }

    pub(super) fn side<'b>(&'b self, tree: &'b Tree) -> Side<'b> {
        Side {
            profile: self.profile,
            tree,
        }
    }

    /// The live bytes of those cells of a snapshot of the heap that are selected.
    pub(super) fn live_cells(&self, snapshot: &Snapshot) -> impl Iterator<Item = (CellId, u64)> {
        let cells = snapshot.cells.iter().copied();
        cells.filter(|(cell, _)| self.cells.binary_search(cell).is_ok())
    }

    pub(super) fn live_bytes(&self, snapshot: &Snapshot) -> u64 {
        self.live_cells(snapshot).map(|(_, bytes)| bytes).sum()
    }

    /// The style of names in tables.
    pub(super) fn name_style(&self) -> NameStyle {
        NameStyle::whole_if(self.choices.full_names)
    }

    pub(super) fn whole_names(&self) -> Names {
        Names::new(self.profile, NameStyle::Whole)
    }

    /// The name of the chosen metric, safe to print.
    pub(super) fn metric_name(&self) -> String {
        printable(&self.profile.metrics[self.metric].name).into_owned()
    }

    /// Formats a value of the chosen metric with its unit.
    pub(super) fn amount(&self, value: f64) -> String {
        self.profile.metrics[self.metric].amount(value)
    }

    /// `"bank" (pid 4311)`, safe to print.
    pub(super) fn title(&self) -> String {
        let run = &self.profile.run;
        format!("\"{}\" (pid {})", printable(&run.command), run.pid)
    }
}
