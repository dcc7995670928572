//! The profile, summed up for one choice of metric, threads and time.

use super::threads::{self, ThreadRow};
use super::window::Window;
use regex::Regex;
use rstack_tools::analysis::counters::{self, CounterRow};
use rstack_tools::analysis::diff::{self, Change, Rates, Side};
use rstack_tools::analysis::findings::{Case, Diagnosis};
use rstack_tools::analysis::flat::Flat;
use rstack_tools::analysis::growth::{self, Site};
use rstack_tools::analysis::locks::{self, Lock};
use rstack_tools::analysis::names::{NameStyle, Names};
use rstack_tools::analysis::probes::{self, ProbeRow};
use rstack_tools::analysis::tasks::{self, TaskRow};
use rstack_tools::analysis::tree::{ROOT, Shape, Tree};
use rstack_tools::export::{Choices, Selection};
use rstack_tools::model::metric::WALL;
use rstack_tools::model::{CellId, MICROS_PER_SECOND, MetricId, Micros, Table, ThreadId};
use rstack_tools::profile::Profile;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

/// The timelines of the Threads view cover this time, unless a window is chosen.
const RECENT_SPAN: Micros = 60 * MICROS_PER_SECOND;

/// What the user has chosen to see. It holds across the views.
#[derive(Clone, Default, PartialEq)]
pub struct Scope {
    /// The metric is kept by name, since those of the heap may be added later.
    pub metric: String,
    pub window: Window,
    /// Without a window, the timelines cover all that is known, and not only the last minute.
    pub has_long_timelines: bool,
    /// The one thread that is singled out.
    pub thread: Option<ThreadId>,
    /// Only threads with this id, or with a name that matches, are shown.
    pub pattern: String,
    pub hides_idle: bool,
    pub whole_names: bool,
    pub bottom_up: bool,
    /// The trees have one node for each run of library frames.
    pub is_brief: bool,
}

impl Scope {
    /// Whether no thread is singled out, or else this one.
    fn covers(&self, thread: ThreadId) -> bool {
        self.thread.is_none_or(|only| only == thread)
    }
}

/// Matches what the user has typed, both literally and as a regular expression if it is one. Case
/// counts only if the text has a capital. An empty text gives `None`.
pub fn matcher(text: &str) -> Option<Regex> {
    if text.is_empty() {
        return None;
    }

    let ignores_case = !text.chars().any(char::is_uppercase);
    let build = |pattern: &str| {
        regex::RegexBuilder::new(pattern)
            .case_insensitive(ignores_case)
            .build()
    };

    // C++ names are full of characters that mean something else in a regular expression.
    let literal = regex::escape(text);
    let either = format!("(?:{text})|{literal}");
    build(&either).or_else(|_| build(&literal)).ok()
}

/// A call tree whose nodes keep their identity from one summary to the next.
pub struct KeyedTree {
    pub tree: Tree,
    /// For each node, a hash of its path from the root.
    pub ids: Vec<u64>,
    /// With a base, each node's total per second there and now.
    pub rates: Option<Vec<Rates>>,
}

impl KeyedTree {
    fn new(mut tree: Tree, profile: &Profile, base: Option<&Side>) -> KeyedTree {
        tree.sort_by_total();

        // Zeros hash to zero, which is the root's id. The constant keeps other nodes from that.
        let mut ids = vec![0];
        for node in &tree.nodes[1..] {
            ids.push(rustc_hash::FxBuildHasher.hash_one((ids[node.parent], node.label, 1)));
        }

        let now = Side {
            profile,
            tree: &tree,
        };
        let rates = base.map(|base| diff::by_path(base, &now));
        KeyedTree { tree, ids, rates }
    }

    /// The index of the node with this id.
    pub fn find(&self, id: u64) -> Option<usize> {
        self.ids.iter().position(|&known| known == id)
    }

    pub fn total(&self, node: usize) -> u64 {
        self.tree.total(node)[0]
    }

    /// The nodes from this one's parent up to the root.
    pub fn ancestors(&self, node: usize) -> impl Iterator<Item = usize> {
        let parent = |&node: &usize| (node != ROOT).then(|| self.tree.nodes[node].parent);
        std::iter::successors(parent(&node), parent)
    }
}

