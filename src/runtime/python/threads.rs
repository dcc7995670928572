//! Which of an interpreter's thread states belongs to which thread, and what Python calls the threads.

use super::objects::Objects;
use crate::budget::{Budget, CpuTimer};
use crate::model::{Nanos, SECOND};
use crate::runtime::memory::field;
use crate::sys::{Tid, clock};
use crate::target::pthread;
use rustc_hash::FxHashMap;

const MAX_INTERPRETERS: usize = 1 << 10;
const MAX_STATES: usize = 1 << 17;
/// Listing the states may take one part in so many of a CPU, and so may reading the names.
const SHARE: u64 = 50;
/// A thread can be renamed, so its name is read again after this long.
const NAME_LIFETIME: Nanos = 2 * SECOND;

/// A `PyThreadState`. A thread has one for each interpreter that it runs.
#[derive(Clone, Copy)]
pub struct State {
    pub address: u64,
    pub interpreter: u64,
    /// The thread's `pthread_t`, which Python calls its `ident`.
    pub ident: u64,
}

#[derive(Default)]
pub struct Threads {
    pub interpreters: Vec<u64>,
    /// By the id that the thread has in its own pid namespace.
    states: FxHashMap<Tid, Vec<State>>,
    /// See [`Threads::with_token`]. A token that two threads share is `None`.
    tokens: FxHashMap<u32, Option<Tid>>,
    listing: Budget,
}

impl Threads {
    /// Lists the states anew, unless that was done very lately. Returns whether it did.
    pub fn refresh(&mut self, objects: &Objects, runtime: u64) -> bool {
        if !self.listing.allows(clock::now()) {
            return false;
        }
        let timer = CpuTimer::start();
        let (memory, layout) = (&objects.memory, objects.layout);

        let first = memory.pointer(runtime, layout.interpreters);
        let next = |&interpreter: &u64| memory.pointer(interpreter, layout.interpreter_next);
        self.interpreters = std::iter::successors(first, next)
            .take(MAX_INTERPRETERS)
            .collect();

        self.states.clear();
        self.tokens.clear();
        let interpreters = self.interpreters.clone();
        let states = interpreters.iter().flat_map(|&it| states_of(objects, it));
        for state in states.take(MAX_STATES) {
            if let Some(id) = id_of(objects, state.ident) {
                self.add(id, state);
            }
        }
        self.listing.charge(timer, SHARE);
        true
    }

    fn add(&mut self, id: Tid, state: State) {
        const MAX_STATES_OF_A_THREAD: usize = 16;

        let states = self.states.entry(id).or_default();
        if states.len() < MAX_STATES_OF_A_THREAD {
            states.push(state);
        }
        for token in [state.address as u32, state.ident as u32] {
            let known = self.tokens.entry(token).or_insert(Some(id));
            *known = known.filter(|&other| other == id);
        }
    }

    /// As they were at the last listing, the newest interpreter's first.
    pub fn states(&self, id: Tid) -> &[State] {
        self.states.get(&id).map_or(&[], Vec::as_slice)
    }

    pub fn all_states(&self) -> impl Iterator<Item = (Tid, State)> {
        let by_thread = self.states.iter();
        by_thread.flat_map(|(&id, states)| states.iter().map(move |&state| (id, state)))
    }

    /// The thread whose state or ident has these lowest 32 bits. The GIL names its holder by the
    /// first, and an `RLock` by the second.
    pub fn with_token(&self, token: u32) -> Option<Tid> {
        *self.tokens.get(&token)?
    }
}

fn states_of(objects: &Objects, interpreter: u64) -> impl Iterator<Item = State> {
    let (memory, layout) = (&objects.memory, objects.layout);
    let first = memory.pointer(interpreter, layout.interpreter_states);
    let addresses = std::iter::successors(first, |&it| memory.pointer(it, layout.state_next));

    addresses.take(MAX_STATES).map_while(move |address| {
        let state = State {
            address,
            interpreter,
            ident: memory.u64(address, layout.state_thread)?,
        };
        state.is_current(objects).then_some(state)
    })
}

impl State {
    /// Whether its memory still says what it said when it was listed.
    pub fn is_current(&self, objects: &Objects) -> bool {
        let (memory, layout) = (&objects.memory, objects.layout);
        memory.u64(self.address, layout.state_interpreter) == Some(self.interpreter)
            && memory.u64(self.address, layout.state_thread) == Some(self.ident)
    }
}

/// Where the C library keeps the id of the thread with this ident. Python's own copy of the id is
/// missing before 3.11, and in some releases is the parent's after a fork.
pub fn id_field(objects: &Objects, ident: u64) -> Option<u64> {
    let word = |address| objects.memory.u64(address, 0);
    field(ident, pthread::tid_offset(ident, word)?)
}

fn id_of(objects: &Objects, ident: u64) -> Option<Tid> {
    let id = objects.memory.u32(id_field(objects, ident)?, 0)?;
    Tid::try_from(id).ok().filter(|&id| id > 0)
}

/// The names that the module `threading` has for the threads.
#[derive(Default)]
pub struct Names {
    by_ident: FxHashMap<u64, String>,
    read_at: Nanos,
    /// The module, by its interpreter. Finding it among all the others is the costly part.
    modules: FxHashMap<u64, u64>,
    reading: Budget,
}

impl Names {
    pub fn of(&mut self, objects: &Objects, state: State) -> Option<String> {
        let now = clock::now();
        let is_due =
            now > self.read_at + NAME_LIFETIME || !self.by_ident.contains_key(&state.ident);
        if is_due && self.reading.allows(now) {
            let timer = CpuTimer::start();
            self.by_ident = self.read(objects, state.interpreter).unwrap_or_default();
            self.read_at = now;
            self.reading.charge(timer, SHARE);
        }
        self.by_ident.get(&state.ident).cloned()
    }

    /// The C library gives a new thread the ident of one that has exited.
    pub fn forget(&mut self, ident: u64) {
        self.by_ident.remove(&ident);
    }

    fn read(&mut self, objects: &Objects, interpreter: u64) -> Option<FxHashMap<u64, String>> {
        let known = self.modules.remove(&interpreter);
        let module = known.or_else(|| objects.module(interpreter, "threading"))?;
        let threads = objects.dict(objects.attribute(module, "_active")?);
        self.modules.insert(interpreter, module);

        let named = threads.take(MAX_STATES).filter_map(|item| {
            let name = objects.string(objects.attribute(item.value, "_name")?)?;
            Some((objects.integer(item.key)? as u64, name))
        });
        Some(named.collect())
    }
}
