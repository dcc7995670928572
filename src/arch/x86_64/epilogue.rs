//! Where a frame's return address is, found by following the code forward to a `ret`.
//!
//! This needs no function boundaries, so it works in stripped code without unwind data. It can be
//! fooled by a call that never returns, which is why its answers count as guesses.

use super::code::{decode, first_register, starts_function};
use super::prologue::Layout;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use rustc_hash::FxHashSet;
use std::collections::VecDeque;

/// The most instructions that one search visits.
const MAX_STEPS: usize = 4000;

/// What a function finds when it returns. Offsets are in bytes above the current stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub return_address: u64,
    /// Where the caller's rbp is popped from.
    pub saved_fp: Option<u64>,
    /// Whether rbp reaches the caller as it is now.
    pub fp_untouched: bool,
}

/// How far one path through the code has come.
struct Path {
    address: u64,
    /// Its distances count from the stack pointer at the start of the search.
    layout: Layout,
    /// The offset from which rbp was last popped.
    popped_fp: Option<u64>,
}

/// The nearest way out of the function that contains `start`. `code` gives the bytes from an
/// address on.
pub fn find_exit<'a>(start: u64, code: impl Fn(u64) -> &'a [u8]) -> Option<Exit> {
    let mut info = InstructionInfoFactory::new();
    let mut seen = FxHashSet::default();
    let mut paths = VecDeque::from([Path {
        address: start,
        layout: Layout::at_entry(),
        popped_fp: None,
    }]);

    while seen.len() < MAX_STEPS {
        let mut path = paths.pop_front()?;
        if !seen.insert(path.address) {
            continue;
        }
        let Some(instruction) = decode(code(path.address), path.address) else {
            continue;
        };
        let Some(depth) = path.layout.sp else {
            continue;
        };

        // This is `None` while the path has more on the stack than it had at the start.
        let sp_offset = u64::try_from(depth.saturating_neg()).ok();
        if instruction.mnemonic() == Mnemonic::Pop
            && first_register(&instruction) == Some(Register::RBP)
        {
            path.popped_fp = sp_offset;
        }
        if instruction.flow_control() == FlowControl::Return
            && let Some(return_address) = sp_offset
        {
            return Some(Exit {
                return_address,
                saved_fp: path.popped_fp,
                fp_untouched: path.layout.fp_untouched,
            });
        }

        let layout = path.layout.after(&instruction, &mut info);
        for address in successors(&instruction, &code).into_iter().flatten() {
            paths.push_back(Path {
                address,
                layout,
                ..path
            });
        }
    }
    None
}

/// The addresses at which the function can go on after this instruction.
fn successors<'a>(instruction: &Instruction, code: impl Fn(u64) -> &'a [u8]) -> [Option<u64>; 2] {
    let next = instruction.next_ip();
    let target = instruction.near_branch_target();

    match instruction.flow_control() {
        FlowControl::UnconditionalBranch => [Some(target), None],
        FlowControl::ConditionalBranch => [Some(next), Some(target)],
        _ if instruction.mnemonic() == Mnemonic::Syscall => [Some(next), None],
        FlowControl::Call | FlowControl::IndirectCall if !starts_function(code(next)) => {
            [Some(next), None]
        }
        FlowControl::Next if instruction.mnemonic() != Mnemonic::Hlt => [Some(next), None],
        _ => [None, None],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epilogue_is_followed_past_a_loop() {
        // again: jne again; add rsp,24; pop rbx; pop rbp; ret
        let code = [0x75, 0xfe, 0x48, 0x83, 0xc4, 24, 0x5b, 0x5d, 0xc3];
        let exit = find_exit(0, |address| code.get(address as usize..).unwrap_or(&[]));
        assert_eq!(
            exit,
            Some(Exit {
                return_address: 40,
                saved_fp: Some(32),
                fp_untouched: false
            })
        );
    }
}
