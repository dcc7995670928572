//! The frame from which `rt_sigreturn` restores a thread: every register, the vector state and the
//! signal mask.

use super::VECTOR_STATE_SIZE;
use super::registers::sigframe::{self, FPSIMD_MAGIC, RECORDS};
use crate::sys::ptrace::VectorState;

const ALIGNMENT: usize = 16;
/// The room for records. A further one, `extra_context`, says where those are that do not fit.
const RECORDS_SIZE: usize = 4096;
const SVE_MAGIC: u32 = 0x5356_4501;
const EXTRA_MAGIC: u32 = 0x4558_5401;
const EXTRA_SIZE: usize = 32;
/// The record of zeros that ends a list, with its padding.
const END: [u8; ALIGNMENT] = [0; ALIGNMENT];
/// `fpsr` and `fpcr`, which ptrace gives after the vectors and a frame has before them.
const CONTROL_SIZE: usize = 8;
/// The kernel ignores an alternate stack with flags that make no sense, and so keeps the one that
/// the thread has.
const INVALID_STACK_FLAGS: u32 = 0x7770;

/// The size of the frame of a thread with this state.
pub fn size(state: &VectorState) -> usize {
    RECORDS + records(0, state).map_or(RECORDS_SIZE, |records| records.len())
}

/// The highest address up to `limit` at which a frame can start.
pub fn align_down(limit: u64) -> u64 {
    limit - limit % ALIGNMENT as u64
}

/// The bytes of a frame at `address` that restores `registers`, the vector state and the signal mask.
/// `None` if the state is not whole.
///
/// The thread gets there by running `trampoline` with `address` as its stack pointer.
pub fn restoring(
    address: u64,
    registers: &libc::user_regs_struct,
    state: &VectorState,
    mask: u64,
    trampoline: u64,
) -> Option<Vec<u8>> {
    let mut bytes = vec![0; RECORDS];
    let mut put =
        |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);

    // The kernel does not read the `siginfo_t` that comes first. An earlier frame is recognised by its
    // first word, which must not be zero.
    put(0, &trampoline.to_le_bytes());
    put(sigframe::STACK_FLAGS, &INVALID_STACK_FLAGS.to_le_bytes());
    put(sigframe::MASK, &mask.to_le_bytes());
    put(sigframe::REGISTERS, &saved_form(registers));

    bytes.extend(records(address.wrapping_add(RECORDS as u64), state)?);
    Some(bytes)
}

/// The general registers as a signal frame has them.
pub fn saved_form(registers: &libc::user_regs_struct) -> Vec<u8> {
    let words = (registers.regs.into_iter()).chain([registers.sp, registers.pc, registers.pstate]);
    words.flat_map(u64::to_le_bytes).collect()
}

/// The list of records, to be put at `address`.
fn records(address: u64, state: &VectorState) -> Option<Vec<u8>> {
    let (vectors, control) = state.fixed.split_at_checked(VECTOR_STATE_SIZE)?;
    let mut bytes = record(FPSIMD_MAGIC, &[control.get(..CONTROL_SIZE)?, vectors]);

    if let Some((length, registers)) = &state.scalable {
        let head = u64::from(*length).to_le_bytes();
        let sve = record(SVE_MAGIC, &[&head, registers]);

        if bytes.len() + sve.len() + END.len() > RECORDS_SIZE {
            let rest = address.wrapping_add((bytes.len() + EXTRA_SIZE + END.len()) as u64);
            let rest_size = (sve.len() + END.len()) as u64;
            bytes.extend(record(
                EXTRA_MAGIC,
                &[&rest.to_le_bytes(), &rest_size.to_le_bytes()],
            ));
            bytes.extend(END);
        }
        bytes.extend(sve);
    }

    bytes.extend(END);
    bytes.resize(bytes.len().max(RECORDS_SIZE), 0);
    Some(bytes)
}

fn record(magic: u32, parts: &[&[u8]]) -> Vec<u8> {
    const HEAD_SIZE: usize = 2 * size_of::<u32>();

    let body = parts.concat();
    let size = (HEAD_SIZE + body.len()).next_multiple_of(ALIGNMENT);
    let mut bytes = [
        &magic.to_le_bytes()[..],
        &(size as u32).to_le_bytes(),
        &body,
    ]
    .concat();
    bytes.resize(size, 0);
    bytes
}
