//! Choosing among the callers that are proposed for a frame without unwind rules.

use super::{Caller, End, Memory};
use crate::arch::{Registers, step};

/// A frame pointer that is further than this up the stack is not believed.
const MAX_FRAME_SIZE: u64 = 1 << 24;

/// A proposed caller, or why a way of stepping has none to propose.
pub type Guess = Result<Registers, End>;

/// The first of the guesses that leads to a return address. If none does, the error is the first
/// that says more than [`End::NoUnwindData`].
pub fn first_plausible(
    guesses: impl IntoIterator<Item = Guess>,
    mut is_return_address: impl FnMut(u64) -> bool,
) -> Result<Caller, End> {
    let mut failure = End::NoUnwindData;
    for guess in guesses {
        match guess {
            Ok(caller) if is_return_address(caller.pc()) => return Ok(Caller::guessed(caller)),
            Err(end) if failure == End::NoUnwindData => failure = end,
            _ => {}
        }
    }
    Err(failure)
}

/// Steps by the frame pointer, if that points only a little way up the stack. In code that keeps
/// none, the register can point anywhere.
pub fn by_nearby_frame_pointer(registers: &Registers, memory: &impl Memory) -> Guess {
    let caller = step::by_frame_pointer(registers, memory)?;

    let frame_size = caller.sp().wrapping_sub(registers.sp());
    if (step::FRAME_RECORD_SIZE..MAX_FRAME_SIZE).contains(&frame_size) {
        Ok(caller)
    } else {
        Err(End::NoUnwindData)
    }
}
