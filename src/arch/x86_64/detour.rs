//! Leading a function's calls elsewhere by changing a single instruction, while its threads run.
//!
//! The usual jump over the first five bytes replaces several instructions, and a thread or a signal
//! frame may be between two of them. So the *site* here is the first instruction that is long enough
//! for the jump by itself. No thread can be inside that, and none has to be stopped.
//!
//! The instructions before the site have run by then. They must be ones that can be undone, so that the
//! hook finds the registers and the stack as they were at the function's entry. To run the function
//! itself, a copy of those instructions and of the site jumps back to the instruction after the site.

use super::undo::Undo;
use iced_x86::{
    ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};

pub use crate::arch::common::flow::Needs;

pub const JUMP_SIZE: usize = 5;
/// A processor fetches at least so many aligned bytes at once, so it sees a store within them whole
/// or not at all.
const FETCH_SIZE: u64 = 16;
const MAX_BEFORE_SITE: usize = 32;

const JMP: u8 = 0xe9;
const CALL: u8 = 0xe8;
/// The ModRM byte of an operand that is relative to the instruction, without its register.
const RELATIVE_OPERAND: u8 = 0x05;
const TOO_FAR: &str = "there is no room for the agent within 2 GiB of it";

/// Some code, and where it is.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    pub bytes: &'a [u8],
    pub address: u64,
}

impl<'a> Code<'a> {
    fn decoder(self) -> Decoder<'a> {
        Decoder::with_ip(64, self.bytes, self.address, DecoderOptions::NONE)
    }

    /// Where its direct calls and jumps lead.
    pub fn branch_targets(self) -> impl Iterator<Item = u64> + 'a {
        let targets = self.decoder().into_iter().map(|it| it.near_branch_target());
        targets.filter(|&target| target != 0)
    }

    pub fn first_indirect_jump(self) -> Option<u64> {
        let mut instructions = self.decoder().into_iter();
        Some(
            instructions
                .find(|it| it.flow_control() == FlowControl::IndirectBranch)?
                .ip(),
        )
    }

    /// Each place whose bytes would be a call, a jump or a `lea` of an address, with that address. It
    /// decodes nothing, so it is quick, and most of what it gives is no instruction at all.
    pub fn possible_references(self) -> impl Iterator<Item = (u64, u64)> + 'a {
        const LEA: u8 = 0x8d;

        let places = (self.address..).zip(self.bytes.array_windows());
        places.filter_map(|(place, &[first, second, a, b, c, d])| {
            let is_lea = first == LEA && second & 0xc7 == RELATIVE_OPERAND;
            let distance = i32::from_le_bytes([a, b, c, d]);
            (is_lea || second == CALL || second == JMP)
                .then(|| (place + 1, (place + 6).wrapping_add_signed(distance.into())))
        })
    }
}

/// An instruction of the function, with its bytes.
#[derive(Clone)]
struct Moved {
    instruction: Instruction,
    bytes: Vec<u8>,
    /// Where in the bytes the distance to its operand is, if that is relative to the instruction.
    distance_at: Option<usize>,
}

#[derive(Clone)]
pub struct Detour {
    /// From the entry to the site, which is the last.
    moved: Vec<Moved>,
    /// The code that leads from the state at the site back to that at the entry.
    undo: Vec<u8>,
}

impl Detour {
    /// `cold_parts` are the pieces of the function that the compiler has put elsewhere. An error says
    /// why no site is proved to be safe.
    pub fn plan(function: Code, cold_parts: &[Code], needs: Needs) -> Result<Detour, &'static str> {
        let mut decoder = function.decoder();
        let mut undo = Undo::new(needs.arguments);
        let mut moved: Vec<Moved> = Vec::new();

        while moved.len() < MAX_BEFORE_SITE {
            let instruction = decoder.decode();
            if instruction.is_invalid() {
                break;
            }
            let offset = (instruction.ip() - function.address) as usize;
            let offsets = decoder.get_constant_offsets(&instruction);
            let is_null_check = moved
                .last()
                .is_some_and(|last| undo.is_test_of_first(&last.instruction))
                && instruction.is_jcc_short_or_near()
                && instruction.condition_code() == ConditionCode::e;
            moved.push(Moved {
                instruction,
                bytes: function.bytes[offset..][..instruction.len()].to_vec(),
                distance_at: instruction
                    .is_ip_rel_memory_operand()
                    .then(|| offsets.displacement_offset()),
            });

            if is_site(&instruction) {
                // The function may jump to its own entry, as any caller does.
                let passed = function.address + 1..instruction.next_ip();
                let mut targets = cold_parts
                    .iter()
                    .chain([&function])
                    .flat_map(|it| it.branch_targets());
                if targets.any(|target| passed.contains(&target)) {
                    return Err("it jumps back among its first instructions");
                }
                let undo = undo
                    .code()
                    .ok_or("its first instructions overwrite an argument")?;
                return Ok(Detour { moved, undo });
            }
            if !(is_null_check && needs.ignores_null) {
                undo.pass(&instruction)?;
            }
        }
        Err("none of its first instructions has room for a jump")
    }

    fn site(&self) -> &Moved {
        &self.moved[self.moved.len() - 1]
    }

    pub fn site_address(&self) -> u64 {
        self.site().instruction.ip()
    }

    /// The bytes that the jump replaces.
    pub fn replaced(&self) -> &[u8] {
        &self.site().bytes[..JUMP_SIZE]
    }

    /// The bytes of the jump at the site. Any code that has to come between the site and the hook is
    /// added to `out`.
    pub fn jump_to(&self, hook: u64, out: &mut Assembly) -> Result<Vec<u8>, &'static str> {
        let mut target = hook;
        if !self.undo.is_empty() {
            target = out.align();
            out.bytes.extend(&self.undo);
            out.relative(&[JMP], hook)?;
        }

        let mut jump = Assembly::at(self.site_address());
        jump.relative(&[JMP], target)?;
        Ok(jump.bytes)
    }

    /// Adds code that does what the function did before it was changed, and returns its address.
    pub fn original(&self, out: &mut Assembly) -> Result<u64, &'static str> {
        let start = out.here();
        for moved in &self.moved {
            out.copy(moved)?;
        }
        out.relative(&[JMP], self.site().instruction.next_ip())?;
        Ok(start)
    }
}

