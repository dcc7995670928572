//! The one model that every view and export reads: values of named metrics, by thread, stack and
//! state.
//!
//! Its size grows with the number of distinct stacks, not with time.

pub mod counters;
pub mod diff;
pub mod flat;
pub mod growth;
pub mod heap;
pub mod locks;
pub mod names;
pub mod recent;
pub mod select;
pub mod series;
pub mod suppress;
mod time;
pub mod tree;

pub use crate::model::record::{Id, Metric, Record, State};

use crate::inspect::wait::Object;
use crate::model::record::{Capture, LocationRecord, Run, Stuck};
use crate::symbol::{ModuleReport, name};
use crate::sys::Tid;
use crate::text;
use rustc_hash::FxHashMap;
use std::ops::Range;

pub const WALL: Id = 0;
pub const CPU: Id = 1;
pub const OFF_CPU: Id = 2;
pub const RUN_QUEUE: Id = 3;
pub const LOCK_WAIT: Id = 4;
pub const LOCK_BLAME: Id = 5;
/// The metrics that every profile has, in the order of their ids.
pub const METRICS: [&str; 6] = [
    "wall",
    "cpu",
    "off-cpu",
    "run-queue",
    "lock-wait",
    "lock-blame",
];
/// Also the most counters.
pub const MAX_METRICS: usize = 64;
/// The module of frames in the kernel.
pub const KERNEL: &str = "[kernel]";
/// No sum of times and no value may pass this, so that sums of them cannot overflow.
const MAX_TOTAL: u64 = 1 << 56;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: String,
    pub short_name: String,
    /// Otherwise its name is a module and an offset.
    pub is_named: bool,
    pub module: Option<Id>,
    /// Where it is defined.
    pub file: Option<Id>,
    pub line: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Line {
    pub function: Id,
    pub file: Option<Id>,
    pub line: Option<u32>,
}

#[derive(Clone)]
pub struct Location {
    pub module: Option<Id>,
    pub address: u64,
    /// Innermost first, and never empty.
    pub lines: Vec<Line>,
    pub guessed: bool,
    pub cut: Option<String>,
}

/// Stacks form a tree, in which a caller's id is lower than its callee's.
#[derive(Clone, Copy)]
pub struct Stack {
    pub caller: Option<Id>,
    pub location: Id,
}

#[derive(Clone, Default)]
pub struct Thread {
    pub pid: Tid,
    pub tid: Tid,
    pub name: String,
    pub stopped_us: u64,
    pub has_exited: bool,
    /// The cell of the episode that it is in, and the last cell that any of its time went to.
    pub current: Option<usize>,
    pub last: Option<usize>,
    /// Since when it has gone there, and when the thread was last found to have used a CPU.
    pub since: u64,
    pub ran_at: u64,
    /// Up to when its time has been added.
    accrued_to: u64,
    span: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cell {
    pub thread: Id,
    pub stack: Id,
    pub state: State,
}

/// A stretch of one thread's time.
#[derive(Clone)]
pub struct Span {
    pub cell: usize,
    pub time: Range<u64>,
    /// For a value at one moment: its metric and amount.
    pub sample: Option<(Id, u64)>,
}

#[derive(Clone, Copy, Default)]
pub struct Waiters {
    pub now: u32,
    pub peak: u32,
}

#[derive(Clone, Default)]
pub struct Profile {
    pub run: Run,
    pub metrics: Vec<Metric>,
    pub modules: Vec<ModuleReport>,
    pub files: Vec<String>,
    pub functions: Vec<Function>,
    pub locations: Vec<Location>,
    pub stacks: Vec<Stack>,
    pub objects: Vec<Object>,
    /// For each object.
    pub waiters: Vec<Waiters>,
    pub threads: Vec<Thread>,
    pub cells: Vec<Cell>,
    /// Kept only on request, because it grows with time.
    pub timeline: Option<Vec<Span>>,
    recent: Option<recent::Recent>,
    pub deadlocks: Vec<Vec<Stuck>>,
    pub notes: Vec<String>,
    /// `None` if running threads could not be read, and in a recording from before this was noted.
    pub capture: Option<Capture>,
    /// The system calls that our stops cut short. `None` in a recording from before they were
    /// counted.
    pub cut_calls: Option<u64>,
    pub lost_samples: u64,
    /// By metric, for those that are sampled on events.
    pub lost_by_metric: FxHashMap<Id, u64>,
    pub counters: Vec<counters::Counter>,
    pub heap: Option<heap::Heap>,
    /// The bytes that the process had in memory.
    pub resident: series::Series,
    /// Whether the run's last record has been seen.
    pub is_complete: bool,
    /// By metric, then by cell.
    values: Vec<Vec<u64>>,
    total: u64,
    clock: u64,
    /// Only what falls in this time is counted.
    window: Range<u64>,
    /// Ticks, each counted by the share of threads that it sampled.
    ticks: f64,
    /// The objects whose waiters have grown since their peak was last taken.
    grown: Vec<Id>,
    file_ids: FxHashMap<String, Id>,
    function_ids: FxHashMap<Function, Id>,
    cell_ids: FxHashMap<Cell, usize>,
}

/// A record that refers to something unknown, or holds an absurd value.
#[derive(Debug)]
pub struct Invalid;

fn check(is_valid: bool) -> Result<(), Invalid> {
    is_valid.then_some(()).ok_or(Invalid)
}

fn has<T>(list: &[T], id: Id) -> bool {
    (id as usize) < list.len()
}

impl Profile {
    pub fn new(window: Range<u64>, keep_timeline: bool) -> Profile {
        let metrics = METRICS
            .map(|name| Metric {
                name: name.into(),
                unit: "microseconds".into(),
            })
            .to_vec();
        Profile {
            values: vec![Vec::new(); metrics.len()],
            metrics,
            window,
            timeline: keep_timeline.then(Vec::new),
            ..Profile::default()
        }
    }

