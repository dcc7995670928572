//! A part of a run as a list of records that stands alone.
//!
//! An excerpt has ids of its own, and introduces only what its records use. It can go on from one
//! run into another, and what the two have in common then has one id.

mod ids;
#[cfg(test)]
mod tests;

use super::Tables;
use crate::model::record::{Crash, Record, Run, State, Stay, Stuck, TaskWaits, Tasks};
use crate::model::{MICROS_PER_SECOND, Micros, StackId, ThreadId};
use ids::Ids;
use rustc_hash::FxHashMap;

/// Time is recorded a while after it has passed, and an excerpt drops what lies before its start. One
/// that begins by skipping this much time drops nothing.
pub const LEAD: Micros = 1 << 48;

/// A run tells of each sleeping thread within this time from its start.
const FIRST_LOOK: Micros = 5 * MICROS_PER_SECOND;

/// A thread's wait that was going on when the run was renewed, and that the new run has yet to confirm.
#[derive(Clone, Copy)]
struct Carried {
    /// When the earlier run ended, and when the present one began.
    from: Micros,
    to: Micros,
}

pub struct Excerpt {
    ids: Ids,
    elapsed: Micros,
    /// The episodes that are open, in our own ids.
    episodes: FxHashMap<ThreadId, (StackId, State)>,
    /// Those of them that an earlier run has left open, and that the present one has yet to tell of.
    carried: FxHashMap<ThreadId, Carried>,
    /// The notes and deadlocks so far. None is given twice.
    told: Vec<Record>,
}

impl Excerpt {
    pub fn new(run: Run) -> Excerpt {
        let mut ids = Ids::default();
        ids.records.push(Record::Run(run));
        Excerpt {
            ids,
            elapsed: 0,
            episodes: FxHashMap::default(),
            carried: FxHashMap::default(),
            told: Vec::new(),
        }
    }

    /// Takes the records that have been made.
    pub fn take(&mut self) -> impl Iterator<Item = Record> {
        self.ids.records.drain(..)
    }

    /// Moves the clock over a time in which nothing was sampled.
    fn skip(&mut self, elapsed: Micros) {
        if elapsed > 0 {
            self.elapsed += elapsed;
            self.ids.records.push(Record::Tick {
                elapsed,
                taken: 0,
                due: 1,
                lost: 0,
            });
        }
    }

    /// Begins, or goes on, at the moment that these tables have reached, which is `gap` after our own.
    ///
    /// An episode that is open both here and there stays one episode. So does one that a new run finds
    /// at its start, or a hang would seem to have ended with the old run.
    pub fn resume(&mut self, tables: &Tables, gap: Micros) {
        let from = self.elapsed;
        self.skip(gap);
        self.ids.forget_source();
        for record in &tables.standing {
            self.add(record, tables);
        }
        for (&pid, title) in &tables.titles {
            let title = title.clone();
            self.ids.records.push(Record::Title { pid, title });
        }

        let mut earlier = std::mem::take(&mut self.episodes);
        let mut open = Vec::from_iter(&tables.episodes);
        open.sort_unstable();
        for (&thread, &(stack, state)) in open {
            let (thread, stack, state) = self.ids.cell(thread, stack, state, tables);
            if earlier.remove(&thread) == Some((stack, state)) {
                self.carried.remove(&thread);
            } else {
                self.drop_carried(thread);
                self.ids.records.push(Record::Enter {
                    thread,
                    ago: 0,
                    stack,
                    state,
                });
            }
            self.episodes.insert(thread, (stack, state));
        }

        let to = self.elapsed;
        for (thread, episode) in earlier {
            self.episodes.insert(thread, episode);
            self.carried.entry(thread).or_insert(Carried { from, to });
        }
    }

    /// Ends a thread's episode with the earlier run, if it is one of that run.
    fn drop_carried(&mut self, thread: ThreadId) {
        if let Some(Carried { from, .. }) = self.carried.remove(&thread) {
            self.episodes.remove(&thread);
            let ago = self.elapsed - from;
            self.ids.records.push(Record::Leave { thread, ago });
        }
    }

    /// Settles the carried episodes by this record. Returns whether it only confirms one.
    fn confirms_carried(&mut self, record: &Record) -> bool {
        match *record {
            Record::Enter {
                thread,
                ago,
                stack,
                state,
            } => {
                let is_from_start = |it: &Carried| self.elapsed - ago <= it.to;
                if self.carried.get(&thread).is_some_and(is_from_start)
                    && self.episodes.get(&thread) == Some(&(stack, state))
                {
                    return self.carried.remove(&thread).is_some();
                }

                self.drop_carried(thread);
            }
            Record::Spent { thread, .. } | Record::Exit(thread) | Record::Unknown(thread) => {
                self.drop_carried(thread);
            }
            Record::Tick { .. } => {
                let overdue = self
                    .carried
                    .iter()
                    .filter(|(_, it)| self.elapsed > it.to + FIRST_LOOK);
                for thread in Vec::from_iter(overdue.map(|(&thread, _)| thread)) {
                    self.drop_carried(thread);
                }
            }
            _ => {}
        }

        false
    }

    /// Adds the next record of the run. The tables must have had it.
    pub fn add(&mut self, record: &Record, tables: &Tables) {
        let Some(own) = self.translate(record, tables) else {
            return;
        };

        if !self.carried.is_empty() && self.confirms_carried(&own) {
            return;
        }

        match own {
            Record::Tick { elapsed, .. } => self.elapsed += elapsed,
            Record::Enter {
                thread,
                stack,
                state,
                ..
            } => _ = self.episodes.insert(thread, (stack, state)),
            Record::Leave { thread, .. } | Record::Unknown(thread) | Record::Exit(thread) => {
                self.episodes.remove(&thread);
            }
            Record::Note(_) | Record::Deadlock(_) | Record::LikelyDeadlock(_) => {
                if self.told.contains(&own) {
                    return;
                }
                self.told.push(own.clone());
            }
            _ => {}
        }
        self.ids.records.push(own);
    }

