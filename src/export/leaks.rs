//! The leaks in the text report and in the JSON. Those that are in doubt are kept apart.

use super::Report;
use crate::profile::Id;
use crate::profile::heap::{Doubt, Leak};
use crate::text::{size, thousands};
use rustc_hash::FxHashSet;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Result, Write};

/// How many sites the text shows: of leaks, and of possible ones.
const SITES: usize = 10;
const DOUBTFUL_SITES: usize = 3;

struct Row {
    stack: Id,
    /// They hang from another such block.
    is_indirect: bool,
    doubt: Option<Doubt>,
    bytes: u64,
    objects: u64,
}

pub fn blocks(bytes: u64, objects: u64) -> String {
    format!(
        "{} in {} block{}",
        size(bytes as f64),
        thousands(objects),
        if objects == 1 { "" } else { "s" }
    )
}

/// The direct ones come first, and of each kind the largest.
fn rows(report: &Report, leaks: &[Leak], are_doubtful: bool) -> Vec<Row> {
    let cells = report.cells.iter().map(|&cell| &report.profile.cells[cell]);
    let chosen: FxHashSet<_> = cells.map(|cell| (cell.thread, cell.stack)).collect();

    let mut sums = BTreeMap::new();
    for leak in leaks
        .iter()
        .filter(|leak| leak.doubt.is_some() == are_doubtful && chosen.contains(&leak.place))
    {
        let empty = Row {
            stack: leak.place.1,
            is_indirect: leak.head.is_some(),
            doubt: leak.doubt,
            bytes: 0,
            objects: 0,
        };
        let row = sums
            .entry((empty.stack, empty.is_indirect, empty.doubt))
            .or_insert(empty);
        row.bytes = row.bytes.saturating_add(leak.bytes);
        row.objects = row.objects.saturating_add(leak.objects);
    }

    let mut rows: Vec<Row> = sums.into_values().collect();
    rows.sort_by_key(|row| (row.is_indirect, Reverse(row.bytes)));
    rows
}

fn total(rows: &[Row]) -> String {
    let sum = |field: fn(&Row) -> u64| rows.iter().map(field).fold(0, u64::saturating_add);
    blocks(sum(|row| row.bytes), sum(|row| row.objects))
}

pub fn write(
    report: &Report,
    leaks: &[Leak],
    suppressed_bytes: u64,
    write_stack: impl Fn(&mut dyn Write, Id) -> Result<()>,
    out: &mut dyn Write,
) -> Result<()> {
    let write_rows = |out: &mut dyn Write, rows: &[Row], most: usize| {
        for row in rows.iter().take(most) {
            let remark = match row.doubt {
                Some(_) if row.is_indirect => ", held only by other such blocks".into(),
                Some(doubt) => format!(": {}", doubt.explanation()),
                None if row.is_indirect => ", held only by other leaked blocks".into(),
                None => String::new(),
            };
            writeln!(out, "  {}{remark}", blocks(row.bytes, row.objects))?;
            write_stack(out, row.stack)?;
        }
        super::more(out, rows.len(), most, "site")
    };

    let leaked = rows(report, leaks, false);
    let suppressed =
        (suppressed_bytes > 0).then(|| format!("; {} suppressed", size(suppressed_bytes as f64)));
    writeln!(
        out,
        "\nLeaks: {} that nothing reachable points to{}",
        total(&leaked),
        suppressed.unwrap_or_default()
    )?;
    write_rows(out, &leaked, SITES)?;

    let doubtful = rows(report, leaks, true);
    if !doubtful.is_empty() {
        writeln!(
            out,
            "\nPossibly leaked: {} that the program may still reach",
            total(&doubtful)
        )?;
        write_rows(out, &doubtful, DOUBTFUL_SITES)?;
    }
    Ok(())
}

/// `frames` gives a stack's frames.
pub fn json(
    report: &Report,
    leaks: &[Leak],
    are_doubtful: bool,
    frames: impl Fn(Id) -> Value,
) -> Value {
    let entry = |Row {
                     stack,
                     is_indirect,
                     doubt,
                     bytes,
                     objects,
                 }| {
        let mut entry = json!({"bytes": bytes, "objects": objects, "indirect": is_indirect, "frames": frames(stack)});
        if let Some(doubt) = doubt {
            entry["reason"] = json!(doubt);
        }
        entry
    };
    rows(report, leaks, are_doubtful)
        .into_iter()
        .map(entry)
        .collect()
}
