//! The system calls of a core's threads, on aarch64. The registers do not say whether a thread was in
//! one. Its code does, and a core seldom holds that.

use super::memory::Memory;
use super::notes::{MappedFile, Notes};
use super::stand_ins::StandIns;
use crate::arch::syscall::Place;
use crate::elf::HEAD_SIZE;
use rustc_hash::FxHashMap;
use std::os::unix::fs::FileExt;

pub fn added_to(mut notes: Notes, memory: &Memory, stand_ins: &StandIns) -> Notes {
    let mut places = FxHashMap::default();
    let code_at = |address| {
        let in_core = memory.read_array(address);
        in_core.or_else(|| read_from_file(address, &notes.files, memory, stand_ins))
    };

    for thread in notes.threads.values_mut() {
        let pc = thread.registers.pc();
        if let Some(place) = *places.entry(pc).or_insert_with(|| Place::of(pc, code_at)) {
            thread.returning = Some(place.call(&thread.registers));
            place.move_into_call(&mut thread.registers);
        }
    }
    notes
}

/// The instruction at an address, from a file that starts as the process's own did.
fn read_from_file(
    address: u64,
    files: &[MappedFile],
    memory: &Memory,
    stand_ins: &StandIns,
) -> Option<[u8; 4]> {
    let part = files.iter().find(|it| it.range.contains(&address))?;
    let first = files.iter().find(|it| it.path == part.path)?;
    let head: [u8; HEAD_SIZE] = memory.read_array(first.range.start)?;
    let offset = part.offset.checked_add(address - part.range.start)?;

    stand_ins.open(&part.path).find_map(|(_, file)| {
        let (mut own_head, mut code) = ([0; HEAD_SIZE], [0; 4]);
        file.read_exact_at(&mut own_head, first.offset).ok()?;
        file.read_exact_at(&mut code, offset).ok()?;
        (own_head == head).then_some(code)
    })
}
