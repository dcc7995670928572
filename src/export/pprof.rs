//! pprof's `profile.proto`, compressed. The field numbers are the format's.

use super::Report;
use crate::profile::names::thread_label;
use crate::profile::{Id, State};
use crate::text::printable;
use prost::Message;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::io::{Result, Write};

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(message, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, repeated, tag = "13")]
    comment: Vec<u64>,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Clone, Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    memory_start: u64,
    #[prost(uint64, tag = "3")]
    memory_limit: u64,
    #[prost(uint64, tag = "5")]
    filename: u64,
    #[prost(uint64, tag = "6")]
    build_id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
    #[prost(bool, tag = "8")]
    has_filenames: bool,
    #[prost(bool, tag = "9")]
    has_line_numbers: bool,
    #[prost(bool, tag = "10")]
    has_inline_frames: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

/// `system_name` is left empty: where it equals the name, pprof shortens both, and merges
/// overloads.
#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
    #[prost(uint32, tag = "5")]
    start_line: u32,
}

#[derive(Default)]
struct Strings {
    table: Vec<String>,
    ids: FxHashMap<String, u64>,
}

impl Strings {
    fn id(&mut self, text: &str) -> u64 {
        *self
            .ids
            .entry(printable(text).into_owned())
            .or_insert_with_key(|text| {
                self.table.push(text.clone());
                self.table.len() as u64 - 1
            })
    }
}

/// Modules are laid out this far apart, each at its own file's addresses.
const MODULE_SPACING: u64 = 1 << 40;

pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let (profile, names) = (report.profile, report.whole_names());
    let (mut pprof, mut strings) = (Profile::default(), Strings::default());
    strings.id("");
    pprof.sample_type = profile
        .metrics
        .iter()
        .map(|metric| ValueType {
            name: strings.id(&metric.name),
            unit: strings.id(&metric.unit),
        })
        .collect();
    pprof.default_sample_type = pprof.sample_type[report.metric as usize].name;
    (pprof.period_type, pprof.period) = (
        pprof.sample_type.first().cloned(),
        (1e6 / profile.run.rate_hz) as u64,
    );
    pprof.time_nanos = profile.run.started_unix_ms.saturating_mul(1_000_000);
    pprof.duration_nanos = (profile.seconds() * 1e9) as u64;
    pprof.comment = profile.notes.iter().map(|note| strings.id(note)).collect();
    // Threads are locations too under --by-thread, numbered after the real ones.
    let first_thread = profile.locations.len() as Id;
    let mut used = BTreeSet::new();
    for &index in &report.cells {
        let value: Vec<u64> = (0..profile.metrics.len() as Id)
            .map(|metric| profile.value(metric, index))
            .collect();
        if value.iter().all(|&value| value == 0) {
            continue;
        }
        let (cell, thread) = (
            profile.cells[index],
            &profile.threads[profile.cells[index].thread as usize],
        );
        let locations = profile.locations_of(cell.stack).chain(
            report
                .choices
                .by_thread
                .then_some(first_thread + cell.thread),
        );
        let location_id = locations
            .inspect(|&id| _ = used.insert(id))
            .map(|id| u64::from(id) + 1)
            .collect();
        let object = profile.object_of(cell.state);
        let state = object.map_or(
            if cell.state == State::RUNNING {
                "running"
            } else {
                "run-queue"
            },
            |object| object.kind.code(),
        );
        let labels = [
            ("thread", thread.name.clone()),
            ("tid", thread.tid.to_string()),
            ("pid", thread.pid.to_string()),
            ("state", state.into()),
        ];
        let labels = labels.into_iter().chain(
            object
                .filter(|object| object.kind.is_lock())
                .map(|lock| ("lock", lock.title())),
        );
        pprof.sample.push(Sample {
            location_id,
            value,
            label: labels
                .map(|(key, text)| Label {
                    key: strings.id(key),
                    text: strings.id(&text),
                })
                .collect(),
        });
    }
    // pprof keeps the file with the function, so a function whose lines lie in two files is listed
    // twice.
    let mut functions: FxHashMap<(Id, Option<Id>), u64> = FxHashMap::default();
    let mut line = |label: Id, file: Option<Id>, line: Option<u32>| {
        let function_id = *functions.entry((label, file)).or_insert_with(|| {
            let (id, start_line) = (
                pprof.function.len() as u64 + 1,
                profile
                    .functions
                    .get(label as usize)
                    .and_then(|function| function.line),
            );
            let (name, filename) = (
                strings.id(names.of(label)),
                strings.id(profile.file(file).unwrap_or_default()),
            );
            pprof.function.push(Function {
                id,
                name,
                filename,
                start_line: start_line.unwrap_or(0),
            });
            id
        });
        Line {
            function_id,
            line: line.unwrap_or(0),
        }
    };
    for id in used {
        let mut entry = Location {
            id: u64::from(id) + 1,
            ..Location::default()
        };
        if let Some(location) = profile.locations.get(id as usize) {
            entry.mapping_id = location.module.map_or(0, |module| u64::from(module) + 1);
            entry.address =
                entry.mapping_id.wrapping_mul(MODULE_SPACING) + location.address % MODULE_SPACING;
            entry.line = location
                .lines
                .iter()
                .map(|at| line(at.function, at.file, at.line))
                .collect();
        } else {
            entry.line = vec![line(thread_label(profile, id - first_thread), None, None)];
        }
        pprof.location.push(entry);
    }
    for (id, module) in (1_u64..).zip(&profile.modules) {
        let (filename, build_id) = (
            strings.id(&module.path),
            strings.id(module.build_id.as_deref().unwrap_or_default()),
        );
        let (memory_start, memory_limit) = (
            id.wrapping_mul(MODULE_SPACING),
            (id + 1).wrapping_mul(MODULE_SPACING),
        );
        // These keep pprof from looking for the binaries.
        let (has_functions, has_filenames, has_line_numbers, has_inline_frames) =
            (true, true, true, true);
        pprof.mapping.push(Mapping {
            id,
            memory_start,
            memory_limit,
            filename,
            build_id,
            has_functions,
            has_filenames,
            has_line_numbers,
            has_inline_frames,
        });
    }
    pprof.string_table = strings.table;
    let mut compressed = flate2::write::GzEncoder::new(out, flate2::Compression::default());
    compressed.write_all(&pprof.encode_to_vec())?;
    compressed.finish().map(drop)
}
