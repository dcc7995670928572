//! Decoded instructions, and what any of them does to the flow of control and to the registers.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{self, InstDecoder, Opcode, Operand, SIMDSizeCode, SizeCode};

/// The size of every instruction in bytes.
pub const SIZE: u64 = 4;
pub const SVC: u32 = 0xd400_0001;
pub const RET: u32 = 0xd65f_03c0;

/// The numbers of some registers in instructions. 31 is also the zero register, in operands that
/// cannot be the stack pointer.
pub const X29: u16 = 29;
pub const X30: u16 = 30;
pub const SP: u16 = 31;

/// How the flow of control goes on from an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// To this address or to the next instruction, by a condition.
    Branch(u64),
    Jump(u64),
    Call(u64),
    /// To the address in this register.
    JumpBy(u16),
    CallBy(u16),
    Return,
    Trap,
}

/// An access to memory at a constant distance from a register.
#[derive(Clone, Copy)]
pub struct Access {
    pub base: u16,
    pub offset: i64,
    /// What the instruction adds to the base register.
    pub increment: i64,
}

#[derive(Clone, Copy)]
pub struct Instruction {
    pub address: u64,
    pub bits: u32,
    /// It is `Invalid` for an instruction of an extension that the decoder lacks, such as SVE.
    pub opcode: Opcode,
    pub operands: [Operand; 4],
}

/// The instructions in `code`, which is at `address`.
pub fn instructions(code: &[u8], address: u64) -> impl DoubleEndedIterator<Item = Instruction> {
    let words = code.as_chunks().0.iter().enumerate();
    words.map(move |(index, &word)| {
        Instruction::new(word, address.wrapping_add(SIZE * index as u64))
    })
}

/// The instruction at the start of `code`, which is at `address`.
pub fn decode(code: &[u8], address: u64) -> Option<Instruction> {
    Some(Instruction::new(*code.first_chunk()?, address))
}

/// The number of the general register that an operand is. The zero register is none.
pub fn general(operand: Operand) -> Option<u16> {
    match operand {
        Operand::Register(_, number) if number != SP => Some(number),
        Operand::RegisterOrSP(_, number) => Some(number),
        _ => None,
    }
}

/// The same, if the operand is all 64 bits of it.
pub fn whole(operand: Operand) -> Option<u16> {
    general(operand).filter(|_| size_of_register(operand) == Some(8))
}

/// In bytes.
pub fn size_of_register(operand: Operand) -> Option<usize> {
    use Operand::{Register, RegisterOrSP, SIMDRegister};
    Some(match operand {
        Register(SizeCode::X, _) | RegisterOrSP(SizeCode::X, _) => 8,
        Register(SizeCode::W, _) | RegisterOrSP(SizeCode::W, _) => 4,
        SIMDRegister(SIMDSizeCode::B, _) => 1,
        SIMDRegister(SIMDSizeCode::H, _) => 2,
        SIMDRegister(SIMDSizeCode::S, _) => 4,
        SIMDRegister(SIMDSizeCode::D, _) => 8,
        SIMDRegister(SIMDSizeCode::Q, _) => 16,
        _ => return None,
    })
}

pub fn constant(operand: Operand) -> Option<u64> {
    match operand {
        Operand::Immediate(value) => Some(value.into()),
        Operand::Imm16(value) => Some(value.into()),
        Operand::Imm64(value) => Some(value),
        Operand::ImmShift(value, shift) => u64::from(value).checked_shl(shift.into()),
        _ => None,
    }
}

impl Instruction {
    fn new(word: [u8; 4], address: u64) -> Instruction {
        let decoded = InstDecoder::default().decode(&mut U8Reader::new(&word));
        let (opcode, operands) = match decoded {
            Ok(decoded) => (decoded.opcode, decoded.operands),
            Err(_) => (Opcode::Invalid, [Operand::Nothing; 4]),
        };
        Instruction {
            address,
            bits: u32::from_le_bytes(word),
            opcode,
            operands,
        }
    }

    pub fn next(&self) -> u64 {
        self.address.wrapping_add(SIZE)
    }

    /// The address that an operand gives relative to the instruction.
    pub fn target(&self) -> Option<u64> {
        const PAGE_MASK: u64 = !0xfff;

        let base = match self.opcode {
            Opcode::ADRP => self.address & PAGE_MASK,
            _ => self.address,
        };
        self.operands.iter().find_map(|operand| match operand {
            Operand::PCOffset(offset) => Some(base.wrapping_add_signed(*offset)),
            _ => None,
        })
    }

    pub fn flow(&self) -> Flow {
        use Opcode::*;

        let target = || self.target().unwrap_or(self.address);
        let register = || general(self.operands[0]).unwrap_or(SP);
        match self.opcode {
            Bcc(_) | BCcc(_) | CBZ | CBNZ | TBZ | TBNZ => Flow::Branch(target()),
            B => Flow::Jump(target()),
            BL => Flow::Call(target()),
            BR | BRAA | BRAAZ | BRAB | BRABZ => Flow::JumpBy(register()),
            BLR | BLRAA | BLRAAZ | BLRAB | BLRABZ => Flow::CallBy(register()),
            RET | RETAA | RETAB | RETAASPPC | RETABSPPC | RETAASPPCR | RETABSPPCR => Flow::Return,
            BRK | HLT | UDF => Flow::Trap,
            _ => Flow::Next,
        }
    }

    pub fn is_call(&self) -> bool {
        matches!(self.flow(), Flow::Call(_) | Flow::CallBy(_))
    }