/// All that the views show for one [`Scope`].
pub struct Summary {
    /// The part of the profile that lies within the time window.
    pub profile: Arc<Profile>,
    pub metric: MetricId,
    /// The cells that pass the filters, of the threads that are shown.
    pub cells: Vec<CellId>,
    pub names: Names,
    /// All threads that pass the filters, also when one is singled out.
    pub threads: Vec<ThreadRow>,
    /// How many threads are idle, whether or not they are hidden.
    pub idle_threads: usize,
    /// The time that the timelines cover.
    pub recent: Range<Micros>,
    /// The time that is known moment by moment, whatever the window.
    pub known: Range<Micros>,
    pub top_down: KeyedTree,
    /// This tree is built only while the scope asks for it.
    pub bottom_up: Option<KeyedTree>,
    pub flat: Flat,
    /// How the functions have changed since the base, if there is one.
    pub changes: Option<Vec<Change>>,
    pub locks: Vec<Lock>,
    pub tasks: Vec<TaskRow>,
    /// These are of the whole run, whatever the window.
    pub probes: Vec<ProbeRow>,
    pub sites: Vec<Site>,
    pub counters: Vec<CounterRow>,
    pub diagnosis: Diagnosis,
    /// The length of the whole run, whatever the window.
    pub seconds: f64,
    pub achieved_hz: f64,
}

impl Summary {
    /// `choices` are those of the command line, and `scope` narrows them further.
    pub fn new(
        whole: &Arc<Profile>,
        base: Option<&Profile>,
        choices: &Choices,
        scope: &Scope,
    ) -> Summary {
        let window = scope.window.time(whole);
        let profile = match &window {
            Some(time) => Arc::new(whole.narrowed(time.clone())),
            None => Arc::clone(whole),
        };
        let known = whole.latest(Micros::MAX);
        let recent = match window {
            Some(time) => time,
            None if scope.has_long_timelines => known.clone(),
            None => whole.latest(RECENT_SPAN),
        };
        let metric = profile.metrics.named(&scope.metric).unwrap_or(WALL);

        let filtered = choices.filter.cells(&profile);
        let admitted = admitted_threads(&profile, choices, scope);
        let style = NameStyle::whole_if(scope.whole_names);
        let names = Names::new(&profile, style);

        // What an idle thread has allocated is still in use, so hiding it does not hide its sites.
        let counts_for_heap = |thread| admitted[thread] && scope.covers(thread);
        let sites = growth::sites(&profile, &cells_of(&profile, &filtered, counts_for_heap));
        let diagnosis = Diagnosis::new(&Case {
            profile: &profile,
            cells: &filtered,
            metric,
            sites: &sites,
        });

        let mut threads = threads::rows(&profile, &filtered, &diagnosis, &recent);
        threads.retain(|row| admitted[row.id]);

        let is_idle =
            |row: &ThreadRow| row.totals.is_idle(&profile, metric) && scope.thread != Some(row.id);
        let idle_threads = threads.iter().filter(|row| is_idle(row)).count();
        if scope.hides_idle {
            threads.retain(|row| !is_idle(row));
        }

        let mut shown: Table<ThreadId, bool> = admitted.ids().map(|_| false).collect();
        for row in &threads {
            shown[row.id] = scope.covers(row.id);
        }
        let cells = cells_of(&profile, &filtered, |thread| shown[thread]);

        let base_choices = Choices {
            metric: scope.metric.clone(),
            hides_idle: false,
            ..choices.clone()
        };
        let builder = TreeBuilder {
            profile: &profile,
            cells: &cells,
            metric,
            base: base.and_then(|base| select_base(base, &base_choices)),
        };
        let Trees {
            top_down,
            bottom_up,
            flat,
            changes,
        } = builder.build(scope, style);

        Summary {
            diagnosis,
            flat,
            locks: locks::locks(&profile, &cells),
            tasks: tasks::rows(&profile),
            probes: probes::rows(&profile, &cells),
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
            known,
            top_down,
            bottom_up,
            changes,
            sites,
        }
    }

    /// The tree that the Tree view shows.
    pub fn tree(&self) -> &KeyedTree {
        self.bottom_up.as_ref().unwrap_or(&self.top_down)
    }

    /// A value of the metric, with its unit.
    pub fn amount(&self, value: u64) -> String {
        self.profile.metrics[self.metric].amount(value as f64)
    }

