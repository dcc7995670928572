//! The part of a profile that an export is about.

use crate::analysis::diff::{self, Change, Side};
use crate::analysis::findings::{Case, Diagnosis};
use crate::analysis::names::{NameStyle, Names};
use crate::analysis::select::Filter;
use crate::analysis::tree::{Shape, Tree};
use crate::analysis::{growth, threads};
use crate::model::filter::Folding;
use crate::model::metric::WALL;
use crate::model::{CellId, MetricId, Table, ThreadId};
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
    pub hides_idle: bool,
    pub folding: Folding,
}

/// The user's choices, applied to one profile.
pub struct Selection<'a> {
    /// Its stacks may be folded.
    pub profile: &'a Profile,
    /// The same profile with whole stacks, which the diagnosis needs.
    pub unfolded: &'a Profile,
    pub choices: &'a Choices,
    /// These are in the order of their ids.
    pub cells: Vec<CellId>,
    /// The metric for the formats that hold only one.
    pub metric: MetricId,
}

impl<'a> Selection<'a> {
    pub const ONLY_CPU: &'static str = "a run of many processes has only the metric cpu";

    pub fn new(profile: &'a Profile, choices: &'a Choices) -> Result<Selection<'a>> {
        let Some(metric) = profile.metrics.named(&choices.metric) else {
            let known: Vec<&str> = profile.metrics.iter().map(|metric| &*metric.name).collect();
            return Err(Error::Other(format!(
                "there is no metric \"{}\"; there are {}",
                choices.metric,
                known.join(", ")
            )));
        };
        if !profile.measures(metric) {
            return Err(Error::Other(Selection::ONLY_CPU.into()));
        }

        let mut selection = Selection {
            profile,
            unfolded: profile,
            choices,
            cells: choices.filter.cells(profile),
            metric,
        };

        // What an idle thread has allocated is still in use, so its cells without time stay.
        if choices.hides_idle {
            let shown = selection.shown_threads();
            let stays =
                |&id: &CellId| shown[profile.cells[id].thread] || profile.value(WALL, id) == 0;
            selection.cells.retain(stays);
        }
        Ok(selection)
    }

    /// The same cells in a copy of the profile from [`Profile::folded`].
    pub fn folded_in(&self, folded: &'a Profile) -> Selection<'a> {
        Selection {
            profile: folded,
            cells: self.cells.clone(),
            ..*self
        }
    }

    /// For each thread, whether it passes the filters and is not hidden as idle.
    pub(super) fn shown_threads(&self) -> Table<ThreadId, bool> {
        let mut shown = self.choices.filter.threads(self.profile);
        if self.choices.hides_idle {
            for (id, totals) in threads::totals(self.profile, &self.cells).entries() {
                shown[id] &= !totals.is_idle(self.profile, self.metric);
            }
        }
        shown
    }

    /// It covers the threads that are hidden as idle too, since one may only seem so.
    pub(super) fn diagnosis(&self) -> Diagnosis {
        let profile = self.unfolded;
        let cells = self.choices.filter.cells(profile);
        Diagnosis::new(&Case {
            profile,
            cells: &cells,
            metric: self.metric,
            sites: &growth::sites(profile, &cells),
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

    /// `"bank" (pid 4311)` or `all processes`, safe to print.
    pub(super) fn title(&self) -> String {
        let run = &self.profile.run;
        match run.is_of_many {
            true => printable(&run.command).into_owned(),
            false => format!("\"{}\" (pid {})", printable(&run.command), run.pid),
        }
    }
}
