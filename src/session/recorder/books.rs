//! Writing a run's records: its clock, the things that it numbers, and the time that threads have
//! spent.

use super::account::{Episode, Stretch};
use super::blame::Blame;
use super::stacks::Stacks;
use crate::inspect::wait::{Kind, Object};
use crate::model::record::{Record, State};
use crate::model::{Id, MICROSECOND, MILLISECOND, Nanos, ObjectId, StackId, ThreadId};
use crate::symbol::Symbolizer;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::Stack;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// Beyond this many locks, and as many other things waited for, new ones are known by their kind
/// alone.
const MAX_OBJECTS: usize = 20_000;
const MAX_NOTES: usize = 100;
/// Time that many threads have spent side by side is written in pieces of at most this length.
const LONGEST_PIECE: u64 = 250 * MILLISECOND / MICROSECOND;

pub struct Books {
    pub root: Arc<Process>,
    /// The processes that are followed, and those that have exited until their last counts have
    /// come.
    pub processes: FxHashMap<Tid, Arc<Process>>,
    pub records: Vec<Record>,
    pub symbols: Symbolizer,
    pub blame: Blame,
    start: Nanos,
    /// The run's clock, in microseconds, and where it stood at the end of the last gap.
    clock: u64,
    resumed: u64,
    stacks: Stacks,
    /// The same address in two processes is two locks.
    objects: FxHashMap<(Tid, Object), ObjectId>,
    locks: FxHashSet<ObjectId>,
    notes: FxHashSet<String>,
}

impl Books {
    pub fn new(root: Arc<Process>, start: Nanos) -> Books {
        Books {
            root,
            processes: FxHashMap::default(),
            records: Vec::new(),
            symbols: Symbolizer::new(false),
            blame: Blame::default(),
            start,
            clock: 0,
            resumed: 0,
            stacks: Stacks::default(),
            objects: FxHashMap::default(),
            locks: FxHashSet::default(),
            notes: FxHashSet::default(),
        }
    }

    /// The moment that the run's clock stands at.
    pub fn now(&self) -> Nanos {
        self.start + self.clock * MICROSECOND
    }

    pub fn elapsed(&self) -> Nanos {
        self.clock * MICROSECOND
    }

    /// When the run began, or went on after its last gap.
    pub fn resumed(&self) -> Nanos {
        self.start + self.resumed * MICROSECOND
    }

    /// A moment as the run's clock has it, within the time since the last gap.
    fn on_clock(&self, at: Nanos) -> u64 {
        (at.saturating_sub(self.start) / MICROSECOND).clamp(self.resumed, self.clock)
    }

    pub fn tick(&mut self, at: Nanos, taken: u32, due: u32, lost: u64) {
        let elapsed = at.saturating_sub(self.now()) / MICROSECOND;
        self.clock += elapsed;
        self.records.push(Record::Tick {
            elapsed,
            taken,
            due,
            lost,
        });
    }

    /// Moves the clock over a time in which nothing was sampled.
    pub fn skip_to(&mut self, at: Nanos) {
        self.tick(at, 0, 1, 0);
        self.resumed = self.clock;
    }

    pub fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES && self.notes.insert(note.clone()) {
            self.records.push(Record::Note(note));
        }
    }

    pub fn thread_name(&self, pid: Tid, tid: Tid) -> String {
        self.processes
            .get(&pid)
            .unwrap_or(&self.root)
            .stat(tid)
            .map_or_else(|| self.root.command(), |stat| stat.name)
    }

    pub fn stack(&mut self, pid: Tid, stack: &Stack) -> StackId {
        let process = self.processes.get(&pid).unwrap_or(&self.root);
        self.stacks
            .of(stack, process, &mut self.symbols, &mut self.records)
    }

    /// A stack of one frame that is not code.
    pub fn remark(&mut self, text: &str) -> StackId {
        self.stacks.remark(text.into(), None, &mut self.records)
    }

    pub fn object(&mut self, pid: Tid, object: &Object) -> ObjectId {
        let mut key = (
            if object.address.is_some() { pid } else { 0 },
            object.clone(),
        );
        let is_lock = object.kind.is_lock();
        let of_its_sort = if is_lock {
            self.locks.len()
        } else {
            self.objects.len() - self.locks.len()
        };
        if of_its_sort >= MAX_OBJECTS && !self.objects.contains_key(&key) {
            key = (0, Object::of_kind(object.kind));
        }

        let next = ObjectId::from_index(self.objects.len());
        *self.objects.entry(key).or_insert_with_key(|(_, object)| {
            self.locks.extend(is_lock.then_some(next));
            self.records.push(Record::Object(object.clone()));
            next
        })
    }

    fn lock_of(&self, state: State) -> Option<ObjectId> {
        state.object().filter(|object| self.locks.contains(object))
    }

    /// Records that a thread is in an episode, whose time goes on with the clock.
    pub fn enter(&mut self, row: ThreadId, tid: Tid, Episode { place, since, .. }: Episode) {
        let ago = self.clock - self.on_clock(since);
        self.records.push(Record::Enter {
            thread: row,
            ago,
            stack: place.stack,
            state: place.state,
        });
        if let Some(lock) = self.lock_of(place.state) {
            self.blame.enter(lock, tid, ago * MICROSECOND);
        }
    }

    pub fn end_episode(&mut self, row: ThreadId, tid: Tid, episode: Episode, until: Nanos) {
        let (place, end) = (episode.place, self.on_clock(until));
        if !episode.is_entered {
            return self.add_time(
                row,
                tid,
                (place.stack, place.state),
                end,
                end.saturating_sub(self.on_clock(episode.since)),
            );
        }

        self.records.push(Record::Leave {
            thread: row,
            ago: self.clock - end,
        });
        if let Some(lock) = self.lock_of(place.state) {
            self.blame.leave(lock, (self.clock - end) * MICROSECOND);
        }
    }

    /// Records time from a pool, around the moment of its sample.
    pub fn spend(
        &mut self,
        row: ThreadId,
        tid: Tid,
        Stretch {
            stack,
            state,
            at,
            length,
        }: Stretch,
    ) {
        let mut left = (length + MICROSECOND / 2) / MICROSECOND;
        let longest =
            if tid == 0 { LONGEST_PIECE } else { u64::MAX }.min(self.clock - self.resumed);
        if left == 0 || longest == 0 {
            return;
        }

        let stack = stack.unwrap_or_else(|why| self.stack(0, &Stack::missing(why)));
        let state = state
            .unwrap_or_else(|| State::waiting_for(self.object(0, &Object::of_kind(Kind::Syscall))));
        while left > 0 {
            let piece = left.min(longest);
            let end = self
                .on_clock(at + piece * MICROSECOND / 2)
                .max(self.resumed + piece);
            self.add_time(row, tid, (stack, state), end, piece);
            left -= piece;
        }
    }

    fn add_time(
        &mut self,
        row: ThreadId,
        tid: Tid,
        (stack, state): (StackId, State),
        end: u64,
        length: u64,
    ) {
        if length > 0 {
            self.records.push(Record::Spent {
                thread: row,
                ago: self.clock - end,
                length,
                stack,
                state,
            });
        }
        if let Some(lock) = self.lock_of(state) {
            self.blame.add_time(lock, tid, length * MICROSECOND);
        }
    }
}
