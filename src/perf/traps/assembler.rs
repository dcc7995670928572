//! Just enough of an assembler for our few BPF programs. RFC 9669 gives the encoding.

/// `R0` has the result of a helper, whose arguments are from `R1` on. Helpers leave `R6` and up alone.
#[derive(Clone, Copy)]
pub enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    /// It points to the end of the program's stack.
    Frame = 10,
}

/// The kernel's functions that we call.
#[derive(Clone, Copy)]
pub enum Helper {
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    Now = 5,
    Ids = 14,
    PerfOutput = 25,
    ReadKernel = 113,
    IdsInNamespace = 120,
}

/// Comparisons are of unsigned words.
#[derive(Clone, Copy)]
pub enum Test {
    Equal = 0x15,
    Above = 0x25,
    Differs = 0x55,
}

#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    Number(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Operand {
        Operand::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(number: i32) -> Operand {
        Operand::Number(number)
    }
}

/// A jump forwards whose target is not written yet.
#[must_use]
pub struct Jump(usize);

#[derive(Default)]
pub struct Code(Vec<u64>);

impl Code {
    fn push(&mut self, opcode: u8, target: Register, source: u8, offset: i16, number: i32) {
        let head = u64::from(opcode) | (target as u64) << 8 | u64::from(source) << 12;
        self.0
            .push(head | u64::from(offset as u16) << 16 | u64::from(number as u32) << 32);
    }

    fn operate(&mut self, opcode: u8, target: Register, operand: impl Into<Operand>) {
        const BY_REGISTER: u8 = 0x08;
        match operand.into() {
            Operand::Register(source) => {
                self.push(opcode | BY_REGISTER, target, source as u8, 0, 0)
            }
            Operand::Number(number) => self.push(opcode, target, 0, 0, number),
        }
    }

    pub fn set(&mut self, target: Register, value: impl Into<Operand>) {
        self.operate(0xb7, target, value);
    }

    pub fn add(&mut self, target: Register, value: impl Into<Operand>) {
        self.operate(0x07, target, value);
    }

    pub fn shift_right(&mut self, target: Register, bits: i32) {
        self.operate(0x77, target, bits);
    }

    pub fn set_word(&mut self, target: Register, word: u64) {
        self.set_wide(target, 0, word);
    }

    pub fn set_map(&mut self, target: Register, descriptor: i32) {
        const MAP_BY_DESCRIPTOR: u8 = 1;
        self.set_wide(target, MAP_BY_DESCRIPTOR, descriptor as u64);
    }

    fn set_wide(&mut self, target: Register, meaning: u8, word: u64) {
        self.push(0x18, target, meaning, 0, word as i32);
        self.push(0, Register::R0, 0, 0, (word >> 32) as i32);
    }

    /// Sets a register to an address in the program's stack.
    pub fn point(&mut self, target: Register, slot: i16) {
        self.set(target, Register::Frame);
        self.add(target, i32::from(slot));
    }

    pub fn load(&mut self, target: Register, base: Register, offset: i16) {
        self.push(0x79, target, base as u8, offset, 0);
    }

    pub fn store(&mut self, base: Register, offset: i16, value: impl Into<Operand>) {
        match value.into() {
            Operand::Register(source) => self.push(0x7b, base, source as u8, offset, 0),
            Operand::Number(number) => self.push(0x7a, base, 0, offset, number),
        }
    }

    pub fn add_atomically(&mut self, base: Register, value: Register) {
        self.push(0xdb, base, value as u8, 0, 0);
    }

    pub fn call(&mut self, helper: Helper) {
        self.push(0x85, Register::R0, 0, 0, helper as i32);
    }

    /// Calls a helper whose first arguments are a map and the key in a slot of the stack.
    pub fn call_on_map(&mut self, helper: Helper, map: i32, key: i16) {
        self.set_map(Register::R1, map);
        self.point(Register::R2, key);
        self.call(helper);
    }

    pub fn jump_if(&mut self, left: Register, test: Test, right: impl Into<Operand>) -> Jump {
        self.operate(test as u8, left, right);
        Jump(self.0.len() - 1)
    }

    pub fn jump(&mut self) -> Jump {
        self.push(0x05, Register::R0, 0, 0, 0);
        Jump(self.0.len() - 1)
    }

    /// Makes a jump lead to the next instruction.
    pub fn land(&mut self, Jump(from): Jump) {
        let distance = self.0.len() - from - 1;
        self.0[from] |= (distance as u64) << 16;
    }

    /// Ends the program, which is where these jumps lead.
    pub fn finish(mut self, to_end: impl IntoIterator<Item = Jump>) -> Vec<u64> {
        to_end.into_iter().for_each(|jump| self.land(jump));
        self.set(Register::R0, 0);
        self.push(0x95, Register::R0, 0, 0, 0);
        self.0
    }
}
