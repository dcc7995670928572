//! Unwinding the stacks of a probe's hits, and numbering them.
//!
//! Where hits come fast, most have only the top of their stack. Such a hit gets the rest from the latest
//! whole stack with the same pc, the same sp and the same return addresses in that top.

use crate::arch::{self, Memory, Registers};
use crate::module::{AddressSpace, ModuleId};
use crate::perf::RawSample;
use crate::perf::traps::BRIEF_STACK_BYTES;
use crate::unwind::{End, LateUnwinder, Stack};
use rustc_hash::FxHashMap;

/// Once the stacks have so many frames in all, new ones are given as missing.
const MAX_FRAMES: usize = 4 << 20;
const MAX_POSITIONS: usize = 1 << 16;
const MAX_AT_POSITION: usize = 16;

/// The stacks of one probe are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackKey(pub u32);

#[derive(PartialEq, Eq, Hash)]
struct Identity {
    frames: Vec<(u64, Option<ModuleId>)>,
    end: End,
}

/// The registers of a hit that its stack depends on.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Position {
    pc: u64,
    sp: u64,
    link: Option<u64>,
}

impl Position {
    fn of(registers: Registers) -> Position {
        Position {
            pc: registers.pc(),
            sp: registers.sp(),
            link: arch::LINK.and_then(|link| registers.get(link)),
        }
    }
}

struct Precedent {
    /// The slots in the top of the stack that have return addresses, with those.
    returns: Vec<(u64, u64)>,
    stack: StackKey,
}

#[derive(Default)]
pub struct Stacks {
    unwinder: LateUnwinder,
    known: FxHashMap<Identity, StackKey>,
    frame_count: usize,
    precedents: FxHashMap<Position, Vec<Precedent>>,
    /// The stacks that have not been reported, in the order of their keys.
    pub new: Vec<Stack>,
}

impl Stacks {
    pub fn begin_batch(&mut self) {
        self.unwinder.begin();
    }

    /// Returns the stack, and whether it is inferred from an earlier one.
    pub fn find(&mut self, sample: &RawSample, space: &mut AddressSpace) -> (StackKey, bool) {
        let position = sample.registers.map(Position::of).unwrap_or_default();
        let is_brief = sample.stack.len() == BRIEF_STACK_BYTES as usize;
        if is_brief && let Some(precedents) = self.precedents.get(&position) {
            let is_there = |&(slot, address): &(u64, u64)| {
                sample.word(slot).map(arch::without_signature) == Some(address)
            };
            if let Some(alike) = precedents.iter().find(|it| it.returns.iter().all(is_there)) {
                return (alike.stack, true);
            }
        }

        let stack = self.unwind(sample, space);
        let returns = returns_in_top(&stack, position.sp, sample);
        let stack = self.key_of(stack);
        if !is_brief {
            self.add_precedent(position, Precedent { returns, stack });
        }
        (stack, false)
    }

    pub fn unwind(&mut self, sample: &RawSample, space: &mut AddressSpace) -> Stack {
        match sample.registers {
            Some(registers) => self.unwinder.unwind(registers, sample, space),
            None => Stack::missing(End::Unsupported),
        }
    }

    pub fn key_of(&mut self, stack: Stack) -> StackKey {
        let frames = stack.frames.iter().map(|frame| {
            let module = frame.placed.as_ref().map(|it| it.module.id);
            (frame.instruction(), module)
        });
        let identity = Identity {
            frames: frames.collect(),
            end: stack.end,
        };
        if let Some(&key) = self.known.get(&identity) {
            return key;
        }
        if self.frame_count > MAX_FRAMES && !stack.frames.is_empty() {
            return self.key_of(Stack::missing(End::DepthLimit));
        }

        let key = StackKey(self.known.len() as u32);
        self.frame_count += stack.frames.len();
        self.known.insert(identity, key);
        self.new.push(stack);
        key
    }

    fn add_precedent(&mut self, position: Position, precedent: Precedent) {
        if self.precedents.len() >= MAX_POSITIONS {
            self.precedents.clear();
        }
        let precedents = self.precedents.entry(position).or_default();
        precedents.retain(|it| it.returns != precedent.returns);
        precedents.truncate(MAX_AT_POSITION - 1);
        precedents.insert(0, precedent);
    }
}

fn returns_in_top(stack: &Stack, sp: u64, sample: &RawSample) -> Vec<(u64, u64)> {
    let with_slots = stack.frames.array_windows().filter_map(|[callee, caller]| {
        let slot = arch::find_return_address(callee.sp..caller.sp, caller.address, sample)?;
        Some((caller, slot))
    });
    with_slots
        .take_while(|(frame, slot)| {
            frame.is_return_address && slot.wrapping_sub(sp) < BRIEF_STACK_BYTES.into()
        })
        .map(|(frame, slot)| (slot, frame.address))
        .collect()
}
