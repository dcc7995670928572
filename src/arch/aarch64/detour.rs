//! Finding the calls between functions, and the refusal to lead any of them to a hook.
//!
//! The architecture lets another processor run an instruction while it is being replaced only if both
//! the old and the new one are a branch, a `nop` or a trap. A function starts with none of them.

use super::instruction::{Flow, instructions};
use yaxpeax_arm::armv8::a64::Opcode;

pub use crate::arch::common::flow::Needs;

pub const JUMP_SIZE: usize = 4;
const REFUSAL: &str = "on aarch64, code cannot be changed while other threads may be running it";

/// Some code, and where it is.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    pub bytes: &'a [u8],
    pub address: u64,
}

impl<'a> Code<'a> {
    /// Where its direct calls and jumps lead.
    pub fn branch_targets(self) -> impl Iterator<Item = u64> + 'a {
        self.possible_references().map(|(_, target)| target)
    }

    pub fn first_indirect_jump(self) -> Option<u64> {
        let mut all = instructions(self.bytes, self.address);
        Some(all.find(|it| matches!(it.flow(), Flow::JumpBy(_)))?.address)
    }

    /// Each instruction that calls an address, jumps to it or takes it, with that address.
    pub fn possible_references(self) -> impl Iterator<Item = (u64, u64)> + 'a {
        let all = instructions(self.bytes, self.address);
        let referring = all.filter(|it| it.flow() != Flow::Next || it.opcode == Opcode::ADR);
        referring.filter_map(|it| Some((it.address, it.target()?)))
    }
}

/// There are none: [`Detour::plan`] refuses every function.
#[derive(Clone)]
pub enum Detour {}

impl Detour {
    pub fn plan(_function: Code, _cold_parts: &[Code], _: Needs) -> Result<Detour, &'static str> {
        Err(REFUSAL)
    }

    pub fn site_address(&self) -> u64 {
        match *self {}
    }

    pub fn replaced(&self) -> &[u8] {
        match *self {}
    }

    pub fn jump_to(&self, _hook: u64, _: &mut Assembly) -> Result<Vec<u8>, &'static str> {
        match *self {}
    }

    pub fn original(&self, _: &mut Assembly) -> Result<u64, &'static str> {
        match *self {}
    }
}

/// The code of the detours, which stays empty.
pub struct Assembly {
    start: u64,
    pub bytes: Vec<u8>,
}

impl Assembly {
    pub fn at(start: u64) -> Assembly {
        let bytes = Vec::new();
        Assembly { start, bytes }
    }

    /// The address of the next piece.
    pub fn align(&mut self) -> u64 {
        self.start
    }

    pub fn wrapped(&mut self, _function: u64, _wrapper: u64) -> Result<u64, &'static str> {
        Err(REFUSAL)
    }
}
