//! Making a run's records. Whatever a record refers to by an id has been introduced before it, and
//! all time that is recorded as waiting for a lock reaches [`Blame`] too. All blocked time
//! that is over reaches [`Wakers`].

use super::account::{EndedEpisode, Episode, PlacedTime, SleepSite};
use super::blame::Blame;
use super::clock::{RunClock, round_to_micros};
use super::objects::Objects;
use super::spins::Spins;
use super::stays::EndedStay;
use super::wakers::Wakers;
use crate::budget::Allowance;
use crate::inspect::Inspector;
use crate::inspect::guards::Suspect;
use crate::inspect::wait::{Kind, Object};
use crate::model::record::{Record, State, Stay};
use crate::model::{MICROSECOND, MILLISECOND, Micros, Nanos, ObjectId, StackId, ThreadId};
use crate::profile::LEAST_PAUSE;
use crate::session::stacks::Stacks;
use crate::session::tasks::Hints;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::Stack;
use log::debug;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// The id that stands for all the threads of the shared row.
pub const SHARED_TID: Tid = 0;

/// The frame that sets the CPU time of wake-ups apart from that of the call itself.
const WAKING_UP: &str = "[waking up]";
/// Following code may take one part in so many of a CPU, and may save up this much.
const FOLLOWING_SHARE: u64 = 16;
const FOLLOWING_BURST: Nanos = 300 * MILLISECOND;
const MAX_NOTES: usize = 100;
/// Time that many threads have spent side by side is written in pieces of at most this length.
const LONGEST_SHARED_PIECE: Micros = 250 * MILLISECOND / MICROSECOND;

/// Time that a thread has spent in one stack and state, and that ended `ago`.
struct Span {
    stack: StackId,
    state: State,
    ago: Micros,
    length: Micros,
}

/// The records that the sinks have yet to get, and the clock and tables that they refer to.
pub struct Emitter {
    /// The process that the user named or had us start.
    pub root: Arc<Process>,
    pub records: Vec<Record>,
    pub inspector: Inspector,
    pub blame: Blame,
    pub spins: Spins,
    pub task_hints: Hints,
    /// For following the target's code, to find guards and the locks that are spun for.
    pub following: Allowance,
    /// `None` in a run that learns of no wake-ups.
    pub wakers: Option<Wakers>,
    /// The processes that are followed, and those that have exited until their last counts have
    /// come.
    processes: FxHashMap<Tid, Arc<Process>>,
    clock: RunClock,
    pub stacks: Stacks,
    objects: Objects,
    notes: FxHashSet<String>,
}

impl Emitter {
    pub fn new(root: Arc<Process>, inspector: Inspector, start: Nanos) -> Emitter {
        Emitter {
            root,
            records: Vec::new(),
            inspector,
            blame: Blame::default(),
            spins: Spins::default(),
            task_hints: Hints::default(),
            following: Allowance::new(FOLLOWING_SHARE, FOLLOWING_BURST),
            wakers: None,
            processes: FxHashMap::default(),
            clock: RunClock::new(start),
            stacks: Stacks::default(),
            objects: Objects::default(),
            notes: FxHashSet::default(),
        }
    }

    pub fn push(&mut self, record: Record) {
        self.records.push(record);
    }

