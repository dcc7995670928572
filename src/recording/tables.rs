//! All that the records of a run have introduced, and what still holds of what they have told. With
//! these tables, an [`super::Excerpt`] can begin at any record.

use crate::model::ending::Ending;
use crate::model::record::{LocationRecord, ModuleRecord, Program, Record, Run, State, Stuck};
use crate::model::wait::Object;
use crate::model::{CounterId, LocationId, ModuleIndex, ObjectId, StackId, Table, ThreadId};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Thread {
    pub pid: Tid,
    pub tid: Tid,
    pub name: String,
    pub(super) program: Option<Program>,
    pub has_exited: bool,
}

/// The records have to be our own: ids are not checked.
#[derive(Default)]
pub struct Tables {
    pub run: Run,
    /// How the process of the run has ended, once it has.
    pub ending: Option<Ending>,
    pub(super) modules: Table<ModuleIndex, ModuleRecord>,
    pub(super) locations: Table<LocationId, LocationRecord>,
    pub(super) stacks: Table<StackId, (Option<StackId>, LocationId)>,
    pub objects: Table<ObjectId, Object>,
    pub threads: Table<ThreadId, Thread>,
    /// The episodes that are open.
    pub(super) episodes: FxHashMap<ThreadId, (StackId, State)>,
    /// The records that hold for the rest of the run, in their order.
    pub(super) standing: Vec<Record>,
    pub(super) titles: FxHashMap<Tid, String>,
    counted: FxHashSet<CounterId>,
}

impl Tables {
    /// How many things have been introduced.
    pub fn entries(&self) -> usize {
        self.locations.len() + self.stacks.len() + self.objects.len() + self.threads.len()
    }

    pub fn add(&mut self, record: &Record) {
        match *record {
            Record::Run(ref run) => self.run = run.clone(),
            Record::Ended(ending) => self.ending = Some(ending),
            Record::Module(ref module) => _ = self.modules.push(module.clone()),
            Record::Location(ref location) => _ = self.locations.push(location.clone()),
            Record::Stack { caller, location } => _ = self.stacks.push((caller, location)),
            Record::Object(ref object) => _ = self.objects.push(object.clone()),
            Record::Named { object, ref name } => self.objects[object].name = Some(name.clone()),

            Record::Thread { pid, tid, ref name } => {
                self.threads.push(Thread {
                    pid,
                    tid,
                    name: name.clone(),
                    program: None,
                    has_exited: false,
                });
            }
            Record::Rename { thread, ref name } => self.threads[thread].name = name.clone(),
            Record::Member {
                thread,
                ref program,
            } => self.threads[thread].program = Some(program.clone()),
            Record::Title { pid, ref title } => _ = self.titles.insert(pid, title.clone()),
            Record::Exit(thread) => self.end_thread(thread),

            Record::Enter {
                thread,
                stack,
                state,
                ..
            } => _ = self.episodes.insert(thread, (stack, state)),
            Record::Leave { thread, .. } | Record::Unknown(thread) => {
                self.episodes.remove(&thread);
            }

            // A counter without any record would read as one that could not be counted.
            Record::Count { counter, .. } if self.counted.insert(counter) => {
                self.standing.push(Record::Count {
                    counter,
                    thread: None,
                    amount: 0,
                    is_scaled: false,
                });
            }
            Record::Opener(_) => {
                self.standing.retain(|it| !matches!(it, Record::Opener(_)));
                self.standing.push(record.clone());
            }
            Record::Metric { .. }
            | Record::Wakers
            | Record::Counter { .. }
            | Record::Missing { .. }
            | Record::Capture(_)
            | Record::CutCalls(0)
            | Record::Deadlock(_)
            | Record::LikelyDeadlock(_)
            | Record::Note(_)
                if !self.standing.contains(record) =>
            {
                self.standing.push(record.clone());
            }
            _ => {}
        }
    }

    fn end_thread(&mut self, thread: ThreadId) {
        self.threads[thread].has_exited = true;
        self.episodes.remove(&thread);
        self.titles.remove(&self.threads[thread].tid);

        let has_it = |cycle: &[Stuck]| cycle.iter().any(|stuck| stuck.thread == thread);
        self.standing.retain(|record| match record {
            Record::Deadlock(cycle) | Record::LikelyDeadlock(cycle) => !has_it(cycle),
            _ => true,
        });
    }
}
