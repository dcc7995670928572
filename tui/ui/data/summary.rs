//! The profile, summed up for one choice of metric, threads and time.

use regex::Regex;
use rstack_tools::analysis::counters::{self, CounterRow};
use rstack_tools::analysis::diff::{self, Change, Rates, Side};
use rstack_tools::analysis::findings::{self, Finding};
use rstack_tools::analysis::flat::Flat;
use rstack_tools::analysis::growth::{self, Site};
use rstack_tools::analysis::locks::{self, Lock};
use rstack_tools::analysis::names::{NameStyle, Names};
use rstack_tools::analysis::threads::{self, Activity, ThreadTotals};
use rstack_tools::analysis::tree::{ROOT, Shape, Tree};
use rstack_tools::export::{Choices, Selection};
use rstack_tools::model::metric::WALL;
use rstack_tools::model::{CellId, MetricId, Table, ThreadId};
use rstack_tools::profile::{Cell, Profile, RECENT_SPAN};
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

/// How many parts a timeline has.
const MOMENTS: u64 = 120;

/// What the user has chosen to see. It holds across the views.
#[derive(Clone, Default, PartialEq)]
pub struct Scope {
    /// By name, since the heap's metrics may come later.
    pub metric: String,
    /// In seconds.
    pub window: Option<u64>,
    pub thread: Option<ThreadId>,
    /// A thread's id, or part of its name.
    pub pattern: String,
    pub hides_idle: bool,
    pub whole_names: bool,
    pub bottom_up: bool,
}

/// What the user typed, as a regular expression if it is one. Case counts only if it has a capital.
pub fn matcher(text: &str) -> Option<Regex> {
    let build = |pattern: &str| {
        regex::RegexBuilder::new(pattern)
            .case_insensitive(!text.chars().any(char::is_uppercase))
            .build()
    };
    // C++ names are full of characters that mean something else there.
    let either = format!("(?:{text})|{}", regex::escape(text));
    (!text.is_empty()).then(|| build(&either).or_else(|_| build(&regex::escape(text))).ok())?
}

pub struct ThreadRow {
    pub id: ThreadId,
    pub totals: ThreadTotals,
    /// Where it was last seen.
    pub place: Option<Cell>,
    /// For each part of the time, how much went to each activity.
    pub timeline: Vec<[u32; 5]>,
}

/// A tree whose nodes keep their identity from one summary to the next.
pub struct Paths {
    pub tree: Tree,
    pub ids: Vec<u64>,
    /// With a base: each node's total per second there, and now.
    pub rates: Option<Vec<Rates>>,
}

impl Paths {
    fn new(mut tree: Tree, profile: &Profile, base: Option<(&Profile, &Tree)>) -> Paths {
        tree.sort_by_total();
        let mut ids = vec![0];
        for node in &tree.nodes[1..] {
            ids.push(rustc_hash::FxBuildHasher.hash_one((ids[node.parent], node.label, 1)));
        }
        let rates = base.map(|(base, before)| {
            diff::by_path(
                &Side {
                    profile: base,
                    tree: before,
                },
                &Side {
                    profile,
                    tree: &tree,
                },
            )
        });
        Paths { tree, ids, rates }
    }

    pub fn find(&self, id: u64) -> Option<usize> {
        self.ids.iter().position(|&known| known == id)
    }

    pub fn total(&self, node: usize) -> u64 {
        self.tree.total(node)[0]
    }

    /// From the parent to the root.
    pub fn ancestors(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| {
            (node != ROOT).then(|| self.tree.nodes[node].parent)
        })
        .skip(1)
    }
}

pub struct Summary {
    /// Within the time window.
    pub profile: Arc<Profile>,
    pub metric: MetricId,
    pub cells: Vec<CellId>,
    pub names: Names,
    /// All that pass the filters, also when one is singled out.
    pub threads: Vec<ThreadRow>,
    pub idle_threads: usize,
    /// The time that the timelines cover.
    pub recent: Range<u64>,
    pub top_down: Paths,
    pub bottom_up: Option<Paths>,
    pub flat: Flat,
    /// Against the base, if there is one.
    pub changes: Option<Vec<Change>>,
    pub locks: Vec<Lock>,
    pub sites: Vec<Site>,
    pub counters: Vec<CounterRow>,
    pub findings: Vec<Finding>,
    /// Of the whole run.
    pub seconds: f64,
    pub achieved_hz: f64,
}

