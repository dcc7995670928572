//! Where a frame's return address is, found by following the code forward to a `ret`.
//!
//! This needs no function boundaries, so it works in stripped code without unwind data. It can be
//! fooled by a call that never returns, which is why its answers count as guesses.

use super::instruction::{Flow, Instruction, X29, X30, decode};
use super::prologue::{Kept, Layout};
use rustc_hash::FxHashSet;
use std::collections::VecDeque;

/// The most instructions that one search visits.
const MAX_STEPS: usize = 4000;

/// What a function finds when it returns, as the layout of its frame now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit(pub(super) Layout);

/// How far one path through the code has come. Its distances count from the stack pointer at the start
/// of the search.
#[derive(Clone, Copy)]
struct Path {
    address: u64,
    layout: Layout,
    /// The slots from which x29 and x30 were last loaded.
    loaded: [Option<i64>; 2],
}

/// The nearest way out of the function that contains `start`. `code` gives the bytes from an
/// address on.
pub fn find_exit<'a>(start: u64, code: impl Fn(u64) -> &'a [u8]) -> Option<Exit> {
    let mut seen = FxHashSet::default();
    let mut paths = VecDeque::from([Path {
        address: start,
        layout: Layout::at_entry(),
        loaded: [None; 2],
    }]);

    while let Some(path) = paths.pop_front().filter(|_| seen.len() < MAX_STEPS) {
        let instruction = decode(code(path.address), path.address);
        let Some(instruction) = instruction.filter(|_| seen.insert(path.address)) else {
            continue;
        };

        let after = path.after(&instruction);
        match instruction.flow() {
            Flow::Return if let Some(exit) = path.exit() => return Some(exit),
            Flow::Return | Flow::Trap | Flow::JumpBy(_) => {}
            Flow::Jump(address) => paths.push_back(Path { address, ..after }),
            Flow::Branch(address) => paths.extend([after, Path { address, ..after }]),
            Flow::Next | Flow::Call(_) | Flow::CallBy(_) => paths.push_back(after),
        }
    }
    None
}

impl Path {
    fn after(mut self, instruction: &Instruction) -> Path {
        for (loaded, register) in self.loaded.iter_mut().zip([X29, X30]) {
            if instruction.writes(register) {
                *loaded = self.layout.slot_of(instruction, register);
            }
        }
        self.layout = self.layout.after(instruction);
        self.address = instruction.next();
        self
    }

    /// For a path that has come to a `ret`.
    fn exit(&self) -> Option<Exit> {
        let size = self.layout.sp?.checked_neg().filter(|&size| size >= 0)?;
        let kept = |after: Kept, loaded: Option<i64>| Kept {
            in_register: after.in_register,
            slot: loaded
                .filter(|&slot| slot <= 0 && !after.in_register)
                .and_then(|slot| slot.checked_add(size)),
        };

        let mut layout = Layout::default();
        layout.sp = Some(size);
        layout.caller_fp = kept(self.layout.caller_fp, self.loaded[0]);
        layout.return_address = kept(self.layout.return_address, self.loaded[1]);
        (layout.return_address != Kept::default()).then_some(Exit(layout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::aarch64::instruction::{RET, assemble};

    #[test]
    fn the_return_address_is_where_the_way_out_loads_it_from() {
        // bl .+0x400; ldp x29, x30, [sp], #32; ret
        let code = assemble(&[0x9400_0100, 0xa8c2_7bfd, RET]);
        let exit = |start| find_exit(start, |at| code.get(at as usize..).unwrap_or_default());

        let Exit(in_body) = exit(0).unwrap();
        assert_eq!(
            (in_body.sp, in_body.return_address.slot),
            (Some(32), Some(24))
        );
        let Exit(at_end) = exit(8).unwrap();
        assert!(at_end.sp == Some(0) && at_end.return_address.in_register);
    }
}
