//! Where a thread has its thread-local variables. It needs no stop.

use super::stack::ThreadStack;
use super::thread::Position;
use super::{Process, pthread};
use crate::arch::WORD_SIZE;
use crate::elf::Elf;
use crate::sys::Tid;
use std::ops::Range;

/// musl puts a thread's control block within so many bytes of the end of its stack's mapping.
const MUSL_BLOCK_DEPTH: u64 = 2048;

/// The start of the thread-locals of the main program, which lie beside the thread pointer.
pub fn of_program(process: &Process, tid: Tid, program: &Elf) -> Option<u64> {
    let segment = program.segment(object::elf::PT_TLS)?;
    pthread::locals_of_program(thread_pointer(process, tid)?, segment)
}

/// The same thread-locals and the thread's control block, with what lies between them.
pub fn with_control_block(process: &Process, tid: Tid, program: &Elf) -> Option<Range<u64>> {
    let start = of_program(process, tid, program)?;
    let end = start.checked_add(program.segment(object::elf::PT_TLS)?.memory_size)?;
    Some(pthread::with_block(start..end, process.control_block(tid)?))
}

pub fn thread_pointer(process: &Process, tid: Tid) -> Option<u64> {
    let pointer_of = |block| pthread::thread_pointer_of(block, |at| process.read_word(at));
    let pointer = process.control_block(tid).and_then(pointer_of);
    pointer.or_else(|| pointer_of(above_stack(process, tid)?))
}

/// The control block of a blocked thread that musl has started. The kernel does not tell of it.
fn above_stack(process: &Process, tid: Tid) -> Option<u64> {
    let position = Position::parse(&process.read_thread_file(tid, "syscall").ok()?)?;
    let Position::Blocked { sp, .. } = position else {
        return None;
    };

    let end = ThreadStack::holding(sp, process, tid, &process.mappings().ok()?)?
        .range
        .end;
    let mut words = (end.checked_sub(MUSL_BLOCK_DEPTH)?..end).step_by(WORD_SIZE as usize);
    let has_id = |block: u64| {
        let id = process.read_array(block + pthread::MUSL_TID);
        id.map(Tid::from_le_bytes) == process.own_tid(tid)
    };
    words.find(|&address| process.read_word(address) == Some(address) && has_id(address))
}
