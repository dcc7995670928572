//! Running a seccomp filter, which is a classic BPF program, on a call of which some words are not
//! yet known.

use libc::*;
use std::collections::BTreeSet;

/// A word of 32 bits, or `None` if its value is not known.
pub type Word = Option<u32>;

/// `struct seccomp_data`, in words.
pub type Input = [Word; size_of::<seccomp_data>() / 4];

/// How many instructions are run over all paths together.
const MAX_STEPS: usize = 100_000;

/// Parts of an instruction's code, as in the kernel's `BPF_CLASS`, `BPF_MODE`, `BPF_OP` and
/// `BPF_RVAL`.
const CLASS_MASK: u32 = 0x07;
const MODE_MASK: u32 = 0xe0;
const OPERATION_MASK: u32 = 0xf0;
const RETURN_SOURCE_MASK: u32 = 0x18;
const RETURN_ACCUMULATOR: u32 = 0x10;
/// Copies the index register to the accumulator. Without it, `BPF_MISC` copies the other way.
const MISC_TXA: u32 = 0x80;

/// The state of the BPF machine on one path through the filter.
#[derive(Clone, Default)]
struct Machine {
    pc: usize,
    accumulator: Word,
    index: Word,
    memory: [Word; BPF_MEMWORDS as usize],
}

/// Every value that the filter can return. At a test of an unknown word, both ways are followed.
///
/// `None` if that cannot be told: the result is computed from an unknown word, or there are too
/// many paths.
pub fn results(filter: &[sock_filter], input: &Input) -> Option<BTreeSet<u32>> {
    let mut results = BTreeSet::new();
    let mut paths = vec![Machine::default()];

    for _ in 0..MAX_STEPS {
        let Some(mut machine) = paths.pop() else {
            return Some(results);
        };
        let instruction = filter.get(machine.pc)?;
        let code = u32::from(instruction.code);
        machine.pc += 1;

        match code & CLASS_MASK {
            BPF_RET => {
                let result = match code & RETURN_SOURCE_MASK {
                    RETURN_ACCUMULATOR => machine.accumulator?,
                    _ => instruction.k,
                };
                results.insert(result);
            }
            BPF_JMP => {
                for distance in machine.jump_distances(instruction)? {
                    let mut taken = machine.clone();
                    taken.pc += distance;
                    paths.push(taken);
                }
            }
            _ => {
                machine.execute(instruction, input)?;
                paths.push(machine);
            }
        }
    }
    None
}

impl Machine {
    /// The second operand of a test or a calculation. The first is the accumulator.
    fn operand(&self, instruction: &sock_filter) -> Word {
        if u32::from(instruction.code) & BPF_X == 0 {
            Some(instruction.k)
        } else {
            self.index
        }
    }

    /// How many instructions a jump can skip: two numbers if its test has an unknown operand.
    /// `None` for an instruction that no filter may have.
    fn jump_distances(&self, instruction: &sock_filter) -> Option<Vec<usize>> {
        let test: fn(u32, u32) -> bool = match u32::from(instruction.code) & OPERATION_MASK {
            BPF_JA => return Some(vec![instruction.k as usize]),
            BPF_JEQ => |left, right| left == right,
            BPF_JGT => |left, right| left > right,
            BPF_JGE => |left, right| left >= right,
            BPF_JSET => |left, right| left & right != 0,
            _ => return None,
        };

        let if_true = usize::from(instruction.jt);
        let if_false = usize::from(instruction.jf);
        let distances = match (self.accumulator, self.operand(instruction)) {
            (Some(left), Some(right)) if test(left, right) => vec![if_true],
            (Some(_), Some(_)) => vec![if_false],
            _ => vec![if_true, if_false],
        };
        Some(distances)
    }

    /// Runs an instruction that neither jumps nor returns. `None` for one that no filter may have,
    /// and for a division that may be by zero.
    fn execute(&mut self, instruction: &sock_filter, input: &Input) -> Option<()> {
        let code = u32::from(instruction.code);
        let cell = instruction.k as usize;

        match code & CLASS_MASK {
            BPF_LD => self.accumulator = self.load(instruction, input)?,
            BPF_LDX => self.index = self.load(instruction, input)?,
            BPF_ST => *self.memory.get_mut(cell)? = self.accumulator,
            BPF_STX => *self.memory.get_mut(cell)? = self.index,
            BPF_ALU => {
                let operand = self.operand(instruction);
                self.accumulator = compute(code & OPERATION_MASK, self.accumulator, operand)?;
            }
            BPF_MISC if code & MISC_TXA != 0 => self.accumulator = self.index,
            _ => self.index = self.accumulator,
        }
        Some(())
    }

