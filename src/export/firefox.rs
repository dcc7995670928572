//! The Firefox Profiler's format: a timeline for each thread. A sample's weight is its
//! milliseconds, or its count. Stalls are markers.

use super::Selection;
use crate::analysis::activity::{Activities, Activity};
use crate::analysis::names::Names;
use crate::analysis::stalls::{self, Stall};
use crate::model::metric::CPU;
use crate::model::metric::Unit;
use crate::model::record::State;
use crate::model::{CellId, Micros, ThreadId};
use crate::profile::{Sample, Span};
use crate::sys::Tid;
use crate::text::printable;
use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameInfo, MarkerFieldFlags,
    MarkerFieldFormat, MarkerLocations, MarkerTiming, ProcessHandle, Profile, ReferenceTimestamp,
    SamplingInterval, StackHandle, StaticSchemaMarker, StaticSchemaMarkerField, StringHandle,
    ThreadHandle, Timestamp, WeightType,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::{Result, Write};

/// The viewer draws samples, not stretches. A long stretch is cut into pieces, of which the whole
/// run would have this many.
const PIECES_OF_WAITING: u64 = 50;
const PIECES_OF_RUNNING: u64 = 10_000;
/// A weight has 31 bits, so a large value is cut into pieces too, though into no more than this.
const MAX_WEIGHT: u64 = 1 << 30;
const MAX_PIECES_FOR_WEIGHT: u64 = 1 << 10;
/// This keeps an absurd rate in a recording from overflowing the period in nanoseconds.
const MAX_PERIOD: Micros = 1 << 40;

/// These are in the order of [`Activity`].
const CATEGORIES: [(&str, CategoryColor); Activity::COUNT] = [
    ("Running", CategoryColor::Yellow),
    ("Waiting for a CPU", CategoryColor::Purple),
    ("Lock", CategoryColor::Red),
    ("I/O", CategoryColor::Blue),
    ("Idle", CategoryColor::Transparent),
    ("Other wait", CategoryColor::Orange),
];

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let selected: FxHashSet<CellId> = selection.cells.iter().copied().collect();
    let timeline = selection.profile.timeline();
    let mut spans: Vec<&Span> = timeline
        .iter()
        .filter(|span| selected.contains(&span.cell))
        .collect();
    spans.sort_by_key(|span| span.time.start);

    let mut builder = Builder::new(selection);
    for span in spans {
        builder.add_span(span);
    }
    if selection.profile.metrics[selection.metric].is_level() {
        builder.add_levels();
    }
    for stall in stalls::stalls(selection.unfolded, &selection.cells, &builder.activities) {
        builder.add_stall(&stall);
    }
    Ok(serde_json::to_writer(out, &builder.firefox)?)
}

fn timestamp(at: Micros) -> Timestamp {
    Timestamp::from_nanos_since_reference(at.saturating_mul(1000))
}

struct StallMarker {
    category: CategoryHandle,
    cause: StringHandle,
}

impl StaticSchemaMarker for StallMarker {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "Stall";
    const LOCATIONS: MarkerLocations = MarkerLocations::MARKER_CHART
        .union(MarkerLocations::MARKER_TABLE)
        .union(MarkerLocations::TIMELINE_OVERVIEW);
    const CHART_LABEL: Option<&'static str> = Some("{marker.data.cause}");
    const TABLE_LABEL: Option<&'static str> = Some("{marker.data.cause}");
    const FIELDS: &'static [StaticSchemaMarkerField] = &[StaticSchemaMarkerField {
        key: "cause",
        label: "Cause",
        format: MarkerFieldFormat::String,
        flags: MarkerFieldFlags::SEARCHABLE,
    }];

    fn name(&self, profile: &mut Profile) -> StringHandle {
        profile.intern_string("Stall")
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        self.category
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        self.cause
    }

    fn number_field_value(&self, _: u32) -> f64 {
        unreachable!("the marker has no field that is a number")
    }
}

struct Builder<'a> {
    activities: Activities,
    selection: &'a Selection<'a>,
    names: Names,
    /// The time between samples that was asked for.
    period: Micros,
    firefox: Profile,
    categories: [CategoryHandle; Activity::COUNT],
    processes: FxHashMap<Tid, ProcessHandle>,
    threads: FxHashMap<ThreadId, ThreadHandle>,
    stacks: FxHashMap<CellId, Option<StackHandle>>,
    /// What rounding to milliseconds has left over.
    remainders: FxHashMap<CellId, u64>,
}