    /// Records a warning for the user, unless it has been given before.
    pub fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES && self.notes.insert(note.clone()) {
            self.push(Record::Note(note));
        }
    }

    pub fn clock(&self) -> &RunClock {
        &self.clock
    }

    /// The moment of the latest tick.
    pub fn now(&self) -> Nanos {
        self.clock.now()
    }

    /// Moves the clock to `at`. The counts are those of [`Record::Tick`]. Here `due` counts every
    /// followed thread, and not only those that the ticker calls due.
    pub fn tick(&mut self, at: Nanos, taken: u32, due: u32, lost: u64) {
        let elapsed = self.clock.advance_to(at);
        self.push(Record::Tick {
            elapsed,
            taken,
            due,
            lost,
        });
    }

    /// Moves the clock over a time in which nothing was sampled.
    pub fn skip_to(&mut self, at: Nanos) {
        self.tick(at, 0, 1, 0);
        self.clock.resume();
    }

    pub fn follow(&mut self, process: &Arc<Process>) {
        self.processes.insert(process.pid(), Arc::clone(process));
        self.inspector.follow(process);
    }

    /// The processes that have not exited.
    pub fn followed_processes(&self) -> Vec<Arc<Process>> {
        let processes = self.processes.values();
        let followed = processes.filter(|process| self.inspector.follows(process.pid()));
        followed.cloned().collect()
    }

    /// Lets go of a process that the inspector has forgotten. Until then, its late samples can
    /// still be named.
    pub fn drop_process_if_gone(&mut self, pid: Tid) {
        if !self.inspector.follows(pid) {
            self.processes.remove(&pid);
        }
    }

    /// Reads a thread's name from `/proc`.
    pub fn read_thread_name(&self, pid: Tid, tid: Tid) -> String {
        let process = self.processes.get(&pid).unwrap_or(&self.root);
        let Some(stat) = process.stat(tid) else {
            debug!("cannot read the name of thread {tid}, so it is named after the command");
            return self.root.command();
        };
        stat.name
    }

    pub fn stack_id(&mut self, pid: Tid, stack: &Stack) -> StackId {
        let process = self.processes.get(&pid).unwrap_or(&self.root);
        if self.inspector.follows(pid) {
            self.task_hints.add_stack(process, stack);
        }
        let records = &mut self.records;
        self.stacks
            .id_of(stack, process, &mut self.inspector, records)
    }

    /// The id of a stack of the run's own process, whose thread has just entered a function.
    pub fn entry_stack_id(&mut self, stack: &Stack) -> StackId {
        let (inspector, records) = (&mut self.inspector, &mut self.records);
        self.stacks
            .id_of_entry(stack, &self.root, inspector, records)
    }

    /// The id of a stack of one frame that is not code.
    pub fn remark_id(&mut self, text: &str) -> StackId {
        self.stacks
            .remark(None, text.into(), None, &mut self.records)
    }

    /// The id of a stack with a remark before its outermost frame.
    pub fn marked_id(&mut self, text: &str, stack: StackId) -> StackId {
        self.stacks.marked(text, stack, &mut self.records)
    }

    pub fn object_id(&mut self, pid: Tid, object: &Object) -> ObjectId {
        self.objects.id_of(pid, object, &mut self.records)
    }

    /// The name of a lock that was introduced without one. The variables of its first few waiters
    /// are asked for it.
    pub fn name_lock(&mut self, pid: Tid, lock: ObjectId, waiter: &Suspect) -> Option<String> {
        let find = || self.inspector.name_awaited_lock(pid, waiter);
        let has_copy = waiter.snapshot.is_some();
        self.objects
            .late_name(lock, has_copy, find, &mut self.records)
    }

    /// Records that a thread is in an episode, whose time goes on with the clock.
    pub fn enter_episode(&mut self, row: ThreadId, tid: Tid, episode: Episode) {
        let ago = self.clock.ago(episode.since);
        self.push(Record::Enter {
            thread: row,
            ago,
            stack: episode.site.stack,
            state: episode.site.state,
        });
        if let Some(lock) = self.objects.lock_of(episode.site.state) {
            self.blame.enter_episode(lock, tid, ago * MICROSECOND);
        }
    }

    /// Records the end of an episode, or the whole of one whose start has no record.
    pub fn end_episode(&mut self, row: ThreadId, tid: Tid, ended: EndedEpisode) {
        let EndedEpisode { episode, until } = ended;
        let ago = self.clock.ago(until);
        let length = self.clock.ago(episode.since).saturating_sub(ago);

        // Only an episode with a start of its own can be a stall.
        let needs_start = !episode.is_entered && tid != SHARED_TID && length >= LEAST_PAUSE;
        if needs_start {
            self.enter_episode(row, tid, episode);
        }

        if episode.is_entered || needs_start {
            self.push(Record::Leave { thread: row, ago });
            if let Some(lock) = self.objects.lock_of(episode.site.state) {
                self.blame.leave_episode(lock, ago * MICROSECOND);
            }
            self.add_ended_sleep(episode.site, tid, length);
        } else {
            let span = Span {
                stack: episode.site.stack,
                state: episode.site.state,
                ago,
                length,
            };
            self.add_span(row, tid, span);
            self.add_ended_sleep(episode.site, tid, length);
        }
    }

    fn add_ended_sleep(&mut self, site: SleepSite, tid: Tid, length: Micros) {
        if let Some(wakers) = &mut self.wakers {
            wakers.add_time(site, tid, length * MICROSECOND);
        }
    }

    pub fn add_stay(&mut self, row: ThreadId, stay: &EndedStay) {
        let ago = self.clock.ago(stay.until);
        self.push(Record::Stay(Stay {
            thread: row,
            ago,
            length: self.clock.ago(stay.since) - ago,
            samples: stay.samples,
            call: stay.call,
            stack: stay.stack,
        }));
    }

    /// Records time from a pool, around the moment of its sample.
    pub fn add_placed_time(&mut self, row: ThreadId, tid: Tid, time: PlacedTime) {
        let since_resumed = self.clock.since_resumed();
        let longest_piece = if tid == SHARED_TID {
            since_resumed.min(LONGEST_SHARED_PIECE)
        } else {
            since_resumed
        };
        let mut left = round_to_micros(time.length);
        if left == 0 || longest_piece == 0 {
            return;
        }

        let stack = match time.stack {
            Ok(stack) if time.is_wake_up => {
                self.stacks
                    .remark(Some(stack), WAKING_UP.into(), None, &mut self.records)
            }
            Ok(stack) => stack,
            Err(why) => self.stack_id(0, &Stack::missing(why)),
        };
        let signs = self.stacks.signs(stack);
        let sampled = time.stack.unwrap_or(stack);
        let state = match time.state {
            Some(State::RUNNING) if signs.is_spinning => self.spinning(sampled, Kind::Spin),
            Some(State::QUEUED) if signs.is_spinning && signs.yields => {
                self.spinning(sampled, Kind::Yield)
            }
            Some(state) => state,
            None => State::waiting_for(self.object_id(0, &Object::of_kind(Kind::Syscall))),
        };

        if time.state.is_none_or(|state| state.object().is_some()) {
            self.add_ended_sleep(SleepSite { stack, state }, tid, left);
        }

        while left > 0 {
            let length = left.min(longest_piece);
            let centred = self.clock.ago(time.at + length * MICROSECOND / 2);
            let span = Span {
                stack,
                state,
                // The piece must not begin before the run did, or in a gap.
                ago: centred.min(since_resumed - length),
                length,
            };
            self.add_span(row, tid, span);
            left -= length;
        }
    }

    /// Notes a sample that spins. With a copy of its stack, it can tell for which lock.
    pub fn add_spinner(&mut self, pid: Tid, stack: StackId, suspect: Option<&Suspect>) {
        let now = self.now();
        self.spins.add_sample(now);
        let explain = |it| {
            self.following
                .spend(|| self.inspector.explain_spinning(pid, it))?
        };
        let Some(lock) = suspect.and_then(explain) else {
            return;
        };

        let id = self.object_id(pid, &lock.object);
        self.blame.add_spinner(id, pid, &lock, now);
        self.spins.set_lock(stack, pid, id, lock.object);
    }

    fn spinning(&mut self, stack: StackId, kind: Kind) -> State {
        let (pid, object) = self.spins.object_of(stack, kind);
        State::waiting_for(self.object_id(pid, &object))
    }

    fn add_span(&mut self, row: ThreadId, tid: Tid, span: Span) {
        if span.length > 0 {
            self.push(Record::Spent {
                thread: row,
                ago: span.ago,
                length: span.length,
                stack: span.stack,
                state: span.state,
            });
        }
        if let Some(lock) = self.objects.lock_of(span.state) {
            self.blame.add_time(lock, tid, span.length * MICROSECOND);
        }
    }
}
