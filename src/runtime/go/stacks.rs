//! Completing the stacks of Go programs. Go code always keeps frame pointers, and their chain leads
//! across its stacks and on beyond any copy.

use crate::arch::{FP, Registers, WORD_SIZE};
use crate::module::Site;
use crate::sys::page_size;
use crate::unwind::{CodeMap, End, Frame, Memory, Stack, Unwinder, is_morestack};

/// The most frame pointers that are followed at capture time.
const MAX_CHAIN: usize = 256;

/// At capture time: the address at which the chain of frame pointers leaves the `copied` memory.
///
/// A system stack leads to another goroutine's stack each time, so earlier copies cannot tell where
/// this one has to go on.
pub fn next_stack(registers: &Registers, copied: &impl Memory) -> Option<u64> {
    let mut fp = registers.get(FP)?;
    for _ in 0..MAX_CHAIN {
        let Some(caller_fp) = copied.word(fp) else {
            let is_pointer = fp >= page_size() && fp.is_multiple_of(WORD_SIZE);
            return is_pointer.then_some(fp);
        };
        fp = caller_fp;
    }
    None
}

/// Completes a stack that is cut in Go code, and returns whether it did.
///
/// `callchain` has the return addresses that frame pointers led the kernel to at the instant of the
/// copy. They are used only if they reach the root through Go code alone.
pub fn complete_stack(
    stack: &mut Stack,
    callchain: &[u64],
    unwinder: &mut Unwinder,
    code: &mut impl CodeMap,
) -> bool {
    // Up to Go 1.20 the chain goes on from `morestack` with the callers that the walk lacks.
    let known = match stack.frames.iter().find(|frame| is_morestack(frame)) {
        Some(morestack) => callchain.iter().position(|&it| it == morestack.address),
        None => position_of_last_frame(stack, callchain),
    };
    let rest = known.and_then(|index| frames_to_root(&callchain[index + 1..], unwinder, code));
    let Some(frames) = rest else {
        return false;
    };

    stack.frames.extend(frames);
    stack.end = End::Root;
    true
}

/// Whether the stack is that of a goroutine which is being moved, so that its memory is soon another's.
pub fn is_being_moved(stack: &Stack) -> bool {
    stack.frames.iter().any(is_morestack)
}

fn position_of_last_frame(stack: &Stack, callchain: &[u64]) -> Option<usize> {
    let last = stack.frames.last()?;
    if !last.is_return_address {
        return None;
    }

    // In a recursion, the chain has the same address several times.
    let repeats = stack.addresses().filter(|&address| address == last.address);
    let mut positions = (0..callchain.len()).filter(|&index| callchain[index] == last.address);
    positions.nth(repeats.count() - 1)
}

/// The frames of these return addresses up to a root, if all are in Go code. Their stack pointers
/// are not known.
fn frames_to_root(
    addresses: &[u64],
    unwinder: &mut Unwinder,
    code: &mut impl CodeMap,
) -> Option<Vec<Frame>> {
    let mut frames = Vec::new();
    for &address in addresses {
        let instruction = address.wrapping_sub(1);
        let Site::Module(placed) = code.site(instruction) else {
            return None;
        };
        // Other code may keep no frame pointer, and the chain would then skip its caller.
        let go_table = placed.module.go()?;
        go_table.function(placed.svma(instruction))?;

        let site = unwinder.return_site(&placed, address);
        frames.push(Frame {
            guessed: !site.is_plausible,
            ..Frame::in_module(placed, address, true)
        });
        if site.is_root {
            return Some(frames);
        }
    }
    None
}
