//! A system call in progress, and where the registers keep it.
//!
//! The kernel prepares a call's restart *before* it stops the thread for a tracer or dumps its core. It
//! also forgets that the thread is in a call. So only the instruction at the program counter, or the one
//! before it, shows that.

use super::instruction::{Flow, SIZE, SP, SVC, constant, general, instructions, size_of_register};
use super::{PC, Registers};
use crate::arch::common::syscall::names;
use libc::user_regs_struct;
use yaxpeax_arm::armv8::a64::Opcode;

pub use crate::arch::common::syscall::{SYS_FUTEX_WAIT, Syscall, name};

/// The `libc` crate does not name this call on every target.
pub const SYS_IO_PGETEVENTS: i64 = 292;

/// The calls that older processors have and this one lacks. No call has these numbers.
pub mod legacy {
    pub const POLL: i64 = i64::MIN;
    pub const SELECT: i64 = i64::MIN + 1;
    pub const EPOLL_WAIT: i64 = i64::MIN + 2;
    pub const PAUSE: i64 = i64::MIN + 3;
    pub const VFORK: i64 = i64::MIN + 4;
    pub const PIPE: i64 = i64::MIN + 5;
    pub const DUP2: i64 = i64::MIN + 6;
}

/// The calls that [`name`] knows on this processor alone.
pub(crate) const OWN_NAMES: &[(i64, &str)] = names!(SYS_readlinkat SYS_mkdirat);

/// The calls that take an array of `pollfd` and its length.
pub const POLLS: [i64; 1] = [libc::SYS_ppoll];

/// The calls that return a new descriptor.
pub const OPENING_CALLS: [i64; 13] = [
    libc::SYS_openat,
    libc::SYS_openat2,
    libc::SYS_socket,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_dup,
    libc::SYS_epoll_create1,
    libc::SYS_eventfd2,
    libc::SYS_timerfd_create,
    libc::SYS_inotify_init1,
    libc::SYS_memfd_create,
    libc::SYS_pidfd_open,
    libc::SYS_io_uring_setup,
];

/// The offsets of two registers in `user_regs_struct`. The kernel's own `pt_regs` begins alike.
pub const PC_REGISTER: usize = std::mem::offset_of!(user_regs_struct, pc);
pub const SP_REGISTER: usize = std::mem::offset_of!(user_regs_struct, sp);

/// x8 has the number of a call, and x0 to x5 have its arguments.
pub(super) const NUMBER: usize = 8;
/// `ERESTARTSYS`. It stands for all the results after which the kernel makes a call again, since the
/// registers no longer tell them apart.
const RESTART: i64 = -512;

/// Where a stopped thread is, in relation to an `svc` instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// It is going to make the call, for the first time or once more.
    Before,
    /// The call's result has taken the place of its first argument.
    After,
}

impl Place {
    /// `code_at` reads the instruction at an address.
    pub fn of(pc: u64, mut code_at: impl FnMut(u64) -> Option<[u8; 4]>) -> Option<Place> {
        let mut is_svc = |address| code_at(address).map(u32::from_le_bytes) == Some(SVC);
        if is_svc(pc) {
            Some(Place::Before)
        } else {
            is_svc(pc.wrapping_sub(SIZE)).then_some(Place::After)
        }
    }

    /// The call and its result so far. After the call, its first argument is [`Syscall::LOST`].
    pub fn call(self, registers: &Registers) -> (Syscall, i64) {
        let number = registers.get(gimli::Register(NUMBER as u16)).unwrap_or(0);
        let (mut call, x0) = registers.ended_syscall((number as i32).into());
        if self == Place::After {
            return (call, x0);
        }

        call.args[0] = x0 as u64;
        (call, RESTART)
    }

    /// Moves the program counter to where `/proc` shows it for a thread that sleeps in the call.
    pub fn move_into_call(self, registers: &mut Registers) {
        if self == Place::Before {
            registers.set(PC, Some(registers.pc().wrapping_add(SIZE)));
        }
    }
}

impl Syscall {
    /// Stands for a first argument that is no longer known. It is no descriptor and no address.
    pub const LOST: u64 = u64::MAX;

    /// Whether it is the C library's `pause`, which is a `ppoll` with nothing to wait for.
    pub fn is_pause(&self) -> bool {
        self.number == libc::SYS_ppoll && self.args[..3] == [0; 3]
    }

