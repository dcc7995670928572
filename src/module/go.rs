//! The tables that Go's runtime keeps for its own tracebacks (`pclntab`), for Go 1.18 and later.
//!
//! They survive stripping, and give names, lines, inlined calls and the size of each frame at each
//! instruction.

use crate::elf::{Elf, Svma, array, string_at};
use bytes::Bytes;
use object::{LittleEndian as LE, U32, U64};
use std::ops::Range;

const MAX_INLINE_DEPTH: usize = 64;
/// Positions in a function's record, in 32-bit words.
const NAME: usize = 1;
const FRAME_SIZES: usize = 4;
const FILES: usize = 5;
const LINES: usize = 6;
const TABLE_COUNT: usize = 7;
const UNIT: usize = 8;
/// Which of a function's further tables and data describe its inlined calls.
const INLINE_INDEXES: usize = 2;
const INLINE_TREE: usize = 3;

/// Positions in `moduledata`, in pointers.
const TEXT: usize = 22;
/// Where `gofunc`, the base of function data, may be. It is at 38 in Go 1.18, at 40 in 1.20 and at
/// 43 in 1.27, whose table has the same header as 1.20's. So each place is tried, until the inlined
/// calls that it leads to make sense.
const GOFUNC: Range<usize> = 38..56;
/// How many functions with inlined calls must agree on `gofunc`, and among how many they are looked
/// for.
const GOFUNC_WITNESSES: usize = 16;
const GOFUNC_SEARCH: usize = 1024;

/// What differs between the formats of Go 1.18 and Go 1.20.
#[derive(Clone, Copy)]
struct Format {
    /// The word of a function's record that holds its flags. Its further tables follow.
    flags: usize,
    /// The size of an entry of the inline tree, and where its name and its call site are, in words.
    inline_size: usize,
    inline_name: usize,
    inline_parent: usize,
}

fn format_of(table: &[u8]) -> Option<Format> {
    match table.first_chunk()? {
        [0xf0, 0xff, 0xff, 0xff, 0, 0, 1, 8] => Some(Format {
            flags: 9,
            inline_size: 5,
            inline_name: 3,
            inline_parent: 4,
        }),
        [0xf1, 0xff, 0xff, 0xff, 0, 0, 1, 8] => Some(Format {
            flags: 10,
            inline_size: 4,
            inline_name: 1,
            inline_parent: 2,
        }),
        _ => None,
    }
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(array::<U32<LE>>(bytes).get(index)?.get(LE))
}

fn pointer(bytes: &[u8], index: usize) -> Option<u64> {
    Some(array::<U64<LE>>(bytes).get(index)?.get(LE))
}

#[derive(Clone)]
pub struct GoTable {
    format: Format,
    text: u64,
    names: Bytes,
    units: Bytes,
    files: Bytes,
    values: Bytes,
    records: Bytes,
    /// The [`IndexEntry`] of each function, and one more that marks the end.
    index: Bytes,
    /// Empty if `moduledata`, or `gofunc` in it, was not found.
    function_data: Bytes,
}

/// The offsets of a function's code and of its record.
type IndexEntry = [U32<LE>; 2];

pub struct GoFunction<'a> {
    table: &'a GoTable,
    record: &'a [u8],
    pub range: Range<u64>,
}

pub struct GoLine<'a> {
    pub function: &'a [u8],
    pub file: Option<&'a [u8]>,
    pub line: Option<u32>,
}

