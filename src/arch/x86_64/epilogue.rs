//! Where a frame's return address is, found by following the code forward to a `ret`.
//!
//! This needs no function boundaries, so it works in stripped code without unwind data. It can be
//! fooled by a call that never returns, which is why its answers count as guesses.

use super::code::decode;
use super::prologue::{Layout, starts_function};
use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register};
use rustc_hash::FxHashSet;
use std::collections::VecDeque;

const MAX_STEPS: usize = 4000;

/// Offsets are in bytes above the current stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub return_address: u64,
    /// Where the caller's rbp is popped from.
    pub saved_fp: Option<u64>,
    /// Whether rbp reaches the caller as it is now.
    pub fp_untouched: bool,
}

/// The nearest way out of the function that contains `start`. `code` gives the bytes from an
/// address on.
pub fn find_exit<'a>(start: u64, code: impl Fn(u64) -> &'a [u8]) -> Option<Exit> {
    let mut info = InstructionInfoFactory::new();
    let mut seen = FxHashSet::default();
    let mut work = VecDeque::from([(start, Layout::at_entry(), None)]);
    while let Some((address, layout, mut popped_fp)) = work.pop_front() {
        if seen.len() >= MAX_STEPS {
            break;
        }
        let (true, Some(i), Some(depth)) = (
            seen.insert(address),
            decode(code(address), address),
            layout.sp,
        ) else {
            continue;
        };
        let above = u64::try_from(depth.saturating_neg()).ok();
        if i.mnemonic() == Mnemonic::Pop
            && i.op0_kind() == OpKind::Register
            && i.op0_register() == Register::RBP
        {
            popped_fp = above;
        }
        let after = layout.after(&i, &mut info);
        let mut go = |address| work.push_back((address, after, popped_fp));
        match i.flow_control() {
            FlowControl::Return => {
                let Some(return_address) = above else {
                    continue;
                };
                return Some(Exit {
                    return_address,
                    saved_fp: popped_fp,
                    fp_untouched: layout.fp_untouched,
                });
            }
            FlowControl::UnconditionalBranch => go(i.near_branch_target()),
            FlowControl::ConditionalBranch => {
                go(i.next_ip());
                go(i.near_branch_target());
            }
            _ if i.mnemonic() == Mnemonic::Syscall => go(i.next_ip()),
            FlowControl::Call | FlowControl::IndirectCall
                if !starts_function(code(i.next_ip())) =>
            {
                go(i.next_ip())
            }
            FlowControl::Next if i.mnemonic() != Mnemonic::Hlt => go(i.next_ip()),
            _ => {}
        }
    }
    None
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
