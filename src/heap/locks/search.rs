//! The search for the cycles that can deadlock.
//!
//! A cycle can deadlock only if all its steps can be under way at once. So each step needs a thread of
//! its own, no two may hold a lock that keeps the other out, and each must have to wait for the next.

use super::takings::{Edge, LockId, Step, Takings};
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

const MAX_CYCLE: usize = 16;
/// So many steps are tried in the search for longer cycles through one edge, and in all at one time.
const TRIES_OF_EDGE: usize = 20_000;
const TRIES_AT_ONCE: usize = 2_000_000;
/// So many edges between the same two locks are tried as the last of a cycle.
const MAX_PARALLEL: usize = 2000;

/// Whether the thread of one edge has to wait for that of the next.
fn waits_for(one: Edge, next: Edge) -> bool {
    let wanted = one.taking.taken;
    wanted.lock == next.held.lock && !(wanted.is_shared && next.held.is_shared)
}

fn ends_of(edge: &Edge) -> (LockId, LockId) {
    (edge.held.lock, edge.taking.taken.lock)
}

pub struct Search<'a> {
    takings: &'a Takings,
    /// The edges that lie on any cycle: all of them, by their held locks, and by both their locks.
    edges: Vec<Edge<'a>>,
    from: FxHashMap<LockId, Vec<Edge<'a>>>,
    between: FxHashMap<(LockId, LockId), Vec<Edge<'a>>>,
    tries_left: usize,
    pub has_given_up: bool,
}

impl<'a> Search<'a> {
    pub fn new(takings: &'a Takings) -> Search<'a> {
        let mut edges = Vec::from_iter(takings.edges());
        let graph = DiGraphMap::<LockId, (), FxBuildHasher>::from_edges(edges.iter().map(ends_of));
        let mut component = FxHashMap::default();
        for (index, locks) in kosaraju_scc(&graph).into_iter().enumerate() {
            component.extend(locks.into_iter().map(|lock| (lock, index)));
        }
        edges.retain(|edge| component[&ends_of(edge).0] == component[&ends_of(edge).1]);

        let (mut from, mut between) = (FxHashMap::default(), FxHashMap::default());
        for edge in &edges {
            Vec::push(from.entry(edge.held.lock).or_default(), *edge);
            Vec::push(between.entry(ends_of(edge)).or_default(), *edge);
        }
        Search {
            takings,
            edges,
            from,
            between,
            tries_left: 0,
            has_given_up: false,
        }
    }

    /// A shortest cycle through each edge whose number is above `searched`.
    pub fn run(&mut self, searched: u64) -> Vec<Vec<Step>> {
        let mut cycles = Vec::new();
        let mut tries_left = TRIES_AT_ONCE;

        for edge in std::mem::take(&mut self.edges) {
            if edge.number <= searched {
                continue;
            }
            let allowed = tries_left.min(TRIES_OF_EDGE);
            self.tries_left = allowed;
            cycles.extend(self.shortest_through(edge));
            tries_left -= allowed - self.tries_left;
        }
        cycles
    }

    fn shortest_through(&mut self, edge: Edge<'a>) -> Option<Vec<Step>> {
        let mut paths = vec![vec![edge]];
        for _ in 1..MAX_CYCLE {
            if let Some(cycle) = paths.iter().find_map(|path| self.closed(path)) {
                return Some(cycle);
            }
            paths = paths.iter().flat_map(|path| self.longer(path)).collect();
            if paths.is_empty() {
                return None;
            }
        }
        self.has_given_up = true;
        None
    }

    fn can_follow(&self, path: &[Edge], next: Edge) -> bool {
        waits_for(path[path.len() - 1], next)
            && path
                .iter()
                .all(|&edge| self.takings.can_coincide(edge, next))
    }

    /// The cycle that one more edge makes of a path. It starts with the two locks that any thread has taken
    /// first, which does not depend on when the search runs.
    fn closed(&self, path: &[Edge<'a>]) -> Option<Vec<Step>> {
        let ends = (path[path.len() - 1].taking.taken.lock, path[0].held.lock);
        let closes = |&&edge: &&Edge| self.can_follow(path, edge) && waits_for(edge, path[0]);
        let last = self
            .between
            .get(&ends)?
            .iter()
            .take(MAX_PARALLEL)
            .find(closes)?;

        let mut cycle = [path, &[*last]].concat();
        let first_seen = |edge: &Edge| self.between[&ends_of(edge)][0].number;
        let oldest = (0..cycle.len()).min_by_key(|&index| first_seen(&cycle[index]))?;
        cycle.rotate_left(oldest);
        Some(cycle.into_iter().map(Step::from).collect())
    }

    /// The paths that one more edge makes of a path, without a cycle.
    fn longer(&mut self, path: &[Edge<'a>]) -> Vec<Vec<Edge<'a>>> {
        let nexts = self.from.get(&path[path.len() - 1].taking.taken.lock);
        let nexts = nexts.map_or(&[][..], Vec::as_slice);
        let tried = nexts.len().min(self.tries_left);
        self.has_given_up |= tried < nexts.len();
        self.tries_left -= tried;

        let is_fresh = |next: &Edge| path.iter().all(|it| it.held.lock != next.taking.taken.lock);
        let fitting = nexts[..tried]
            .iter()
            .filter(|it| is_fresh(it) && self.can_follow(path, **it));
        fitting.map(|next| [path, &[*next]].concat()).collect()
    }
}
