//! Where the calls of a function begin and end.
//!
//! A breakpoint in data would corrupt the program. So a place is given only if the code leads there.

use super::code;
use super::instruction::{Flow, Instruction, SIZE, decode, instructions};
use crate::arch::common::body::{self, Control, Onward};
use crate::arch::common::flow::Callee;
use std::collections::BTreeMap;
use yaxpeax_arm::armv8::a64::Opcode;

pub use crate::arch::common::flow::{CallSite, TailCalls};

/// The `brk` with which a uprobe replaces an instruction.
pub const BREAKPOINT: [u8; 4] = 0xd420_00a0_u32.to_le_bytes();
/// The register in which Go's code keeps its goroutine.
pub const GOROUTINE: gimli::Register = gimli::AArch64::X28;
/// Go's check of the stack's size is within so many instructions.
const GO_PROLOGUE_LENGTH: usize = 8;

/// The instructions of a function, in all its parts.
pub type Body = body::Body<Instruction>;

impl Body {
    /// Each part is an address and the code there. `None` if that is not all plain code.
    pub fn read<'a>(parts: impl IntoIterator<Item = (u64, &'a [u8])>) -> Option<Body> {
        let mut body = Self(BTreeMap::new());
        for (address, code) in parts {
            if !address.is_multiple_of(SIZE) {
                return None;
            }
            body.0
                .extend(instructions(code, address).map(|it| (it.address, it)));
        }
        Some(body)
    }

    /// An instruction that [`is_emulated`], and that every call passes once, right after `point` and with the
    /// same stack pointer.
    pub fn cheaper_point(&self, point: u64) -> Option<u64> {
        self.0.get(&point).is_some_and(emulates).then_some(point)
    }

    /// The call that returns to this address, if there is one and an instruction begins there.
    pub fn call_before(&self, address: u64) -> Option<CallSite> {
        let call = self.0.get(&address.wrapping_sub(SIZE))?;
        let is_there = call.is_call() && self.0.get(&address)?.flow() != Flow::Trap;
        (is_there && !self.is_loaded_from(address)).then(|| CallSite {
            address: call.address,
            is_computed: matches!(call.flow(), Flow::CallBy(_)),
        })
    }

    /// A call that never returns may be followed by the function's constants.
    fn is_loaded_from(&self, address: u64) -> bool {
        let mut loads = self.0.values().filter(|it| it.accesses_memory());
        loads.any(|it| it.target() == Some(address))
    }
}

impl Control for Instruction {
    fn jump_target(&self) -> Option<u64> {
        match self.flow() {
            Flow::Jump(target) | Flow::Branch(target) => Some(target),
            _ => None,
        }
    }

    fn onward(&self) -> Onward {
        match self.flow() {
            Flow::Next | Flow::Branch(_) => Onward::Next(self.next()),
            Flow::Call(_) | Flow::CallBy(_) => Onward::AfterCall(self.next()),
            Flow::Return => Onward::Return,
            Flow::JumpBy(_) => Onward::Computed,
            Flow::Jump(_) | Flow::Trap => Onward::Nowhere,
        }
    }

    fn is_plain_call(&self) -> bool {
        self.is_call()
    }

    fn is_plain_return(&self) -> bool {
        self.flow() == Flow::Return
    }

    /// It may if it loads from an address within itself or takes one, as of a table among its code.
    fn may_have_data(body: &Body, entries: &[u64]) -> bool {
        let others = body
            .0
            .values()
            .filter(|it| it.flow() == Flow::Next && it.opcode != Opcode::ADRP);
        let mut addresses = others.filter_map(Instruction::target);
        addresses.any(|it| !entries.contains(&it) && body.0.contains_key(&(it - it % SIZE)))
    }
}

/// Whether the kernel itself does the work of the instruction that `code` starts with, at a uprobe. It
/// runs any other in a single step, which costs several times as much.
pub fn is_emulated(code: &[u8]) -> bool {
    decode(code, 0).is_some_and(|it| emulates(&it))
}

fn emulates(instruction: &Instruction) -> bool {
    instruction.target().is_some()
        || matches!(instruction.opcode, Opcode::RET | Opcode::BR | Opcode::BLR)
}

/// The address of the first instruction that is emulated, or else of the first that is not.
pub fn trial_point(code: &[u8], address: u64, is_emulated: bool) -> Option<u64> {
    let mut working = instructions(code, address).filter(|it| !it.is_hint());
    Some(working.find(|it| emulates(it) == is_emulated)?.address)
}

/// The first instruction of a function that suits a trap. The stack is there as the call has left it.
pub fn entry_point(code: &[u8], address: u64) -> u64 {
    // Older kernels refuse the hints of branch protection.
    let first = instructions(code, address).find(|it| !it.is_hint());
    first.map_or(address, |it| it.address)
}

/// A Go function starts over once its stack has been grown, so its calls begin after the check for that.
pub fn after_go_prologue(code: &[u8], address: u64) -> Option<u64> {
    const STACK_GUARD: i64 = 16;
    const LOWER_OR_SAME: u8 = 9;

    let mut prologue = instructions(code, address).take(GO_PROLOGUE_LENGTH);
    let load = prologue.next()?.access()?;
    let branch = prologue.find(|it| it.opcode == Opcode::Bcc(LOWER_OR_SAME))?;
    (load.base == GOROUTINE.0 && load.offset == STACK_GUARD).then(|| branch.next())
}

/// The callee and the end of whatever looks like a direct call. See [`Body::call_before`].
pub fn possible_calls(code: &[u8], address: u64) -> impl Iterator<Item = (u64, u64)> {
    /// A `bl` has this in the top six bits of its last byte. Only such words are decoded.
    const CALL: u8 = 0x25;

    let words = code.as_chunks::<{ SIZE as usize }>().0.iter().zip(1..);
    let calls = words.filter(|(word, _)| word[3] >> 2 == CALL);
    calls.filter_map(move |(word, count)| {
        let end = address.wrapping_add(SIZE * count);
        match code::call_before(word, end)? {
            Callee::Direct(callee) => Some((callee, end)),
            _ => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::aarch64::instruction::{RET, assemble};

    #[test]
    fn a_constant_after_the_code_gets_no_trap() {
        // ldr w0, .+8; bl .+0x400; and data that reads as a return
        let code = assemble(&[0x1800_0040, 0x9400_0100, RET]);
        let body = Body::read([(0x100, &code[..])]).unwrap();

        assert_eq!(body.all_returns(), [0x108]);
        assert_eq!(body.sure_returns(&[0x100]), [0; 0]);
        assert!(body.call_before(0x108).is_none());
    }
}
