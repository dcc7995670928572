//! The tables that Go's runtime keeps for its own tracebacks (`pclntab`), for Go 1.18 and later.
//!
//! They survive stripping, and give names, lines, inlined calls and the size of each frame at each
//! instruction. The layouts are those of Go's `runtime/symtab.go`.

mod function;

use crate::arch::{INSTRUCTION_ALIGNMENT, WORD_SIZE};
use crate::elf::{Elf, Segment, Svma, array, string_at};
use bytes::Bytes;
use object::{LittleEndian as LE, U32, U64};
use std::ops::Range;

const POINTER_SIZE: usize = WORD_SIZE as usize;
const MAX_INLINE_DEPTH: usize = 64;

/// Positions in the table's `pcHeader`, in pointers. From `NAMES` on, each holds the offset of a
/// part of the table.
mod header {
    pub const FUNCTION_COUNT: usize = 1;
    pub const TEXT: usize = 3;
    pub const NAMES: usize = 4;
    pub const UNITS: usize = 5;
    pub const FILES: usize = 6;
    pub const VALUES: usize = 7;
    pub const RECORDS: usize = 8;
}

/// Positions in a function's record, `_func`, in 32-bit words.
mod record {
    pub const NAME: usize = 1;
    pub const FRAME_SIZES: usize = 4;
    pub const FILES: usize = 5;
    pub const LINES: usize = 6;
    pub const TABLE_COUNT: usize = 7;
    pub const UNIT: usize = 8;
}

/// Positions in `moduledata`, in pointers.
mod module_data {
    pub const TEXT: usize = 22;
    /// Where `gofunc`, the base of function data, may be. It is at 38 in Go 1.18, at 40 in 1.20 and
    /// at 43 in 1.27, whose table has the same header as 1.20's. So each place is tried, until the
    /// inlined calls that it leads to make sense.
    pub const GOFUNC: std::ops::Range<usize> = 38..56;
}

/// Which of a function's further tables (`pcdata`) and data (`funcdata`) describe its inlined
/// calls.
const INLINE_INDEXES: usize = 2;
const INLINE_TREE: usize = 3;
/// The offset of data that a function does not have.
const NO_DATA: u32 = u32::MAX;
/// `FuncFlagSPWrite`: the function sets the stack pointer to an arbitrary value.
const WRITES_SP: u8 = 2;

/// How many functions with inlined calls must agree on `gofunc`, and among how many they are looked
/// for.
const GOFUNC_CHECKS: usize = 16;
const GOFUNC_SEARCH: usize = 1024;

/// The type and the name of the note that has Go's build id, and how far it is looked for.
const GO_NOTE: &[u8] = b"\x04\0\0\0Go\0\0";
const MAX_NOTE_OFFSET: usize = 4096;
/// How many places in a segment that look like the table's header are tried.
const MAX_HEADER_CANDIDATES: usize = 16;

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

impl Format {
    const GO_1_18: Format = Format {
        flags: 9,
        inline_size: 5,
        inline_name: 3,
        inline_parent: 4,
    };
    const GO_1_20: Format = Format {
        flags: 10,
        inline_size: 4,
        inline_name: 1,
        inline_parent: 2,
    };

    /// `None` unless `table` starts with a header for this processor.
    fn of(table: &[u8]) -> Option<Format> {
        const POINTER: u8 = POINTER_SIZE as u8;

        match table.first_chunk()? {
            [0xf0, 0xff, 0xff, 0xff, 0, 0, INSTRUCTION_ALIGNMENT, POINTER] => Some(Format::GO_1_18),
            [0xf1, 0xff, 0xff, 0xff, 0, 0, INSTRUCTION_ALIGNMENT, POINTER] => Some(Format::GO_1_20),
            _ => None,
        }
    }
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(array::<U32<LE>>(bytes).get(index)?.get(LE))
}

fn pointer(bytes: &[u8], index: usize) -> Option<u64> {
    Some(array::<U64<LE>>(bytes).get(index)?.get(LE))
}

/// The `pclntab` of one module.
pub struct GoTable {
    format: Format,
    /// The address from which the offsets of code count.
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

/// A position in the source.
pub struct GoLine<'a> {
    pub function: &'a [u8],
    pub file: Option<&'a [u8]>,
    pub line: Option<u32>,
}

struct InlinedCall<'a> {
    function: &'a [u8],
    /// An address that has the source position of the call.
    call_site: u64,
}

impl GoTable {
    pub fn find(elf: &Elf) -> Option<GoTable> {
        let names = [".gopclntab", ".data.rel.ro.gopclntab"];
        let found = match names.iter().find_map(|name| elf.section(name)) {
            Some(section) => GoTable::parse(elf, section.address),
            // An external linker folds the table into another section, and an image from memory has
            // no sections.
            None if is_go(elf) => {
                let mut loaded = elf.segments.iter().filter(|segment| segment.is_load());
                loaded.find_map(|segment| GoTable::search(elf, segment))
            }
            None => return None,
        };

        if found.is_none() {
            log::debug!("a module has Go code, but no table in the format of Go 1.18 or later");
        }
        found
    }

