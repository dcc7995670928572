//! Running a seccomp filter, which is a classic BPF program, on a call of which some words are not
//! yet known.

use libc::*;
use std::collections::BTreeSet;

/// `struct seccomp_data`, in words of 32 bits.
pub type Input = [Option<u32>; size_of::<seccomp_data>() / 4];

/// How many instructions are run over all paths together.
const MAX_STEPS: usize = 100_000;

const CLASS_MASK: u32 = 0x07;
const MODE_MASK: u32 = 0xe0;
const OPERATION_MASK: u32 = 0xf0;
const RETURN_SOURCE_MASK: u32 = 0x18;
const RETURN_ACCUMULATOR: u32 = 0x10;
const MISC_TXA: u32 = 0x80;

#[derive(Clone, Default)]
struct Machine {
    pc: usize,
    accumulator: Option<u32>,
    index: Option<u32>,
    memory: [Option<u32>; BPF_MEMWORDS as usize],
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
            BPF_RET if code & RETURN_SOURCE_MASK == RETURN_ACCUMULATOR => {
                _ = results.insert(machine.accumulator?)
            }
            BPF_RET => _ = results.insert(instruction.k),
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
    fn operand(&self, instruction: &sock_filter) -> Option<u32> {
        if u32::from(instruction.code) & BPF_X == 0 {
            Some(instruction.k)
        } else {
            self.index
        }
    }

    fn jump_distances(&self, instruction: &sock_filter) -> Option<Vec<usize>> {
        let test: fn(u32, u32) -> bool = match u32::from(instruction.code) & OPERATION_MASK {
            BPF_JA => return Some(vec![instruction.k as usize]),
            BPF_JEQ => |left, right| left == right,
            BPF_JGT => |left, right| left > right,
            BPF_JGE => |left, right| left >= right,
            BPF_JSET => |left, right| left & right != 0,
            _ => return None,
        };

        Some(
            match self
                .accumulator
                .zip(self.operand(instruction))
                .map(|(left, right)| test(left, right))
            {
                Some(true) => vec![instruction.jt.into()],
                Some(false) => vec![instruction.jf.into()],
                None => vec![instruction.jt.into(), instruction.jf.into()],
            },
        )
    }

    /// `None` for an instruction that no filter may have, and for a division that may be by zero.
    fn execute(&mut self, instruction: &sock_filter, input: &Input) -> Option<()> {
        let code = u32::from(instruction.code);
        let k = instruction.k;
        let load = || match code & MODE_MASK {
            BPF_IMM => Some(Some(k)),
            BPF_ABS => input.get(k as usize / 4).copied(),
            BPF_MEM => self.memory.get(k as usize).copied(),
            BPF_LEN => Some(Some(size_of::<seccomp_data>() as u32)),
            _ => None,
        };

        match code & CLASS_MASK {
            BPF_LD => self.accumulator = load()?,
            BPF_LDX => self.index = load()?,
            BPF_ST => *self.memory.get_mut(k as usize)? = self.accumulator,
            BPF_STX => *self.memory.get_mut(k as usize)? = self.index,
            BPF_ALU => {
                self.accumulator = compute(
                    code & OPERATION_MASK,
                    self.accumulator,
                    self.operand(instruction),
                )?
            }
            BPF_MISC if code & MISC_TXA != 0 => self.accumulator = self.index,
            _ => self.index = self.accumulator,
        }
        Some(())
    }
}

fn compute(operation: u32, left: Option<u32>, right: Option<u32>) -> Option<Option<u32>> {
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
            filter.extend(body.into_iter().map(|(code, jt, jf, k)| sock_filter { code, jt, jf, k }));
            filter.extend((10..15).map(|result| statement(BPF_RET, result)));

            if let Some(possible) = run(&filter, None) {
                prop_assert!(run(&filter, Some(word)).unwrap().iter().all(|result| possible.contains(result)));
            }
        }
    }
}
