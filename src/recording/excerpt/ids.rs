//! The ids of an excerpt. A thing gets one, and its record, when the excerpt first uses it.

use crate::model::metric::Metric;
use crate::model::record::{LocationRecord, Program, Record, State};
use crate::model::wait::Object;
use crate::model::{CounterId, Id, LocationId, MetricId, ModuleIndex, ObjectId, StackId, ThreadId};
use crate::recording::Tables;
use crate::sys::Tid;
use rustc_hash::FxHashMap;
use std::hash::Hash;

/// Numbers the things of one kind. The key `K` tells which of them are the same in two runs.
struct Numbering<I, K> {
    /// By the id in the present run.
    by_source: FxHashMap<I, I>,
    by_key: FxHashMap<K, I>,
    count: usize,
}

impl<I, K> Default for Numbering<I, K> {
    fn default() -> Self {
        Numbering {
            by_source: FxHashMap::default(),
            by_key: FxHashMap::default(),
            count: 0,
        }
    }
}

impl<I: Id + Eq + Hash, K: Eq + Hash> Numbering<I, K> {
    fn get(&self, source: I) -> Option<I> {
        self.by_source.get(&source).copied()
    }

    /// Calls `introduce` if the key is new.
    fn number(&mut self, source: I, key: K, introduce: impl FnOnce(I, &K)) -> I {
        let id = *self.by_key.entry(key).or_insert_with_key(|key| {
            let id = I::from_index(self.count);
            self.count += 1;
            introduce(id, key);
            id
        });
        self.by_source.insert(source, id);
        id
    }
}

/// Numbers metrics or counters, all of which a run declares at its start.
#[derive(Default)]
struct Declared {
    records: Vec<Record>,
    /// For each of the present run's, its position among the records.
    positions: Vec<usize>,
}

#[derive(PartialEq, Eq, Hash)]
struct ThreadKey {
    pid: Tid,
    tid: Tid,
    program: Option<Program>,
    /// Rows that are no thread's have only their names to tell them apart.
    row_name: Option<String>,
}

#[derive(Default)]
pub struct Ids {
    /// The records of the excerpt that have not been taken.
    pub records: Vec<Record>,
    modules: Numbering<ModuleIndex, (String, Option<String>)>,
    locations: Numbering<LocationId, LocationRecord>,
    stacks: Numbering<StackId, (Option<StackId>, LocationId)>,
    /// An object with an address belongs to one process.
    objects: Numbering<ObjectId, (Object, Option<Tid>)>,
    object_keys: FxHashMap<ObjectId, (Object, Option<Tid>)>,
    threads: Numbering<ThreadId, ThreadKey>,
    metrics: Declared,
    counters: Declared,
}

impl Ids {
    /// Prepares for the ids of other tables.
    pub fn forget_source(&mut self) {
        self.modules.by_source.clear();
        self.locations.by_source.clear();
        self.stacks.by_source.clear();
        self.objects.by_source.clear();
        self.threads.by_source.clear();
        self.metrics.positions.clear();
        self.counters.positions.clear();
    }

    /// Takes a record that introduces a metric or a counter.
    pub fn declare(&mut self, record: &Record) {
        let declared = match record {
            Record::Counter { .. } => &mut self.counters,
            _ => &mut self.metrics,
        };
        let known = declared.records.iter().position(|it| it == record);
        declared
            .positions
            .push(known.unwrap_or(declared.records.len()));
        if known.is_none() {
            declared.records.push(record.clone());
            self.records.push(record.clone());
        }
    }

    pub fn metric(&self, source: MetricId) -> MetricId {
        let fixed = Metric::thread_times().len();
        match source.index().checked_sub(fixed) {
            Some(declared) => MetricId::from_index(fixed + self.metrics.positions[declared]),
            None => source,
        }
    }

    pub fn counter(&self, source: CounterId) -> CounterId {
        CounterId::from_index(self.counters.positions[source.index()])
    }

