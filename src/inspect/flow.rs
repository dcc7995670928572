//! The shape of the code that follows an address, within its function.

use crate::arch::Registers;
use crate::arch::machine::{Decoded, Machine, Step, Target};
use crate::unwind::Frame;
use std::collections::VecDeque;

/// An instruction that can be reached.
pub struct Reached {
    pub step: Step,
    address: u64,
    /// The index of the instruction before it, on a shortest way there.
    pub after: Option<usize>,
    /// The next instruction can be the one that the search began at.
    pub closes_loop: bool,
}

/// The `most` instructions that are nearest to where a frame goes on, the nearest first. Calls are
/// stepped over, and both ways of each branch are taken.
pub fn reachable(frame: &Frame, most: usize) -> Vec<Reached> {
    let Some(placed) = &frame.placed else {
        return Vec::new();
    };
    let mut reached: Vec<Reached> = Vec::new();
    let start = Machine::new(&Registers::at(frame.address, frame.sp));
    let mut open = VecDeque::from([(start, None)]);

    while reached.len() < most
        && let Some((mut machine, after)) = open.pop_front()
    {
        let address = machine.pc;
        if reached.iter().any(|known| known.address == address) {
            continue;
        }

        let code = placed.module.elf.bytes_at(placed.svma(address));
        let step = machine.step(Decoded::new(code, address), &mut |_| None);
        let next = match step {
            Step::Branch { target, .. } => vec![machine.pc, target],
            Step::Jump(Target::Address(target)) => vec![target],
            Step::Jump(_) | Step::Return | Step::Trap => Vec::new(),
            _ => vec![machine.pc],
        };
        if matches!(step, Step::Call(_)) {
            machine.skip_call();
        }

        for &pc in &next {
            machine.pc = pc;
            open.push_back((machine.clone(), Some(reached.len())));
        }
        reached.push(Reached {
            step,
            address,
            after,
            closes_loop: next.contains(&frame.address),
        });
    }
    reached
}
