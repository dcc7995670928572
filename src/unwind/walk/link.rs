//! What a link register adds to a walk.
//!
//! `/proc` does not tell that register of a sleeping thread, and a leaf function keeps its return
//! address there. But the leaf's caller has saved its own return address on the stack, and the call
//! before that address names the caller. The caller's code then shows where it calls the leaf.

use super::Walk;
use crate::arch::code::Callee;
use crate::arch::{FP, LR, PC, Registers, SP, WORD_SIZE, step, without_signature};
use crate::module::Site;
use crate::unwind::go::GoStep;
use crate::unwind::leaf::{CallReader, Function};
use crate::unwind::plan::Method;
use crate::unwind::{Caller, CodeMap, End, Frame, Memory, full};
use gimli::RegisterRule;

/// How many words above the leaf are tried as its caller's return address.
const SEARCHED_WORDS: u64 = 2048;
/// How many words above that are tried as the pointer through which the caller was called.
const POINTER_WORDS: u64 = 512;

/// A call of the leaf, from a frame that fits the stack.
struct Candidate {
    registers: Registers,
    /// The stack pointer of the next frame. Candidates that agree on it share the rest of the stack.
    outer_sp: u64,
}

impl<M: Memory, C: CodeMap> Walk<'_, M, C> {
    /// Steps out of the innermost frame, if that takes the link register and it is not known.
    pub(super) fn step_without_link(
        &mut self,
        method: &Method,
        current: &Caller,
    ) -> Option<Result<Caller, End>> {
        let registers = &current.registers;
        if self.frames.len() > 1 || registers.get(LR).is_some() {
            return None;
        }
        let caller = self.caller_of_leaf(method, registers)?;

        Some(match self.find_call(registers.pc(), caller) {
            Ok(found) => {
                self.first_inferred.get_or_insert(self.frames.len());
                Ok(found)
            }
            // The frame that is found by this search is that of the caller's caller.
            Err(failure) if self.options.search && !self.options.fast => {
                Err(self.search_for_return_address(caller.sp(), failure))
            }
            Err(failure) => Err(failure),
        })
    }

    /// All but the program counter of the caller. `None` unless that is in the link register.
    fn caller_of_leaf(&self, method: &Method, registers: &Registers) -> Option<Registers> {
        let mut registers = *registers;
        registers.set(LR, Some(0));

        match method {
            Method::Cfi { row, .. } if row.rule(PC) == Some(&RegisterRule::Register(LR)) => {
                full::step(row, &registers, self.memory).ok()
            }
            Method::Go(GoStep::Plain { frame_size: 0, .. }) => {
                step::at_entry(&registers, self.memory).ok()
            }
            Method::Bare(bare) => {
                let layout = bare.layout.filter(|it| it.return_address.slot.is_none())?;
                step::by_prologue(&layout, &registers, self.memory).ok()
            }
            _ => None,
        }
    }

    fn reader(&mut self) -> CallReader<'_, C> {
        CallReader {
            plans: self.plans,
            code: self.code,
        }
    }

    /// Finds where the leaf at `pc` returns to. If its caller has several calls of it, the first is
    /// given, as a guess.
    fn find_call(&mut self, pc: u64, caller: Registers) -> Result<Caller, End> {
        let leaf = self.reader().function_at(pc).ok_or(End::NeedsRegister)?;

        for index in 0..SEARCHED_WORDS {
            let slot = caller.sp().wrapping_add(WORD_SIZE * index);
            let Some(word) = self.memory.word(slot) else {
                break;
            };

            let mut candidates = self.candidates(&leaf, caller, slot, without_signature(word));
            if candidates
                .iter()
                .any(|it| it.outer_sp != candidates[0].outer_sp)
            {
                candidates.retain(|it| self.may_reach_root(it.registers));
            }
            match &candidates[..] {
                [] => {}
                [only] => return Ok(Caller::exact(only.registers)),
                [first, ..] => return Ok(Caller::guessed(first.registers)),
            }
        }
        Err(End::NeedsRegister)
    }

    /// The calls of the leaf from frames that would have this return address in this slot.
    fn candidates(
        &mut self,
        leaf: &Function,
        mut registers: Registers,
        slot: u64,
        return_address: u64,
    ) -> Vec<Candidate> {
        let functions = match self.reader().callee_before(return_address) {
            None => return Vec::new(),
            Some(Callee::Computed) => self.functions_pointed_to(slot),
            Some(callee) => self.reader().functions_behind(callee),
        };

        let mut candidates = Vec::new();
        for function in functions {
            for call in self.reader().calls_of(leaf, &function) {
                registers.set(PC, Some(call));
                if let Some(outer) = self.peek_at_caller(&function, registers)
                    && outer.pc() == return_address
                    && outer.sp() > slot
                {
                    let outer_sp = outer.sp();
                    candidates.push(Candidate {
                        registers,
                        outer_sp,
                    });
                }
            }
        }
        candidates
    }

    /// The functions whose addresses lie a little above a slot. One that was called through a pointer often
    /// has its address in its caller's frame, as `main` does. That of a thread's first function is in the
    /// control block above the stack, where it stays, so it can be read after the copy.
    fn functions_pointed_to(&mut self, slot: u64) -> Vec<Function> {
        let addresses = (1..=POINTER_WORDS).map(|index| slot.wrapping_add(WORD_SIZE * index));
        let words = Vec::from_iter(
            addresses.map_while(|at| self.memory.word(at).or_else(|| self.code.slot(at))),
        );

        let mut functions = Vec::new();
        for word in words {
            let function = self.reader().function_at(word);
            functions.extend(function.filter(|it| it.address() == word && !functions.contains(it)));
        }
        functions
    }

    /// The caller of a function that is in a call with these registers, by exact rules alone.
    fn peek_at_caller(&mut self, function: &Function, registers: Registers) -> Option<Registers> {
        let placed = &function.placed;
        match &self.plans.at(placed, registers.pc(), true).method {
            Method::Cfi { row, .. } => {
                let frame = Frame {
                    sp: registers.sp(),
                    ..Frame::in_module(placed.clone(), registers.pc(), true)
                };
                let fp = registers
                    .get(FP)
                    .or_else(|| self.plans.frame_pointer_from_code(&frame));
                full::step(row, &registers.with_fp(fp), self.memory).ok()
            }
            &Method::Go(GoStep::Plain { frame_size, .. }) => {
                step::out_of_go_frame(frame_size, false, &registers, self.memory).ok()
            }
            _ => None,
        }
    }

    /// Whether a walk from a frame gets to the root, or to the end of what has been copied.
    fn may_reach_root(&mut self, registers: Registers) -> bool {
        let (frame_count, first_inferred) = (self.frames.len(), self.first_inferred);
        let search = std::mem::replace(&mut self.options.search, false);
        let end = self.add_frames(Caller::exact(registers));

        self.frames.truncate(frame_count);
        self.first_inferred = first_inferred;
        self.options.search = search;
        matches!(end, End::Root | End::Unreadable(_) | End::NeedsRegister)
    }

    /// A frame record can be anywhere in its frame, so a step by one does not tell the caller's stack
    /// pointer. The caller's own frame pointer and its code do.
    pub(super) fn settle_stack_pointer(&mut self, current: &mut Caller) {
        let registers = &mut current.registers;
        if current.guessed
            && let Some(fp) = registers.get(FP)
            && let Site::Module(placed) = self.code.site(registers.pc().wrapping_sub(1))
            && let Some(sp) = self
                .plans
                .stack_pointer_from_code(&placed, registers.pc(), fp)
        {
            registers.set(SP, Some(sp));
        }
    }
}
