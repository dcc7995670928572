//! pprof's format: a protocol buffer, compressed with gzip.

mod proto;

use super::Selection;
use crate::analysis::names::{Label, Names};
use crate::model::metric::HeapMetric;
use crate::model::record::State;
use crate::model::{
    CellId, FileId, LocationId, MICROSECOND, MILLISECOND, MetricId, Micros, ModuleIndex, StackId,
    ThreadId,
};
use crate::profile::{Cell, Profile};
use crate::text::{self, printable};
use prost::Message;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::io::{Result, Write};

/// Modules are laid out this far apart, each at its own file's addresses.
const MODULE_SPACING: u64 = 1 << 40;
/// Tools that read Go's heap profiles look for these names, so these metrics are given twice.
const USUAL_NAMES: [(HeapMetric, &str); 4] = [
    (HeapMetric::AllocObjects, "alloc_objects"),
    (HeapMetric::AllocSpace, "alloc_space"),
    (HeapMetric::InuseObjects, "inuse_objects"),
    (HeapMetric::InuseSpace, "inuse_space"),
];

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let names = selection.whole_names();
    let mut builder = Builder::new(selection.profile, &names);
    builder.describe_run(selection.metric);
    for &cell in &selection.cells {
        builder.add_sample(cell, selection.choices.by_thread);
    }
    builder.add_locations();
    builder.add_mappings(selection.profile.code.modules.ids());
    compress(&builder.pprof.encode_to_vec(), out)
}

pub fn compress(message: &[u8], out: &mut dyn Write) -> Result<()> {
    let mut compressed = flate2::write::GzEncoder::new(out, flate2::Compression::default());
    compressed.write_all(message)?;
    compressed.finish().map(drop)
}

/// A profile of one kind of time, without labels, as a store of profiles takes it.
pub struct Times<'a> {
    /// The name of the sample type, whose unit is nanoseconds.
    pub name: &'a str,
    /// The name and the unit of the period's type.
    pub period_type: (&'a str, &'a str),
    pub stacks: &'a [(StackId, Micros)],
    /// Of a deeper stack, only the outermost frames are kept.
    pub max_depth: usize,
    pub start_unix_ms: u64,
    pub length: Micros,
}

impl Times<'_> {
    /// The message, before it is compressed.
    pub fn encode(&self, profile: &Profile, names: &Names) -> Vec<u8> {
        let mut builder = Builder::new(profile, names);
        builder.pprof.sample_type = vec![builder.value_type(self.name, "nanoseconds")];
        builder.pprof.period_type =
            Some(builder.value_type(self.period_type.0, self.period_type.1));
        builder.pprof.period = match self.period_type.1 {
            "nanoseconds" => (1e9 / profile.run.rate_hz) as u64,
            _ => 1,
        };
        builder.pprof.time_nanos = self.start_unix_ms * MILLISECOND;
        builder.pprof.duration_nanos = self.length * MICROSECOND;

        for &(stack, time) in self.stacks {
            let frames = builder.frames_of(stack);
            let kept = &frames[frames.len().saturating_sub(self.max_depth)..];
            builder.add_values(kept, vec![time * MICROSECOND], Vec::new());
        }

        let module_of = |frame: &Frame| match *frame {
            Frame::Code(location) => profile.code.locations[location].module,
            Frame::Thread(_) => None,
        };
        let modules: BTreeSet<ModuleIndex> =
            builder.used_frames.iter().filter_map(module_of).collect();
        builder.add_locations();
        builder.add_mappings(modules);
        builder.pprof.encode_to_vec()
    }
}

/// What one of pprof's locations stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Frame {
    Code(LocationId),
    /// The outermost frame under `--by-thread`.
    Thread(ThreadId),
}

impl Frame {
    /// Threads are numbered after the real locations.
    fn location_id(self, profile: &Profile) -> u64 {
        match self {
            Frame::Code(location) => u64::from(location) + 1,
            Frame::Thread(thread) => profile.code.locations.len() as u64 + u64::from(thread) + 1,
        }
    }
}

