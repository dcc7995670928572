//! The memory of a process by what it is for.

use super::pages::saved_part;
use super::reading::Reading;
use super::report::Area;
use crate::sys::pagemap::Pages;
use crate::target::Process;
use crate::target::maps::{self, Mapping};
use crate::target::ranges::Ranges;
use crate::target::resident::Resident;
use crate::target::smaps::{self, Usage};
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

pub const HEAP: &str = "heap";
const STACKS: &str = "stacks";
const GLOBALS: &str = "globals";
const FILES: &str = "files";
const SHARED: &str = "shared";
pub const OTHER: &str = "other anonymous";
const AREAS: [&str; 6] = [HEAP, STACKS, GLOBALS, FILES, SHARED, OTHER];

const MAX_SEARCH: Duration = Duration::from_secs(10);

/// Each mapping, with how much of it is resident or is in the core.
pub fn usages(process: &Process) -> io::Result<Vec<(Mapping, Usage)>> {
    let mappings = process.mappings()?;
    if process.has_all_memory() {
        let with_mapping = |(range, usage): (Range<u64>, Usage)| {
            let mapping = mappings[maps::position(&mappings, range.start)?].clone();
            Some((Mapping { range, ..mapping }, usage))
        };
        return Ok(smaps::read(process)?
            .into_iter()
            .filter_map(with_mapping)
            .collect());
    }

    let with_usage = |mapping: Mapping| {
        let resident = saved_part(process, &mapping).map_or(0, |it| it.end - it.start);
        let usage = Usage {
            resident,
            anonymous: if mapping.writable { resident } else { 0 },
            ..Usage::default()
        };
        (mapping, usage)
    };
    Ok(mappings.into_iter().map(with_usage).collect())
}

/// The areas, the largest first. Without a reading, the heap and the stacks are only those that the
/// kernel has names for.
pub fn areas(process: &Process, usages: &[(Mapping, Usage)], reading: &Reading) -> Vec<Area> {
    let heap = Ranges::new(reading.heap_ranges.iter().cloned());
    let apart_from_heap =
        |ranges: &[Range<u64>]| Ranges::new(ranges.iter().flat_map(|it| heap.gaps_in(it)));
    let known = [
        (STACKS, apart_from_heap(&reading.stack_ranges)),
        (GLOBALS, apart_from_heap(&reading.variable_ranges)),
        (HEAP, heap.clone()),
    ];

    let mut sums = AREAS.map(|name| (name, Usage::default()));
    let mut add = |area: &str, usage: Usage| {
        sums.iter_mut()
            .filter(|it| it.0 == area)
            .for_each(|it| it.1 += usage);
    };
    let mut resident = Resident::new(process);

    for (mapping, usage) in usages {
        if mapping.is_shared_memory() {
            add(SHARED, *usage);
        } else if mapping.file.is_some() || mapping.is_special() {
            let written = share(*usage, usage.anonymous, usage.resident);
            let is_variable = known[1].1.within(&mapping.range).next().is_some();
            add(
                if is_variable { GLOBALS } else { OTHER },
                Usage {
                    swap: usage.swap,
                    ..written
                },
            );
            add(
                FILES,
                Usage {
                    swap: 0,
                    ..share(
                        *usage,
                        usage.resident.saturating_sub(usage.anonymous),
                        usage.resident,
                    )
                },
            );
        } else if usage.resident + usage.swap > 0 {
            // The kernel merges neighbouring mappings, so one can be several things.
            let runs = contents(process, &mut resident, mapping);
            let length = |range: Range<u64>| range.end - range.start;
            let all: u64 = runs.iter().cloned().map(length).sum();

            let mut rest = all;
            for (area, ranges) in &known {
                let part: u64 = runs
                    .iter()
                    .flat_map(|run| ranges.within(run))
                    .map(length)
                    .sum();
                add(area, share(*usage, part.min(rest), all));
                rest -= part.min(rest);
            }
            add(named_area(mapping, reading), share(*usage, rest, all));
        }
    }

    sums.sort_by_key(|(_, usage)| std::cmp::Reverse(usage.resident));
    let is_live = process.has_all_memory();
    Vec::from(sums.map(|(name, usage)| Area::new(name, usage, is_live)))
}

fn contents(process: &Process, resident: &mut Resident, mapping: &Mapping) -> Vec<Range<u64>> {
    let mut runs = Vec::new();
    if process.has_all_memory() {
        runs = resident
            .runs(mapping, Pages::All, Instant::now() + MAX_SEARCH)
            .ranges;
    }
    if runs.is_empty() {
        runs.push(mapping.range.clone());
    }
    runs
}

fn named_area(mapping: &Mapping, reading: &Reading) -> &'static str {
    match mapping.path.to_str() {
        Some("[heap]") if reading.arena_count.is_none() => HEAP,
        Some("[stack]") => STACKS,
        _ => OTHER,
    }
}

fn share(usage: Usage, part: u64, whole: u64) -> Usage {
    let of = |bytes: u64| (u128::from(bytes) * u128::from(part) / u128::from(whole.max(1))) as u64;
    Usage {
        resident: of(usage.resident),
        swap: of(usage.swap),
        huge: of(usage.huge),
        anonymous: of(usage.anonymous),
    }
}