impl GoTable {
    pub fn find(elf: &Elf) -> Option<GoTable> {
        let parse_at = |address: u64| GoTable::parse(elf, address);
        if let Some(section) = elf
            .section(".gopclntab")
            .or_else(|| elf.section(".data.rel.ro.gopclntab"))
        {
            return parse_at(section.address);
        }
        // An external linker folds the table into another section, and an image from memory has no
        // sections.
        let mut notes = elf
            .segments
            .iter()
            .filter(|segment| segment.kind == object::elf::PT_NOTE);
        let is_go = elf.section(".go.buildinfo").is_some()
            || notes.any(|notes| {
                elf.segment_bytes(notes)
                    .windows(8)
                    .take(4096)
                    .any(|note| note == b"\x04\0\0\0Go\0\0")
            });
        elf.segments
            .iter()
            .filter(|segment| is_go && segment.is_load())
            .find_map(|segment| {
                let places = elf
                    .segment_bytes(segment)
                    .chunks_exact(8)
                    .zip(segment.addresses().step_by(8));
                places
                    .filter(|(bytes, _)| format_of(bytes).is_some())
                    .take(16)
                    .find_map(|(_, address)| parse_at(address))
            })
    }

    fn parse(elf: &Elf, address: u64) -> Option<GoTable> {
        let bytes = elf.bytes_at(Svma(address));
        let format = format_of(bytes)?;
        let part = |index| Some(elf.share(bytes.get(pointer(bytes, index)? as usize..)?));
        let (names_at, records) = (address.checked_add(pointer(bytes, 4)?)?, part(8)?);
        // `moduledata` starts with pointers to this table and to its names.
        let module_data = elf
            .segments
            .iter()
            .filter(|segment| segment.is_load() && segment.writable)
            .find_map(|segment| {
                let data = elf.segment_bytes(segment);
                let mut pairs = array::<U64<LE>>(data).windows(2);
                data.get(
                    8 * pairs.position(|pair| {
                        pair[0].get(LE) == address && pair[1].get(LE) == names_at
                    })?..,
                )
            });
        let in_module_data = |index| pointer(module_data?, index);
        let text = [pointer(bytes, 3), in_module_data(TEXT)]
            .into_iter()
            .flatten()
            .find(|&text| text != 0 && elf.is_code(Svma(text)))?;
        let mut table = GoTable {
            format,
            text,
            names: part(4)?,
            units: part(5)?,
            files: part(6)?,
            values: part(7)?,
            index: elf.share(object::bytes_of_slice(
                array::<IndexEntry>(&records).get(..=pointer(bytes, 1)? as usize)?,
            )),
            records,
            function_data: Bytes::new(),
        };

        let mut candidates = GOFUNC
            .filter_map(in_module_data)
            .map(|base| elf.share(elf.bytes_at(Svma(base))));
        let found = candidates.find(|data| {
            GoTable {
                function_data: data.clone(),
                ..table.clone()
            }
            .has_sound_inline_trees()
        });
        table.function_data = found.unwrap_or_default();
        Some(table)
    }

    fn index(&self) -> &[IndexEntry] {
        array(&self.index)
    }

    fn has_sound_inline_trees(&self) -> bool {
        let starts = self
            .index()
            .iter()
            .take(GOFUNC_SEARCH)
            .map(|[start, _]| start.get(LE));
        let functions =
            starts.filter_map(|start| self.function(Svma(self.text.checked_add(start.into())?)));
        let mut witnesses = functions
            .filter(|function| function.inline_tree().is_some())
            .take(GOFUNC_WITNESSES);

        witnesses.all(|function| function.inlined_call(0).is_some())
    }

    pub fn function(&self, address: Svma) -> Option<GoFunction<'_>> {
        let offset = u32::try_from(address.0.checked_sub(self.text)?).ok()?;
        let next = self
            .index()
            .partition_point(|[start, _]| start.get(LE) <= offset);
        let ([start, record], [end, _]) = (
            self.index().get(next.checked_sub(1)?)?,
            self.index().get(next)?,
        );
        let in_text = |offset: &U32<LE>| self.text.checked_add(offset.get(LE).into());
        let record = self.records.get(record.get(LE) as usize..)?;
        let function = GoFunction {
            table: self,
            record,
            range: in_text(start)?..in_text(end)?,
        };
        // C code that was linked in between has an entry without tables, and padding has no values.
        function.frame_size(address).map(|_| function)
    }
}