    /// `_` may stand for `-`.
    pub fn metric_named(&self, name: &str) -> Option<Id> {
        self.metrics
            .iter()
            .position(|metric| metric.name.eq_ignore_ascii_case(&name.replace('_', "-")))
            .map(|id| id as Id)
    }

    /// The metrics that were sampled on events.
    pub fn events(&self) -> Range<Id> {
        METRICS.len() as Id
            ..self
                .heap
                .as_ref()
                .map_or(self.metrics.len() as Id, |heap| heap.first_metric)
    }

    pub fn value(&self, metric: Id, cell: usize) -> u64 {
        self.values[metric as usize].get(cell).copied().unwrap_or(0)
    }

    pub fn sum(&self, metric: Id, cells: &[usize]) -> u64 {
        cells.iter().map(|&cell| self.value(metric, cell)).sum()
    }

    /// The time that the profile covers.
    pub fn time(&self) -> Range<u64> {
        self.clip(0..self.clock)
    }

    pub fn seconds(&self) -> f64 {
        (self.time().end - self.time().start) as f64 / 1e6
    }

    /// How often a thread really was sampled, on average.
    pub fn achieved_hz(&self) -> f64 {
        if self.seconds() > 0.0 {
            self.ticks / self.seconds()
        } else {
            0.0
        }
    }

    pub fn object_of(&self, state: State) -> Option<&Object> {
        state.object().map(|id| &self.objects[id as usize])
    }

    /// The state in words.
    pub fn describe(&self, state: State) -> String {
        self.object_of(state).map_or_else(
            || {
                if state == State::RUNNING {
                    "running"
                } else {
                    "waiting for a CPU"
                }
                .into()
            },
            Object::phrase,
        )
    }

    /// Innermost first.
    pub fn locations_of(&self, stack: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(stack), |&id| self.stacks[id as usize].caller)
            .map(|id| self.stacks[id as usize].location)
    }

    /// Innermost first, with inlined calls.
    pub fn lines_of(&self, stack: Id) -> impl Iterator<Item = &Line> {
        self.locations_of(stack)
            .flat_map(|location| &self.locations[location as usize].lines)
    }

    pub fn file(&self, file: Option<Id>) -> Option<&str> {
        file.map(|id| self.files[id as usize].as_str())
    }

    pub fn module_path(&self, module: Option<Id>) -> Option<&str> {
        module.map(|id| self.modules[id as usize].path.as_str())
    }

