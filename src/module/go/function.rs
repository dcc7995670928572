//! What the record of one Go function says: its name, its frame, its lines and its inlined calls.

use super::{GoFunction, GoLine, GoTable, InlinedCall, record, word};
use super::{INLINE_INDEXES, INLINE_TREE, MAX_INLINE_DEPTH, NO_DATA, WRITES_SP};
use crate::arch::INSTRUCTION_ALIGNMENT;
use crate::elf::{Svma, string_at};

impl<'a> GoFunction<'a> {
    pub fn name(&self) -> &'a [u8] {
        match word(self.record, record::NAME) {
            Some(offset) => string_at(&self.table.names, offset.into()),
            None => &[],
        }
    }

    /// Whether the function moves to another stack, which its frame sizes know nothing of.
    pub fn switches_stack(&self) -> bool {
        self.flag_bytes()
            .is_some_and(|[_, flags, _, _]| flags & WRITES_SP != 0)
    }

    /// The record's `funcID`, `flag`, padding and `nfuncdata`.
    fn flag_bytes(&self) -> Option<[u8; 4]> {
        word(self.record, self.table.format.flags).map(u32::to_le_bytes)
    }

    /// The bytes between the stack pointer and the return address.
    pub fn frame_size(&self, address: Svma) -> Option<u64> {
        self.value(record::FRAME_SIZES, address.0).map(u64::from)
    }

    /// The source position at `address`, innermost inlined call first.
    pub fn lines(&self, address: Svma) -> Vec<GoLine<'a>> {
        let mut lines = Vec::new();
        let mut address = address.0;

        while let Some(index) = self.inline_index(address) {
            match self.inlined_call(index) {
                Some(call) if lines.len() < MAX_INLINE_DEPTH => {
                    lines.push(self.line(call.function, address));
                    address = call.call_site;
                }
                // The line belongs to an inlined function that we cannot name, so it would mislead.
                _ => {
                    return vec![GoLine {
                        function: self.name(),
                        file: None,
                        line: None,
                    }];
                }
            }
        }

        lines.push(self.line(self.name(), address));
        lines
    }

    fn line(&self, function: &'a [u8], address: u64) -> GoLine<'a> {
        GoLine {
            function,
            file: self.file(address),
            line: self.value(record::LINES, address),
        }
    }

    fn file(&self, address: u64) -> Option<&'a [u8]> {
        let unit = word(self.record, record::UNIT)?;
        let index = unit.checked_add(self.value(record::FILES, address)?)?;
        let offset = word(&self.table.units, index as usize)?;

        let file = string_at(&self.table.files, offset.into());
        (!file.is_empty()).then_some(file)
    }

    /// The word of the record at which the offsets of its further tables start.
    fn tables_start(&self) -> usize {
        self.table.format.flags + 1
    }

    fn table_count(&self) -> Option<usize> {
        Some(word(self.record, record::TABLE_COUNT)? as usize)
    }

    /// Which entry of the inline tree the instruction belongs to, if it is inlined.
    fn inline_index(&self, address: u64) -> Option<u32> {
        if self.table_count()? <= INLINE_INDEXES {
            return None;
        }
        self.value(self.tables_start() + INLINE_INDEXES, address)
    }

    /// The offset of the function's inlined calls in the function data.
    pub(super) fn inline_tree(&self) -> Option<u32> {
        let [_, _, _, data_count] = self.flag_bytes()?;
        if usize::from(data_count) <= INLINE_TREE {
            return None;
        }

        let data_start = self.tables_start() + self.table_count()?;
        word(self.record, data_start + INLINE_TREE).filter(|&offset| offset != NO_DATA)
    }

    /// `None` also for an entry that makes no sense, as under a wrong `gofunc`.
    pub(super) fn inlined_call(&self, index: u32) -> Option<InlinedCall<'a>> {
        let GoTable {
            format,
            names,
            function_data,
            ..
        } = self.table;
        let entry_size = size_of::<u32>() * format.inline_size;
        let entry =
            function_data.get(self.inline_tree()? as usize + entry_size * index as usize..)?;

        let name = word(entry, format.inline_name)? as usize;
        let call_offset = word(entry, format.inline_parent)?;
        let call_site = self.range.start.checked_add(call_offset.into())?;

        // The first name can be that of an inlined function too. But mere zeros are no entry.
        let starts_a_name = match name {
            0 => call_offset != 0,
            _ => names.get(name - 1) == Some(&0),
        };
        if !starts_a_name || !self.range.contains(&call_site) {
            return None;
        }
        Some(InlinedCall {
            function: string_at(names, name as u64),
            call_site,
        })
    }

    /// The names of the functions that are inlined in this one.
    pub fn inlined_names(&self) -> impl Iterator<Item = &'a [u8]> {
        let has_table = self
            .table_count()
            .is_some_and(|count| count > INLINE_INDEXES);
        let indexes = self.values(self.tables_start() + INLINE_INDEXES);
        let last = indexes
            .take_while(|_| has_table)
            .map(|(_, index)| index)
            .max();
        // An outer call comes before those that it contains, and may have no instruction of its own.
        (0..=last.unwrap_or(-1)).map_while(|index| Some(self.inlined_call(index as u32)?.function))
    }

    /// Looks up an address in the table that a field of the record leads to. A value below 0 is `None`.
    fn value(&self, field: usize, address: u64) -> Option<u32> {
        let mut values = self.values(field).filter(|_| address >= self.range.start);
        let (_, value) = values.find(|&(end, _)| end > address)?;
        u32::try_from(value).ok()
    }

    /// Each value of such a table, after the address at which it ends. A table has pairs of a change in
    /// value and a length of code, and a change of 0 ends it.
    fn values(&self, field: usize) -> impl Iterator<Item = (u64, i32)> {
        let offset = word(self.record, field).filter(|&offset| offset != 0);
        let table = offset.and_then(|it| self.table.values.get(it as usize..));
        let mut table = gimli::EndianSlice::new(table.unwrap_or_default(), gimli::LittleEndian);
        let mut next_number =
            move || u32::try_from(gimli::leb128::read::unsigned(&mut table).ok()?).ok();

        let start = self.range.start;
        let (mut end, mut value) = (start, -1_i32);
        std::iter::from_fn(move || {
            let change = next_number().filter(|&change| change != 0 || end == start)?;
            value = value.wrapping_add(decode_zigzag(change));
            let length = u64::from(next_number()?) * u64::from(INSTRUCTION_ALIGNMENT);
            end = end.checked_add(length)?;
            Some((end, value))
        })
    }
}

/// The lowest bit of such a number is its sign.
fn decode_zigzag(number: u32) -> i32 {
    (number >> 1) as i32 ^ -((number & 1) as i32)
}
