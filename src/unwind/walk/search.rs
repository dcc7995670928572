//! The last resort of a walk: trying the words of the stack, one after the other.
//!
//! A search takes the first candidate from which the walk reaches the root, so it finishes the walk
//! and returns how that has ended. Old return addresses lie all over a stack, and even such a
//! candidate may be stale, so its frame is marked as a guess.

use super::Walk;
use crate::arch::code::{self, Callee};
use crate::arch::{Registers, WORD_SIZE, step};
use crate::elf::Svma;
use crate::module::Site;
use crate::unwind::cfi::Row;
use crate::unwind::{Caller, CodeMap, End, Memory, full};

/// How many words are tried above a frame of varying size.
const VARYING_FRAME_WORDS: u64 = 1 << 17;
/// How many words are tried above a frame without unwind data.
const BARE_FRAME_WORDS: u64 = 128;
/// How many candidates the searches of one walk may follow.
const MAX_TRIALS: usize = 16;
/// Memory that is missing within this distance above a candidate is taken to be more of its stack.
const MAX_STACK_SIZE: u64 = 1 << 26;

impl<M: Memory, C: CodeMap> Walk<'_, M, C> {
    /// Tries each address above the stack pointer as the frame pointer that `row` rests on.
    pub(super) fn search_for_frame_pointer(&mut self, row: &Row, registers: &Registers) -> End {
        let Some(placed) = self.frames.last().and_then(|frame| frame.placed.as_ref()) else {
            return End::NeedsRegister;
        };
        let function = placed.address(Svma(row.function.start));

        for fp in slots_from(registers.sp(), VARYING_FRAME_WORDS) {
            if let Err(end) = self.memory.read(fp) {
                return end;
            }
            let Ok(caller) = full::step(row, &registers.with_fp(Some(fp)), self.memory) else {
                continue;
            };
            if self.trials >= MAX_TRIALS {
                break;
            }

            if self.is_return_address(caller.pc())
                && self.may_call(caller.pc(), function)
                && let Some(end) = self.try_candidate(caller)
            {
                return end;
            }
        }
        End::NeedsRegister
    }

    /// Tries each word from `sp` on as the return address. Returns `failure` if none will do.
    pub(super) fn search_for_return_address(&mut self, sp: u64, failure: End) -> End {
        for slot in slots_from(sp, BARE_FRAME_WORDS) {
            let Ok(caller) = step::returning_from(slot, None, self.memory) else {
                continue;
            };
            if self.trials >= MAX_TRIALS {
                break;
            }

            if self.is_return_address(caller.pc())
                && let Some(end) = self.try_candidate(caller)
            {
                return end;
            }
        }
        failure
    }

    /// Walks on from a candidate, and keeps its frames only if they reach the root. `None` means
    /// that the search goes on.
    fn try_candidate(&mut self, candidate: Registers) -> Option<End> {
        let frame_count = self.frames.len();
        let first_inferred = self.first_inferred;

        self.trials += 1;
        let end = self.add_frames(Caller::guessed(candidate));
        if end == End::Root {
            return Some(end);
        }

        self.frames.truncate(frame_count);
        self.first_inferred = first_inferred;
        match end {
            // The candidate may lead to the root once more of the stack has been copied.
            End::Unreadable(address) if address.wrapping_sub(candidate.sp()) < MAX_STACK_SIZE => {
                Some(end)
            }
            _ => None,
        }
    }

    /// Whether the call before `return_address` could have led to the function at `callee`.
    fn may_call(&mut self, return_address: u64, callee: u64) -> bool {
        let Site::Module(placed) = self.code.site(return_address.wrapping_sub(1)) else {
            return true;
        };

        let elf = &placed.module.elf;
        let address = placed.svma(return_address);
        let call = code::call_before(elf.bytes_before(address, code::LONGEST_CALL), address.0);
        let Some(Callee::Direct(target)) = call else {
            return true;
        };

        // A PLT stub can lead anywhere.
        placed.address(Svma(target)) == callee
            || code::stub_slot(elf.bytes_at(Svma(target)), target).is_some()
    }
}

/// The addresses of `count` words, from `sp` up.
fn slots_from(sp: u64, count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(move |index| sp.wrapping_add(WORD_SIZE * index))
}
