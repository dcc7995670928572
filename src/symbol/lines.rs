//! One unit's table from addresses to source lines, and the paths of its files.

use super::SourceFile;
use super::ranges::covering;
use crate::elf::Reader;
use crate::text;
use gimli::{IncompleteLineProgram, UnitRef};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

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
    /// Sorted. gcc marks none.
    prologue_ends: Vec<u64>,
}

impl Lines {
    /// `is_live` tells the addresses of real code from those that the linker gave to code that it
    /// dropped.
    pub fn read(
        program: IncompleteLineProgram<Reader>,
        is_live: impl Fn(u64) -> bool,
    ) -> gimli::Result<Lines> {
        let (mut sequences, mut rows, mut prologue_ends) =
            (Vec::new(), Vec::<Row>::new(), Vec::new());
        let mut program = program.rows();
        while let Some((_, row)) = program.next_row()? {
            if row.end_sequence() {
                let start = rows
                    .first()
                    .map(|first| first.address)
                    .filter(|&start| is_live(start));
                sequences.extend(start.map(|start| (start..row.address(), rows.clone())));
                rows.clear();
                continue;
            }
            prologue_ends.extend(row.prologue_end().then(|| row.address()));
            // Of several rows for one address, the last describes the instruction.
            rows.pop_if(|last| last.address == row.address());
            rows.push(Row {
                address: row.address(),
                file: row.file_index() as u32,
                line: row.line().map_or(0, |line| line.get() as u32),
            });
        }
        sequences.sort_by_key(|(range, _)| range.start);
        prologue_ends.sort_unstable();
        Ok(Lines {
            sequences,
            prologue_ends,
        })
    }

    /// Where the compiler says that a function's prologue ends, or else where its second row
    /// starts.
    pub fn prologue_end(&self, function: Range<u64>) -> Option<u64> {
        let marked = self.prologue_ends.get(
            self.prologue_ends
                .partition_point(|&end| end < function.start),
        );
        let second_row = || {
            let rows = covering(&self.sequences, function.start).next()?;
            rows.get(rows.partition_point(|row| row.address <= function.start))
                .map(|row| &row.address)
        };
        let is_inside = |address: &&u64| function.contains(address);
        marked
            .filter(is_inside)
            .or_else(second_row)
            .filter(is_inside)
            .copied()
    }

    /// `None` also where sequences disagree, as they do for functions that were folded into one.
    pub fn at(&self, address: u64) -> Option<Row> {
        let before = &self.sequences[..self
            .sequences
            .partition_point(|(range, _)| range.start <= address)];
        let start = before.last()?.0.start;
        let covering = before
            .iter()
            .rev()
            .take_while(|(range, _)| range.start == start)
            .filter(|(range, _)| address < range.end);
        let mut found = covering.filter_map(|(_, rows)| {
            rows.get(
                rows.partition_point(|row| row.address <= address)
                    .checked_sub(1)?,
            )
        });
        let first = *found.next()?;
        found.all(|other| other.line == first.line).then_some(first)
    }
}

/// The file with this index in the unit's line table.
pub fn source_file(unit: UnitRef<Reader>, index: u64) -> Option<SourceFile> {
    let header = unit.line_program.as_ref()?.header();
    let file = header
        .file(index)
        .filter(|_| index > 0 || header.version() >= 5)?;
    let string = |value| Some(text::from_bytes(&unit.attr_string(value).ok()?));
    let built_in = unit
        .comp_dir
        .as_deref()
        .map(text::from_bytes)
        .unwrap_or_default();
    // Directory 0 is the directory of the build itself.
    let directory = file
        .directory(header)
        .filter(|_| file.directory_index() != 0)
        .and_then(string)
        .unwrap_or_default();
    let path = normalised(
        &Path::new(&built_in)
            .join(directory)
            .join(string(file.path_name())?),
    );
    let below = path
        .strip_prefix(&normalised(built_in.as_ref()))
        .and_then(|rest| rest.strip_prefix('/'))
        .filter(|_| built_in.len() > 1);
    Some(SourceFile {
        relative_from: below.map_or(0, |below| path.len() - below.len()),
        path,
    })
}

/// Without `.` and `..`, so that a header has one name however it was included.
fn normalised(path: &Path) -> String {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if normal.file_name().is_some() => drop(normal.pop()),
            _ => normal.push(part),
        }
    }
    text::from_path(&normal)
}