impl<'a> GoFunction<'a> {
    pub fn name(&self) -> &'a [u8] {
        word(self.record, NAME).map_or(&[], |offset| string_at(&self.table.names, offset.into()))
    }

    /// Whether the function moves to another stack, which its frame sizes know nothing of.
    pub fn switches_stack(&self) -> bool {
        word(self.record, self.table.format.flags).is_some_and(|flags| flags >> 8 & 2 != 0)
    }

    /// The bytes between the stack pointer and the return address.
    pub fn frame_size(&self, address: Svma) -> Option<u64> {
        self.value(FRAME_SIZES, address.0).map(u64::from)
    }

    /// The source position at `address`, innermost inlined call first.
    pub fn lines(&self, address: Svma) -> Vec<GoLine<'a>> {
        let mut lines = Vec::new();
        let mut address = address.0;
        while let Some(index) = self.inline_index(address) {
            let call = self
                .inlined_call(index)
                .filter(|_| lines.len() < MAX_INLINE_DEPTH);
            // The line belongs to an inlined function that we cannot name, so it would mislead.
            let Some((name, parent)) = call else {
                return vec![GoLine {
                    function: self.name(),
                    file: None,
                    line: None,
                }];
            };
            lines.push(self.line(name, address));
            address = parent;
        }
        lines.push(self.line(self.name(), address));
        lines
    }

    fn line(&self, function: &'a [u8], address: u64) -> GoLine<'a> {
        let file = || {
            let index = word(self.record, UNIT)?.checked_add(self.value(FILES, address)?)?;
            Some(string_at(
                &self.table.files,
                word(&self.table.units, index as usize)?.into(),
            ))
        };
        GoLine {
            function,
            file: file().filter(|file| !file.is_empty()),
            line: self.value(LINES, address),
        }
    }

    fn inline_index(&self, address: u64) -> Option<u32> {
        let has_table = word(self.record, TABLE_COUNT)? as usize > INLINE_INDEXES;
        has_table.then(|| self.value(self.table.format.flags + 1 + INLINE_INDEXES, address))?
    }

    /// The offset of the function's inlined calls in the function data.
    fn inline_tree(&self) -> Option<u32> {
        let flags = self.table.format.flags;
        let data_count = word(self.record, flags)? >> 24;
        let offset = word(
            self.record,
            flags + 1 + word(self.record, TABLE_COUNT)? as usize + INLINE_TREE,
        )?;
        (data_count as usize > INLINE_TREE && offset != u32::MAX).then_some(offset)
    }

    /// The name of an inlined function, and an address that has the position of its call.
    fn inlined_call(&self, index: u32) -> Option<(&'a [u8], u64)> {
        let GoTable {
            format,
            names,
            function_data,
            ..
        } = self.table;
        let tree = self.inline_tree()?;
        let entry = function_data.get(tree as usize + 4 * format.inline_size * index as usize..)?;
        let name = word(entry, format.inline_name)? as usize;
        let parent = self
            .range
            .start
            .checked_add(word(entry, format.inline_parent)?.into())?;
        let starts_a_name = names.get(name.checked_sub(1)?) == Some(&0);
        (starts_a_name && self.range.contains(&parent))
            .then(|| (string_at(names, name as u64), parent))
    }

    /// Looks up an address in one of the function's tables: pairs of a change in value and a run of
    /// code.
    fn value(&self, field: usize, address: u64) -> Option<u32> {
        let offset = word(self.record, field).filter(|&offset| offset != 0)?;
        let mut bytes = gimli::EndianSlice::new(
            self.table.values.get(offset as usize..)?,
            gimli::LittleEndian,
        );
        let mut number = || u32::try_from(gimli::leb128::read::unsigned(&mut bytes).ok()?).ok();
        let (mut value, mut end) = (-1_i32, self.range.start);
        while end <= address {
            let change = number().filter(|&change| change != 0 || end == self.range.start)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            end = end.checked_add(number()?.into())?;
        }
        u32::try_from(value).ok()
    }
}
