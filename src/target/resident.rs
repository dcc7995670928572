//! Finding the pages of a live process that have contents, at a cost that does not grow with what
//! it has only reserved.
//!
//! Linux 6.7 lists them. Before it, `pagemap` has to be read for every page, which takes a second
//! for each TiB, and a build with AddressSanitizer reserves twenty. So large mappings are surveyed
//! once while the process runs. Later the windows that had pages are read first, and the search
//! ends when it has as many pages as `smaps` counts.

use super::maps::Mapping;
use super::process::Process;
use super::smaps::{self, Usage};
use crate::sys::page_size;
use crate::sys::pagemap::{Pagemap, Pages};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::Instant;

/// `pagemap` is read for this much address space at a time. A mapping that is larger is searched as
/// said above.
const WINDOW: u64 = 64 << 20;
/// AddressSanitizer keeps a byte for every eight of the program's, from here on. Its few pages are
/// looked for there first. That decides only the order of the search.
const ASAN_SHADOW: u64 = 0x7fff_8000;
const ASAN_SCALE: u64 = 8;

/// Finds the pages of one process that are in memory or in swap.
pub struct Resident<'a> {
    process: &'a Process,
    pagemap: Option<Pagemap>,
    /// Whether the kernel has `PAGEMAP_SCAN`, which lists the pages.
    can_scan: bool,
    /// The numbers of the windows in which pages have been found, or are likely.
    occupied: BTreeSet<u64>,
    /// By the start of each mapping: how many of its bytes are in memory or in swap. It is read
    /// when first needed.
    sizes: Option<FxHashMap<u64, u64>>,
}

/// The pages of one mapping, in the order of their addresses.
pub struct Runs {
    pub ranges: Vec<Range<u64>>,
    /// False if the search was incomplete, so that there may be more pages.
    pub are_all: bool,
}

impl<'a> Resident<'a> {
    pub fn new(process: &'a Process) -> Resident<'a> {
        let pid = process.pid();
        let pagemap = File::open(process.path("pagemap"))
            .inspect_err(|error| log::debug!("process {pid}: no pagemap, so we guess: {error}"))
            .ok()
            .map(Pagemap);
        let can_scan = pagemap.as_ref().is_some_and(can_scan);

        Resident {
            process,
            pagemap,
            can_scan,
            occupied: BTreeSet::new(),
            sizes: None,
        }
    }

    /// Makes later calls of [`Resident::runs`] quick, where that needs preparing. It can take until
    /// the deadline, and calls `on_progress` all along.
    pub fn survey<'m>(
        &mut self,
        mappings: impl Iterator<Item = &'m Mapping>,
        deadline: Instant,
        on_progress: &dyn Fn(),
    ) {
        if self.can_scan || self.pagemap.is_none() {
            return;
        }

        let (large, small): (Vec<_>, Vec<_>) = mappings
            .map(|mapping| mapping.range.clone())
            .partition(is_large);
        for address in small.iter().flat_map(|range| [range.start, range.end]) {
            let shadow = address / ASAN_SCALE + ASAN_SHADOW;
            self.occupied.insert(shadow / WINDOW);
        }

        for range in large {
            self.search(range, Pages::All, deadline, on_progress, &mut Vec::new());
        }
    }

    /// Call it when the process has run since the last call of [`Resident::runs`].
    pub fn forget_sizes(&mut self) {
        self.sizes = None;
    }

    /// The search of a large mapping is given up at the deadline.
    pub fn runs(&mut self, mapping: &Mapping, pages: Pages, deadline: Instant) -> Runs {
        let range = mapping.range.clone();
        let mut ranges = Vec::new();

        let are_all = match &self.pagemap {
            Some(pagemap) if self.can_scan => {
                or_log(pagemap.scan(range, pages, &mut ranges)).is_some()
            }
            Some(pagemap) if !is_large(&range) => {
                or_log(pagemap.read(range, pages, &mut ranges)).is_some()
            }
            Some(_) => self.search(range, pages, deadline, &|| {}, &mut ranges),
            None => self.guess(mapping, &mut ranges),
        };
        Runs { ranges, are_all }
    }

    /// Without `pagemap`, as under gVisor, any page of a mapping that has some may be one of them.
    /// Reading the others would make them resident, so a large mapping that is mostly empty is left
    /// out. Returns whether `runs` covers all pages.
    fn guess(&mut self, mapping: &Mapping, runs: &mut Vec<Range<u64>>) -> bool {
        let range = mapping.range.clone();
        let size = self.size_of(&range);
        if size == Some(0) || (mapping.file.is_some() && !mapping.writable) {
            return true;
        }

        let is_sparse =
            is_large(&range) && size.is_none_or(|size| size < (range.end - range.start) / 4);
        if is_sparse {
            return false;
        }
        runs.push(range);
        true
    }

