//! A module's call frame information: `.eh_frame`, with or without its index, and `.debug_frame`.

use super::landing::LandingPads;
use crate::arch::{self, CALLEE_SAVED_VECTORS, FP, PC, REGISTER_COUNT, SP, WORD_SIZE};
use crate::elf::{Elf, Reader, Svma, reader};
use crate::module::Module;
use bytes::Bytes;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, Encoding, Expression,
    FrameDescriptionEntry, ParsedEhFrameHdr, Register, RegisterRule, UnwindContext,
    UnwindExpression, UnwindSection, Vendor,
};
use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

/// The part of a section that describes one function.
type Fde = FrameDescriptionEntry<Reader>;

/// The rules that lead from one instruction's registers to the caller's.
#[derive(Debug)]
pub struct Row {
    /// The rule for the canonical frame address: the stack pointer before the call.
    pub cfa: CfaRule<usize>,
    pub rules: Vec<(Register, RegisterRule<usize>)>,
    pub function: Range<u64>,
    /// The function is a signal trampoline, so its caller was interrupted and made no call.
    pub is_signal: bool,
    pub encoding: Encoding,
    /// Whether the fast unwinder reads the same rules, from the section that it was given.
    pub is_primary: bool,
    section: Bytes,
}

impl Row {
    pub fn rule(&self, register: Register) -> Option<&RegisterRule<usize>> {
        let (_, rule) = self.rules.iter().find(|(number, _)| *number == register)?;
        Some(rule)
    }

    /// How far above the frame pointer the canonical frame address is, if the rule rests on that.
    pub fn cfa_offset_from_fp(&self) -> Option<i64> {
        match self.cfa {
            CfaRule::RegisterAndOffset {
                register: FP,
                offset,
            } => Some(offset),
            _ => None,
        }
    }

    /// glibc's resolver of lazy calls on aarch64 leaves out of its frame what the PLT has pushed, and
    /// so places its return address among the caller's data. This extends the frame over it.
    fn enclose_return_address(&mut self) {
        let Some(&RegisterRule::Offset(slot @ 0..=8)) = self.rule(PC) else {
            return;
        };
        if self.is_signal || self.rule(SP).is_some() {
            return;
        }
        let CfaRule::RegisterAndOffset {
            register: SP,
            offset,
        } = &mut self.cfa
        else {
            return;
        };

        let left_out = slot + WORD_SIZE as i64;
        *offset = offset.wrapping_add(left_out);
        for (_, rule) in &mut self.rules {
            if let RegisterRule::Offset(offset) = rule {
                *offset = offset.wrapping_sub(left_out);
            }
        }
        self.is_primary = false;
    }

    pub fn expression(&self, expression: UnwindExpression<usize>) -> Option<Expression<Reader>> {
        let rest = self.section.get(expression.offset..)?;
        let bytes = rest.get(..expression.length)?;
        Some(Expression(reader(self.section.slice_ref(bytes))))
    }
}

/// A section's bytes and its address. Empty if the file lacks the section.
#[derive(Clone, Default)]
pub struct SectionData {
    pub bytes: Bytes,
    pub address: u64,
}

impl SectionData {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes.len() as u64)
    }
}

/// Where a function starts, and where its [`Fde`] is in the section.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct IndexEntry {
    start: u64,
    offset: usize,
}

/// `.eh_frame` or `.debug_frame`.
struct Table<S> {
    section: S,
    bytes: Bytes,
    bases: BaseAddresses,
    /// Our own index, sorted, for a section that comes without one.
    index: OnceCell<Vec<IndexEntry>>,
}

impl<S: UnwindSection<Reader> + From<Reader>> Table<S> {
    fn new(bytes: Bytes, bases: BaseAddresses, set_vendor: fn(&mut S, Vendor)) -> Table<S> {
        let mut section = S::from(reader(bytes.clone()));
        set_vendor(&mut section, arch::DWARF_VENDOR);
        Table {
            section,
            bytes,
            bases,
            index: OnceCell::new(),
        }
    }

    /// Finds the function at `address` by our own index.
    fn find_fde(&self, elf: &Elf, address: Svma) -> Option<Fde> {
        let index = self.index.get_or_init(|| self.build_index(elf));
        let following = index.partition_point(|entry| entry.start <= address.0);
        self.fde_at(index[..following].last()?.offset, address)
    }

    fn build_index(&self, elf: &Elf) -> Vec<IndexEntry> {
        let mut index = Vec::new();
        let mut entries = self.section.entries(&self.bases);
        while let Ok(Some(entry)) = entries.next() {
            // The linker leaves the entries of discarded functions at address 0.
            if let CieOrFde::Fde(partial) = entry
                && let Ok(fde) = partial.parse(S::cie_from_offset)
                && fde.initial_address() != 0
                && fde.len() != 0
                && elf.is_code(Svma(fde.initial_address()))
            {
                index.push(IndexEntry {
                    start: fde.initial_address(),
                    offset: fde.offset(),
                });
            }
        }

        index.sort_unstable();
        index
    }

    /// The entry at `offset` in the section, if it covers `address`.
    fn fde_at(&self, offset: usize, address: Svma) -> Option<Fde> {
        let parsed = self
            .section
            .fde_from_offset(&self.bases, offset.into(), S::cie_from_offset);
        parsed.ok().filter(|fde| fde.contains(address.0))
    }