    pub fn cell(
        &mut self,
        thread: ThreadId,
        stack: StackId,
        state: State,
        tables: &Tables,
    ) -> (ThreadId, StackId, State) {
        (
            self.thread(thread, tables),
            self.stack(stack, tables),
            self.state(state, tables.threads[thread].pid, tables),
        )
    }

    pub fn known_thread(&self, source: ThreadId) -> Option<ThreadId> {
        self.threads.get(source)
    }

    pub fn thread(&mut self, source: ThreadId, tables: &Tables) -> ThreadId {
        if let Some(known) = self.threads.get(source) {
            return known;
        }

        let of_run = &tables.threads[source];
        let (pid, tid) = (of_run.pid, of_run.tid);
        let key = ThreadKey {
            pid,
            tid,
            program: of_run.program.clone(),
            row_name: (tid == 0).then(|| of_run.name.clone()),
        };
        self.threads.number(source, key, |thread, key| {
            let name = of_run.name.clone();
            self.records.push(Record::Thread { pid, tid, name });
            if let Some(program) = key.program.clone() {
                self.records.push(Record::Member { thread, program });
            }
            if of_run.has_exited {
                self.records.push(Record::Exit(thread));
            }
        })
    }

    /// It does not recurse, since a stack may be a million frames deep.
    pub fn stack(&mut self, source: StackId, tables: &Tables) -> StackId {
        if let Some(known) = self.stacks.get(source) {
            return known;
        }

        let outwards = std::iter::successors(Some(source), |&stack| tables.stacks[stack].0);
        let new: Vec<StackId> = outwards
            .take_while(|&stack| self.stacks.get(stack).is_none())
            .collect();

        let mut id = source;
        for stack in new.into_iter().rev() {
            let (caller, location) = tables.stacks[stack];
            let caller = caller.and_then(|caller| self.stacks.get(caller));
            let location = self.location(location, tables);
            id = self.stacks.number(stack, (caller, location), |_, _| {
                self.records.push(Record::Stack { caller, location });
            });
        }
        id
    }

    fn location(&mut self, source: LocationId, tables: &Tables) -> LocationId {
        if let Some(known) = self.locations.get(source) {
            return known;
        }

        let mut location = tables.locations[source].clone();
        location.module = location.module.map(|module| self.module(module, tables));
        self.locations.number(source, location, |_, location| {
            self.records.push(Record::Location(location.clone()));
        })
    }

    fn module(&mut self, source: ModuleIndex, tables: &Tables) -> ModuleIndex {
        if let Some(known) = self.modules.get(source) {
            return known;
        }

        let module = &tables.modules[source];
        let key = (module.path.clone(), module.build_id.clone());
        self.modules.number(source, key, |_, _| {
            self.records.push(Record::Module(module.clone()));
        })
    }

    /// The state of a thread or a task of the process `pid`.
    pub fn state(&mut self, source: State, pid: Tid, tables: &Tables) -> State {
        match source.object() {
            Some(object) => State::waiting_for(self.object(object, pid, tables)),
            None => source,
        }
    }

    pub fn known_object(&self, source: ObjectId) -> Option<ObjectId> {
        self.objects.get(source)
    }

    fn object(&mut self, source: ObjectId, pid: Tid, tables: &Tables) -> ObjectId {
        if let Some(known) = self.objects.get(source) {
            return known;
        }

        let mut object = tables.objects[source].clone();
        object.lock = object.lock.map(|lock| self.object(lock, pid, tables));
        let owner = object.address.map(|_| pid);
        self.objects.number(source, (object, owner), |id, key| {
            self.records.push(Record::Object(key.0.clone()));
            self.object_keys.insert(id, key.clone());
        })
    }

    /// The record that names an object, if that has been introduced. Later tables have it by its name.
    pub fn name_object(&mut self, source: ObjectId, name: &str) -> Option<Record> {
        let object = self.objects.get(source)?;
        let mut key = self.object_keys.get(&object)?.clone();
        key.0.name = Some(name.into());
        self.objects.by_key.insert(key, object);

        let name = name.into();
        Some(Record::Named { object, name })
    }
}
