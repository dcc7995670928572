//! Finding the cycles among the orders of locks that can deadlock.
//!
//! A cycle can deadlock only if all its steps can be under way at once. So each step needs a thread of
//! its own, no two may hold a lock that keeps the other out, and each must have to wait for the next.

use crate::heap::Site;
use crate::heap::misuse::MAX_REPORTS;
use crate::sys::Tid;
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

const MAX_TAKINGS: usize = 200_000;
/// The same order is kept for so many threads.
const THREADS_OF_ORDER: usize = 3;
const MAX_CYCLE: usize = 16;
/// So many steps are tried in the search for longer cycles through one edge, and in all at one time.
const TRIES_OF_EDGE: usize = 20_000;
const TRIES_AT_ONCE: usize = 2_000_000;
/// For how many threads, and how many locks of each, the holds that we have not seen begin are kept.
const MAX_UNSEEN: usize = 10_000;
const MAX_UNSEEN_OF_THREAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LockId {
    /// Its address, with the mark of an rwlock.
    pub key: u64,
    /// 0 if it cannot be told from others that have had its address.
    pub life: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hold {
    pub lock: LockId,
    /// It is for reading.
    pub is_shared: bool,
    /// It may be over.
    pub is_doubtful: bool,
}

/// A thread has taken a lock, for which it would have waited, while it held others.
pub struct Taking {
    pub held: Vec<Hold>,
    pub taken: Hold,
    /// As the process knows it.
    pub thread: Tid,
    pub site: Site,
}

impl Taking {
    /// The holds that are sure enough to be part of a cycle.
    fn sure_holds(&self) -> impl Iterator<Item = Hold> {
        let holds = self.held.iter().copied();
        holds.filter(|it| it.lock.life != 0 && !it.is_doubtful && it.lock != self.taken.lock)
    }
}

pub struct Step {
    pub held: LockId,
    pub taken: LockId,
    pub thread: Tid,
    pub site: Site,
}

#[derive(Default)]
pub struct Orders {
    /// Each with its number in the order of arrival.
    takings: Vec<(u64, Taking)>,
    count: u64,
    /// The takings up to this number have been searched from.
    searched: u64,
    threads: FxHashMap<(Vec<Hold>, Hold), Vec<Tid>>,
    /// The latest life at each key.
    lives: FxHashMap<u64, u64>,
    /// The keys of the locks that a thread has released without being seen to take them. Each was held
    /// in all its takings up to a number.
    unseen: FxHashMap<Tid, Vec<(u64, u64)>>,
    reported_locks: FxHashSet<Vec<LockId>>,
    reported_stacks: FxHashSet<Vec<u32>>,
    pub is_full: bool,
    pub has_given_up: bool,
}

/// One lock that a taking holds, as an edge to the lock that it has taken.
#[derive(Clone, Copy)]
struct Edge<'a> {
    held: Hold,
    number: u64,
    taking: &'a Taking,
}

impl Orders {
    pub fn add(&mut self, taking: Taking) {
        if self.takings.len() >= MAX_TAKINGS {
            self.is_full = true;
            return;
        }
        for hold in taking
            .held
            .iter()
            .chain([&taking.taken])
            .filter(|it| !it.is_doubtful)
        {
            self.lives.insert(hold.lock.key, hold.lock.life);
        }

        let threads = self
            .threads
            .entry((taking.held.clone(), taking.taken))
            .or_default();
        if threads.len() < THREADS_OF_ORDER && !threads.contains(&taking.thread) {
            threads.push(taking.thread);
            self.count += 1;
            self.takings.push((self.count, taking));
        }
    }

    /// Notes that a thread has held a lock in all that it has done so far.
    pub fn add_unseen_hold(&mut self, thread: Tid, key: u64) {
        if self.unseen.len() < MAX_UNSEEN {
            let holds = self.unseen.entry(thread).or_default();
            if holds.len() < MAX_UNSEEN_OF_THREAD && holds.iter().all(|it| it.0 != key) {
                holds.push((key, self.count));
            }
        }
    }

    /// The cycles through the takings since the last call. Each set of locks is given once, and so is
    /// each set of stacks.
    pub fn new_cycles(&mut self) -> Vec<Vec<Step>> {
        if self.searched == self.count {
            return Vec::new();
        }

        let mut search = Search::new(self);
        let found = search.run(self.searched);
        self.has_given_up |= search.has_given_up;
        self.searched = self.count;
        self.forget_ended_lives();
        found
            .into_iter()
            .filter(|cycle| self.is_news(cycle))
            .collect()
    }