    fn row(&self, fde: &Fde, address: Svma) -> Option<Row> {
        let mut context = UnwindContext::new();
        let row = fde
            .unwind_info_for_address(&self.section, &self.bases, &mut context, address.0)
            .ok()?;

        let rules = row.registers();
        let needed = rules.filter(|(register, _)| {
            usize::from(register.0) < REGISTER_COUNT || CALLEE_SAVED_VECTORS.contains(register)
        });
        let mut rules = needed.cloned().collect();
        arch::add_rule_for_pc(&mut rules, fde.cie().return_address_register());

        Some(Row {
            cfa: row.cfa().clone(),
            rules,
            function: fde.initial_address()..fde.end_address(),
            is_signal: fde.is_signal_trampoline(),
            encoding: fde.cie().encoding(),
            is_primary: false,
            section: self.bytes.clone(),
        })
    }
}

/// The call frame information of one module. It is parsed as far as addresses lead to it.
pub struct Cfi {
    module: Arc<Module>,
    pub eh_frame: SectionData,
    /// Empty unless it has a search table.
    pub eh_frame_hdr: SectionData,
    /// The same, parsed.
    header: Option<ParsedEhFrameHdr<Reader>>,
    eh_table: Table<EhFrame<Reader>>,
    debug_table: OnceCell<Option<Table<DebugFrame<Reader>>>>,
}

impl Cfi {
    pub fn new(module: &Arc<Module>) -> Cfi {
        let elf = &module.elf;
        let mut eh_frame_hdr = eh_frame_hdr(elf).unwrap_or_default();
        let bases = BaseAddresses::default().set_eh_frame_hdr(eh_frame_hdr.address);
        let unparsed = EhFrameHdr::from(reader(eh_frame_hdr.bytes.clone()));
        let header = unparsed.parse(&bases, WORD_SIZE as u8).ok();

        // The header comes first, since it is there without section headers too.
        let by_header = header
            .as_ref()
            .and_then(|header| eh_frame_by_header(elf, header));
        let header = header.filter(|header| by_header.is_some() && header.table().is_some());
        if header.is_none() {
            log::debug!("{} has no usable .eh_frame_hdr", module.name);
            eh_frame_hdr = SectionData::default();
        }
        let eh_frame = by_header
            .or_else(|| eh_frame_by_name(elf))
            .unwrap_or_default();

        Cfi {
            module: Arc::clone(module),
            eh_table: Table::new(
                eh_frame.bytes.clone(),
                bases.set_eh_frame(eh_frame.address),
                EhFrame::set_vendor,
            ),
            eh_frame,
            eh_frame_hdr,
            header,
            debug_table: OnceCell::new(),
        }
    }

    /// The rules at `address`. `.debug_frame` is read only for code that `.eh_frame` leaves out.
    pub fn row(&self, address: Svma) -> Option<Row> {
        if let Some(fde) = self.eh_fde(address) {
            let mut row = self.eh_table.row(&fde, address)?;
            row.is_primary = self.header.is_some();
            if cfg!(target_arch = "aarch64") {
                row.enclose_return_address();
            }
            return Some(row);
        }

        let table = self.debug_table.get_or_init(|| self.load_debug_frame());
        let table = table.as_ref()?;
        let fde = table.find_fde(&self.module.elf, address)?;
        table.row(&fde, address)
    }

    /// The bounds of the function at `address`. They outlast stripping.
    pub fn function(&self, address: Svma) -> Option<Range<u64>> {
        let fde = self.eh_fde(address)?;
        Some(fde.initial_address()..fde.end_address())
    }

    /// Those of the function at `address`.
    pub fn landing_pads(&self, address: Svma) -> LandingPads {
        let parse = || {
            let fde = self.eh_fde(address)?;
            let table = self.module.elf.bytes_at(Svma(fde.lsda()?.direct().ok()?));
            LandingPads::parse(table, fde.initial_address())
                .inspect_err(|error| log::trace!("a table of landing pads is corrupt: {error}"))
                .ok()
        };
        parse().unwrap_or_default()
    }

    fn eh_fde(&self, address: Svma) -> Option<Fde> {
        let Some(index) = self.header.as_ref().and_then(ParsedEhFrameHdr::table) else {
            return self.eh_table.find_fde(&self.module.elf, address);
        };

        let pointer = index.lookup(address.0, &self.eh_table.bases).ok()?;
        let offset = pointer.direct().ok()?.checked_sub(self.eh_frame.address)?;
        self.eh_table.fde_at(offset as usize, address)
    }

    fn load_debug_frame(&self) -> Option<Table<DebugFrame<Reader>>> {
        let own = self.module.elf.section(".debug_frame");
        let section = own.or_else(|| self.module.debug_file()?.elf.section(".debug_frame"))?;

        match section.data() {
            Ok(bytes) => Some(Table::new(
                bytes,
                BaseAddresses::default(),
                DebugFrame::set_vendor,
            )),
            Err(warning) => {
                self.module.warn(warning);
                None
            }
        }
    }
}

fn eh_frame_hdr(elf: &Elf) -> Option<SectionData> {
    let segment = elf.segment(object::elf::PT_GNU_EH_FRAME)?;
    Some(SectionData {
        bytes: elf.share(elf.segment_bytes(segment)),
        address: segment.address,
    })
}

/// The header does not say where the section ends, so this reaches to the end of its segment.
fn eh_frame_by_header(elf: &Elf, header: &ParsedEhFrameHdr<Reader>) -> Option<SectionData> {
    let address = header.eh_frame_ptr().direct().ok()?;
    let bytes = elf.share(elf.bytes_at(Svma(address)));
    (!bytes.is_empty()).then_some(SectionData { bytes, address })
}

fn eh_frame_by_name(elf: &Elf) -> Option<SectionData> {
    let section = elf.section(".eh_frame")?;
    Some(SectionData {
        bytes: section.bytes.clone(),
        address: section.address,
    })
}