impl Summary {
    pub fn new(
        whole: &Arc<Profile>,
        base: Option<&Profile>,
        choices: &Choices,
        scope: &Scope,
    ) -> Summary {
        let length = scope.window.map(|seconds| seconds * 1_000_000);
        let profile = length.map_or_else(
            || Arc::clone(whole),
            |length| Arc::new(whole.narrowed(length)),
        );
        let (metric, recent) = (
            profile.metrics.named(&scope.metric).unwrap_or(WALL),
            whole.latest(length.unwrap_or(RECENT_SPAN)),
        );
        let mut cells = choices.filter.cells(&profile);
        let (mut admitted, pattern) = (choices.filter.threads(&profile), matcher(&scope.pattern));
        for (is_admitted, thread) in admitted.iter_mut().zip(profile.threads.iter()) {
            *is_admitted &= pattern.as_ref().is_none_or(|pattern| {
                pattern.is_match(&thread.name) || scope.pattern == thread.tid.to_string()
            });
        }
        let mut threads = thread_rows(&profile, &cells, recent.clone());
        threads.retain(|row| admitted[row.id]);
        let is_idle =
            |row: &ThreadRow| row.totals.is_idle(&profile, metric) && scope.thread != Some(row.id);
        let idle_threads = threads.iter().filter(|row| is_idle(row)).count();
        let mut shown: Table<ThreadId, bool> = admitted.ids().map(|_| false).collect();
        threads.retain(|row| !(scope.hides_idle && is_idle(row)));
        threads
            .iter()
            .for_each(|row| shown[row.id] = scope.thread.is_none_or(|only| only == row.id));
        let all_cells = cells.clone();
        cells.retain(|&cell| shown[profile.cells[cell].thread]);
        // What an idle thread has allocated is still in use.
        let of_admitted = |&cell: &CellId| {
            let thread = profile.cells[cell].thread;
            admitted[thread] && scope.thread.is_none_or(|only| only == thread)
        };
        let sites = growth::sites(
            &profile,
            &all_cells
                .iter()
                .copied()
                .filter(of_admitted)
                .collect::<Vec<_>>(),
        );
        let base_choices = Choices {
            metric: scope.metric.clone(),
            ..choices.clone()
        };
        let before = base.and_then(|base| Selection::new(base, &base_choices).ok());
        let style = NameStyle::whole_if(scope.whole_names);
        let paths = |bottom_up| {
            let shape = Shape {
                bottom_up,
                ..Shape::default()
            };
            let before = before.as_ref().map(|report| {
                (
                    report.profile,
                    Tree::new(report.profile, &report.cells, &[report.metric], shape),
                )
            });
            let base = before.as_ref().map(|(profile, tree)| (*profile, tree));
            let paths = Paths::new(
                Tree::new(&profile, &cells, &[metric], shape),
                &profile,
                base,
            );
            let changes = base.filter(|_| !bottom_up).map(|(base, tree)| {
                diff::changes(
                    &Side {
                        profile: base,
                        tree,
                    },
                    &Side {
                        profile: &profile,
                        tree: &paths.tree,
                    },
                    style,
                )
            });
            (paths, changes)
        };
        let ((top_down, changes), names) = (paths(false), Names::new(&profile, style));
        Summary {
            findings: findings::find(&profile, &all_cells, &names, &sites),
            bottom_up: scope.bottom_up.then(|| paths(true).0),
            flat: Flat::new(&top_down.tree),
            locks: locks::locks(&profile, &cells),
            counters: counters::rows(whole, &admitted),
            seconds: whole.seconds(),
            achieved_hz: whole.achieved_hz(),
            profile,
            metric,
            cells,
            names,
            threads,
            idle_threads,
            recent,
            top_down,
            changes,
            sites,
        }
    }

    /// The tree that the Tree view shows.
    pub fn tree(&self) -> &Paths {
        self.bottom_up.as_ref().unwrap_or(&self.top_down)
    }

    /// A value of the metric, with its unit.
    pub fn amount(&self, value: u64) -> String {
        self.profile.metrics[self.metric].amount(value as f64)
    }

    /// How a value per second has changed since the base.
    pub fn change(&self, Rates { base: before, now }: Rates) -> String {
        format!(
            "{}{}",
            if now > before { "+" } else { "" },
            self.profile.metrics[self.metric].amount(now - before)
        )
    }
}

fn thread_rows(profile: &Profile, cells: &[CellId], recent: Range<u64>) -> Vec<ThreadRow> {
    let row = |((id, thread), totals): ((ThreadId, &rstack_tools::profile::Thread), _)| ThreadRow {
        id,
        totals,
        place: thread.last.map(|cell| profile.cells[cell]),
        timeline: Vec::new(),
    };
    let totals = threads::totals(profile, cells);
    let mut rows: Table<ThreadId, _> = profile.threads.entries().zip(totals).map(row).collect();
    let part = (recent.end - recent.start).div_ceil(MOMENTS).max(1);
    for (index, stretch) in profile.stretches(recent.clone()) {
        let (cell, start, end) = (
            profile.cells[index],
            stretch.start - recent.start,
            stretch.end - recent.start,
        );
        let (timeline, activity): (_, Activity) = (
            &mut rows[cell.thread].timeline,
            Activity::of(profile, cell.state),
        );
        timeline.resize(MOMENTS as usize, [0; 5]);
        for moment in start / part..end.div_ceil(part) {
            timeline[moment as usize][activity as usize] +=
                (end.min((moment + 1) * part) - start.max(moment * part)) as u32;
        }
    }
    rows.into_iter().collect()
}