    /// The number and the first argument of the call at whose entry a thread is stopped. At its exit,
    /// the second value is the result.
    pub fn number_and_first_argument(registers: &user_regs_struct) -> (i64, u64) {
        ((registers.regs[NUMBER] as i32).into(), registers.regs[0])
    }
}

/// The registers of a thread that has just left a call, changed so that it makes the call again.
pub fn rewound(after: &user_regs_struct, first_argument: u64) -> user_regs_struct {
    let mut registers = *after;
    registers.pc = after.pc.wrapping_sub(SIZE);
    registers.regs[0] = first_argument;
    registers
}

/// How many bytes [`first_argument_by_code`] needs. The program counter is in their middle.
pub const CODE_AROUND: usize = 1024;

/// The first argument of the call that a thread has just left, if the code shows where it was copied
/// from, and it is still there. glibc's cancellable calls keep it while they enable cancellation.
pub fn first_argument_by_code(
    code: &[u8; CODE_AROUND],
    after: &user_regs_struct,
    read: impl FnOnce(u64) -> Option<[u8; 8]>,
) -> Option<u64> {
    /// `sxtw x0, wN`, with 0 for N.
    const EXTENDING: u32 = 0x9340_7c00;
    const SOURCE_FIELD: u32 = 31 << 5;

    let start = after.pc.wrapping_sub(CODE_AROUND as u64 / 2);
    let before_call = &code[..CODE_AROUND / 2 - SIZE as usize];
    let mut changed_since = 1;
    let mut backwards = instructions(before_call, start).rev();
    let setter = loop {
        let instruction = backwards
            .next()
            .filter(|it| it.flow() == Flow::Next && !it.is_plain_store())?;
        if instruction.writes(0) {
            break instruction;
        }
        changed_since |= instruction.written();
    };

    // Another way to the call may set x0 differently.
    let mut targets = instructions(code, start)
        .filter(|it| it.flow() != Flow::Next)
        .filter_map(|it| it.target());
    if targets.any(|target| (setter.next()..after.pc).contains(&target)) {
        return None;
    }

    let kept = |register: u16| match register {
        _ if changed_since >> register & 1 == 1 => None,
        SP => Some(after.sp),
        _ => Some(after.regs[usize::from(register)]),
    };
    let value = match (setter.opcode, setter.copy()) {
        (_, Some((_, source))) => kept(source)?,
        _ if setter.bits & !SOURCE_FIELD == EXTENDING => {
            kept(general(setter.operands[1])?)? as i32 as u64
        }
        (Opcode::MOVZ, _) => constant(setter.operands[1])?,
        (Opcode::LDR, _) => {
            let access = setter
                .access()
                .filter(|it| it.base == SP && it.increment == 0)?;
            u64::from_le_bytes(read(kept(SP)?.wrapping_add_signed(access.offset))?)
        }
        _ => return None,
    };
    match size_of_register(setter.operands[0])? {
        4 => Some((value as u32).into()),
        _ => Some(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::aarch64::instruction::assemble;

    const NOP: u32 = 0xd503_201f;

    fn first_argument(before_call: &[u32]) -> Option<u64> {
        let mut words = [NOP; CODE_AROUND / 4];
        let middle = words.len() / 2;
        words[middle - 1 - before_call.len()..middle]
            .copy_from_slice(&[before_call, &[SVC]].concat());

        let after = user_regs_struct {
            regs: std::array::from_fn(|number| 100 + number as u64),
            sp: 0x9000,
            pc: 0x2000,
            pstate: 0,
        };
        let code = assemble(&words).try_into().unwrap();
        first_argument_by_code(&code, &after, |address| Some(address.to_le_bytes()))
    }

    #[test]
    fn a_first_argument_is_known_only_from_a_copy_that_is_still_there() {
        const FROM_X1: u32 = 0xaa01_03e0;
        const X1_FROM_X2: u32 = 0xaa02_03e1;
        const SKIP_ONE: u32 = 0x1400_0002;

        assert_eq!(first_argument(&[X1_FROM_X2, FROM_X1]), Some(101));
        assert_eq!(first_argument(&[0x9340_7e60]), Some(119)); // sxtw x0, w19
        assert_eq!(first_argument(&[0xf940_07e0]), Some(0x9008)); // ldr x0, [sp, #8]

        assert_eq!(first_argument(&[FROM_X1, X1_FROM_X2]), None);
        assert_eq!(first_argument(&[0x9340_7c00]), None); // sxtw x0, w0
        assert_eq!(first_argument(&[SKIP_ONE, FROM_X1]), None);
    }
}
