//! One unit's table from addresses to source lines, and the paths of its files.

use super::ranges::{covering, starting_up_to};
use crate::elf::Reader;
use crate::symbol::call::SourceFile;
use crate::text;
use gimli::{AttributeValue, IncompleteLineProgram, LineProgramHeader, UnitRef};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

/// The file and line of the code from an address up to the next row.
#[derive(Clone, Copy)]
pub struct Row {
    address: u64,
    pub file: u32,
    pub line: u32,
}

#[derive(Default)]
pub struct Lines {
    /// Runs of code, by address, each with its rows.
    sequences: Vec<(Range<u64>, Vec<Row>)>,
    /// The addresses that are marked as the end of a prologue, sorted. gcc marks none.
    prologue_ends: Vec<u64>,
}

impl Lines {
    /// `is_live` tells the addresses of real code from those that the linker gave to code that it
    /// dropped.
    pub fn read(
        program: IncompleteLineProgram<Reader>,
        is_live: impl Fn(u64) -> bool,
    ) -> gimli::Result<Lines> {
        let mut lines = Lines::default();
        let mut rows: Vec<Row> = Vec::new();

        let mut program = program.rows();
        while let Some((_, row)) = program.next_row()? {
            let address = row.address();
            if row.end_sequence() {
                if let Some(first) = rows.first()
                    && is_live(first.address)
                {
                    lines.sequences.push((first.address..address, rows.clone()));
                }
                rows.clear();
                continue;
            }

            if row.prologue_end() {
                lines.prologue_ends.push(address);
            }
            // Of several rows for one address, the last describes the instruction.
            rows.pop_if(|last| last.address == address);
            rows.push(Row {
                address,
                file: row.file_index() as u32,
                line: row.line().map_or(0, |line| line.get() as u32),
            });
        }

        lines.sequences.sort_by_key(|(range, _)| range.start);
        lines.prologue_ends.sort_unstable();
        Ok(lines)
    }

    /// Where the compiler says that a function's prologue ends, or else where its second row
    /// starts.
    pub fn prologue_end(&self, function: Range<u64>) -> Option<u64> {
        let marks = &self.prologue_ends;
        if let Some(&marked) = marks.get(marks.partition_point(|&end| end < function.start))
            && function.contains(&marked)
        {
            return Some(marked);
        }

        let rows = covering(&self.sequences, function.start).next()?;
        let second = rows.get(rows.partition_point(|row| row.address <= function.start))?;
        function.contains(&second.address).then_some(second.address)
    }

    /// `None` also where sequences disagree, as they do for functions that were folded into one.
    pub fn at(&self, address: u64) -> Option<Row> {
        let earlier = starting_up_to(&self.sequences, address);
        let (nearest, _) = earlier.last()?;

        let mut found = earlier
            .iter()
            .rev()
            .take_while(|(range, _)| range.start == nearest.start)
            .filter(|(range, _)| address < range.end)
            .filter_map(|(_, rows)| row_at(rows, address));

        let first = *found.next()?;
        found.all(|other| other.line == first.line).then_some(first)
    }
}

fn row_at(rows: &[Row], address: u64) -> Option<&Row> {
    rows[..rows.partition_point(|row| row.address <= address)].last()
}

/// The file with this index in the unit's line table.
pub fn source_file(unit: UnitRef<Reader>, index: u64) -> Option<SourceFile> {
    let header = unit.line_program.as_ref()?.header();
    let string = |value| unit.attr_string(value).ok();
    file_in(header, index, unit.comp_dir.as_deref(), string)
}

/// The file with this index in a line table. `string` reads the table's strings.
pub fn file_in(
    header: &LineProgramHeader<Reader>,
    index: u64,
    build_directory: Option<&[u8]>,
    string: impl Fn(AttributeValue<Reader>) -> Option<Reader>,
) -> Option<SourceFile> {
    // Before DWARF 5, files count from 1, and 0 means none.
    if index == 0 && header.version() < 5 {
        return None;
    }
    let file = header.file(index)?;
    let string = |value| Some(text::from_bytes(&string(value)?));

    let build_directory = text::from_bytes(build_directory.unwrap_or_default());
    // Directory 0 is the directory of the build itself.
    let directory = match file.directory_index() {
        0 => String::new(),
        _ => file.directory(header).and_then(string).unwrap_or_default(),
    };
    let name = string(file.path_name())?;

    let path = normalised(&Path::new(&build_directory).join(directory).join(name));
    Some(SourceFile {
        relative_from: relative_start(&path, &build_directory).unwrap_or(0),
        path,
    })
}

/// Where the part of `path` starts that lies below `directory`. A build in `/`, in `.` or in an
/// unknown directory has no such part.
fn relative_start(path: &str, directory: &str) -> Option<usize> {
    if directory.len() <= 1 {
        return None;
    }

    let rest = path.strip_prefix(&normalised(directory.as_ref()))?;
    Some(path.len() - rest.strip_prefix('/')?.len())
}

/// The path without `.` and `..`, so that a header has one name however it was included.
fn normalised(path: &Path) -> String {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if normal.file_name().is_some() => {
                normal.pop();
            }
            _ => normal.push(part),
        }
    }
    text::from_path(&normal)
}
