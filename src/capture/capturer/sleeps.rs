//! Where a thread has slept before. It stands in for what a look at a later sleep cannot learn.

use crate::arch::Registers;
use crate::unwind::{End, Stack};

/// How many of the stacks in which a thread has slept are kept, and how deep they may be.
const MAX_KNOWN_STACKS: usize = 8;
const MAX_KNOWN_FRAMES: usize = 256;

#[derive(Default)]
pub struct KnownSleeps {
    /// The latest is the last.
    stacks: Vec<Stack>,
    pub last_stopped: Option<StoppedSleep>,
    /// The kernel's frames from just before we asked the thread to stop.
    pub kernel_functions: Vec<String>,
    /// We stopped the thread asleep without knowing its call, when it had run this many times. Its
    /// next run or two only restart the call.
    pub runs_before_restart: Option<u64>,
}

/// A sleep in which the thread was stopped.
pub struct StoppedSleep {
    pub registers: Registers,
    /// The addresses of the stack that the registers led to.
    pub addresses: Vec<u64>,
}

impl KnownSleeps {
    pub fn add(&mut self, stack: &Stack) {
        if stack.end != End::Root || stack.frames.len() > MAX_KNOWN_FRAMES {
            return;
        }

        self.stacks
            .retain(|known| !known.addresses().eq(stack.addresses()));
        if self.stacks.len() == MAX_KNOWN_STACKS {
            self.stacks.remove(0);
        }
        self.stacks.push(stack.clone());
    }

    /// The stack of a sleep that was over before its copy was. Only the `registers` are certain,
    /// since the thread may have written over the rest. Mostly it has not, and the copy still
    /// unwinds to a stack that is known.
    pub fn recognise(&self, mut unwound: Stack, registers: &Registers) -> Stack {
        let starts_here = |known: &&Stack| {
            let innermost = known.frames.first();
            innermost
                .is_some_and(|frame| frame.address == registers.pc() && frame.sp == registers.sp())
        };
        let mut candidates = self.stacks.iter().filter(starts_here);

        let is_unwound = |known: &Stack| known.addresses().eq(unwound.addresses());
        if candidates.clone().any(is_unwound) {
            return unwound;
        }
        if let Some(latest) = candidates.next_back() {
            return latest.clone();
        }
        if unwound.end != End::Root {
            return Stack::missing(End::Moved);
        }

        if let Some(caller) = unwound.frames.get_mut(1) {
            caller.guessed = true;
        }
        unwound
    }

    /// The registers of the last stop, if it found the thread at the same place as `now`.
    pub fn registers_of_stop_at(&self, now: &Registers) -> Option<Registers> {
        let then = self.last_stopped.as_ref()?.registers;
        (then.pc() == now.pc() && then.sp() == now.sp()).then_some(then)
    }

    /// Whether the last stop found the thread with this stack.
    pub fn was_stopped_in(&self, stack: &Stack) -> bool {
        let stopped = self.last_stopped.as_ref();
        stopped.is_some_and(|sleep| stack.addresses().eq(sleep.addresses.iter().copied()))
    }
}
