//! CPython 3.8 to 3.15: the frames of its threads, their names and waits, and asyncio's tasks.
//!
//! Everything is reached from `_PyRuntime`, through the offsets of `layout`. A thread that runs
//! changes its frames while they are read, so such a reading is checked, and made again if it is torn.

mod asyncio;
mod code;
mod frames;
mod layout;
mod locks;
mod objects;
mod tables;
mod threads;
mod values;
mod weave;

use super::RuntimeWait;
use super::memory::{Blocks, Target};
use super::tasks::Listing;
use crate::model::script::ScriptCall;
use crate::module::{AddressSpace, Placed};
use crate::sys::Tid;
use crate::unwind::{End, Stack};
use code::Codes;
use frames::{Chain, PythonFrame, Run};
use layout::Layout;
use objects::Objects;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;
use threads::{Names, State, Threads};
use weave::{Calls, Evaluator};

/// How often the frames of a running thread are read before they are given up as torn.
const MAX_TRIES: usize = 10;
/// At most so many of the blocks of memory that a reading has used are fetched ahead of the next,
/// and so many that only earlier ones have used.
const MAX_PREFETCHED: usize = 256;
const SPARE_PREFETCHED: usize = 6;

/// The interpreter of one process.
pub struct Python {
    target: Target,
    pub placed: Placed,
    /// The address of `_PyRuntime`.
    runtime: u64,
    layout: Layout,
    threads: Threads,
    names: Names,
    codes: Codes,
    /// By thread, the blocks of memory that its last reading has used.
    plans: FxHashMap<Tid, Vec<u64>>,
}

/// How a thread's frames are to be read.
#[derive(Clone, Copy)]
pub struct Request {
    /// The thread is blocked or stopped.
    pub is_at_rest: bool,
    pub with_variables: bool,
}

/// A thread's Python frames at one instant.
#[derive(Default)]
pub struct Reading {
    /// Innermost first.
    runs: Vec<Run>,
    /// For each frame of the runs: the locks that it holds, and its slots if they were asked for.
    held: Vec<Vec<u64>>,
    slots: Vec<Vec<Option<u64>>>,
    /// Why frames are missing, if any are.
    end: Option<End>,
}

impl Reading {
    fn frames(&self) -> Vec<&PythonFrame> {
        self.runs.iter().flat_map(|run| &run.frames).collect()
    }

    fn positions(&self) -> impl Iterator<Item = (u64, u64)> {
        let frames = self.runs.iter().flat_map(|run| &run.frames);
        frames.map(|frame| (frame.address, frame.instruction_address))
    }

    /// Whether it shows no sign that frames were left while it was made. A generator that has yielded
    /// is cut off from its caller.
    fn is_plausible(&self, layout: &Layout) -> bool {
        let frames = self.frames();
        !frames.iter().any(|frame| frame.is_returning(layout))
            && frames.last().is_none_or(|root| !root.code.can_suspend)
    }
}

impl Python {
    /// `None` for a module that is no interpreter. One of a version that we cannot read gets a warning.
    pub fn open(target: Target, placed: &Placed) -> Option<Python> {
        let image = placed.module.python()?;
        let known = image.minor.zip(image.runtime).and_then(|(minor, runtime)| {
            let runtime = placed.address(runtime);
            let memory = Blocks::small(&target);
            let layout = Layout::of(minor, image.is_free_threaded, runtime, &memory)?;
            Some((runtime, layout))
        });
        let Some((runtime, layout)) = known else {
            let version = image
                .minor
                .map_or("older than 3.8".into(), |it| format!("3.{it}"));
            placed.module.warn(format!(
                "cannot read this Python ({version}), so stacks have only its native frames; \
                 versions 3.8 to 3.15 can be read"
            ));
            return None;
        };

        log::debug!(
            "process {} runs Python 3.{}",
            target.process.pid(),
            layout.minor
        );
        Some(Python {
            target,
            placed: placed.clone(),
            runtime,
            layout,
            threads: Threads::default(),
            names: Names::default(),
            codes: Codes::default(),
            plans: FxHashMap::default(),
        })
    }

