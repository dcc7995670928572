//! The frame from which `rt_sigreturn` restores a thread: every register, the vector state and the signal mask.

use super::RED_ZONE;

/// Where the kernel's note on the extended state goes, and where that state's header is, in an `XSAVE` area.
const SOFTWARE_NOTE: usize = 464;
const HEADER: usize = 512;
const LEGACY_AND_HEADER: usize = 576;
/// The return address, `ucontext_t` and `siginfo_t`.
const FRAME_SIZE: u64 = 448;

pub struct Frame {
    /// The stack pointer that a function which returns into the frame starts with.
    pub address: u64,
    pub bytes: Vec<u8>,
}

/// A frame below the thread's red zone. `trampoline` makes the `rt_sigreturn` call.
pub fn restoring(r: &libc::user_regs_struct, extended: &[u8], mask: u64, trampoline: u64) -> Option<Frame> {
    const WITH_XSTATE_AND_STRICT_SS: u64 = 7;
    /// The kernel ignores an alternate stack with flags that make no sense, and so keeps the one that the thread has.
    const INVALID_STACK: u64 = 0x7770;
    let state = for_sigreturn(extended)?;
    let state_at = r.rsp.checked_sub(RED_ZONE + state.len() as u64)? & !63;
    let address = state_at.checked_sub(FRAME_SIZE + 8)?;
    let words: [&[u64]; 4] = [
        &[trampoline, WITH_XSTATE_AND_STRICT_SS, 0, 0, INVALID_STACK, 0],
        &[r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rdi, r.rsi, r.rbp, r.rbx, r.rdx, r.rax, r.rcx],
        &[r.rsp, r.rip, r.eflags, r.cs | r.ss << 48, 0, 0, mask, 0, state_at],
        &[0, 0, 0, 0, 0, 0, 0, 0, mask],
    ];
    let mut bytes: Vec<u8> = words.concat().into_iter().flat_map(u64::to_le_bytes).collect();
    bytes.resize((state_at - address) as usize, 0);
    bytes.extend(state);
    Some(Frame { address, bytes })
}

/// Without the right note the kernel restores only the SSE part, silently. So it does if the area is larger than the
/// thread's own, which ptrace's is on a CPU with AMX: it is cut after the last part in use.
fn for_sigreturn(extended: &[u8]) -> Option<Vec<u8>> {
    const FIRST_MAGIC: u32 = 0x4650_5853;
    const LAST_MAGIC: u32 = 0x4650_5845;
    let in_use = u64::from_le_bytes(*extended.get(HEADER..)?.first_chunk()?);
    let end_of = |part| {
        let place = std::arch::x86_64::__cpuid_count(0xd, part);
        (place.ebx + place.eax) as usize
    };
    // In a virtual machine each question to the CPU takes microseconds, and the parts lie in the order of their numbers.
    let size = in_use.checked_ilog2().filter(|&last| last >= 2).map_or(LEGACY_AND_HEADER, end_of);
    let mut state = extended.get(..size)?.to_vec();
    let features = in_use | 3;
    let note = [FIRST_MAGIC, size as u32 + 4, features as u32, (features >> 32) as u32, size as u32];
    state[SOFTWARE_NOTE..HEADER].fill(0);
    state[SOFTWARE_NOTE..][..20].copy_from_slice(note.map(u32::to_le_bytes).as_flattened());
    state.extend(LAST_MAGIC.to_le_bytes());
    // `XRSTOR` may touch the place of a part that it only clears.
    state.resize(state.len().max(extended.len().min(2816)), 0);
    Some(state)
}