    /// Reads `pagemap` a window at a time, starting with the windows that had pages before. The
    /// deadline applies only to the others. Returns whether all pages were found.
    fn search(
        &mut self,
        range: Range<u64>,
        pages: Pages,
        deadline: Instant,
        on_progress: &dyn Fn(),
        runs: &mut Vec<Range<u64>>,
    ) -> bool {
        let expected = self.size_of(&range).unwrap_or(u64::MAX);
        let Some(pagemap) = &self.pagemap else {
            return false;
        };

        let windows = range.start / WINDOW..range.end.div_ceil(WINDOW);
        let known: BTreeSet<u64> = self.occupied.range(windows.clone()).copied().collect();
        let others = windows.filter(|window| !known.contains(window));

        let mut found = 0;
        let mut is_whole = true;
        for window in known.iter().copied().chain(others) {
            if found >= expected {
                break;
            }

            let is_in_time = known.contains(&window) || Instant::now() < deadline;
            if !is_in_time {
                log::debug!("no time to search all of the mapping at {:#x}", range.start);
                is_whole = false;
                break;
            }

            let part = range.start.max(window * WINDOW)..range.end.min((window + 1) * WINDOW);
            let Some(bytes) = or_log(pagemap.read(part, pages, runs)) else {
                is_whole = false;
                break;
            };
            if bytes > 0 {
                self.occupied.insert(window);
            }
            found += bytes;
            on_progress();
        }

        runs.sort_unstable_by_key(|run| run.start);
        is_whole
    }

    /// How many bytes of a mapping are in memory or in swap.
    fn size_of(&mut self, range: &Range<u64>) -> Option<u64> {
        let sizes = self.sizes.get_or_insert_with(|| read_sizes(self.process));
        sizes.get(&range.start).copied()
    }
}

fn can_scan(pagemap: &Pagemap) -> bool {
    pagemap
        .scan(0..page_size(), Pages::All, &mut Vec::new())
        .inspect_err(|error| log::debug!("no PAGEMAP_SCAN, so pagemap is read: {error}"))
        .is_ok()
}

fn or_log<T>(result: io::Result<T>) -> Option<T> {
    result
        .inspect_err(|error| log::debug!("cannot read pagemap: {error}"))
        .ok()
}

fn is_large(range: &Range<u64>) -> bool {
    range.end - range.start > WINDOW
}

fn read_sizes(process: &Process) -> FxHashMap<u64, u64> {
    let usages = smaps::read(process)
        .inspect_err(|error| log::debug!("process {}: cannot read smaps: {error}", process.pid()))
        .unwrap_or_default();
    let size = |(range, usage): (Range<u64>, Usage)| (range.start, usage.resident + usage.swap);
    usages.into_iter().map(size).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn the_few_pages_of_a_large_reservation_are_found_on_any_kernel() {
        let mut memory = memmap2::MmapOptions::new()
            .len(8 << 30)
            .no_reserve_swap()
            .map_anon()
            .unwrap();
        let offsets = [1 << 20, 3 << 30, 7 << 30];
        for offset in offsets {
            memory[offset] = 1;
        }
        // This keeps it from merging with its neighbours.
        memory.advise(memmap2::Advice::Random).unwrap();

        let process = Process::open(std::process::id() as i32).unwrap();
        let start = memory.as_ptr() as u64;
        let mapping = process
            .mappings()
            .unwrap()
            .into_iter()
            .find(|mapping| mapping.range.start == start)
            .unwrap();
        let has_all = |runs: &Runs| {
            let is_found = |offset: &usize| {
                runs.ranges
                    .iter()
                    .any(|run| run.contains(&(start + *offset as u64)))
            };
            let bytes: u64 = runs.ranges.iter().map(|run| run.end - run.start).sum();
            runs.are_all && offsets.iter().all(is_found) && bytes <= 6 << 20
        };

        let later = Instant::now() + Duration::from_secs(600);
        assert!(has_all(&Resident::new(&process).runs(
            &mapping,
            Pages::All,
            later
        )));

        let mut on_old_kernel = Resident {
            can_scan: false,
            ..Resident::new(&process)
        };
        assert!(
            !on_old_kernel
                .runs(&mapping, Pages::All, Instant::now())
                .are_all
        );

        // Without signs of life, the watchdog of the tracer would give up on a long survey.
        let signs = std::cell::Cell::new(0);
        on_old_kernel.survey([&mapping].into_iter(), later, &|| {
            signs.set(signs.get() + 1)
        });
        assert!(signs.get() >= (7 << 30) / WINDOW);
        assert!(has_all(&on_old_kernel.runs(
            &mapping,
            Pages::All,
            Instant::now()
        )));
    }
}
