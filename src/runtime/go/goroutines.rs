//! Listing goroutines while the program runs.
//!
//! They are read in batches: each one's `g`, then the top of its stack, and then its `g` again. One
//! that has changed in between is read anew.

use super::goroutine::{Goroutine, IN_SYSTEM_CALL, LEAKED, RUNNING, WAITING};
use super::layout::Layout;
use super::waits::Waits;
use crate::arch::{Memory, Registers};
use crate::model::task::Runtime;
use crate::module::{AddressSpace, Placed};
use crate::runtime::memory::{Blocks, Pieces, Target, WORD, field, word_in};
use crate::runtime::tasks::{Listing, MAX_TASKS, Task, TaskStacks, TaskState};
use crate::sys::Tid;
use crate::unwind::{End, Frame, Options, Stack, Unwinder};
use std::sync::Arc;

/// A smaller batch would take more system calls, and a larger one would leave more time for changes.
const BATCH: usize = 256;
const MAX_TRIES: usize = 5;
/// One listing unwinds at most so many frames. Further goroutines then have no stack.
const MAX_FRAMES_IN_ALL: usize = 1 << 25;

/// The runtime of one Go program.
pub struct Goroutines {
    target: Arc<Target>,
    placed: Placed,
    layout: Layout,
    unwinder: Unwinder,
}

impl Goroutines {
    pub fn open(target: Target, placed: &Placed) -> Result<Goroutines, String> {
        if placed.module.go().is_none() {
            return Err(
                "could not list the goroutines, since this Go is not of 1.18 or later as we \
                know it; /debug/pprof/goroutine?debug=2 lists them"
                    .into(),
            );
        }
        let layout = Layout::find(placed, &Blocks::small(&target)).map_err(|missing| {
            format!("could not list the goroutines, since {missing} was not found in this Go")
        })?;
        Ok(Goroutines {
            target: Arc::new(target),
            placed: placed.clone(),
            layout,
            unwinder: Unwinder::default(),
        })
    }

    /// The address of each `g`, in use or not.
    fn addresses(&self) -> Vec<u64> {
        let memory = Blocks::large(&self.target);
        let count = memory.u64(self.layout.all, WORD).unwrap_or(0);
        let array = memory.u64(self.layout.all, 0).unwrap_or(0);

        let indices = 0..count.min(MAX_TASKS as u64);
        indices.map_while(|it| memory.item(array, 0, it)).collect()
    }

    fn read(&self, addresses: &[u64], pieces: &mut Pieces) -> Vec<Option<Goroutine>> {
        let g = &self.layout.g;
        let range = |&address: &u64| field(address, g.size).map_or(0..0, |end| address..end);
        pieces.read(
            &self.target.process,
            &Vec::from_iter(addresses.iter().map(range)),
        );

        let parse = |(index, &address)| Goroutine::parse(address, pieces.get(index), g);
        addresses.iter().enumerate().map(parse).collect()
    }

    pub fn count(&self) -> usize {
        let mut pieces = Pieces::default();
        let in_use = |batch| self.read(batch, &mut pieces).iter().flatten().count();
        self.addresses().chunks(BATCH).map(in_use).sum()
    }

    pub fn list(&mut self, space: &mut AddressSpace, listing: &mut Listing) {
        let target = Arc::clone(&self.target);
        let addresses = self.addresses();
        if addresses.is_empty() || addresses.len() == MAX_TASKS {
            let count = addresses.len();
            let shortfall = format!("could read only {count} entries of Go's list of goroutines");
            listing.shortfalls.push(shortfall);
        }

        let mut walk = Walk {
            space,
            target: &target,
            headers: Pieces::default(),
            tops: Pieces::default(),
            stacks: TaskStacks::default(),
            waits: Waits::default(),
            frames_left: MAX_FRAMES_IN_ALL,
            tasks: Vec::with_capacity(addresses.len()),
        };
        for batch in addresses.chunks(BATCH) {
            let mut unread = batch.to_vec();
            for number in 1..=MAX_TRIES {
                let is_last = number == MAX_TRIES || !target.process.can_run();
                unread = self.read_batch(&unread, is_last, &mut walk);
            }
        }

        walk.tasks
            .sort_unstable_by_key(|task| (task.stack.is_system, task.id));
        listing.tasks.append(&mut walk.tasks);
    }

