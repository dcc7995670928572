//! The way from Go's `morestack` back to the goroutine whose stack is being grown.
//!
//! `morestack` leaves no link on the system stack. But the function that it calls, `newstack`, keeps a
//! copy of where the goroutine was: its stack pointer, a return address, its `g`, and at least three
//! fields that are zero. That copy is searched for, so the frames that it gives are marked as guessed.

use super::go::{GOROUTINE_ADDRESSES, name_in_runtime};
use super::{CodeMap, End, Frame, Memory, Stack};
use crate::arch::code::{self, Callee};
use crate::arch::{self, Registers, WORD_SIZE};
use crate::module::{Placed, Site};

const LONGEST_CALL: usize = 8;
const MAX_FRAME_SIZE: u64 = 1024;
/// `newstack` also serves to preempt a goroutine. Within these, the thread has moved on from it.
const SCHEDULER: [&[u8]; 4] = [b"goschedImpl", b"gopreempt_m", b"preemptPark", b"schedule"];

pub struct Growth {
    /// The function that needs more stack, if it was called by its name.
    function: Option<Frame>,
    /// The registers of its caller.
    pub caller: Registers,
}

impl Growth {
    /// `None` unless the stack ends in `morestack`, and that is growing a stack.
    pub fn of(stack: &Stack, memory: &impl Memory, code: &mut impl CodeMap) -> Option<Growth> {
        let [.., newstack, morestack] = &stack.frames[..] else {
            return None;
        };
        if !is_morestack(morestack) || name_of(newstack) != Some(b"newstack") {
            return None;
        }
        let mut names = stack.frames.iter().filter_map(name_of);
        if names.any(|name| SCHEDULER.contains(&name)) {
            return None;
        }

        let size = morestack.sp.checked_sub(newstack.sp)?.min(MAX_FRAME_SIZE);
        let mut slots = (morestack.sp - size..morestack.sp).step_by(WORD_SIZE as usize);
        slots.find_map(|slot| {
            let words = [0, 1, 2, 3, 4, 5].map(|it| memory.word(slot.wrapping_add(it * WORD_SIZE)));
            let [sp, pc, g, Some(0), Some(0), Some(0)] = words else {
                return None;
            };
            let is_elsewhere = |address: Option<u64>| {
                address.is_some_and(|it| {
                    GOROUTINE_ADDRESSES.contains(&it) && it.abs_diff(slot) > MAX_FRAME_SIZE
                })
            };
            match code.site(pc?) {
                Site::Module(placed) if is_elsewhere(sp) && is_elsewhere(g) => {
                    Growth::returning_to(placed, pc?, sp?)
                }
                _ => None,
            }
        })
    }

    /// `None` if the address is no return address in Go code. The first function of a goroutine
    /// returns into `goexit`, which has not called it.
    fn returning_to(placed: Placed, pc: u64, sp: u64) -> Option<Growth> {
        let (module, svma) = (&placed.module, placed.svma(pc));
        let is_root = name_in_runtime(&module.go()?.function(svma)?) == b"goexit";
        let function = match code::call_before(module.elf.bytes_before(svma, LONGEST_CALL), pc) {
            _ if is_root => None,
            Some(Callee::Direct(start)) => Some(Frame {
                sp: arch::return_address_slot(sp),
                ..Frame::in_module(placed, start, false)
            }),
            Some(_) => None,
            None => return None,
        };
        let caller = Registers::at(pc, sp);
        Some(Growth { function, caller })
    }

    /// `rest` is the stack that the caller's registers lead to.
    pub fn join(self, stack: &mut Stack, mut rest: Stack) {
        if let Some(caller) = rest.frames.first_mut() {
            caller.is_return_address = true;
        }

        let first_new = stack.frames.len();
        stack
            .frames
            .extend(self.function.into_iter().chain(rest.frames));
        stack.end = rest.end;
        match stack.frames.get_mut(first_new) {
            Some(first) => first.guessed = true,
            None => stack.end = End::Root,
        }
    }
}

pub fn is_morestack(frame: &Frame) -> bool {
    name_of(frame) == Some(b"morestack")
}

fn name_of(frame: &Frame) -> Option<&[u8]> {
    let function = frame
        .placed
        .as_ref()?
        .module
        .go()?
        .function(frame.svma()?)?;
    Some(name_in_runtime(&function))
}