    /// How a value per second has changed since the base.
    pub fn change(&self, Rates { base, now }: Rates) -> String {
        let sign = if now > base { "+" } else { "" };
        let amount = self.profile.metrics[self.metric].amount(now - base);
        format!("{sign}{amount}")
    }
}

/// The part of the base to compare with. There is none if the base lacks the chosen metric.
pub fn select_base<'a>(base: &'a Profile, choices: &'a Choices) -> Option<Selection<'a>> {
    Selection::new(base, choices)
        .inspect_err(|error| log::trace!("nothing is compared with the base: {error}"))
        .ok()
}

/// For each thread, whether it passes both the command line's filter and the pattern of the scope.
fn admitted_threads(profile: &Profile, choices: &Choices, scope: &Scope) -> Table<ThreadId, bool> {
    let mut admitted = choices.filter.threads(profile);
    if let Some(pattern) = matcher(&scope.pattern) {
        for (id, thread) in profile.threads.entries() {
            admitted[id] &=
                pattern.is_match(&thread.name) || scope.pattern == thread.tid.to_string();
        }
    }
    admitted
}

/// Those of the cells whose thread passes the test.
fn cells_of(profile: &Profile, cells: &[CellId], test: impl Fn(ThreadId) -> bool) -> Vec<CellId> {
    let passes = |&cell: &CellId| test(profile.cells[cell].thread);
    cells.iter().copied().filter(passes).collect()
}

/// The fields of a [`Summary`] that have these names.
struct Trees {
    top_down: KeyedTree,
    bottom_up: Option<KeyedTree>,
    flat: Flat,
    changes: Option<Vec<Change>>,
}

/// Builds the call trees of some cells, each compared with the same tree of the base.
struct TreeBuilder<'a> {
    profile: &'a Profile,
    cells: &'a [CellId],
    metric: MetricId,
    base: Option<Selection<'a>>,
}

impl TreeBuilder<'_> {
    /// The table of functions is never folded.
    fn build(&self, scope: &Scope, style: NameStyle) -> Trees {
        let (whole, changes) = self.top_down(style);
        let flat = Flat::new(&whole.tree);

        let (top_down, bottom_up) = if scope.is_brief {
            let folded_base = self.base.as_ref().map(|base| base.profile.folded());
            let base = self.base.as_ref().zip(folded_base.as_ref());
            let folded = TreeBuilder {
                profile: &self.profile.folded(),
                base: base.map(|(base, folded)| base.folded_in(folded)),
                ..*self
            };
            (
                folded.top_down(style).0,
                scope.bottom_up.then(|| folded.bottom_up()),
            )
        } else {
            (whole, scope.bottom_up.then(|| self.bottom_up()))
        };
        Trees {
            top_down,
            bottom_up,
            flat,
            changes,
        }
    }

    /// The tree from callers to callees and, with a base, how each function has changed.
    fn top_down(&self, style: NameStyle) -> (KeyedTree, Option<Vec<Change>>) {
        let shape = Shape::default();
        let base_tree = self.base_tree(shape);
        let base = self.base_side(base_tree.as_ref());
        let paths = self.paths(shape, base.as_ref());

        let now = Side {
            profile: self.profile,
            tree: &paths.tree,
        };
        let changes = base.map(|base| diff::changes(&base, &now, style));
        (paths, changes)
    }

    fn bottom_up(&self) -> KeyedTree {
        let shape = Shape {
            bottom_up: true,
            ..Shape::default()
        };
        let base_tree = self.base_tree(shape);
        let base = self.base_side(base_tree.as_ref());
        self.paths(shape, base.as_ref())
    }

    fn paths(&self, shape: Shape, base: Option<&Side>) -> KeyedTree {
        let tree = Tree::new(self.profile, self.cells, &[self.metric], shape);
        KeyedTree::new(tree, self.profile, base)
    }

    fn base_tree(&self, shape: Shape) -> Option<Tree> {
        let base = self.base.as_ref()?;
        Some(Tree::new(base.profile, &base.cells, &[base.metric], shape))
    }

    fn base_side<'a>(&'a self, base_tree: Option<&'a Tree>) -> Option<Side<'a>> {
        Some(Side {
            profile: self.base.as_ref()?.profile,
            tree: base_tree?,
        })
    }
}