    /// Returns those that have to be read again.
    fn read_batch(&mut self, addresses: &[u64], is_last: bool, walk: &mut Walk) -> Vec<u64> {
        let before = Vec::from_iter(
            self.read(addresses, &mut walk.headers)
                .into_iter()
                .flatten(),
        );
        let tops = Vec::from_iter(before.iter().map(Goroutine::top_of_stack));
        walk.tops.read(&walk.target.process, &tops);
        let addresses = Vec::from_iter(before.iter().map(|goroutine| goroutine.address));
        let after = self.read(&addresses, &mut walk.headers);

        let memory = Blocks::small(walk.target);
        let mut again = Vec::new();
        for (index, (goroutine, after)) in before.iter().zip(after).enumerate() {
            let stack_memory = StackMemory {
                start: tops[index].start,
                top: walk.tops.get(index),
                rest: &memory,
            };
            let is_steady = after.as_ref() == Some(goroutine);
            let stack = match goroutine.status {
                RUNNING => Stack::missing(End::TaskRuns),
                _ if !is_steady => Stack::missing(End::Torn),
                _ if walk.frames_left == 0 => Stack::missing(End::DepthLimit),
                _ => self.unwind(goroutine, &stack_memory, walk.space),
            };
            walk.frames_left = walk.frames_left.saturating_sub(stack.frames.len());

            let state = match goroutine.status {
                RUNNING => TaskState::Running,
                IN_SYSTEM_CALL => TaskState::InSystemCall,
                WAITING | LEAKED => {
                    let waits = &mut walk.waits;
                    let (layout, copy) = (&self.layout, &stack_memory);
                    TaskState::Waiting(waits.of(goroutine, &stack, copy, layout, &memory))
                }
                _ => TaskState::Runnable,
            };

            if is_last || matches!(stack.end, End::Root | End::TaskRuns | End::DepthLimit) {
                let task = self.task_of(goroutine, state, stack, &memory, &mut walk.stacks);
                walk.tasks.push(task);
            } else {
                again.push(goroutine.address);
            }
        }
        again
    }

    fn unwind(
        &mut self,
        goroutine: &Goroutine,
        memory: &StackMemory,
        space: &mut AddressSpace,
    ) -> Stack {
        let registers = Registers::at(goroutine.pc, goroutine.sp).with_fp(goroutine.fp);
        let options = Options::default();
        let mut stack = self.unwinder.unwind(registers, memory, space, options);

        // It has left off in a call, unless it has yet to start.
        if let Some(innermost) = stack.frames.first_mut() {
            innermost.is_return_address = goroutine.pc != goroutine.function;
        }
        stack
    }

    fn task_of(
        &self,
        goroutine: &Goroutine,
        state: TaskState,
        mut stack: Stack,
        memory: &Blocks,
        stacks: &mut TaskStacks,
    ) -> Task {
        // Of one that runs, only the function that it has started in is known.
        if goroutine.status == RUNNING {
            stack.frames.push(self.frame_at(goroutine.function, false));
        }
        let origin = || {
            // The main goroutine is started by the runtime, and Go itself names no creator for it.
            let creator = (goroutine.id != 1).then(|| self.frame_at(goroutine.creator, true));
            (creator, self.is_system(goroutine))
        };

        let is_on_thread = matches!(state, TaskState::Running | TaskState::InSystemCall);
        let thread = is_on_thread.then(|| memory.u64(goroutine.thread, self.layout.thread_id));
        Task {
            runtime: Runtime::Go,
            id: goroutine.id,
            name: None,
            state,
            thread: thread.flatten().and_then(|id| Tid::try_from(id).ok()),
            stack_memory: goroutine.stack.clone(),
            stack: stacks.share(stack, Some(goroutine.creator), origin),
        }
    }

    fn frame_at(&self, address: u64, is_return_address: bool) -> Frame {
        Frame::in_module(self.placed.clone(), address, is_return_address)
    }

    fn is_system(&self, goroutine: &Goroutine) -> bool {
        let table = self.placed.module.go();
        let function = table.and_then(|it| it.function(self.placed.svma(goroutine.function)));
        function
            .is_some_and(|it| it.name().starts_with(b"runtime.") && it.name() != b"runtime.main")
    }
}

/// One listing, while it is made.
struct Walk<'a> {
    space: &'a mut AddressSpace,
    target: &'a Target,
    headers: Pieces,
    tops: Pieces,
    stacks: TaskStacks,
    waits: Waits,
    frames_left: usize,
    tasks: Vec<Task>,
}

/// The copy of the top of a stack, and the target for the rest.
struct StackMemory<'a> {
    start: u64,
    top: &'a [u8],
    rest: &'a Blocks<'a>,
}

impl Memory for StackMemory<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        let copied = word_in(self.top, address.wrapping_sub(self.start));
        copied.or_else(|| self.rest.word(address))
    }
}