    /// Whether it is one that older processors take for a `nop`, such as `bti` and `paciasp`.
    pub fn is_hint(&self) -> bool {
        self.bits & 0xffff_f01f == 0xd503_201f
    }

    /// Whether it belongs to the group of loads and stores.
    pub fn accesses_memory(&self) -> bool {
        self.bits & 0x0a00_0000 == 0x0800_0000
    }

    /// Its operand in memory, unless that has an index register or is relative to the instruction.
    pub fn access(&self) -> Option<Access> {
        self.operands.iter().find_map(|&operand| {
            let (base, offset, increment) = match operand {
                Operand::RegPreIndex(base, offset, true) => (base, offset, offset),
                Operand::RegPreIndex(base, offset, false) => (base, offset, 0),
                Operand::RegPostIndex(base, increment) => (base, 0, increment),
                _ => return None,
            };
            Some(Access {
                base,
                offset: offset.into(),
                increment: increment.into(),
            })
        })
    }

    /// Whether it is a store that writes no register, apart from its base.
    #[rustfmt::skip]
    pub fn is_plain_store(&self) -> bool {
        use Opcode::*;
        matches!(
            self.opcode,
            STR | STRB | STRH | STRW | STUR | STURB | STURH | STP | STNP | STTR | STTRB | STTRH
                | STLR | STLRB | STLRH | STLLR | STLLRB | STLLRH | STLUR | STLURB | STLURH
                | ST1 | ST2 | ST3 | ST4 | STG | STZG | ST2G | STZ2G | STGM | STZGM
        )
    }

    /// Whether it is a `swp`, an `ldadd` or one of their kin. The old value goes to its second operand.
    pub fn is_atomic_exchange(&self) -> bool {
        use Opcode::{LDAPR, LDAPRB, LDAPRH};
        self.bits & 0x3f20_0c00 == 0x3820_0000 && !matches!(self.opcode, LDAPR | LDAPRB | LDAPRH)
    }

    /// The general registers that it may change, with a bit for each. Signing the link register does not
    /// count, and neither does what a called function changes.
    pub fn written(&self) -> u32 {
        use Opcode::*;

        let bit = |operand| general(operand).map_or(0, |number| 1 << number);
        let [first, second, ..] = self.operands;
        let results = match self.opcode {
            _ if self.is_hint() || self.is_plain_store() => 0,
            _ if self.is_call() => 1 << X30,
            _ if self.flow() != Flow::Next => 0,
            _ if self.is_atomic_exchange() => bit(second),
            // Almost every instruction names its result in its lowest bits.
            Invalid => 1 << (self.bits & 31),
            SVC => 1,
            CCMP | CCMN => 0,
            LDP | LDNP | LDPSW | LDXP | LDAXP => bit(first) | bit(second),
            _ => match first {
                Operand::RegisterPair(_, number) => 3 << (number & 30),
                _ => bit(first),
            },
        };

        let base = self.operands.iter().find_map(|operand| match *operand {
            Operand::RegPostIndexReg(base, _) => Some(base),
            _ => None,
        });
        let moving = self.access().filter(|access| access.increment != 0);
        let base = base.or(moving.map(|access| access.base));
        results | base.map_or(0, |base| 1 << base)
    }

    pub fn writes(&self, register: u16) -> bool {
        self.written() >> register & 1 == 1
    }

    /// The destination and the source, if it copies one general register to another.
    pub fn copy(&self) -> Option<(u16, u16)> {
        match (self.opcode, self.operands) {
            (
                Opcode::ORR,
                [
                    to,
                    Operand::Register(_, SP),
                    Operand::RegShift(_, 0, _, from),
                    _,
                ],
            ) => Some((general(to)?, from)).filter(|_| from != SP),
            _ => None,
        }
    }
}

impl std::fmt::Display for Instruction {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let &Instruction {
            opcode, operands, ..
        } = self;
        if opcode == Opcode::Invalid {
            return write!(f, ".inst {:#010x}", self.bits);
        }

        // The decoder writes a target as its distance, and as the last operand.
        let text = a64::Instruction { opcode, operands }.to_string();
        match (text.split_once('$'), self.target()) {
            (Some((start, _)), Some(target)) => write!(f, "{start}{target:#x}"),
            _ => f.write_str(&text),
        }
    }
}

/// The bytes of some instructions, for tests.
#[cfg(test)]
pub fn assemble(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_registers() {
        for (bits, text, registers) in [
            (0xa9be_7bfd_u32, "stp x29, x30, [sp, #-0x20]!", &[SP][..]),
            (0xa8c2_7bfd, "ldp x29, x30, [sp], #0x20", &[X29, X30, SP]),
            (0xf100_041f, "cmp x0, #0x1", &[]),
            (0xb860_8022, "swpl w0, w2, [x1]", &[2]),
            (0x8811_fc20, "stlxr w17, w0, [x1]", &[17]),
            (0xd503_233f, "paciasp", &[]),
            (0x9400_0004, "bl 0x1010", &[X30]),
            (0x043f_57ff, ".inst 0x043f57ff", &[SP]),
        ] {
            let instruction = Instruction::new(bits.to_le_bytes(), 0x1000);
            let written = Vec::from_iter((0..=SP).filter(|&it| instruction.writes(it)));
            assert_eq!((&*instruction.to_string(), &*written), (text, registers));
        }
    }

    #[test]
    fn no_word_makes_it_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let instruction = Instruction::new(random.u32(..).to_le_bytes(), u64::MAX - 3);
            let is_silent = instruction.is_hint() || instruction.flow() == Flow::Return;
            assert!(!is_silent || instruction.written() == 0);
            assert!(!instruction.to_string().is_empty());
        }
    }
}
