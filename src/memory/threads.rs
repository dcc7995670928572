//! Where each thread keeps pointers: its stack, its thread-local variables and its registers.

use crate::arch::{RED_ZONE, REGISTER_COUNT, Registers};
use crate::elf::Elf;
use crate::inject::held::ThreadState;
use crate::sys::Tid;
use crate::target::maps::{self, Mapping};
use crate::target::stack::{self, ThreadStack};
use crate::target::thread::Position;
use crate::target::{Process, locals};
use std::ops::Range;

pub struct ThreadMemory {
    pub tid: Tid,
    /// Its whole stack, where the bounds of that are known.
    pub stack: Option<Range<u64>>,
    /// The part of its stack that is in use, and its thread-local variables.
    pub in_use: Vec<Range<u64>>,
    pub registers: Vec<u64>,
    pub has_all_registers: bool,
}

impl ThreadMemory {
    /// `held` is the thread's state, if we hold it.
    pub fn of(
        process: &Process,
        tid: Tid,
        held: Option<&ThreadState>,
        mappings: &[Mapping],
        program: Option<&Elf>,
    ) -> ThreadMemory {
        let saved = || Some(process.saved_thread(tid)?.registers);
        let complete = held.map(|state| state.registers).or_else(saved);
        let registers = complete.or_else(|| of_sleeper(process, tid));

        let own_stack = || {
            let by_pointer =
                registers.and_then(|it| ThreadStack::holding(it.sp(), process, tid, mappings));
            let is_main = |it: &&Mapping| tid == process.pid() && it.path.as_os_str() == "[stack]";
            (by_pointer.map(|stack| stack.range))
                .or_else(|| stack::recorded(process, tid))
                .or_else(|| Some(mappings.iter().find(is_main)?.range.clone()))
        };
        let stack = own_stack().and_then(|stack| within_mapping(stack, mappings));

        let mut in_use = Vec::from_iter(stack.clone());
        if let (Some(stack), Some(registers)) = (in_use.first_mut(), registers)
            && stack.contains(&registers.sp())
        {
            stack.start = stack.start.max(registers.sp().saturating_sub(RED_ZONE));
        }
        if tid == process.pid() {
            let range = program.and_then(|elf| locals::with_control_block(process, tid, elf));
            in_use.extend(range.and_then(|range| within_mapping(range, mappings)));
        }

        let numbers = (0..REGISTER_COUNT as u16).map(gimli::Register);
        let general = numbers.filter_map(|number| registers?.get(number));
        let vectors = held.iter().flat_map(|state| state.vectors.iter().copied());
        ThreadMemory {
            tid,
            stack,
            in_use,
            registers: general.chain(vectors).collect(),
            has_all_registers: complete.is_some(),
        }
    }
}

/// The target's memory gives these ranges, and only their part in ordinary memory may be read.
fn within_mapping(range: Range<u64>, mappings: &[Mapping]) -> Option<Range<u64>> {
    let mapping = &mappings[maps::position(mappings, range.start)?];
    (!mapping.is_special()).then_some(range.start..range.end.min(mapping.range.end))
}

fn of_sleeper(process: &Process, tid: Tid) -> Option<Registers> {
    match Position::parse(&process.read_thread_file(tid, "syscall").ok()?)? {
        Position::Blocked { call, sp, pc } => Some(Registers::of_blocked(pc, sp, call.as_ref())),
        _ => None,
    }
}
