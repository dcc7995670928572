//! The profile, summed up for one choice of metric, threads and time.

use super::findings::{self, Finding};
use regex::Regex;
use rstack_tools::export::{Choices, Report};
use rstack_tools::inspect::wait::Kind;
use rstack_tools::profile::diff::{self, Change, Side};
use rstack_tools::profile::flat::Flat;
use rstack_tools::profile::growth::{self, Site};
use rstack_tools::profile::locks::{self, Lock};
use rstack_tools::profile::names::Names;
use rstack_tools::profile::recent::{self, Activity};
use rstack_tools::profile::tree::{ROOT, Shape, Tree};
use rstack_tools::profile::{
    CPU, Cell, Id, LOCK_BLAME, LOCK_WAIT, Profile, RUN_QUEUE, WALL, counters, select,
};
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

/// How many parts a timeline has.
const MOMENTS: u64 = 120;
/// A thread is idle if it runs, or waits for something that is due, for less than one part in this
/// many.
const IDLE_BELOW: u64 = 500;

/// What the user has chosen to see. It holds across the views.
#[derive(Clone, Default, PartialEq)]
pub struct Scope {
    /// By name, since the heap's metrics may come later.
    pub metric: String,
    /// In seconds.
    pub window: Option<u64>,
    pub thread: Option<Id>,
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
    pub id: Id,
    /// By metric.
    pub values: Vec<u64>,
    /// The time in which it ran, or waited for something that is due.
    pub active: u64,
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
    pub rates: Option<Vec<[f64; 2]>>,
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
    pub metric: Id,
    pub cells: Vec<usize>,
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
    /// The value, name and meaning of each counter.
    pub counters: Vec<(String, String, String)>,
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
            profile.metric_named(&scope.metric).unwrap_or(WALL),
            whole.latest(length.unwrap_or(recent::SPAN)),
        );
        let mut cells = choices.filter.cells(&profile);
        let (mut admitted, pattern) = (choices.filter.threads(&profile), matcher(&scope.pattern));
        for (is_admitted, thread) in admitted.iter_mut().zip(&profile.threads) {
            *is_admitted &= pattern.as_ref().is_none_or(|pattern| {
                pattern.is_match(&thread.name) || scope.pattern == thread.tid.to_string()
            });
        }
        let mut threads = thread_rows(&profile, &cells, recent.clone());
        threads.retain(|row| admitted[row.id as usize]);
        let is_idle = |row: &ThreadRow| {
            // A thread that sleeps on a lock that others want, or whose memory is being looked at,
            // matters.
            let matters = row.values[LOCK_BLAME as usize] > 0
                || (metric > LOCK_BLAME && row.values[metric as usize] > 0);
            row.active <= row.values[WALL as usize] / IDLE_BELOW
                && !matters
                && scope.thread != Some(row.id)
        };
        let idle_threads = threads.iter().filter(|row| is_idle(row)).count();
        let mut shown = vec![false; admitted.len()];
        threads.retain(|row| !(scope.hides_idle && is_idle(row)));
        threads.iter().for_each(|row| {
            shown[row.id as usize] = scope.thread.is_none_or(|only| only == row.id)
        });
        let all_cells = cells.clone();
        cells.retain(|&cell| shown[profile.cells[cell].thread as usize]);
        // What an idle thread has allocated is still in use.
        let of_admitted = |&cell: &usize| {
            let thread = profile.cells[cell].thread;
            admitted[thread as usize] && scope.thread.is_none_or(|only| only == thread)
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
        let before = base.and_then(|base| Report::new(base, &base_choices).ok());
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
                    scope.whole_names,
                )
            });
            (paths, changes)
        };
        let ((top_down, changes), names) = (paths(false), Names::new(&profile, scope.whole_names));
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
        self.profile.metrics[self.metric as usize].amount(value as f64)
    }

    /// How a value per second has changed since the base.
    pub fn change(&self, [before, now]: [f64; 2]) -> String {
        format!(
            "{}{}",
            if now > before { "+" } else { "" },
            self.profile.metrics[self.metric as usize].amount(now - before)
        )
    }
}

fn thread_rows(profile: &Profile, cells: &[usize], recent: Range<u64>) -> Vec<ThreadRow> {
    let row =
        |((id, thread), values): ((Id, &rstack_tools::profile::Thread), Vec<u64>)| ThreadRow {
            id,
            active: [CPU, RUN_QUEUE, LOCK_WAIT]
                .iter()
                .map(|&metric| values[metric as usize])
                .sum(),
            values,
            place: thread.last.map(|cell| profile.cells[cell]),
            timeline: Vec::new(),
        };
    let mut rows: Vec<ThreadRow> = (0..)
        .zip(&profile.threads)
        .zip(select::by_thread(profile, cells))
        .map(row)
        .collect();
    for &index in cells {
        let cell = profile.cells[index];
        // A read may be a server's wait for work, so it alone does not make a thread busy.
        if profile
            .object_of(cell.state)
            .is_some_and(|object| object.kind.is_io() && object.kind != Kind::Read)
        {
            rows[cell.thread as usize].active += profile.value(WALL, index);
        }
    }
    let part = (recent.end - recent.start).div_ceil(MOMENTS).max(1);
    for (index, stretch) in profile.stretches(recent.clone()) {
        let (cell, start, end) = (
            profile.cells[index],
            stretch.start - recent.start,
            stretch.end - recent.start,
        );
        let (timeline, activity): (_, Activity) = (
            &mut rows[cell.thread as usize].timeline,
            profile.activity(cell.state),
        );
        timeline.resize(MOMENTS as usize, [0; 5]);
        for moment in start / part..end.div_ceil(part) {
            timeline[moment as usize][activity as usize] +=
                (end.min((moment + 1) * part) - start.max(moment * part)) as u32;
        }
    }
    rows
}