fn is_site(instruction: &Instruction) -> bool {
    let can_move = match instruction.flow_control() {
        FlowControl::Next | FlowControl::IndirectBranch => true,
        FlowControl::UnconditionalBranch | FlowControl::Call => {
            instruction.op0_kind() == OpKind::NearBranch64
        }
        FlowControl::ConditionalBranch => instruction.is_jcc_near(),
        _ => false,
    };
    // The kernel and debuggers put probes on long `nop`s.
    let is_long = instruction.len() >= JUMP_SIZE && instruction.mnemonic() != Mnemonic::Nop;
    let is_fetched_whole = instruction.ip() % FETCH_SIZE + JUMP_SIZE as u64 <= FETCH_SIZE;
    can_move && is_long && is_fetched_whole && instruction.memory_base() != Register::EIP
}

/// Code that is being written for an address.
pub struct Assembly {
    start: u64,
    pub bytes: Vec<u8>,
}

impl Assembly {
    /// `int3`, which fills the gaps.
    const FILLER: u8 = 0xcc;

    pub fn at(start: u64) -> Assembly {
        let bytes = Vec::new();
        Assembly { start, bytes }
    }

    fn here(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// Starts a new piece, and returns its address.
    pub fn align(&mut self) -> u64 {
        let length = self.here().next_multiple_of(FETCH_SIZE) - self.start;
        self.bytes.resize(length as usize, Assembly::FILLER);
        self.here()
    }

    /// The distance to a target from the end of an instruction that is so long and starts here.
    fn distance(&self, length: usize, target: u64) -> Result<[u8; 4], &'static str> {
        let distance = target.wrapping_sub(self.here() + length as u64) as i64;
        Ok(i32::try_from(distance).map_err(|_| TOO_FAR)?.to_le_bytes())
    }

    /// Adds an instruction that ends with the distance to a target.
    fn relative(&mut self, opcode: &[u8], target: u64) -> Result<(), &'static str> {
        let distance = self.distance(opcode.len() + 4, target)?;
        self.bytes.extend(opcode.iter().chain(&distance));
        Ok(())
    }

    /// Adds a jump to `wrapper` with the address of `function` in r11, and returns its address.
    pub fn wrapped(&mut self, function: u64, wrapper: u64) -> Result<u64, &'static str> {
        const LEA_R11: [u8; 3] = [0x4c, 0x8d, 0x1d];

        let start = self.align();
        self.relative(&LEA_R11, function)?;
        self.relative(&[JMP], wrapper)?;
        Ok(start)
    }

    fn copy(&mut self, moved: &Moved) -> Result<(), &'static str> {
        let Moved {
            instruction, bytes, ..
        } = moved;
        let target = instruction.near_branch_target();

        match instruction.flow_control() {
            FlowControl::UnconditionalBranch => self.relative(&[JMP], target),
            FlowControl::ConditionalBranch => {
                // iced numbers the conditions as the processor does, but from 1.
                let condition = instruction.condition_code() as u8 - 1;
                self.relative(&[0x0f, 0x80 | condition], target)
            }

            // The callee must return into the function, where unwinding and exceptions work:
            // `push LOW`, `mov dword [rsp + 4], HIGH`, and a jump.
            FlowControl::Call => {
                let address = instruction.next_ip().to_le_bytes();
                self.bytes.extend(
                    [
                        &[0x68],
                        &address[..4],
                        &[0xc7, 0x44, 0x24, 4],
                        &address[4..],
                    ]
                    .concat(),
                );
                self.relative(&[JMP], target)
            }
            _ => {
                let mut bytes = bytes.clone();
                if let Some(offset) = moved.distance_at {
                    let distance =
                        self.distance(bytes.len(), instruction.ip_rel_memory_address())?;
                    bytes[offset..][..distance.len()].copy_from_slice(&distance);
                }
                self.bytes.extend(bytes);
                Ok(())
            }
        }
    }
}
