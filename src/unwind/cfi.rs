//! A module's call frame information: `.eh_frame`, with or without its index, and `.debug_frame`.

use crate::arch::REGISTER_COUNT;
use crate::elf::{Elf, Reader, Svma, reader};
use crate::module::Module;
use bytes::Bytes;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, Encoding, Expression,
    FrameDescriptionEntry, ParsedEhFrameHdr, Register, RegisterRule, UnwindContext,
    UnwindExpression, UnwindSection,
};
use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

type Entry = FrameDescriptionEntry<Reader>;

/// The rules that lead from one instruction's registers to the caller's.
#[derive(Debug)]
pub struct Row {
    pub cfa: CfaRule<usize>,
    pub rules: Vec<(Register, RegisterRule<usize>)>,
    pub function: Range<u64>,
    pub is_signal: bool,
    pub encoding: Encoding,
    /// Whether the row is from the section that the fast unwinder was given.
    pub is_primary: bool,
    section: Bytes,
}

impl Row {
    pub fn rule(&self, register: Register) -> Option<&RegisterRule<usize>> {
        self.rules
            .iter()
            .find(|(number, _)| *number == register)
            .map(|(_, rule)| rule)
    }

    pub fn expression(&self, expression: UnwindExpression<usize>) -> Option<Expression<Reader>> {
        let bytes = self
            .section
            .get(expression.offset..)?
            .get(..expression.length)?;
        Some(Expression(reader(self.section.slice_ref(bytes))))
    }
}

/// A section's bytes and its address.
#[derive(Clone, Default)]
pub struct Located {
    pub bytes: Bytes,
    pub address: u64,
}

struct Table<S> {
    section: S,
    bytes: Bytes,
    bases: BaseAddresses,
    /// Start address and offset of each entry, for a section that comes without an index.
    index: OnceCell<Vec<(u64, usize)>>,
}

impl<S: UnwindSection<Reader>> Table<S> {
    fn entry(&self, elf: &Elf, address: Svma) -> Option<Entry> {
        let index = self.index.get_or_init(|| {
            let mut entries = self.section.entries(&self.bases);
            let mut index = Vec::new();
            while let Ok(Some(entry)) = entries.next() {
                // The linker leaves the entries of discarded functions at address 0.
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(entry) = partial.parse(S::cie_from_offset)
                    && entry.initial_address() != 0
                    && entry.len() != 0
                    && elf.is_code(Svma(entry.initial_address()))
                {
                    index.push((entry.initial_address(), entry.offset()));
                }
            }
            index.sort_unstable();
            index
        });
        let (_, offset) = index[index
            .partition_point(|&(start, _)| start <= address.0)
            .checked_sub(1)?];
        let entry = self
            .section
            .fde_from_offset(&self.bases, offset.into(), S::cie_from_offset)
            .ok()?;
        entry.contains(address.0).then_some(entry)
    }

    fn row(&self, entry: &Entry, address: Svma, is_primary: bool) -> Option<Row> {
        let mut context = UnwindContext::new();
        let row = entry
            .unwind_info_for_address(&self.section, &self.bases, &mut context, address.0)
            .ok()?;
        Some(Row {
            cfa: row.cfa().clone(),
            rules: row
                .registers()
                .filter(|(register, _)| usize::from(register.0) < REGISTER_COUNT)
                .cloned()
                .collect(),
            function: entry.initial_address()..entry.end_address(),
            is_signal: entry.is_signal_trampoline(),
            encoding: entry.cie().encoding(),
            is_primary,
            section: self.bytes.clone(),
        })
    }
}

pub struct Cfi {
    module: Arc<Module>,
    pub eh_frame: Located,
    /// Empty unless it has a search table.
    pub eh_frame_hdr: Located,
    header: Option<ParsedEhFrameHdr<Reader>>,
    eh_table: Table<EhFrame<Reader>>,
    debug_table: OnceCell<Option<Table<DebugFrame<Reader>>>>,
}

impl Cfi {
    pub fn new(module: &Arc<Module>) -> Cfi {
        let elf = &module.elf;
        let segment = elf.segment(object::elf::PT_GNU_EH_FRAME);
        let hdr = segment
            .map(|s| Located {
                bytes: elf.share(elf.segment_bytes(s)),
                address: s.address,
            })
            .unwrap_or_default();
        let bases = BaseAddresses::default().set_eh_frame_hdr(hdr.address);
        let header = EhFrameHdr::from(reader(hdr.bytes.clone()))
            .parse(&bases, 8)
            .ok();
        let by_section = || {
            elf.section(".eh_frame").map(|s| Located {
                bytes: s.bytes.clone(),
                address: s.address,
            })
        };
        let by_header = header
            .as_ref()
            .and_then(|header| header.eh_frame_ptr().direct().ok());
        let by_header = by_header.map(|address| Located {
            bytes: elf.share(elf.bytes_at(Svma(address))),
            address,
        });
        let by_header = by_header.filter(|found| !found.bytes.is_empty());
        let header = header.filter(|header| by_header.is_some() && header.table().is_some());
        let eh_frame = by_header.or_else(by_section).unwrap_or_default();
        let (section, bases) = (
            EhFrame::from(reader(eh_frame.bytes.clone())),
            bases.set_eh_frame(eh_frame.address),
        );
        Cfi {
            module: Arc::clone(module),
            eh_frame_hdr: if header.is_some() {
                hdr
            } else {
                Located::default()
            },
            header,
            eh_table: Table {
                section,
                bytes: eh_frame.bytes.clone(),
                bases,
                index: OnceCell::new(),
            },
            eh_frame,
            debug_table: OnceCell::new(),
        }
    }

    fn eh_entry(&self, address: Svma) -> Option<Entry> {
        let Table { section, bases, .. } = &self.eh_table;
        let Some(index) = self.header.as_ref().and_then(ParsedEhFrameHdr::table) else {
            return self.eh_table.entry(&self.module.elf, address);
        };
        let offset = index
            .lookup(address.0, bases)
            .ok()?
            .direct()
            .ok()?
            .checked_sub(self.eh_frame.address)?;
        let entry = section
            .fde_from_offset(bases, (offset as usize).into(), EhFrame::cie_from_offset)
            .ok()?;
        entry.contains(address.0).then_some(entry)
    }

    fn debug_table(&self) -> Option<&Table<DebugFrame<Reader>>> {
        let load = || {
            let own = self.module.elf.section(".debug_frame");
            let section = own.or_else(|| self.module.debug_file()?.elf.section(".debug_frame"))?;
            let bytes = section
                .data()
                .map_err(|warning| self.module.warn(warning))
                .ok()?;
            let section = DebugFrame::from(reader(bytes.clone()));
            Some(Table {
                section,
                bytes,
                bases: BaseAddresses::default(),
                index: OnceCell::new(),
            })
        };
        self.debug_table.get_or_init(load).as_ref()
    }

    pub fn row(&self, address: Svma) -> Option<Row> {
        if let Some(entry) = self.eh_entry(address) {
            return self.eh_table.row(&entry, address, self.header.is_some());
        }
        let table = self.debug_table()?;
        table.row(&table.entry(&self.module.elf, address)?, address, false)
    }

    /// The bounds of the function at `address`. They outlast stripping.
    pub fn function(&self, address: Svma) -> Option<Range<u64>> {
        self.eh_entry(address)
            .map(|entry| entry.initial_address()..entry.end_address())
    }
}