/// The metrics of a sample's values, each with its name.
fn columns(profile: &Profile) -> impl Iterator<Item = (MetricId, &str)> {
    let metrics = &profile.metrics;
    let own = metrics
        .entries()
        .filter(|&(id, _)| profile.measures(id))
        .map(|(id, metric)| (id, metric.name.as_str()));
    let usual = USUAL_NAMES.iter();
    own.chain(usual.filter_map(|&(which, name)| Some((metrics.of_heap(which)?, name))))
}

fn mapping_id(module: ModuleIndex) -> u64 {
    u64::from(module) + 1
}

fn mapping_start(mapping_id: u64) -> u64 {
    mapping_id.wrapping_mul(MODULE_SPACING)
}

struct Builder<'a> {
    profile: &'a Profile,
    names: &'a Names,
    pprof: proto::Profile,
    string_ids: FxHashMap<String, u64>,
    /// pprof keeps the file with the function, so a function whose lines lie in two files is listed
    /// twice.
    function_ids: FxHashMap<(Label, Option<FileId>), u64>,
    used_frames: BTreeSet<Frame>,
}

impl<'a> Builder<'a> {
    fn new(profile: &'a Profile, names: &'a Names) -> Builder<'a> {
        let mut builder = Builder {
            profile,
            names,
            pprof: proto::Profile::default(),
            string_ids: FxHashMap::default(),
            function_ids: FxHashMap::default(),
            used_frames: BTreeSet::new(),
        };