    /// The metrics that time in a state counts towards.
    pub fn metrics_of(&self, state: State) -> &'static [Id] {
        match self.object_of(state) {
            Some(object) if object.kind.is_lock() => &[WALL, OFF_CPU, LOCK_WAIT],
            Some(_) => &[WALL, OFF_CPU],
            None if state == State::RUNNING => &[WALL, CPU],
            None => &[WALL, OFF_CPU, RUN_QUEUE],
        }
    }

    /// Brings the values up to the clock. A thread that stays where it is costs nothing until this
    /// is called.
    pub fn settle(&mut self) {
        for thread in 0..self.threads.len() {
            self.accrue(thread, self.clock);
        }
    }

    pub fn apply(&mut self, record: Record) -> Result<(), Invalid> {
        match record {
            Record::Run(run) => {
                check(run.rate_hz > 0.0)?;
                self.run = run;
            }
            Record::Metric(metric) => {
                check(self.heap.is_none()).and_then(|()| self.add_metric(metric))?
            }
            Record::Module(module) => self.modules.push(module),
            Record::Location(location) => self.add_location(location)?,
            Record::Stack(caller, location) => {
                check(
                    caller.is_none_or(|caller| has(&self.stacks, caller))
                        && has(&self.locations, location),
                )?;
                self.stacks.push(Stack { caller, location });
            }
            Record::Object(object) => {
                self.objects.push(object);
                self.waiters.push(Waiters::default());
            }
            Record::Thread { pid, tid, name } => self.threads.push(Thread {
                pid,
                tid,
                name,
                ..Thread::default()
            }),
            Record::Rename(thread, name) => self.thread_mut(thread)?.name = name,
            Record::Exit(thread) => {
                self.thread_mut(thread)?.has_exited = true;
                self.enter(thread as usize, self.clock, None);
            }
            Record::Enter(thread, ago, stack, state) => {
                let cell = self.cell(Cell {
                    thread,
                    stack,
                    state,
                })?;
                self.enter(
                    thread as usize,
                    self.clock.checked_sub(ago).ok_or(Invalid)?,
                    Some(cell),
                );
            }
            Record::Leave(thread, ago) => {
                self.thread_mut(thread)?;
                self.leave(thread as usize, self.clock.checked_sub(ago).ok_or(Invalid)?);
            }
            Record::Spent(thread, ago, length, stack, state) => {
                let end = self.clock.checked_sub(ago).ok_or(Invalid)?;
                let start = end.checked_sub(length).ok_or(Invalid)?;
                let cell = self.cell(Cell {
                    thread,
                    stack,
                    state,
                })?;
                self.spend(cell, start..end);
            }
            Record::Waiters(object, count) => {
                let count = if self.is_in_window() { count } else { 0 };
                let waiters = self.waiters.get_mut(object as usize).ok_or(Invalid)?;
                waiters.peak = waiters.peak.max(count);
            }
            Record::Capture(capture) => self.capture = Some(capture.with(self.capture)),
            Record::CutCalls(count) => {
                self.cut_calls = Some(count.saturating_add(self.cut_calls.unwrap_or(0)))
            }
            Record::Unknown(thread) => {
                self.thread_mut(thread)?;
                self.enter(thread as usize, self.clock, None);
            }
            Record::Tick(elapsed, taken, due, lost) => {
                self.tick(elapsed, f64::from(taken) / f64::from(due.max(1)), lost)?
            }
            Record::Sample(metric, thread, stack, state, value) => {
                check(has(&self.metrics, metric))?;
                let cell = self.cell(Cell {
                    thread,
                    stack,
                    state,
                })?;
                if self.is_in_window() {
                    self.add_sample(metric, cell, value, self.clock);
                }
            }
            Record::Stopped(thread, time) => {
                let counts = self.is_in_window();
                let thread = self.thread_mut(thread)?;
                thread.stopped_us = thread
                    .stopped_us
                    .saturating_add(if counts { time } else { 0 })
                    .min(u32::MAX as u64 * 1000);
            }
            Record::Deadlock(cycle) => {
                check(cycle.iter().all(|stuck| {
                    has(&self.threads, stuck.thread) && has(&self.stacks, stuck.stack)
                }))?;
                self.deadlocks.push(cycle);
            }
            Record::Lost(metric, samples) => {
                check(has(&self.metrics, metric))?;
                let samples = if self.is_in_window() { samples } else { 0 };
                let lost = self.lost_by_metric.entry(metric).or_insert(0);
                *lost = lost.saturating_add(samples);
            }
            Record::Counter { name, universal } => {
                check(self.counters.len() < MAX_METRICS)?;
                self.counters.push(counters::Counter::new(name, universal));
            }
            Record::Missing(counter, why) => {
                self.counters
                    .get_mut(counter as usize)
                    .ok_or(Invalid)?
                    .missing = Some(why)
            }
            Record::Count(counter, thread, value, is_scaled) => {
                check(
                    has(&self.counters, counter)
                        && thread.is_none_or(|thread| has(&self.threads, thread)),
                )?;
                let value = if self.is_in_window() { value } else { 0 };
                if let Some(thread) = thread.filter(|_| value > 0) {
                    self.threads[thread as usize].ran_at = self.clock;
                }
                self.counters[counter as usize].add(thread, value, is_scaled, self.clock);
            }
            Record::Resident(bytes) if self.is_in_window() => self.resident.add(self.clock, bytes),
            Record::Resident(_) => {}
            Record::Heap {
                interval,
                from_start,
                checked,
            } => self.start_heap(interval, from_start, checked)?,
            Record::Blocks(at, changes) => self.change_heap(at.min(MAX_TOTAL), changes)?,
            Record::Dropped(allocations, frees) => self.add_dropped(allocations, frees)?,
            Record::Leaks(leaks) => self.add_leaks(leaks)?,
            Record::Misuse(misuse) => self.add_misuse(misuse)?,
            Record::HeapEnd => self.stop_heap()?,
            Record::Note(note) => self.notes.push(note),
            Record::End => self.is_complete = true,
        }
        Ok(())
    }

    fn add_metric(&mut self, metric: Metric) -> Result<(), Invalid> {
        check(self.metrics.len() < MAX_METRICS)?;
        self.metrics.push(metric);
        self.values.push(Vec::new());
        Ok(())
    }

    fn add_sample(&mut self, metric: Id, cell: usize, value: u64, at: u64) {
        self.add(&[metric], cell, value);
        if let Some(recent) = &mut self.recent {
            recent.add(cell, Some(metric), value, at);
        }
        if let Some(timeline) = &mut self.timeline {
            timeline.push(Span {
                cell,
                time: at..at,
                sample: Some((metric, value.min(MAX_TOTAL))),
            });
        }
    }

    /// For a metric that is a level, and can fall.
    fn set(&mut self, metric: Id, cell: usize, value: u64) {
        if let Some(old) = self.values[metric as usize].get_mut(cell) {
            self.total -= std::mem::take(old);
        }
        if value > 0 {
            self.add(&[metric], cell, value);
        }
    }

    fn thread_mut(&mut self, thread: Id) -> Result<&mut Thread, Invalid> {
        self.threads.get_mut(thread as usize).ok_or(Invalid)
    }

    fn clip(&self, time: Range<u64>) -> Range<u64> {
        let start = time.start.max(self.window.start);
        start..time.end.min(self.window.end).max(start)
    }

    fn is_in_window(&self) -> bool {
        (self.window.start < self.clock || self.window.start == 0) && self.clock <= self.window.end
    }

    fn tick(&mut self, elapsed: u64, share: f64, lost: u64) -> Result<(), Invalid> {
        self.clock = self
            .clock
            .checked_add(elapsed)
            .filter(|&clock| clock < MAX_TOTAL)
            .ok_or(Invalid)?;
        self.counters
            .iter_mut()
            .for_each(|counter| counter.pass_time(self.clock));
        if self.is_in_window() && elapsed > 0 {
            self.ticks += share.min(1.0);
            self.lost_samples = self.lost_samples.saturating_add(lost);
            for object in self.grown.drain(..) {
                let waiters = &mut self.waiters[object as usize];
                waiters.peak = waiters.peak.max(waiters.now);
            }
        } else {
            self.grown.sort_unstable();
            self.grown.dedup();
        }
        Ok(())
    }

    fn cell(&mut self, cell: Cell) -> Result<usize, Invalid> {
        check(
            has(&self.threads, cell.thread)
                && has(&self.stacks, cell.stack)
                && cell.state.object().is_none_or(|id| has(&self.objects, id)),
        )?;
        Ok(*self.cell_ids.entry(cell).or_insert_with(|| {
            self.cells.push(cell);
            self.cells.len() - 1
        }))
    }

    fn add(&mut self, metrics: &[Id], cell: usize, value: u64) {
        let value = value.min(MAX_TOTAL - self.total);
        self.total += value;
        for &metric in metrics {
            let column = &mut self.values[metric as usize];
            column.resize(column.len().max(cell + 1), 0);
            column[cell] += value;
        }
    }

    fn add_location(
        &mut self,
        LocationRecord {
            module,
            address,
            start,
            calls,
            guessed,
            cut,
        }: LocationRecord,
    ) -> Result<(), Invalid> {
        check(!calls.is_empty() && module.is_none_or(|module| has(&self.modules, module)))?;
        let mut lines = Vec::with_capacity(calls.len());
        for call in calls {
            let is_named = call.function.is_some();
            let name = call
                .function
                .unwrap_or_else(|| match self.module_path(module) {
                    Some(path) => {
                        format!("{}+{:#x}", text::file_name(path), start.unwrap_or(address))
                    }
                    None => "[generated code]".into(),
                });
            let (file, declared_in) = (
                call.file.map(|path| self.file_id(path)),
                call.declared_file.map(|path| self.file_id(path)),
            );
            let function = Function {
                short_name: name::shorten(&name),
                is_named,
                name,
                module,
                file: declared_in,
                line: call.declared_line,
            };
            let function = *self
                .function_ids
                .entry(function)
                .or_insert_with_key(|function| {
                    self.functions.push(function.clone());
                    self.functions.len() as Id - 1
                });
            lines.push(Line {
                function,
                file,
                line: call.line,
            });
        }
        self.locations.push(Location {
            module,
            address,
            lines,
            guessed,
            cut,
        });
        Ok(())
    }

    fn file_id(&mut self, path: String) -> Id {
        *self.file_ids.entry(path).or_insert_with_key(|path| {
            self.files.push(path.clone());
            self.files.len() as Id - 1
        })
    }
}
