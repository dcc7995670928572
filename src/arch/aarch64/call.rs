//! The registers with which a stopped thread makes a call of ours, and those with which it goes
//! back to its own.

use super::instruction::{Flow, RET, SIZE, SVC, X30, decode};
use super::syscall::NUMBER;
use libc::user_regs_struct;
use rustc_hash::FxHashSet;
use yaxpeax_arm::armv8::a64::Opcode;

/// `svc #0; ret`.
pub const SYSCALL_AND_RETURN: [u8; 8] = ((RET as u64) << 32 | SVC as u64).to_le_bytes();
/// No flag is set. Above all, the processor does not expect the target of an indirect branch.
const PLAIN_STATE: u64 = 0;
/// The bits of `pstate` with which a program turns mitigations on or off: SSBS, DIT and TCO.
const MODE_BITS: u64 = 1 << 12 | 1 << 24 | 1 << 25;

/// `AUDIT_ARCH_AARCH64`, as a seccomp filter sees it.
pub const AUDIT_ARCH: u32 = 0xc000_00b7;

/// The register through which the agent jumps back into a sleep: x17, which any call may change.
const JUMP_REGISTER: u32 = 17;
/// The most instructions that are searched for a use of it.
const MAX_SEARCHED: usize = 2000;

/// Registers with which the thread goes on where `stopped` left off. `restarted` is the number of a
/// system call that it must make again. It is at that call's `svc` instruction already.
pub fn resuming(stopped: &user_regs_struct, restarted: Option<i64>) -> user_regs_struct {
    let mut registers = *stopped;
    if let Some(number) = restarted {
        registers.regs[NUMBER] = number as u64;
    }
    registers
}

/// Registers with which the thread runs the code at `entry`, which then returns to `trampoline`.
pub fn function<const COUNT: usize>(
    own: &user_regs_struct,
    entry: u64,
    (sp, trampoline): (u64, u64),
    arguments: [u64; COUNT],
) -> user_regs_struct {
    let mut registers = user_regs_struct {
        pc: entry,
        sp,
        pstate: PLAIN_STATE | own.pstate & MODE_BITS,
        regs: own.regs,
    };
    registers.regs[..COUNT].copy_from_slice(&arguments);
    registers.regs[usize::from(X30)] = trampoline;
    registers
}

/// Registers with which the thread makes a system call, based on its `own`. `gadget` is the address
/// of [`SYSCALL_AND_RETURN`].
pub fn syscall(
    own: &user_regs_struct,
    gadget: u64,
    way_back: (u64, u64),
    number: i64,
    arguments: [u64; 6],
) -> user_regs_struct {
    resuming(&function(own, gadget, way_back, arguments), Some(number))
}

/// Adapts the result of [`syscall`] for a call without arguments, to a thread that has stopped at the
/// entry of another call, which ours then replaces.
///
/// The kernel takes the new number in a request of its own. If we die before that, the old call runs, so
/// it is given arguments with which it fails at once.
pub fn already_entered(call: &user_regs_struct) -> user_regs_struct {
    let mut registers = *call;
    registers.pc += SIZE;
    registers.regs[..6].fill(u64::MAX);
    registers
}

/// What the system call that the thread is leaving has returned.
pub fn result(registers: &user_regs_struct) -> i64 {
    registers.regs[0] as i64
}

/// Whether the code from `start` on can do without the value in x17. `code_at` reads an instruction.
///
/// Every jump takes its target from a register, and a system call keeps all of them. So the thread can
/// go back into a call without `rt_sigreturn` only if one is free. No compiler keeps a value in x17
/// across a call or a return.
pub fn can_lose_jump_register(start: u64, mut code_at: impl FnMut(u64) -> Option<[u8; 4]>) -> bool {
    let mut seen = FxHashSet::default();
    let mut open = vec![start];

    while let Some(address) = open.pop() {
        if !seen.insert(address) {
            continue;
        }
        let instruction = code_at(address).and_then(|code| decode(&code, address));
        let Some(instruction) = instruction.filter(|_| seen.len() <= MAX_SEARCHED) else {
            return false;
        };

        // Any field that can name a register counts, whether or not it does.
        let fields: &[u32] = match (instruction.flow(), instruction.opcode) {
            (Flow::Jump(_) | Flow::Call(_), _) | (_, Opcode::Bcc(_)) => &[],
            _ if instruction.is_hint() => &[],
            (Flow::Branch(_), _)
            | (_, Opcode::ADRP | Opcode::MOVZ | Opcode::MOVN | Opcode::MRS) => &[0],
            _ if is_vector_at_constant_offset(instruction.bits) => &[5],
            _ if has_constant_for_third_register(instruction.bits) => &[0, 5],
            _ => &[0, 5, 10, 16],
        };
        if fields
            .iter()
            .any(|shift| instruction.bits >> shift & 31 == JUMP_REGISTER)
        {
            return false;
        }

        match instruction.flow() {
            Flow::Next => open.push(instruction.next()),
            Flow::Branch(target) => open.extend([instruction.next(), target]),
            Flow::Jump(target) => open.push(target),
            Flow::JumpBy(_) => return false,
            Flow::Call(_) | Flow::CallBy(_) | Flow::Return | Flow::Trap => {}
        }
    }
    true
}

/// Whether it loads or stores a vector register at a constant offset.
fn is_vector_at_constant_offset(bits: u32) -> bool {
    bits & 0x3f00_0000 == 0x3d00_0000
}

/// Whether it adds, subtracts or masks a constant, or accesses one register's worth at a constant offset.
fn has_constant_for_third_register(bits: u32) -> bool {
    bits & 0x1f00_0000 == 0x1100_0000
        || bits & 0x1f80_0000 == 0x1200_0000
        || bits & 0x3b00_0000 == 0x3900_0000
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jump_register_is_free_unless_a_path_names_it() {
        /// `mov x0, x17`
        const USE: u32 = 0xaa11_03e0;
        /// `cbz x0, .+8`
        const SKIP: u32 = 0xb400_0040;
        let is_free = |code: &[u32]| {
            can_lose_jump_register(0, |at| Some(code.get(at as usize / 4)?.to_le_bytes()))
        };

        assert!(is_free(&[SVC, SKIP, RET, RET, USE]));
        assert!(!is_free(&[SVC, SKIP, RET, USE, RET]));
        assert!(!is_free(&[SVC]));
    }
}