impl<'a> Builder<'a> {
    fn new(selection: &'a Selection) -> Builder<'a> {
        let run = &selection.profile.run;
        let period = ((1e6 / run.rate_hz) as u64).clamp(1, MAX_PERIOD);
        let started = ReferenceTimestamp::from_millis_since_unix_epoch(run.started_unix_ms as f64);
        let interval = SamplingInterval::from_nanos(1000 * period);

        let mut firefox = Profile::new(&printable(&run.command), started, interval);
        firefox.set_symbolicated(true);
        let categories = CATEGORIES.map(|(name, colour)| firefox.add_category(name, colour));

        Builder {
            selection,
            activities: Activities::new(selection.unfolded),
            names: selection.whole_names(),
            period,
            firefox,
            categories,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            stacks: FxHashMap::default(),
            remainders: FxHashMap::default(),
        }
    }

    /// A level has no moments of its own, so all of it is given at the end.
    fn add_levels(&mut self) {
        let &Selection {
            profile, metric, ..
        } = self.selection;
        let end = profile.time().end;
        for &cell in &self.selection.cells {
            let value = profile.value(metric, cell);
            self.add_span(&Span {
                cell,
                time: end..end,
                sample: Some(Sample { metric, value }),
            });
        }
    }

    fn add_stall(&mut self, stall: &Stall) {
        let profile = self.selection.unfolded;
        let place = |stack| self.activities.place(profile, stack).describe(profile);
        let wait = self.activities.describe(profile, stall.cell);
        let own_place = stall.place(profile, &self.activities).describe(profile);
        let mut cause = format!("{}, in {own_place}", printable(&wait));
        if let Some((_, stack)) = stall.holder {
            cause += &format!("; held in {}", place(stack));
        }

        let marker = StallMarker {
            category: self.categories[self.activities.of(profile, stall.cell) as usize],
            cause: self.firefox.intern_string(&cause),
        };
        let thread = self.thread(stall.cell.thread, stall.time.start);
        let timing = MarkerTiming::Interval(timestamp(stall.time.start), timestamp(stall.time.end));
        self.firefox.add_marker(thread, timing, marker);
    }

    fn add_span(&mut self, span: &Span) {
        let value = self.value_of(span);
        if value == 0 {
            return;
        }

        let profile = self.selection.profile;
        let cell = profile.cells[span.cell];
        let thread = self.thread(cell.thread, span.time.start);
        let stack = self.stack(span.cell, thread);

        let is_time = profile.metrics[self.selection.metric].is_time();
        let is_cpu_time = is_time && profile.waits.metrics_of(cell.state).contains(&CPU);
        let value_per_weight = if is_time { 1000 } else { 1 };
        let length = span.time.end - span.time.start;
        let pieces = self.pieces(cell.state, length, value / value_per_weight);
        let up_to = |whole: u64, piece: u64| {
            (u128::from(whole) * u128::from(piece) / u128::from(pieces)) as u64
        };

        let remainder = self
            .remainders
            .entry(span.cell)
            .or_insert(value_per_weight / 2);
        for piece in 1..=pieces {
            let part = up_to(value, piece) - up_to(value, piece - 1);
            let weight = (*remainder + part) / value_per_weight;
            *remainder = (*remainder + part) % value_per_weight;

            let at = timestamp(span.time.start + up_to(length, piece));
            let cpu = CpuDelta::from_micros(if is_cpu_time { part } else { 0 });
            let weight = i32::try_from(weight).unwrap_or(i32::MAX);
            self.firefox.add_sample(thread, at, stack, cpu, weight);
        }
    }

    /// What a span adds to the chosen metric.
    fn value_of(&self, span: &Span) -> u64 {
        let &Selection {
            profile, metric, ..
        } = self.selection;
        let state = profile.cells[span.cell].state;
        match span.sample {
            Some(sample) if sample.metric == metric => sample.value,
            None if profile.waits.metrics_of(state).contains(&metric) => {
                span.time.end - span.time.start
            }
            _ => 0,
        }
    }

    /// How many samples a span is cut into.
    fn pieces(&self, state: State, length: Micros, weight: u64) -> u64 {
        let in_run = if state == State::RUNNING {
            PIECES_OF_RUNNING
        } else {
            PIECES_OF_WAITING
        };
        let longest = self.period.max(self.selection.profile.duration() / in_run);

        let for_length = (length + longest / 2) / longest;
        let for_weight = weight.div_ceil(MAX_WEIGHT).clamp(1, MAX_PIECES_FOR_WEIGHT);
        for_length.max(for_weight)
    }

    /// A new thread starts at `now`.
    fn thread(&mut self, id: ThreadId, now: Micros) -> ThreadHandle {
        if let Some(&known) = self.threads.get(&id) {
            return known;
        }

        let profile = self.selection.profile;
        let thread = &profile.threads[id];
        let name = printable(&thread.name);
        let process = *self.processes.entry(thread.pid).or_insert_with(|| {
            self.firefox
                .add_process(&name, thread.pid as u32, timestamp(0))
        });
        let weight_type = match profile.metrics[self.selection.metric].unit {
            Unit::Microseconds => WeightType::TracingMs,
            Unit::Bytes => WeightType::Bytes,
            Unit::Count | Unit::Other(_) => WeightType::Samples,
        };

        let is_main = thread.tid == thread.pid;
        let handle = self
            .firefox
            .add_thread(process, thread.tid as u32, timestamp(now), is_main);
        self.firefox.set_thread_name(handle, &name);
        self.firefox
            .set_thread_samples_weight_type(handle, weight_type);
        self.threads.insert(id, handle);
        handle
    }

    fn stack(&mut self, id: CellId, thread: ThreadHandle) -> Option<StackHandle> {
        if let Some(&known) = self.stacks.get(&id) {
            return known;
        }

        let profile = self.selection.profile;
        let cell = profile.cells[id];
        let lines: Vec<_> = profile.code.lines_of(cell.stack).collect();

        let mut stack = None;
        for (depth, line) in lines.iter().enumerate().rev() {
            // A sample has the category of its innermost frame.
            let activity = if depth == 0 {
                self.activities.of(self.selection.unfolded, cell)
            } else {
                Activity::Running
            };
            let frame = FrameInfo {
                frame: Frame::Label(self.firefox.intern_string(self.names.of(line.function))),
                category_pair: self.categories[activity as usize].into(),
                flags: FrameFlags::empty(),
            };
            let frame = self.firefox.intern_frame(thread, frame);
            stack = Some(self.firefox.intern_stack(thread, stack, frame));
        }
        self.stacks.insert(id, stack);
        stack
    }
}
