//! The orders in which threads have taken locks, and which of them can be under way at once.

use crate::heap::Site;
use crate::sys::Tid;
use rustc_hash::FxHashMap;

const MAX_TAKINGS: usize = 200_000;
/// The same order is kept for so many threads.
const THREADS_OF_ORDER: usize = 3;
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
#[derive(Clone)]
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

/// One lock that a taking holds, as an edge to the lock that it has taken.
#[derive(Clone, Copy)]
pub struct Edge<'a> {
    pub held: Hold,
    pub number: u64,
    pub taking: &'a Taking,
}

/// An [`Edge`] that outlasts its taking's place among the [`Takings`].
pub struct Step {
    pub held: Hold,
    number: u64,
    pub taking: Taking,
}

impl From<Edge<'_>> for Step {
    fn from(edge: Edge) -> Step {
        Step {
            held: edge.held,
            number: edge.number,
            taking: edge.taking.clone(),
        }
    }
}

impl Step {
    pub fn edge(&self) -> Edge<'_> {
        Edge {
            held: self.held,
            number: self.number,
            taking: &self.taking,
        }
    }
}

#[derive(Default)]
pub struct Takings {
    /// Each with its number in the order of arrival.
    takings: Vec<(u64, Taking)>,
    pub count: u64,
    threads: FxHashMap<(Vec<Hold>, Hold), Vec<Tid>>,
    /// The latest life at each key.
    lives: FxHashMap<u64, u64>,
    /// The keys of the locks that a thread has released without being seen to take them. Each was held
    /// in all its takings up to a number.
    unseen: FxHashMap<Tid, Vec<(u64, u64)>>,
    pub is_full: bool,
}

impl Takings {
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

    pub fn edges(&self) -> impl Iterator<Item = Edge<'_>> {
        self.takings.iter().flat_map(|&(number, ref taking)| {
            taking.sure_holds().map(move |held| Edge {
                held,
                number,
                taking,
            })
        })
    }

    pub fn can_all_coincide(&self, cycle: &[Step]) -> bool {
        let mut steps = cycle.iter().enumerate();
        steps.all(|(index, step)| {
            cycle[..index]
                .iter()
                .all(|it| self.can_coincide(it.edge(), step.edge()))
        })
    }

    /// Each thread of a cycle, with each outer lock of the other steps that it was not seen to take.
    pub fn doubts(&self, cycle: &[Step]) -> Vec<(Tid, u64)> {
        let all = Vec::from_iter(cycle.iter().flat_map(|step| self.outer_locks(step.edge())));

        let mut doubts = Vec::new();
        for step in cycle {
            let own = self.outer_locks(step.edge());
            let is_unseen =
                |&key: &u64| key != step.taking.taken.lock.key && own.clone().all(|it| it.0 != key);
            let unseen = all.iter().map(|&(key, _)| key).filter(is_unseen);
            doubts.extend(unseen.map(|key| (step.taking.thread, key)));
        }
        doubts
    }

    /// Drops the takings that can be part of no later cycle, since their locks are gone.
    pub fn forget_ended_lives(&mut self) {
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

    pub fn can_coincide(&self, one: Edge, other: Edge) -> bool {
        let theirs = self.outer_locks(other);
        let keeps_out = |(key, is_shared): (u64, bool)| {
            theirs.clone().any(|it| it.0 == key && !(is_shared && it.1))
        };
        one.taking.thread != other.taking.thread && !self.outer_locks(one).any(keeps_out)
    }
}