    fn is_news(&mut self, cycle: &[Step]) -> bool {
        let mut locks = Vec::from_iter(cycle.iter().map(|step| step.held));
        let mut stacks = Vec::from_iter(cycle.iter().map(|step| step.site.stack));
        locks.sort_unstable();
        stacks.sort_unstable();
        stacks.dedup();

        self.reported_locks.len() < MAX_REPORTS
            && !self.reported_locks.contains(&locks)
            && self.reported_stacks.insert(stacks)
            && self.reported_locks.insert(locks)
    }

    /// Drops the takings that can be part of no later cycle, since their locks are gone.
    fn forget_ended_lives(&mut self) {
        let lives = &self.lives;
        let is_alive = |hold: &Hold| lives.get(&hold.lock.key) == Some(&hold.lock.life);
        let can_recur = |held: &[Hold], taken: &Hold| is_alive(taken) && held.iter().any(is_alive);

        self.takings
            .retain(|(_, it)| can_recur(&it.held, &it.taken));
        self.threads
            .retain(|(held, taken), _| can_recur(held, taken));
    }

    /// The key of each lock that a thread has held during a taking, and whether that was for reading.
    fn outer_locks(&self, edge: Edge) -> impl Iterator<Item = (u64, bool)> + Clone {
        let seen = edge
            .taking
            .held
            .iter()
            .map(|it| (it.lock.key, it.is_shared));
        let unseen = self.unseen.get(&edge.taking.thread).into_iter().flatten();
        let unseen = unseen.filter(move |&&(_, until)| edge.number <= until);
        seen.chain(unseen.map(|&(key, _)| (key, false)))
    }

    fn can_coincide(&self, one: Edge, other: Edge) -> bool {
        let theirs = self.outer_locks(other);
        let keeps_out = |(key, is_shared): (u64, bool)| {
            theirs.clone().any(|it| it.0 == key && !(is_shared && it.1))
        };
        one.taking.thread != other.taking.thread && !self.outer_locks(one).any(keeps_out)
    }
}

/// Whether the thread of one edge has to wait for that of the next.
fn waits_for(one: Edge, next: Edge) -> bool {
    let wanted = one.taking.taken;
    wanted.lock == next.held.lock && !(wanted.is_shared && next.held.is_shared)
}

struct Search<'a> {
    orders: &'a Orders,
    /// The edges that lie on any cycle: all of them, by their held locks, and by both their locks.
    edges: Vec<Edge<'a>>,
    from: FxHashMap<LockId, Vec<Edge<'a>>>,
    between: FxHashMap<(LockId, LockId), Vec<Edge<'a>>>,
    tries_left: usize,
    has_given_up: bool,
}

impl<'a> Search<'a> {
    fn new(orders: &'a Orders) -> Search<'a> {
        let mut edges = Vec::new();
        for &(number, ref taking) in &orders.takings {
            edges.extend(taking.sure_holds().map(|held| Edge {
                held,
                number,
                taking,
            }));
        }

        let ends = |edge: &Edge| (edge.held.lock, edge.taking.taken.lock);
        let graph = DiGraphMap::<LockId, (), FxBuildHasher>::from_edges(edges.iter().map(ends));
        let mut component = FxHashMap::default();
        for (index, locks) in kosaraju_scc(&graph).into_iter().enumerate() {
            component.extend(locks.into_iter().map(|lock| (lock, index)));
        }
        edges.retain(|edge| component[&ends(edge).0] == component[&ends(edge).1]);

        let (mut from, mut between) = (FxHashMap::default(), FxHashMap::default());
        for edge in &edges {
            Vec::push(from.entry(edge.held.lock).or_default(), *edge);
            Vec::push(between.entry(ends(edge)).or_default(), *edge);
        }
        Search {
            orders,
            edges,
            from,
            between,
            tries_left: 0,
            has_given_up: false,
        }
    }

    /// A shortest cycle through each edge whose number is above `searched`.
    fn run(&mut self, searched: u64) -> Vec<Vec<Step>> {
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
                .all(|&edge| self.orders.can_coincide(edge, next))
    }

    /// The cycle that one more edge makes of a path. It starts with its oldest step.
    fn closed(&self, path: &[Edge<'a>]) -> Option<Vec<Step>> {
        let ends = (path[path.len() - 1].taking.taken.lock, path[0].held.lock);
        let closes = |&&edge: &&Edge| self.can_follow(path, edge) && waits_for(edge, path[0]);
        let last = self
            .between
            .get(&ends)?
            .iter()
            .take(TRIES_OF_EDGE / 10)
            .find(closes)?;

        let mut cycle = [path, &[*last]].concat();
        let oldest = (0..cycle.len()).min_by_key(|&index| cycle[index].number)?;
        cycle.rotate_left(oldest);
        let step = |edge: Edge| Step {
            held: edge.held.lock,
            taken: edge.taking.taken.lock,
            thread: edge.taking.thread,
            site: edge.taking.site,
        };
        Some(cycle.into_iter().map(step).collect())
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
