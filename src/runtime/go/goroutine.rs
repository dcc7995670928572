//! One goroutine, as its `g` has it.

use super::layout::G;
use crate::runtime::memory::word_in;
use std::ops::Range;

/// So much of each stack is read along with its batch. Most goroutines use less.
const FIRST_STACK_BYTES: u64 = 4096;

/// The values of a goroutine's status, apart from the bit that the garbage collector sets.
const BEING_SCANNED: u32 = 0x1000;
pub const RUNNING: u32 = 2;
pub const IN_SYSTEM_CALL: u32 = 3;
pub const WAITING: u32 = 4;
/// From Go 1.26 on, this is one that waits for something which nobody else can reach.
pub const LEAKED: u32 = 10;
/// These are not in use.
const UNUSED: [u32; 3] = [0, 6, 11];

/// What a `g` said at one instant.
#[derive(Clone, PartialEq, Eq)]
pub struct Goroutine {
    pub address: u64,
    pub id: u64,
    pub status: u32,
    pub stack: Range<u64>,
    /// Where it has left off. They mean nothing while it runs.
    pub pc: u64,
    pub sp: u64,
    pub fp: Option<u64>,
    pub thread: u64,
    pub reason: u8,
    /// The first of the queues of channels that it is in.
    pub waiting: u64,
    pub creator: u64,
    pub function: u64,
}

impl Goroutine {
    /// `None` if it is not in use.
    pub fn parse(address: u64, bytes: &[u8], g: &G) -> Option<Goroutine> {
        let word = |offset| word_in(bytes, offset);
        let status = word(g.status)? as u32 & !BEING_SCANNED;
        let (pc, sp, fp) = match word(g.syscall_sp)? {
            0 => (word(g.pc)?, word(g.sp)?, word(g.fp)),
            sp => (word(g.syscall_pc)?, sp, None),
        };

        (!UNUSED.contains(&status)).then_some(Goroutine {
            address,
            id: word(g.id)?,
            status,
            stack: word(g.stack_low)?..word(g.stack_high)?,
            pc,
            sp,
            fp,
            thread: word(g.thread)?,
            reason: word(g.reason)? as u8,
            waiting: word(g.waiting)?,
            creator: word(g.creator)?,
            function: word(g.function)?,
        })
    }

    /// The part of its stack that is read along with its batch.
    pub fn top_of_stack(&self) -> Range<u64> {
        if self.status == RUNNING || !self.stack.contains(&self.sp) {
            return 0..0;
        }
        self.sp
            ..self
                .stack
                .end
                .min(self.sp.saturating_add(FIRST_STACK_BYTES))
    }
}