    fn search(elf: &Elf, segment: &Segment) -> Option<GoTable> {
        let words = elf.segment_bytes(segment).chunks_exact(POINTER_SIZE);
        let addresses = segment.addresses().step_by(POINTER_SIZE);
        words
            .zip(addresses)
            .filter(|(word, _)| Format::of(word).is_some())
            .take(MAX_HEADER_CANDIDATES)
            .find_map(|(_, address)| GoTable::parse(elf, address))
    }

    fn parse(elf: &Elf, address: u64) -> Option<GoTable> {
        let bytes = elf.bytes_at(Svma(address));
        let format = Format::of(bytes)?;
        let part = |index| Some(elf.share(bytes.get(pointer(bytes, index)? as usize..)?));

        let records = part(header::RECORDS)?;
        let function_count = pointer(bytes, header::FUNCTION_COUNT)? as usize;
        let index = array::<IndexEntry>(&records).get(..=function_count)?;

        let names_at = address.checked_add(pointer(bytes, header::NAMES)?)?;
        let module_data = find_module_data(elf, address, names_at).unwrap_or_default();

        // The header's address of the code may be 0, and `moduledata` has it too.
        let texts = [
            pointer(bytes, header::TEXT),
            pointer(module_data, module_data::TEXT),
        ];
        let is_code = |&text: &u64| text != 0 && elf.is_code(Svma(text));
        let text = texts.into_iter().flatten().find(is_code)?;

        let mut table = GoTable {
            format,
            text,
            names: part(header::NAMES)?,
            units: part(header::UNITS)?,
            files: part(header::FILES)?,
            values: part(header::VALUES)?,
            index: elf.share(object::bytes_of_slice(index)),
            records,
            function_data: Bytes::new(),
        };
        table.find_function_data(elf, module_data);
        Some(table)
    }

    fn find_function_data(&mut self, elf: &Elf, module_data: &[u8]) {
        for gofunc in module_data::GOFUNC.filter_map(|index| pointer(module_data, index)) {
            self.function_data = elf.share(elf.bytes_at(Svma(gofunc)));
            if self.has_sound_inline_trees() {
                return;
            }
        }

        log::debug!("cannot find the function data of a Go module, so inlined calls have no names");
        self.function_data = Bytes::new();
    }

    fn index(&self) -> &[IndexEntry] {
        array(&self.index)
    }

    fn address_of(&self, offset: &U32<LE>) -> Option<u64> {
        self.text.checked_add(offset.get(LE).into())
    }

    fn has_sound_inline_trees(&self) -> bool {
        self.index()
            .iter()
            .take(GOFUNC_SEARCH)
            .filter_map(|[start, _]| self.function(Svma(self.address_of(start)?)))
            .filter(|function| function.inline_tree().is_some())
            .take(GOFUNC_CHECKS)
            .all(|function| function.inlined_call(0).is_some())
    }

    pub fn functions(&self) -> impl Iterator<Item = GoFunction<'_>> {
        let starts = self.index().iter();
        starts.filter_map(|[start, _]| self.function(Svma(self.address_of(start)?)))
    }

    /// It goes through all the functions.
    pub fn function_named(&self, name: &str) -> Option<GoFunction<'_>> {
        let has_name = |[_, record]: &&IndexEntry| {
            let record = self.records.get(record.get(LE) as usize..);
            let offset = record.and_then(|record| word(record, record::NAME));
            offset.is_some_and(|it| string_at(&self.names, it.into()) == name.as_bytes())
        };
        let [start, _] = self.index().iter().find(has_name)?;
        self.function(Svma(self.address_of(start)?))
    }

    pub fn function(&self, address: Svma) -> Option<GoFunction<'_>> {
        let offset = u32::try_from(address.0.checked_sub(self.text)?).ok()?;
        let index = self.index();
        let next = index.partition_point(|[start, _]| start.get(LE) <= offset);
        let [start, record] = index.get(next.checked_sub(1)?)?;
        let [end, _] = index.get(next)?;

        let function = GoFunction {
            table: self,
            record: self.records.get(record.get(LE) as usize..)?,
            range: self.address_of(start)?..self.address_of(end)?,
        };
        // C code that was linked in between has an entry without tables, and padding has no values.
        function.frame_size(address).is_some().then_some(function)
    }
}

/// Whether a file has Go code, of whichever version.
pub fn is_go(elf: &Elf) -> bool {
    let has_go_note = |segment: &Segment| {
        let windows = elf.segment_bytes(segment).windows(GO_NOTE.len());
        segment.kind == object::elf::PT_NOTE
            && windows.take(MAX_NOTE_OFFSET).any(|bytes| bytes == GO_NOTE)
    };
    elf.section(".go.buildinfo").is_some() || elf.segments.iter().any(has_go_note)
}

/// The bytes from `moduledata` on. It starts with pointers to the table and to the table's names.
fn find_module_data(elf: &Elf, table_at: u64, names_at: u64) -> Option<&[u8]> {
    let segments = elf.segments.iter();
    let mut writable = segments.filter(|segment| segment.is_load() && segment.writable);

    writable.find_map(|segment| {
        let data = elf.segment_bytes(segment);
        let mut pairs = array::<U64<LE>>(data).windows(2);
        let index =
            pairs.position(|pair| pair[0].get(LE) == table_at && pair[1].get(LE) == names_at)?;
        data.get(POINTER_SIZE * index..)
    })
}
