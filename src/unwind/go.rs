//! All that the unwinder knows of Go: which functions of its runtime are special, and the steps out
//! of its frames.
//!
//! Go code has no `.eh_frame`. The sizes of its frames come from [`crate::module::go`]. A thread
//! runs on a goroutine's stack or on its own system stack, and a walk has to cross from one to the
//! other.

use super::guess::{self, Guess};
use super::{Caller, End, Memory};
use crate::arch::{Registers, USER_ADDRESS_LIMIT, WORD_SIZE, step};
use crate::elf::Svma;
use crate::module::Module;
use crate::module::go::GoFunction;
use std::ops::Range;

/// The offset of `stack.hi`, the top of a goroutine's stack, in the runtime's `g`.
const STACK_TOP_OFFSET: u64 = WORD_SIZE;
/// The depths that a goroutine's stack can have, and the addresses that its `g` can have.
const STACK_DEPTHS: Range<u64> = WORD_SIZE..1 << 30;
pub(super) const GOROUTINE_ADDRESSES: Range<u64> = 1 << 32..USER_ADDRESS_LIMIT;

/// Whether a stack ends with this function.
pub fn is_root(function: &GoFunction) -> bool {
    // `mcall` and `morestack` start the scheduler's stack afresh. For the way back from the second, see
    // [`super::morestack`].
    matches!(
        name_in_runtime(function),
        b"goexit" | b"mstart" | b"rt0_go" | b"mcall" | b"morestack"
    )
}

/// Whether a return address into a root of this module need not follow a call. A goroutine's first
/// function returns into `goexit`, which never called it.
pub fn has_roots_without_calls(module: &Module) -> bool {
    module.go().is_some()
}

/// Empty for a function of another package.
pub(super) fn name_in_runtime<'a>(function: &GoFunction<'a>) -> &'a [u8] {
    let name = function.name();
    name.strip_prefix(b"runtime.").unwrap_or_default()
}

/// How to leave a frame of a Go function that is no root.
#[derive(Clone, Copy, Debug)]
pub enum GoStep {
    Plain {
        frame_size: u64,
        /// The runtime called this function by pushing the address of an instruction that it had
        /// interrupted.
        is_injected: bool,
    },
    /// The function moves between stacks. Only the frame pointer leads across.
    StackSwitch,
    /// Go's call into C, which has noted on the system stack how deep the goroutine's was.
    CallToC { frame_size: u64 },
}

impl GoStep {
    pub fn of(function: &GoFunction, instruction: Svma, is_return_address: bool) -> GoStep {
        let frame_size = function.frame_size(instruction).unwrap_or(0);
        match name_in_runtime(function) {
            b"asmcgocall" if is_return_address => GoStep::CallToC { frame_size },
            _ if function.switches_stack() => GoStep::StackSwitch,
            name => GoStep::Plain {
                frame_size,
                is_injected: name == b"asyncPreempt" || name.starts_with(b"sigpanic"),
            },
        }
    }

    /// `is_interrupted` says that the frame is not in a call, so it may be half built.
    pub(super) fn take(
        self,
        registers: &Registers,
        is_interrupted: bool,
        memory: &impl Memory,
        mut is_return_address: impl FnMut(u64) -> bool,
    ) -> Result<Caller, End> {
        match self {
            GoStep::Plain {
                frame_size,
                is_injected,
            } => {
                let caller = step::out_of_go_frame(frame_size, is_interrupted, registers, memory)?;
                if is_injected {
                    step::before_injected_go_call(caller, memory).map(Caller::interrupted)
                } else {
                    Ok(Caller::exact(caller))
                }
            }
            GoStep::StackSwitch => {
                across_stacks(registers, is_interrupted, memory, is_return_address)
            }
            GoStep::CallToC { frame_size } => match to_goroutine(frame_size, registers, memory) {
                Ok(caller) if is_return_address(caller.pc()) => Ok(Caller::exact(caller)),
                Err(end @ End::Unreadable(_)) => Err(end),
                _ => across_stacks(registers, is_interrupted, memory, is_return_address),
            },
        }
    }
}

fn across_stacks(
    registers: &Registers,
    is_interrupted: bool,
    memory: &impl Memory,
    is_return_address: impl FnMut(u64) -> bool,
) -> Result<Caller, End> {
    // Another copy, or a stop, can supply what these two lack, and is better than a guess.
    let by_pointer = step::by_frame_pointer(registers, memory);
    if let Err(end @ (End::Unreadable(_) | End::NeedsRegister)) = by_pointer {
        return Err(end);
    }

    if is_interrupted {
        let at_entry = step::at_entry(registers, memory);
        guess::first_plausible([by_pointer, at_entry], is_return_address)
    } else {
        guess::first_plausible([by_pointer], is_return_address)
    }
}

/// Steps out of `asmcgocall`, from the system stack to that of the goroutine.
fn to_goroutine(frame_size: u64, registers: &Registers, memory: &impl Memory) -> Guess {
    let note = step::asmcgocall_note_offsets(frame_size)
        .into_iter()
        .find_map(|offsets| {
            CgoNote::read(offsets.map(|it| registers.sp().wrapping_add(it)), memory)
        })
        .ok_or(End::NoUnwindData)?;

    let stack_top = memory.read(note.goroutine + STACK_TOP_OFFSET)?;
    let sp = stack_top.wrapping_sub(note.depth);
    step::out_of_asmcgocall(sp, frame_size, memory)
}

/// The two words with which `asmcgocall` finds its way back to the goroutine.
struct CgoNote {
    /// How far below the top of the goroutine's stack its stack pointer was.
    depth: u64,
    /// The address of the runtime's `g`.
    goroutine: u64,
}

impl CgoNote {
    /// `None` if the words at these addresses cannot be such a note.
    fn read([depth, goroutine]: [u64; 2], memory: &impl Memory) -> Option<CgoNote> {
        let depth = memory.word(depth)?;
        let goroutine = memory.word(goroutine)?;

        let is_plausible = STACK_DEPTHS.contains(&depth)
            && depth.is_multiple_of(WORD_SIZE)
            && GOROUTINE_ADDRESSES.contains(&goroutine);
        is_plausible.then_some(CgoNote { depth, goroutine })
    }
}
