//! Whether a thread has stopped at a place from which it can be borrowed.
//!
//! A [moment](super::moment) is judged from outside, before the stop. What is checked here shows
//! only in the stopped thread's registers and stack.

use super::Requirements;
use crate::arch::Registers;
use crate::module::{AddressSpace, Catalog};
use crate::stop::{Stopped, calls};
use crate::sys::wait::Event;
use crate::sys::{self, Tid, ptrace};
use crate::target::Process;
use crate::unwind::{Memory, Options, Unwinder};
use std::sync::Arc;

/// How much of a stack is searched for the loader. Further out, the loader holds its locks only
/// while it runs the program's code, and they are recursive.
const SEARCHED_DEPTH: u64 = 8 << 10;

/// Why a stopped thread cannot be borrowed where it is. It may do at a later stop.
#[derive(Debug)]
pub enum Obstacle {
    /// It was killed, or runs 32-bit code.
    NoRegisters,
    /// Its system call is failing with `EINTR`, and cannot be run again.
    FailingCall,
    /// It was about to receive a signal, and must get that first.
    PendingSignal,
    /// The kernel aborts a restartable sequence only if it finds the thread inside it. A thread
    /// that came back from our code would go on in the middle, perhaps on another CPU.
    RestartableSequence,
    /// It is in the dynamic loader, or in other code that the requirements name.
    AvoidedCode,
}

pub struct LocationCheck {
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    space: AddressSpace,
    unwinder: Unwinder,
}

impl LocationCheck {
    pub fn new(process: Arc<Process>, catalog: Arc<Catalog>) -> LocationCheck {
        LocationCheck {
            space: AddressSpace::new(Arc::clone(&process), Arc::clone(&catalog)),
            unwinder: Unwinder::default(),
            process,
            catalog,
        }
    }

    /// Reads the mappings anew. A thread that was found in the loader has probably changed them.
    pub fn reload_mappings(&mut self) {
        self.space = AddressSpace::new(Arc::clone(&self.process), Arc::clone(&self.catalog));
    }

    /// `None` if the thread can be borrowed where it is.
    pub fn obstacle(&mut self, stopped: &Stopped, requirements: &Requirements) -> Option<Obstacle> {
        let Some(registers) = stopped.registers else {
            return Some(Obstacle::NoRegisters);
        };

        if is_call_failing(stopped) {
            Some(Obstacle::FailingCall)
        } else if sys::wait::peek(stopped.tid) != Some(Event::Stopped { signal: 0 }) {
            Some(Obstacle::PendingSignal)
        } else if is_in_restartable_sequence(&self.process, stopped.tid, registers.pc()) {
            Some(Obstacle::RestartableSequence)
        } else if self.is_in_avoided_code(registers, requirements) {
            Some(Obstacle::AvoidedCode)
        } else {
            None
        }
    }

    fn is_in_avoided_code(&mut self, registers: Registers, requirements: &Requirements) -> bool {
        let memory = InnermostFrames {
            process: &self.process,
            sp: registers.sp(),
        };
        let stack = self
            .unwinder
            .unwind(registers, &memory, &mut self.space, Options::default());

        let Requirements {
            loader, avoided, ..
        } = requirements;
        let is_avoided = |address: u64| avoided.iter().any(|code| code.contains(&address));
        stack.frames.iter().any(|frame| {
            (loader.is_some() && frame.placed == *loader) || is_avoided(frame.instruction())
        })
    }
}

fn is_call_failing(stopped: &Stopped) -> bool {
    let Some((call, result)) = stopped.returning else {
        return false;
    };
    result == -i64::from(libc::EINTR) && !calls::needs_restart(&call, result)
}

fn is_in_restartable_sequence(process: &Process, tid: Tid, pc: u64) -> bool {
    /// The offset of `rseq_cs` in `struct rseq`. It points to the sequence that was last entered.
    const RSEQ_CS: u64 = 8;
    /// Offsets in `struct rseq_cs`.
    const START_IP: u64 = 8;
    const POST_COMMIT_OFFSET: u64 = 16;

    let field = |structure: u64, offset: u64| process.read_word(structure.wrapping_add(offset));
    let Some(sequence) = ptrace::rseq_area(tid).and_then(|area| field(area, RSEQ_CS)) else {
        return false;
    };

    match (
        field(sequence, START_IP),
        field(sequence, POST_COMMIT_OFFSET),
    ) {
        (Some(start), Some(length)) => pc.wrapping_sub(start) < length,
        _ => false,
    }
}

/// The part of a stack within [`SEARCHED_DEPTH`] of the stack pointer. Unwinding ends where it
/// does.
struct InnermostFrames<'a> {
    process: &'a Process,
    sp: u64,
}

impl Memory for InnermostFrames<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        if address.abs_diff(self.sp) >= SEARCHED_DEPTH {
            return None;
        }
        self.process.read_word(address)
    }
}
