//! The Firefox Profiler's format: a timeline for each thread. A sample's weight is its
//! milliseconds, or its count.

use super::Report;
use crate::profile::{Id, Span, State};
use crate::text::printable;
use fxprof_processed_profile::{
    CategoryColor, CpuDelta, Frame, FrameFlags, FrameInfo, Profile, ReferenceTimestamp,
    SamplingInterval, StackHandle, Timestamp, WeightType,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::{Result, Write};

/// The viewer draws samples, not stretches. A long wait is cut into pieces, this many for the whole
/// run.
const PIECES_OF_WAITING: u64 = 50;
const PIECES_OF_RUNNING: u64 = 10_000;

pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let (profile, names) = (report.profile, report.whole_names());
    let at = |microseconds: u64| {
        Timestamp::from_nanos_since_reference(microseconds.saturating_mul(1000))
    };
    let period = ((1e6 / profile.run.rate_hz) as u64).clamp(1, 1 << 40);
    let started =
        ReferenceTimestamp::from_millis_since_unix_epoch(profile.run.started_unix_ms as f64);
    let mut firefox = Profile::new(
        &printable(&profile.run.command),
        started,
        SamplingInterval::from_nanos(1000 * period),
    );
    firefox.set_symbolicated(true);
    let categories = [
        ("Running", CategoryColor::Yellow),
        ("Waiting for a CPU", CategoryColor::Purple),
        ("Lock", CategoryColor::Red),
        ("I/O", CategoryColor::Blue),
        ("Idle", CategoryColor::Transparent),
    ];
    let categories = categories.map(|(name, colour)| firefox.add_category(name, colour));
    let is_time = profile.metrics[report.metric as usize].is_time();
    let weight_type = match profile.metrics[report.metric as usize].unit.as_str() {
        _ if is_time => WeightType::TracingMs,
        "bytes" => WeightType::Bytes,
        _ => WeightType::Samples,
    };
    let unit = if is_time { 1000 } else { 1 };
    let selected: FxHashSet<usize> = report.cells.iter().copied().collect();
    let (mut processes, mut threads) = (FxHashMap::default(), FxHashMap::default());
    let mut stacks: FxHashMap<usize, Option<StackHandle>> = FxHashMap::default();
    // What rounding to milliseconds has left over, for each cell.
    let mut remainders: FxHashMap<usize, u64> = FxHashMap::default();
    // A level has no moments of its own: all of it is given at the end.
    let is_level = profile
        .heap
        .as_ref()
        .is_some_and(|heap| heap.is_level(report.metric));
    let end = profile.time().end;
    let level = |&cell: &usize| Span {
        cell,
        time: end..end,
        sample: Some((report.metric, profile.value(report.metric, cell))),
    };
    let levels: Vec<Span> = report
        .cells
        .iter()
        .filter(|_| is_level)
        .map(level)
        .collect();
    let mut spans: Vec<&Span> = profile
        .timeline
        .iter()
        .flatten()
        .filter(|span| selected.contains(&span.cell))
        .collect();
    spans.sort_by_key(|span| span.time.start);
    for span in spans.into_iter().chain(&levels) {
        let cell = profile.cells[span.cell];
        let value = match span.sample {
            Some((metric, value)) if metric == report.metric => value,
            None if profile.metrics_of(cell.state).contains(&report.metric) => {
                span.time.end - span.time.start
            }
            _ => 0,
        };
        if value == 0 {
            continue;
        }
        let thread = *threads.entry(cell.thread).or_insert_with(|| {
            let thread = &profile.threads[cell.thread as usize];
            let process = *processes.entry(thread.pid).or_insert_with(|| {
                firefox.add_process(&printable(&thread.name), thread.pid as u32, at(0))
            });
            let handle = firefox.add_thread(
                process,
                thread.tid as u32,
                at(span.time.start),
                thread.tid == thread.pid,
            );
            firefox.set_thread_name(handle, &printable(&thread.name));
            firefox.set_thread_samples_weight_type(handle, weight_type.clone());
            handle
        });
        let stack = *stacks.entry(span.cell).or_insert_with(|| {
            let category = profile.activity(cell.state) as usize;
            // A sample has the category of its innermost frame.
            let functions: Vec<Id> = profile
                .lines_of(cell.stack)
                .map(|line| line.function)
                .collect();
            functions
                .iter()
                .enumerate()
                .rev()
                .fold(None, |caller, (depth, &function)| {
                    let frame = Frame::Label(firefox.intern_string(names.of(function)));
                    let category_pair = categories[if depth == 0 { category } else { 0 }].into();
                    let frame = firefox.intern_frame(
                        thread,
                        FrameInfo {
                            frame,
                            category_pair,
                            flags: FrameFlags::empty(),
                        },
                    );
                    Some(firefox.intern_stack(thread, caller, frame))
                })
        });
        let is_running = cell.state == State::RUNNING;
        let longest = period.max(
            (profile.time().end - profile.time().start)
                / if is_running {
                    PIECES_OF_RUNNING
                } else {
                    PIECES_OF_WAITING
                },
        );
        let length = span.time.end - span.time.start;
        // A weight has 31 bits.
        let pieces = ((length + longest / 2) / longest)
            .max((value / unit).div_ceil(1 << 30).clamp(1, 1 << 10));
        let remainder = remainders.entry(span.cell).or_insert(unit / 2);
        for piece in 1..=pieces {
            let share = |whole: u64, piece: u64| {
                (u128::from(whole) * u128::from(piece) / u128::from(pieces)) as u64
            };
            let time = share(value, piece) - share(value, piece - 1);
            let weight = (*remainder + time) / unit;
            *remainder = (*remainder + time) % unit;
            let cpu = CpuDelta::from_micros(if is_running && is_time { time } else { 0 });
            firefox.add_sample(
                thread,
                at(span.time.start + share(length, piece)),
                stack,
                cpu,
                i32::try_from(weight).unwrap_or(i32::MAX),
            );
        }
    }
    Ok(serde_json::to_writer(out, &firefox)?)
}
