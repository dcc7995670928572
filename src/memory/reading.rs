//! One pass over a process's memory. It is all that `--consistent` pauses the process for.

use super::glibc::{self, Arenas, Walk};
use super::pages::{Cursor, PageReader, saved_part};
use super::scanner::{Outside, Scanner, Sightings};
use super::threads::ThreadMemory;
use crate::elf::Svma;
use crate::inject::held::ThreadState;
use crate::module::Placed;
use crate::sys::{Tid, page_size};
use crate::target::Process;
use crate::target::maps::{self, Mapping};
use crate::target::ranges::Ranges;
use crate::target::resident::Resident;
use std::io;
use std::ops::Range;

/// What is known before the memory is read.
#[derive(Clone)]
pub struct Plan {
    pub modules: Vec<Placed>,
    pub program: Option<Placed>,
    /// The modules that may have glibc's main arena.
    pub libcs: Vec<Placed>,
    /// Vtables are to be counted in all anonymous memory, because another allocator is in use.
    pub counts_objects: bool,
    /// How much of our own memory the blocks may take.
    pub budget: u64,
}

#[derive(Default)]
pub struct Reading {
    pub seen: Sightings,
    /// `None` if glibc's allocator has not been used.
    pub arena_count: Option<usize>,
    pub walk: Walk,
    /// What the arenas say they have.
    pub system_bytes: u64,
    pub fast_chunks: Vec<u64>,
    /// The variables of each module.
    pub globals: Vec<(Placed, Outside)>,
    pub threads: Vec<(Tid, Outside)>,
    /// All other memory that the process has written to.
    pub others: Vec<Outside>,
    /// How many threads have registers that we have not seen.
    pub unknown_registers: usize,
    /// Whether some memory could not be found or read, besides what is in swap.
    pub is_incomplete: bool,
    pub heap_ranges: Vec<Range<u64>>,
    pub stack_ranges: Vec<Range<u64>>,
    pub variable_ranges: Vec<Range<u64>>,
}

struct Pass<'a> {
    process: &'a Process,
    plan: &'a Plan,
    mappings: &'a [Mapping],
    scanner: Scanner<'a>,
    arenas: Option<Arenas>,
    reading: Reading,
}

/// `held` has the threads that are stopped meanwhile. `on_read` is told of the bytes as they are read.
pub fn read(
    process: &Process,
    plan: &Plan,
    held: &[ThreadState],
    on_read: &mut dyn FnMut(u64),
) -> io::Result<Reading> {
    let reader = PageReader::open(process)?;
    let mut mappings = process.mappings()?;
    if !process.has_all_memory() {
        mappings.iter_mut().for_each(|it| cut_unsaved(process, it));
    }
    let mut data = plan.libcs.iter().flat_map(variables_of);

    let mut pass = Pass {
        process,
        plan,
        mappings: &mappings,
        arenas: data.find_map(|range| glibc::find_arenas(&reader, range)),
        scanner: Scanner::new(Cursor::new(&reader, on_read), &mappings, plan.budget),
        reading: Reading {
            is_incomplete: process.warning().is_some(),
            ..Reading::default()
        },
    };

    // A list that grows leads to our blocks from its head as it was before. A queue does from its
    // head as it is afterwards.
    pass.scan_roots(held);
    pass.walk_heaps();
    pass.scan_other_memory();
    if process.can_run() && held.is_empty() {
        pass.scan_roots(held);
    }

    if let Some(arenas) = &pass.arenas {
        pass.reading.fast_chunks = arenas.fast_chunks(&reader);
    }
    pass.scanner.seen.blocks.finish();
    Ok(Reading {
        seen: pass.scanner.seen,
        arena_count: pass.arenas.as_ref().map(Arenas::count),
        ..pass.reading
    })
}

/// A damaged core can claim terabytes for a stack or a heap, of which it has nothing to read.
fn cut_unsaved(core: &Process, mapping: &mut Mapping) {
    const MAX_UNSAVED: u64 = 64 << 20;

    let saved_end = saved_part(core, mapping).map_or(mapping.range.start, |saved| saved.end);
    mapping.range.end = mapping.range.end.min(saved_end.saturating_add(MAX_UNSAVED));
}

fn variables_of(placed: &Placed) -> impl Iterator<Item = Range<u64>> {
    let segments = placed.module.elf.segments.iter();
    let writable = segments.filter(|segment| segment.is_load() && segment.writable);
    writable.map(|segment| {
        let start = placed.address(Svma(segment.address));
        start..start.saturating_add(segment.memory_size)
    })
}