    /// The record in our own ids and within our time. `None` if the excerpt has no need of it.
    fn translate(&mut self, record: &Record, tables: &Tables) -> Option<Record> {
        let ids = &mut self.ids;
        let elapsed = self.elapsed;

        Some(match *record {
            Record::Metric { .. } | Record::Wakers | Record::Counter { .. } => {
                ids.declare(record);
                return None;
            }
            Record::Named { object, ref name } => ids.name_object(object, name)?,
            Record::Rename { thread, ref name } => Record::Rename {
                thread: ids.known_thread(thread)?,
                name: name.clone(),
            },
            // A process of a run of many may have ended long after its last sample.
            Record::Exit(thread) if tables.run.is_of_many => {
                Record::Exit(ids.thread(thread, tables))
            }
            Record::Exit(thread) => Record::Exit(ids.known_thread(thread)?),
            Record::Unknown(thread) => Record::Unknown(ids.known_thread(thread)?),

            Record::Enter {
                thread,
                ago,
                stack,
                state,
            } => {
                let (thread, stack, state) = ids.cell(thread, stack, state, tables);
                Record::Enter {
                    thread,
                    ago: ago.min(elapsed),
                    stack,
                    state,
                }
            }
            Record::Leave { thread, ago } => Record::Leave {
                thread: ids.known_thread(thread)?,
                ago: ago.min(elapsed),
            },
            Record::Spent {
                thread,
                ago,
                length,
                stack,
                state,
            } if ago < elapsed => {
                let (thread, stack, state) = ids.cell(thread, stack, state, tables);
                Record::Spent {
                    thread,
                    ago,
                    length: length.min(elapsed - ago),
                    stack,
                    state,
                }
            }
            Record::Stay(ref stay) if stay.ago + stay.length <= elapsed => Record::Stay(Stay {
                thread: ids.thread(stay.thread, tables),
                call: ids.stack(stay.call, tables),
                stack: ids.stack(stay.stack, tables),
                ..*stay
            }),
            Record::Stopped { thread, length } => Record::Stopped {
                thread: ids.thread(thread, tables),
                length,
            },
            Record::Waiters { object, count } => Record::Waiters {
                object: ids.known_object(object)?,
                count,
            },

            Record::Sample {
                metric,
                thread,
                stack,
                state,
                value,
            } => {
                let (thread, stack, state) = ids.cell(thread, stack, state, tables);
                Record::Sample {
                    metric: ids.metric(metric),
                    thread,
                    stack,
                    state,
                    value,
                }
            }
            Record::Lost { metric, samples } => Record::Lost {
                metric: ids.metric(metric),
                samples,
            },
            Record::Missing { counter, ref why } => Record::Missing {
                counter: ids.counter(counter),
                why: why.clone(),
            },
            Record::Count {
                counter,
                thread,
                amount,
                is_scaled,
            } => Record::Count {
                counter: ids.counter(counter),
                thread: thread.map(|thread| ids.thread(thread, tables)),
                amount,
                is_scaled,
            },

            Record::Deadlock(ref cycle) => Record::Deadlock(translate_cycle(cycle, ids, tables)),
            Record::LikelyDeadlock(ref cycle) => {
                Record::LikelyDeadlock(translate_cycle(cycle, ids, tables))
            }
            Record::Opener(stack) => Record::Opener(ids.stack(stack, tables)),
            Record::Crash(crash) => Record::Crash(Crash {
                thread: ids.thread(crash.thread, tables),
                stack: ids.stack(crash.stack, tables),
                ..crash
            }),
            Record::Tasks(ref tasks) => Record::Tasks(translate_tasks(tasks.clone(), ids, tables)),
            Record::TaskWaits(ref waits) => {
                let (thread, stack, state) =
                    ids.cell(waits.thread, waits.stack, waits.state, tables);
                Record::TaskWaits(TaskWaits {
                    thread,
                    stack,
                    state,
                    length: waits.length.min(elapsed),
                    ..*waits
                })
            }

            Record::Tick { .. }
            | Record::Capture(_)
            | Record::CutCalls(_)
            | Record::Resident(_)
            | Record::Descriptors(_)
            | Record::Children(_)
            | Record::Title { .. }
            | Record::Ended(_)
            | Record::Note(_) => record.clone(),

            // The rest introduces something, or lies before our start. The heap's hooks and the probes
            // count from their own start, so a run that has them is never cut into excerpts.
            _ => return None,
        })
    }
}

fn translate_cycle(cycle: &[Stuck], ids: &mut Ids, tables: &Tables) -> Vec<Stuck> {
    let translate = |stuck: &Stuck| Stuck {
        thread: ids.thread(stuck.thread, tables),
        stack: ids.stack(stuck.stack, tables),
        description: stuck.description.clone(),
    };
    cycle.iter().map(translate).collect()
}

fn translate_tasks(mut tasks: Tasks, ids: &mut Ids, tables: &Tables) -> Tasks {
    for group in &mut tasks.groups {
        group.stack = ids.stack(group.stack, tables);
        group.state = ids.state(group.state, tasks.pid, tables);
        group.creator = group.creator.map(|stack| ids.stack(stack, tables));
    }
    tasks
}
