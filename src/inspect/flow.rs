//! The shape of the code that follows an address, within its function.

use crate::arch::machine::{Decoded, Machine, Step, Target};
use crate::arch::{Registers, code};
use crate::module::Placed;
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

        let mut step = step_in(placed, &mut machine);
        let next = match step {
            Step::Branch { target, .. } => vec![machine.pc, target],
            Step::Jump(Target::Address(target)) => vec![target],
            Step::Jump(_) | Step::Return | Step::Trap => Vec::new(),
            _ => vec![machine.pc],
        };
        if let Step::Call(target) = step {
            if let Target::Address(callee) = target {
                step = update_by_helper(placed, &machine, callee).unwrap_or(step);
            }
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

fn step_in(placed: &Placed, machine: &mut Machine) -> Step {
    let code = placed.module.elf.bytes_at(placed.svma(machine.pc));
    machine.step(Decoded::new(code, machine.pc), &mut |_| None)
}

/// The update that a call comes to, if it is one of a helper that stands for an atomic instruction.
fn update_by_helper(placed: &Placed, caller: &Machine, helper: u64) -> Option<Step> {
    let offset = code::atomic_in_helper(placed.module.elf.bytes_at(placed.svma(helper)))?;
    let mut machine = caller.clone();
    machine.enter(helper.wrapping_add(offset));
    Some(step_in(placed, &mut machine))
}
