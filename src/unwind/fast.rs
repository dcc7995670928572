//! The common steps, taken by framehop.
//!
//! framehop tracks only rip, rsp and rbp, and turns a rule that it cannot follow into a silent
//! frame-pointer guess. So it is asked only for rows that [`FastRule::of`] has found it to take
//! exactly.

use super::Memory;
use super::cfi::{Cfi, Row};
use crate::arch::{FP, PC, Registers, SP};
use crate::elf::Svma;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Unwinder};
use gimli::{CfaRule, RegisterRule};

/// framehop keeps offsets in 16 bits, counted in words.
const MAX_FRAME: i64 = 8 * i16::MAX as i64;

pub type Cache = CacheX86_64;

#[derive(Clone, Copy, Debug)]
pub struct FastRule {
    needs_fp: bool,
    restores_fp: bool,
}

impl FastRule {
    pub fn of(row: &Row, address: Svma) -> Option<FastRule> {
        let plain = row.is_primary
            && !row.is_signal
            && address.0 <= u32::MAX.into()
            && row.rule(SP).is_none();
        let CfaRule::RegisterAndOffset { register, offset } = row.cfa else {
            return None;
        };
        if !plain || row.rule(PC) != Some(&RegisterRule::Offset(-8)) || offset % 8 != 0 {
            return None;
        }
        match (register, offset, row.rule(FP)) {
            (SP, 8..=MAX_FRAME, None) => Some(FastRule {
                needs_fp: false,
                restores_fp: false,
            }),
            (SP, 8..=MAX_FRAME, Some(&RegisterRule::Offset(slot)))
                if (-offset..0).contains(&slot) && slot % 8 == 0 =>
            {
                Some(FastRule {
                    needs_fp: false,
                    restores_fp: true,
                })
            }
            (FP, 16, Some(RegisterRule::Offset(-16))) => Some(FastRule {
                needs_fp: true,
                restores_fp: true,
            }),
            _ => None,
        }
    }
}

/// framehop for one module. It works in the file's addresses, so it does not care where the module
/// is loaded.
pub struct FastUnwinder(UnwinderX86_64<bytes::Bytes>);

impl FastUnwinder {
    pub fn new(cfi: &Cfi) -> FastUnwinder {
        let mut unwinder = UnwinderX86_64::new();
        if !cfi.eh_frame_hdr.bytes.is_empty() {
            let range = |part: &super::cfi::Located| {
                Some(part.address..part.address.saturating_add(part.bytes.len() as u64))
            };
            let sections = ExplicitModuleSectionInfo {
                eh_frame: Some(cfi.eh_frame.bytes.clone()),
                eh_frame_svma: range(&cfi.eh_frame),
                eh_frame_hdr: Some(cfi.eh_frame_hdr.bytes.clone()),
                eh_frame_hdr_svma: range(&cfi.eh_frame_hdr),
                ..Default::default()
            };
            unwinder.add_module(framehop::Module::new(
                String::new(),
                0..u64::MAX,
                0,
                sections,
            ));
        }
        FastUnwinder(unwinder)
    }

    /// The caller's rip, rsp and rbp. `None` leaves the step, and the account of what is wrong, to
    /// the full unwinder.
    pub fn step(
        &self,
        rule: FastRule,
        address: Svma,
        registers: &Registers,
        memory: &impl Memory,
        cache: &mut Cache,
    ) -> Option<Registers> {
        let fp = registers.get(FP);
        if rule.needs_fp && fp.is_none() {
            return None;
        }
        let mut hop = UnwindRegsX86_64::new(registers.pc(), registers.sp(), fp.unwrap_or(0));
        let at = FrameAddress::from_instruction_pointer(address.0);
        let pc = self
            .0
            .unwind_frame(at, &mut hop, cache, &mut |address| {
                memory.word(address).ok_or(())
            })
            .ok()??;
        Some(Registers::at(pc, hop.sp()).with_fp(if rule.restores_fp {
            Some(hop.bp())
        } else {
            fp
        }))
    }
}