    fn objects(&self) -> Objects<'_> {
        objects_of(&self.target, &self.layout)
    }

    /// Lists the threads anew, unless that was done very lately. Returns whether it did.
    fn list_threads(&mut self) -> bool {
        let objects = objects_of(&self.target, &self.layout);
        self.threads.refresh(&objects, self.runtime)
    }

    /// Whether the interpreter has a state for a thread. Here and below, a thread is given by the id
    /// that it has in its own pid namespace.
    pub fn has_thread(&mut self, id: Tid) -> bool {
        if self.threads.states(id).is_empty() {
            self.list_threads();
        }
        !self.threads.states(id).is_empty()
    }

    pub fn forget_thread(&mut self, id: Tid) {
        self.plans.remove(&id);
        for state in self.threads.states(id) {
            self.names.forget(state.ident);
        }
    }

    pub fn thread_name(&mut self, id: Tid) -> Option<String> {
        let oldest = *self.threads.states(id).last()?;
        self.names
            .of(&objects_of(&self.target, &self.layout), oldest)
    }

    /// The thread that a lock names by this token. See [`super::RuntimeOwner::Token`].
    pub fn thread_with_token(&mut self, token: u32) -> Option<Tid> {
        if self.threads.with_token(token).is_none() {
            self.list_threads();
        }
        self.threads.with_token(token)
    }

    /// `None` for a thread that the interpreter does not know.
    pub fn read(&mut self, id: Tid, request: Request) -> Option<Reading> {
        if !self.has_thread(id) {
            return None;
        }

        // A thread that C has started gets a new state each time that it calls Python.
        let reading = self.read_until_sound(id, request);
        if reading.runs.is_empty() && self.list_threads() {
            return Some(self.read_until_sound(id, request));
        }
        Some(reading)
    }

    fn read_until_sound(&mut self, id: Tid, request: Request) -> Reading {
        let tries = if request.is_at_rest { 1 } else { MAX_TRIES };
        let mut previous: Option<Reading> = None;
        let mut repeats = 0;

        for _ in 0..tries {
            let Some(reading) = self.read_once(id, request) else {
                continue;
            };

            // What looks torn is not if it never changes. A frame can stay at its `return` for long,
            // while it frees its variables.
            let is_same = previous.is_some_and(|it| it.positions().eq(reading.positions()));
            repeats += usize::from(is_same);
            if request.is_at_rest || reading.is_plausible(&self.layout) || repeats == MAX_TRIES - 1
            {
                return reading;
            }
            previous = Some(reading);
        }

        log::trace!("the Python frames of thread {id} are torn");
        Reading {
            end: Some(End::Torn),
            ..Reading::default()
        }
    }

    /// The memory that the last readings have used is fetched with one system call, the links of the
    /// frames first. So those are mostly from within a microsecond.
    fn read_once(&mut self, id: Tid, request: Request) -> Option<Reading> {
        let objects = objects_of(&self.target, &self.layout);
        let plan = self.plans.entry(id).or_default();
        objects.memory.prefetch(plan);

        let states = self.threads.states(id).iter();
        let states = states.filter(|state| state.is_current(&objects));
        let chains: Option<Vec<Chain>> = states.map(|&it| Chain::read(&objects, it)).collect();
        let reading = chains.and_then(|it| look_into(&it, &objects, &mut self.codes, request));

        let mut used = objects.memory.used();
        used.truncate(MAX_PREFETCHED);
        plan.retain(|block| !used.contains(block));
        plan.truncate(SPARE_PREFETCHED);
        plan.splice(..0, used);
        reading
    }

    /// What a thread that still sleeps on this futex waits for, if that is something of Python's.
    pub fn wait(&self, id: Tid, reading: &Reading, futex: u64) -> Option<RuntimeWait> {
        let objects = self.objects();
        let gil = |&state: &State| locks::for_gil(&objects, self.runtime, state, futex);
        let for_gil = self.threads.states(id).iter().find_map(gil);
        for_gil.or_else(|| locks::for_object(&objects, &reading.frames(), futex))
    }

    pub fn list_tasks(&mut self, space: &mut AddressSpace, listing: &mut Listing) {
        self.list_threads();
        let asyncio = asyncio::Asyncio {
            objects: Objects {
                memory: Blocks::large(&self.target),
                layout: &self.layout,
            },
            threads: &self.threads,
            codes: &mut self.codes,
        };
        asyncio.list(space, listing);
    }

    /// Adds the frames to a stack of the same instant.
    pub fn weave(&self, reading: Reading, stack: &mut Stack) {
        stack.end = reading.end.unwrap_or(stack.end);
        if let Some(evaluator) = self.evaluator() {
            evaluator.weave(stack, self.calls_of(reading));
        }
    }

    /// Adds the frames to a stack of a moment later. See [`Evaluator::weave_with_sample`].
    pub fn weave_with_sample(
        &self,
        reading: Reading,
        stack: &mut Stack,
        words: impl Fn(Range<u64>) -> Vec<u64>,
    ) -> bool {
        stack.end = reading.end.unwrap_or(stack.end);
        let innermost = reading.positions().next();
        let (Some(evaluator), Some((_, instruction))) = (self.evaluator(), innermost) else {
            return reading.end.is_none();
        };
        evaluator.weave_with_sample(stack, self.calls_of(reading), instruction, words)
    }

    fn evaluator(&self) -> Option<Evaluator<'_>> {
        Some(Evaluator {
            placed: &self.placed,
            code: &self.placed.module.python()?.evaluator,
        })
    }

    fn calls_of(&self, reading: Reading) -> Vec<Calls> {
        let objects = self.objects();
        let (mut held, mut slots) = (reading.held.into_iter(), reading.slots.into_iter());
        let mut call_of = |frame: &PythonFrame| ScriptCall {
            locks: held.next().unwrap_or_default(),
            variables: (slots.next()).map_or(Vec::new(), |slots| {
                values::variables(&objects, frame, &slots)
            }),
            ..ScriptCall::at(Arc::clone(&frame.code.function), frame.line())
        };

        let runs = reading.runs.iter().map(|run| Calls {
            calls: run.frames.iter().map(&mut call_of).collect(),
            anchor: run.anchor,
        });
        runs.collect()
    }
}

fn objects_of<'a>(target: &'a Target, layout: &'a Layout) -> Objects<'a> {
    let memory = Blocks::small(target);
    Objects { memory, layout }
}

fn look_into(
    chains: &[Chain],
    objects: &Objects,
    codes: &mut Codes,
    request: Request,
) -> Option<Reading> {
    let mut reading = Reading::default();
    for chain in chains {
        reading.runs.extend(chain.runs(objects, codes)?);
        reading.end = reading.end.or(chain.is_cut().then_some(End::DepthLimit));
    }

    let frames = reading.frames();
    let (mut held, mut slots) = (Vec::new(), Vec::new());
    if !locks::may_have_lent_lock(&frames) {
        held.extend(frames.iter().map(|frame| locks::held_by(objects, frame)));
    }
    if request.with_variables {
        slots.extend(frames.iter().map(|frame| values::slots_of(objects, frame)));
    }
    Some(Reading {
        held,
        slots,
        ..reading
    })
}