    /// The word that a load reads. `None` for an instruction that no filter may have.
    fn load(&self, instruction: &sock_filter, input: &Input) -> Option<Word> {
        let constant = instruction.k;
        let word = match u32::from(instruction.code) & MODE_MASK {
            BPF_IMM => Some(constant),
            BPF_ABS => *input.get(constant as usize / size_of::<u32>())?,
            BPF_MEM => *self.memory.get(constant as usize)?,
            BPF_LEN => Some(size_of::<seccomp_data>() as u32),
            _ => return None,
        };
        Some(word)
    }
}

/// The result of a calculation. `None` if the operation is invalid, or may divide by zero.
fn compute(operation: u32, left: Word, right: Word) -> Option<Word> {
    let apply: fn(u32, u32) -> u32 = match operation {
        // libseccomp tests the upper half of an argument against an empty mask.
        BPF_AND if right == Some(0) => return Some(Some(0)),
        BPF_DIV if right.is_none_or(|divisor| divisor == 0) => return None,
        BPF_ADD => u32::wrapping_add,
        BPF_SUB => u32::wrapping_sub,
        BPF_MUL => u32::wrapping_mul,
        BPF_DIV => u32::wrapping_div,
        BPF_LSH => u32::wrapping_shl,
        BPF_RSH => u32::wrapping_shr,
        BPF_AND => |left, right| left & right,
        BPF_OR => |left, right| left | right,
        BPF_XOR => |left, right| left ^ right,
        BPF_NEG => |left, _| left.wrapping_neg(),
        _ => return None,
    };
    Some(left.zip(right).map(|(left, right)| apply(left, right)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn statement(code: u32, k: u32) -> sock_filter {
        sock_filter {
            code: code as u16,
            jt: 0,
            jf: 0,
            k,
        }
    }

    fn jump(test: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
        sock_filter {
            code: (BPF_JMP | test) as u16,
            jt,
            jf,
            k,
        }
    }

    fn run(filter: &[sock_filter], first_word: Option<u32>) -> Option<Vec<u32>> {
        let mut input = Input::default();
        input[0] = first_word;
        results(filter, &input).map(Vec::from_iter)
    }

    #[test]
    fn an_unknown_word_leads_both_ways() {
        let filter = [
            statement(BPF_LD | BPF_ABS, 0),
            jump(BPF_JSET, 4, 0, 1),
            statement(BPF_RET, 1),
            statement(BPF_RET, 2),
        ];

        assert_eq!(run(&filter, Some(7)), Some(vec![1]));
        assert_eq!(run(&filter, Some(3)), Some(vec![2]));
        assert_eq!(run(&filter, None), Some(vec![1, 2]));
    }

    #[test]
    fn registers_and_memory_carry_values() {
        let filter = [
            statement(BPF_LD | BPF_ABS, 0),
            statement(BPF_ST, 3),
            statement(BPF_ALU | BPF_LSH, 4),
            statement(BPF_LDX | BPF_MEM, 3),
            statement(BPF_ALU | BPF_SUB | BPF_X, 0),
            statement(BPF_MISC, 0),
            statement(BPF_LD | BPF_IMM, 0),
            statement(BPF_MISC | MISC_TXA, 0),
            statement(BPF_RET | RETURN_ACCUMULATOR, 0),
        ];

        assert_eq!(run(&filter, Some(2)), Some(vec![30]));
        assert_eq!(run(&filter, None), None);
    }

    #[test]
    fn the_number_of_paths_is_bounded() {
        let mut filter = vec![jump(BPF_JEQ, 1, 0, 0); 100];
        filter.push(statement(BPF_RET, 1));

        assert_eq!(run(&filter, None), None);
    }

    proptest! {
        #[test]
        fn knowing_less_never_rules_a_result_out(
            body in prop::collection::vec((0..256_u16, 0..3_u8, 0..3_u8, 0..5_u32), 0..6),
            word in 0..5_u32,
        ) {
            let mut filter = vec![statement(BPF_LD | BPF_ABS, 0)];
            for (code, jt, jf, k) in body {
                filter.push(sock_filter { code, jt, jf, k });
            }
            filter.extend((10..15).map(|result| statement(BPF_RET, result)));

            if let Some(possible) = run(&filter, None) {
                let actual = run(&filter, Some(word)).unwrap();
                prop_assert!(actual.iter().all(|result| possible.contains(result)));
            }
        }
    }
}
