//! speedscope's format: weighted stacks, for all threads together or under `--by-thread` for each.

use super::Selection;
use crate::analysis::names::Label;
use crate::analysis::sums::ranked;
use crate::model::metric::Unit;
use crate::model::{CellId, Id, ThreadId};
use crate::text::{self, printable};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{Result, Write};

/// It names the format. The viewer does not fetch it.
const SCHEMA: &str = "https://www.speedscope.app/file-format-schema.json";

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let code = &profile.code;
    let names = selection.whole_names();
    let title = format!("{}: {}", selection.title(), selection.metric_name());

    let mut by_thread: BTreeMap<Option<ThreadId>, Vec<CellId>> = BTreeMap::new();
    for &cell in &selection.cells {
        if profile.value(selection.metric, cell) > 0 {
            let thread = selection
                .choices
                .by_thread
                .then(|| profile.cells[cell].thread);
            by_thread.entry(thread).or_default().push(cell);
        }
    }
    let profiles = by_thread.iter().map(|(thread, cells)| {
        let name = thread.map_or(&*title, |thread| names.of(Label::Thread(thread)));
        sampled_profile(selection, name, cells)
    });

    // A frame's index is its function's id.
    let frames = code.functions.entries().map(|(id, function)| {
        let mut frame = json!({"name": names.of(id)});
        if let Some(file) = code.file(function.file) {
            frame["file"] = printable(file).into();
        }
        if let Some(line) = function.line {
            frame["line"] = line.into();
        }
        frame
    });

    let document = json!({
        "$schema": SCHEMA,
        "name": title,
        "exporter": concat!("rtop@", env!("CARGO_PKG_VERSION")),
        "shared": {"frames": frames.collect::<Value>()},
        "profiles": profiles.collect::<Value>(),
    });
    writeln!(out, "{}", text::json(&document))
}

fn sampled_profile(selection: &Selection, name: &str, cells: &[CellId]) -> Value {
    let &Selection {
        profile, metric, ..
    } = selection;
    let value_of = |&cell: &CellId| (profile.cells[cell].stack, profile.value(metric, cell));
    let stacks = ranked(cells.iter().map(value_of));

    let samples = stacks.iter().map(|&(stack, _)| {
        let lines = profile.code.lines_of(stack);
        let mut frames: Vec<usize> = lines.map(|line| line.function.index()).collect();
        frames.reverse();
        frames
    });
    let unit = match profile.metrics[metric].unit {
        Unit::Microseconds => "microseconds",
        Unit::Bytes => "bytes",
        Unit::Count | Unit::Other(_) => "none",
    };

    json!({
        "type": "sampled",
        "name": name,
        "unit": unit,
        "startValue": 0,
        "endValue": profile.sum(metric, cells),
        "samples": samples.collect::<Value>(),
        "weights": stacks.iter().map(|&(_, weight)| weight).collect::<Value>(),
    })
}
