//! Where a thread has its thread-local variables. It needs no stop.

use super::Process;
use super::stack::ThreadStack;
use super::thread::Position;
use crate::arch::WORD_SIZE;
use crate::elf::Elf;
use crate::sys::Tid;

/// musl puts a thread's control block within so many bytes of the end of its stack's mapping.
const MUSL_BLOCK_DEPTH: u64 = 2048;

/// The start of the thread-locals of the main program, which lie just below the thread pointer.
pub fn of_program(process: &Process, tid: Tid, program: &Elf) -> Option<u64> {
    let segment = program.segment(object::elf::PT_TLS)?;
    let end = segment.address.checked_add(segment.memory_size)?;
    let size = end.checked_next_multiple_of(segment.align.max(1))? - segment.address;

    thread_pointer(process, tid)?.checked_sub(size)
}

pub fn thread_pointer(process: &Process, tid: Tid) -> Option<u64> {
    let pointer = process.thread_pointer(tid);
    let pointer = pointer.filter(|&it| points_to_itself(process, it));
    pointer.or_else(|| above_stack(process, tid))
}

/// Every C library begins the control block with its own address.
fn points_to_itself(process: &Process, address: u64) -> bool {
    process.read_array(address).map(u64::from_le_bytes) == Some(address)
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
        let id = process.read_array(block + super::pthread::MUSL_TID);
        id.map(Tid::from_le_bytes) == process.own_tid(tid)
    };
    words.find(|&address| points_to_itself(process, address) && has_id(address))
}