        // The format requires string 0 to be empty.
        builder.string("");
        builder
    }

    /// Returns the index of a text in the table of strings.
    fn string(&mut self, text: &str) -> u64 {
        let table = &mut self.pprof.string_table;
        let text = printable(text).into_owned();
        *self.string_ids.entry(text).or_insert_with_key(|text| {
            table.push(text.clone());
            table.len() as u64 - 1
        })
    }

    fn value_type(&mut self, name: &str, unit: &str) -> proto::ValueType {
        proto::ValueType {
            name: self.string(name),
            unit: self.string(unit),
        }
    }

    fn describe_run(&mut self, default_metric: MetricId) {
        let profile = self.profile;
        for (metric, name) in columns(profile) {
            let sample_type = self.value_type(name, profile.metrics[metric].unit.name());
            self.pprof.sample_type.push(sample_type);
        }
        self.pprof.default_sample_type = self.string(&profile.metrics[default_metric].name);

        self.pprof.period_type = self.pprof.sample_type.first().cloned();
        self.pprof.period = (1e6 / profile.run.rate_hz) as u64;
        self.pprof.time_nanos = profile.run.started_unix_ms.saturating_mul(1_000_000);
        self.pprof.duration_nanos = (profile.seconds() * 1e9) as u64;
        self.pprof.comment = profile
            .quality
            .notes
            .iter()
            .map(|note| self.string(note))
            .collect();
    }

    fn add_sample(&mut self, id: CellId, by_thread: bool) {
        let profile = self.profile;
        let values: Vec<u64> = columns(profile)
            .map(|(metric, _)| profile.value(metric, id))
            .collect();
        if values.iter().all(|&value| value == 0) {
            return;
        }

        let cell = profile.cells[id];
        let mut frames = self.frames_of(cell.stack);
        if by_thread {
            frames.push(Frame::Thread(cell.thread));
        }
        let labels = self.labels(cell);
        self.add_values(&frames, values, labels);
    }

    /// The innermost comes first.
    fn frames_of(&self, stack: StackId) -> Vec<Frame> {
        let code = &self.profile.code;
        let frame_of = |stack| Frame::Code(code.stacks[stack].location);
        code.stack_and_callers(stack).map(frame_of).collect()
    }

    fn add_values(&mut self, frames: &[Frame], value: Vec<u64>, label: Vec<proto::Label>) {
        self.used_frames.extend(frames);
        let location_ids = frames.iter().map(|frame| frame.location_id(self.profile));
        self.pprof.sample.push(proto::Sample {
            location_id: location_ids.collect(),
            value,
            label,
        });
    }

    fn add_locations(&mut self) {
        for frame in std::mem::take(&mut self.used_frames) {
            self.add_location(frame);
        }
    }

    fn labels(&mut self, cell: Cell) -> Vec<proto::Label> {
        let thread = &self.profile.threads[cell.thread];
        let object = self.profile.waits.object_of(cell.state);
        let state = match object {
            Some(object) => object.kind.code(),
            None if cell.state == State::RUNNING => "running",
            None => "run-queue",
        };

        let mut labels = vec![
            self.label("thread", &thread.name),
            self.label("tid", &thread.tid.to_string()),
            self.label("pid", &thread.pid.to_string()),
            self.label("state", state),
        ];
        if let Some(object) = object
            && object.kind.is_lock()
        {
            labels.push(self.label("lock", &object.title()));
        }
        labels
    }

    fn label(&mut self, key: &str, text: &str) -> proto::Label {
        proto::Label {
            key: self.string(key),
            text: self.string(text),
        }
    }

    fn add_location(&mut self, frame: Frame) {
        let mut message = proto::Location {
            id: frame.location_id(self.profile),
            ..proto::Location::default()
        };

        match frame {
            Frame::Code(location) => {
                let location = &self.profile.code.locations[location];
                message.mapping_id = location.module.map_or(0, mapping_id);
                message.address =
                    mapping_start(message.mapping_id) + location.address % MODULE_SPACING;
                for line in &location.lines {
                    message.line.push(proto::Line {
                        function_id: self.function_id(line.function.into(), line.file),
                        line: line.line.unwrap_or(0),
                    });
                }
            }
            Frame::Thread(thread) => {
                let function_id = self.function_id(Label::Thread(thread), None);
                message.line.push(proto::Line {
                    function_id,
                    line: 0,
                });
            }
        }
        self.pprof.location.push(message);
    }

    fn function_id(&mut self, label: Label, file: Option<FileId>) -> u64 {
        if let Some(&known) = self.function_ids.get(&(label, file)) {
            return known;
        }

        let profile = self.profile;
        let id = self.pprof.function.len() as u64 + 1;
        let name = self.names.of(label).to_owned();
        let function = proto::Function {
            id,
            name: self.string(&name),
            filename: self.string(profile.code.file(file).unwrap_or_default()),
            start_line: label
                .function(profile)
                .and_then(|function| function.line)
                .unwrap_or(0),
        };
        self.pprof.function.push(function);
        self.function_ids.insert((label, file), id);
        id
    }

    /// pprof takes the first mapping for the program's.
    fn add_mappings(&mut self, modules: impl IntoIterator<Item = ModuleIndex>) {
        let mut modules = Vec::from_iter(modules);
        modules.sort_by_key(|&module| {
            let name = text::file_name(&self.profile.code.modules[module].path);
            name.contains(".so") || name.starts_with('[')
        });
        modules.into_iter().for_each(|it| self.add_mapping(it));
    }

    fn add_mapping(&mut self, index: ModuleIndex) {
        let module = &self.profile.code.modules[index];
        let id = mapping_id(index);
        let mapping = proto::Mapping {
            id,
            memory_start: mapping_start(id),
            memory_limit: mapping_start(id + 1),
            filename: self.string(&module.path),
            build_id: self.string(module.build_id.as_deref().unwrap_or_default()),
            // These keep pprof from looking for the binaries.
            has_functions: true,
            has_filenames: true,
            has_line_numbers: true,
            has_inline_frames: true,
        };
        self.pprof.mapping.push(mapping);
    }
}
