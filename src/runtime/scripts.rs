//! The interpreter of one process, as the layers above see it.

use super::memory::Target;
use super::python::{Python, Reading};
use crate::arch::syscall::Syscall;
use crate::model::wait::Object;
use crate::module::{AddressSpace, Placed};
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::{Frame, Stack};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

/// A wait that the kernel knows only as one on a futex.
#[derive(Clone, Debug)]
pub struct RuntimeWait {
    pub object: Object,
    pub owner: RuntimeOwner,
}

/// Where the object of a [`RuntimeWait`] says who can end the wait.
#[derive(Clone, Copy, Debug)]
pub enum RuntimeOwner {
    NotRecorded,
    /// The 32-bit word at this address is a thread's id.
    Id(u64),
    /// The 32-bit word at this address stands for a thread: see [`Scripts::thread_with_token`]. The
    /// token is 0 if the lock was free.
    Token {
        address: u64,
        token: u32,
    },
}

/// What a thread is doing as its frames are read.
#[derive(Clone, Copy)]
pub enum Moment {
    /// It is stopped, or is blocked in this call.
    AtRest(Option<Syscall>),
    Running,
}

/// What has been read of one thread.
pub struct ScriptFrames {
    reading: Reading,
    pub wait: Option<RuntimeWait>,
}

/// It knows no interpreter until it has been shown a stack that has frames in one.
pub struct Scripts {
    process: Arc<Process>,
    with_variables: bool,
    /// The latest interpreter that has been noticed, even if it cannot be read.
    noticed: Option<Placed>,
    pub(super) python: Option<Python>,
    /// The ids that threads have in their own pid namespace.
    own_ids: FxHashMap<Tid, Tid>,
}

impl Scripts {
    pub fn new(process: &Arc<Process>, with_variables: bool) -> Scripts {
        Scripts {
            process: Arc::clone(process),
            with_variables,
            noticed: None,
            python: None,
            own_ids: FxHashMap::default(),
        }
    }

    /// Returns whether the frames have shown an interpreter that was not known, and can be read.
    pub fn notice(&mut self, frames: &[Frame], space: &mut AddressSpace) -> bool {
        self.notice_in(
            frames.iter().rev().filter_map(|it| it.placed.as_ref()),
            space,
        )
    }

    /// The same for the first of these modules that is one.
    pub fn notice_in<'a>(
        &mut self,
        mut modules: impl Iterator<Item = &'a Placed>,
        space: &mut AddressSpace,
    ) -> bool {
        let found = modules.find(|placed| placed.module.python().is_some());
        let Some(placed) = found.filter(|&placed| Some(placed) != self.noticed.as_ref()) else {
            return false;
        };

        self.noticed = Some(placed.clone());
        self.python = Python::open(Target::of(space), placed);
        self.python.is_some()
    }

    /// The interpreter, and the id by which it knows a thread.
    fn python_of(&mut self, tid: Tid) -> Option<(&mut Python, Tid)> {
        let python = self.python.as_mut()?;
        let known = self.own_ids.get(&tid).copied();
        let id = known.or_else(|| self.process.own_tid(tid))?;
        self.own_ids.insert(tid, id);
        Some((python, id))
    }

    /// Whether the interpreter runs in this thread.
    pub fn has_thread(&mut self, tid: Tid) -> bool {
        self.python_of(tid)
            .is_some_and(|(python, id)| python.has_thread(id))
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        if let (Some(python), Some(id)) = (&mut self.python, self.own_ids.remove(&tid)) {
            python.forget_thread(id);
        }
    }

    pub fn thread_name(&mut self, tid: Tid) -> Option<String> {
        let (python, id) = self.python_of(tid)?;
        python.has_thread(id).then(|| python.thread_name(id))?
    }

    /// The id that the thread has in its own pid namespace.
    pub fn thread_with_token(&mut self, token: u32) -> Option<Tid> {
        self.python.as_mut()?.thread_with_token(token)
    }

    /// `None` unless the interpreter runs in this thread.
    pub fn read(&mut self, tid: Tid, moment: Moment) -> Option<ScriptFrames> {
        let request = super::python::Request {
            is_at_rest: matches!(moment, Moment::AtRest(_)),
            with_variables: self.with_variables,
        };
        let (python, id) = self.python_of(tid)?;
        let reading = python.read(id, request)?;

        let futex = match moment {
            Moment::AtRest(call) => call.and_then(|call| call.futex()),
            Moment::Running => None,
        };
        let wait = futex.and_then(|futex| python.wait(id, &reading, futex));
        Some(ScriptFrames { reading, wait })
    }

    /// Adds the calls to a stack of the same instant.
    pub fn weave(&self, frames: ScriptFrames, stack: &mut Stack) {
        if let Some(python) = &self.python {
            python.weave(frames.reading, stack);
        }
    }

    /// Adds the calls to a stack that was copied a moment earlier or later. `words` gives the values
    /// of the copy's registers, and those that it has at these addresses.
    ///
    /// Returns whether the two belong together. If not, the stack loses the machine frames that are
    /// inside the calls.
    pub fn weave_with_sample(
        &self,
        frames: ScriptFrames,
        stack: &mut Stack,
        words: impl Fn(Range<u64>) -> Vec<u64>,
    ) -> bool {
        let python = self.python.as_ref();
        python.is_some_and(|python| python.weave_with_sample(frames.reading, stack, words))
    }
}
