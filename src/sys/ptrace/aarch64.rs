//! The requests that differ by processor, on aarch64.

use super::register_set;
use crate::sys::{Tid, check};
use std::io;

const NT_PRSTATUS: usize = 1;
const NT_PRFPREG: usize = 2;
const NT_ARM_TLS: usize = 0x401;
const NT_ARM_SYSTEM_CALL: usize = 0x404;
const NT_ARM_SVE: usize = 0x405;
const NT_ARM_TAGGED_ADDR_CTRL: usize = 0x409;
const NT_ARM_SSVE: usize = 0x40b;
const NT_ARM_ZA: usize = 0x40c;
const NT_ARM_POE: usize = 0x40f;
const NT_ARM_GCS: usize = 0x410;

/// The size of `struct user_fpsimd_state`.
const FPSIMD_SIZE: usize = 528;

/// `struct user_sve_header`, with which the sets of SVE and SME start.
struct ScalableHeader {
    /// Of the whole set.
    size: usize,
    /// Of one vector, in bytes.
    length: u16,
    /// The set has whole scalable registers, and not just their first 128 bits.
    is_live: bool,
}

impl ScalableHeader {
    const SIZE: usize = 16;

    /// `None` if the machine lacks the set.
    fn read(tid: Tid, kind: usize) -> io::Result<Option<ScalableHeader>> {
        let Some(bytes) = optional_set::<{ ScalableHeader::SIZE }>(tid, kind)? else {
            return Ok(None);
        };
        let [a, b, c, d, _, _, _, _, low, high, _, _, flags, ..] = bytes;
        Ok(Some(ScalableHeader {
            size: u32::from_le_bytes([a, b, c, d]) as usize,
            length: u16::from_le_bytes([low, high]),
            is_live: flags & 1 != 0,
        }))
    }
}

/// The start of a set of registers. `None` if the kernel or the processor lacks it.
fn optional_set<const SIZE: usize>(tid: Tid, kind: usize) -> io::Result<Option<[u8; SIZE]>> {
    match register_set(tid, kind, SIZE) {
        Ok(bytes) => Ok(bytes.try_into().ok()),
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
        Err(error) => Err(error),
    }
}

fn write_set<T>(tid: Tid, kind: usize, value: &T) -> io::Result<()> {
    let mut buffer = libc::iovec {
        iov_base: std::ptr::from_ref(value).cast_mut().cast(),
        iov_len: size_of::<T>(),
    };
    // SAFETY: the kernel only reads `value`.
    check(unsafe { libc::ptrace(libc::PTRACE_SETREGSET, tid, kind, &raw mut buffer) }).map(drop)
}

pub fn set_registers(tid: Tid, registers: &libc::user_regs_struct) -> io::Result<()> {
    write_set(tid, NT_PRSTATUS, registers)
}

/// Changes the call of a thread that is stopped at its entry.
pub fn set_syscall_number(tid: Tid, number: i64) -> io::Result<()> {
    write_set(tid, NT_ARM_SYSTEM_CALL, &(number as i32))
}

pub fn thread_pointer(tid: Tid) -> io::Result<u64> {
    Ok(optional_set(tid, NT_ARM_TLS)?.map_or(0, u64::from_le_bytes))
}

/// The thread's vector registers v0 to v31, and then `fpsr` and `fpcr`.
pub fn extended_state(tid: Tid) -> io::Result<Vec<u8>> {
    register_set(tid, NT_PRFPREG, FPSIMD_SIZE)
}

/// All of a thread's vector registers.
pub struct VectorState {
    /// What [`extended_state`] gives.
    pub fixed: Vec<u8>,
    /// While SVE's registers are in use: the length of a vector, and the vectors, the predicates and
    /// `ffr`, as a signal frame has them too.
    pub scalable: Option<(u16, Vec<u8>)>,
}

pub fn vector_state(tid: Tid) -> io::Result<VectorState> {
    let mut scalable = None;
    if let Some(header) = ScalableHeader::read(tid, NT_ARM_SVE)?.filter(|it| it.is_live) {
        // There are 32 vectors, and 17 registers with a bit for each byte of a vector.
        let length = usize::from(header.length);
        let end = ScalableHeader::SIZE + 32 * length + 17 * length / 8;

        let set = register_set(tid, NT_ARM_SVE, header.size)?;
        let registers = set.get(ScalableHeader::SIZE..end);
        let registers =
            registers.ok_or_else(|| io::Error::other("its SVE registers are cut short"))?;
        scalable = Some((header.length, registers.to_vec()));
    }

    Ok(VectorState {
        fixed: extended_state(tid)?,
        scalable,
    })
}

/// A feature that the thread uses, and that a [`VectorState`] and the general registers do not cover.
pub fn feature_in_use(tid: Tid) -> io::Result<Option<&'static str>> {
    /// The bits of `PR_MTE_TCF_SYNC` and `PR_MTE_TCF_ASYNC`.
    const CHECKS_TAGS: u64 = 6;

    let word = |kind| io::Result::Ok(optional_set(tid, kind)?.map(u64::from_le_bytes));
    let is_streaming = ScalableHeader::read(tid, NT_ARM_SSVE)?.is_some_and(|it| it.is_live);
    let has_matrix =
        ScalableHeader::read(tid, NT_ARM_ZA)?.is_some_and(|it| it.size > ScalableHeader::SIZE);

    Ok(if is_streaming || has_matrix {
        Some("the matrix extension (SME)")
    } else if word(NT_ARM_GCS)?.is_some_and(|features| features != 0) {
        Some("a guarded control stack")
    } else if word(NT_ARM_TAGGED_ADDR_CTRL)?.is_some_and(|control| control & CHECKS_TAGS != 0) {
        Some("memory tagging (MTE)")
    } else {
        word(NT_ARM_POE)?.map(|_| "a processor with permission overlays")
    })
}