impl Pass<'_> {
    /// Scans the parts of a range that are in ordinary mappings.
    fn scan(&mut self, range: Range<u64>) -> Vec<Outside> {
        let first = (self.mappings).partition_point(|it| it.range.end <= range.start);
        let overlapping = self.mappings[first..].iter();
        let overlapping = overlapping.take_while(|it| it.range.start < range.end);

        let mut scanned = Vec::new();
        for mapping in overlapping.filter(|it| !it.is_special()) {
            let part = range.start.max(mapping.range.start)..range.end.min(mapping.range.end);
            self.scanner.cursor.limit = part.end;
            self.scanner.cursor.forget();
            scanned.push(self.scanner.scan_outside(part));
        }
        scanned
    }

    fn scan_roots(&mut self, held: &[ThreadState]) {
        let main_arena = Ranges::new(self.arenas.as_ref().map(Arenas::main_struct));
        for placed in &self.plan.modules {
            for range in variables_of(placed) {
                for part in main_arena.gaps_in(&range) {
                    let scanned = self.scan(part).into_iter();
                    (self.reading.globals).extend(scanned.map(|it| (placed.clone(), it)));
                }
                self.reading.variable_ranges.push(range);
            }
        }

        self.reading.unknown_registers = 0;
        let program = self.plan.program.as_ref().map(|it| &it.module.elf);
        for tid in self.process.live_threads() {
            let state = held.iter().find(|it| it.tid == tid && it.is_stopped);
            let thread = ThreadMemory::of(self.process, tid, state, self.mappings, program);

            let mut scanned = vec![Outside::of_registers(thread.registers.into_iter())];
            for range in thread.in_use {
                scanned.extend(self.scan(range));
            }
            let scanned = scanned.into_iter().map(|it| (thread.tid, it));
            self.reading.threads.extend(scanned);
            self.reading.stack_ranges.extend(thread.stack);
            self.reading.unknown_registers += usize::from(!thread.has_all_registers);
        }
    }

    fn walk_heaps(&mut self) {
        let Some(arenas) = &self.arenas else { return };
        let reader = self.scanner.cursor.reader;
        self.reading.system_bytes = arenas.system_bytes(reader);

        let mut named = self.mappings.iter().rev();
        let brk_heap = named.find(|it| it.path.as_os_str() == "[heap]");
        let mut heaps = arenas.heaps(reader, brk_heap.map(|it| it.range.clone()));
        heaps.sort_by_key(|heap| heap.chunks.start);
        heaps.dedup_by(|next, kept| next.chunks.start < kept.chunks.end);

        for mut heap in heaps {
            let Some(limit) = room_from(heap.chunks.start, self.mappings) else {
                continue;
            };
            heap.chunks.end = heap.chunks.end.min(limit);
            let start = heap.info.unwrap_or(heap.chunks.start);
            self.reading.heap_ranges.push(start..heap.chunks.end);

            self.scanner.cursor.forget();
            let end = (self.reading.walk).heap(&mut self.scanner, arenas, heap, limit);
            self.reading.heap_ranges.push(start..end);
        }
    }

    fn scan_other_memory(&mut self) {
        let reading = &self.reading;
        let known = [
            &reading.heap_ranges,
            &reading.stack_ranges,
            &reading.variable_ranges,
        ];
        let known = Ranges::new(known.into_iter().flatten().cloned());
        let mut resident = Resident::new(self.process);

        for mapping in self.mappings {
            let is_constant = mapping.file.is_some() && !mapping.writable;
            let gaps = known.gaps_in(&mapping.range);
            if mapping.is_special() || is_constant || gaps.is_empty() {
                continue;
            }

            let (runs, are_all) = self.scanner.cursor.reader.runs(&mut resident, mapping);
            self.reading.is_incomplete |= !are_all;
            let runs = Ranges::new(runs);
            for gap in gaps {
                self.scan_gap(gap, &runs, mapping.file.is_none());
            }
        }
    }

    /// Scans the resident `runs` of memory that is not known to be anything. If it is anonymous, any
    /// of its pages may be the first of a chunk.
    fn scan_gap(&mut self, gap: Range<u64>, runs: &Ranges, is_anonymous: bool) {
        let reader = self.scanner.cursor.reader;
        let scattered = self.arenas.as_ref().filter(|it| it.is_scattered(reader));
        let top = scattered.and_then(|arenas| arenas.main_top(reader));
        let has_chunks = is_anonymous && self.arenas.is_some();
        self.scanner.cursor.forget();

        let mut at = gap.start;
        for run in runs.within(&gap) {
            at = at.max(run.start);
            while at < run.end {
                self.scanner.cursor.limit = run.end;
                if has_chunks && let Some(end) = self.take_chunks(at..gap.end, runs, top) {
                    self.reading.heap_ranges.push(at..end);
                    at = end;
                    continue;
                }

                let page = at..run.end.min((at + 1).next_multiple_of(page_size()));
                at = page.end;
                if self.plan.counts_objects && is_anonymous {
                    self.scanner.count_addresses(page.clone());
                }
                let scanned = self.scanner.scan_outside(page);
                if scanned.pointers().next().is_some() {
                    self.reading.others.push(scanned);
                }
            }
        }
    }

    /// Takes the chunk or the piece of a scattered arena with which a range starts, and returns
    /// where that ends. `top` is the top chunk of such an arena.
    fn take_chunks(&mut self, range: Range<u64>, runs: &Ranges, top: Option<u64>) -> Option<u64> {
        if !range.start.is_multiple_of(page_size()) {
            return None;
        }
        self.scanner.cursor.seek(range.start);
        let header = self.scanner.cursor.pair(range.start)?;

        let block = glibc::mapped_block(range.start, header).filter(|it| it.end <= range.end);
        let Some(block) = block else {
            return self.reading.walk.piece(&mut self.scanner, range, top?);
        };
        self.scanner.cursor.limit = block.end;
        self.scanner.add_block(block.clone(), runs.within(&block));
        self.scanner.seen.blocks.end_span();
        Some(block.end)
    }
}

/// How far a heap that starts at an address can reach: through anonymous memory, and into the free
/// addresses after that.
fn room_from(start: u64, mappings: &[Mapping]) -> Option<u64> {
    const MOST_GROWTH: u64 = 1 << 30;

    let following = &mappings[maps::position(mappings, start)?..];
    let mut end = following[0].range.start;
    for mapping in following {
        let is_huge_pages = mapping.path.starts_with("/anon_hugepage");
        let is_anonymous = (mapping.file.is_none() || is_huge_pages) && !mapping.is_special();
        if mapping.range.start > end || !is_anonymous {
            return Some(mapping.range.start.min(end.saturating_add(MOST_GROWTH)))
                .filter(|&it| it > start);
        }
        end = mapping.range.end;
    }
    Some(end)
}
