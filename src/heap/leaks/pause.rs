//! The pause of a leak scan: holding the threads still, and reading all that may point to a tracked
//! block.

use super::in_kernel::KernelObjects;
use super::memory::{self, MemoryReader};
use super::pointers::{Granules, Pointers};
use super::stacks::PausedStack;
use crate::arch::REGISTER_COUNT;
use crate::inject::held::{HeldThreads, Sleepers, ThreadState};
use crate::model::heap::Doubt;
use crate::stop::Watchdog;
use crate::sys;
use crate::target::Process;
use crate::target::maps::{self, Mapping};
use crate::target::resident::Resident;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_PAUSE: Duration = Duration::from_secs(10);
const MAX_POINTERS: usize = 100_000_000;
const TOO_LARGE: &str =
    "its memory is too large to be read within a pause of 10 s and 100 million pointers";
/// How often the memory is read, if a thread that was left asleep wakes each time.
const ROUNDS: usize = 4;
/// How long the search for resident pages may take on an old kernel: before the pause, and in it.
const MAX_SURVEY: Duration = Duration::from_secs(60);
const MAX_SEARCH: Duration = Duration::from_millis(500);

/// What was found during the pause.
#[derive(Default)]
pub struct Scan {
    pub pointers: Pointers,
    /// Thread stacks and file mappings: memory that is no allocator's.
    pub foreign: Vec<Range<u64>>,
    pub stacks: Vec<PausedStack>,
    /// How many threads were left asleep, so that some of their registers are unknown.
    pub sleepers: usize,
    /// Why a pointer to any block may have been missed.
    pub doubt: Option<Doubt>,
    pub pause: Duration,
}

/// Pauses the process and collects its pointers. It calls `on_still` after the last read, while the
/// threads are still held. `skipped` is the agent's memory.
pub fn scan(
    process: &Process,
    watchdog: Arc<Watchdog>,
    granules: &Granules,
    skipped: Range<u64>,
    on_still: impl FnOnce(),
) -> Result<Scan, String> {
    let mut scanner = Scanner::prepare(process, &watchdog, granules, skipped)?;

    // If we were suspended now, the process would stay paused.
    let _awake = sys::signal::defer_suspension();
    let mut threads = HeldThreads::new(process, watchdog);
    let start = Instant::now();

    for _ in 0..ROUNDS {
        let sleepers = threads.hold_all()?;
        let mappings = read_mappings(process)?;

        let mut scan = scanner.scan_roots(&threads, &sleepers, &mappings);
        scanner.scan_memory(&mut scan, &mut threads, &mappings, start)?;

        if threads.have_slept_on(&sleepers) {
            on_still();
            scan.pause = start.elapsed();
            return Ok(scan);
        }
        log::debug!("a thread woke during the scan for leaks, which starts over");
    }
    Err("threads that cannot be stopped without harm kept waking up during the scan".into())
}

fn read_mappings(process: &Process) -> Result<Vec<Mapping>, String> {
    process.mappings().map_err(|error| sys::reason(&error))
}

fn scanned<'a>(
    mappings: &'a [Mapping],
    skipped: &'a Range<u64>,
) -> impl Iterator<Item = &'a Mapping> {
    mappings
        .iter()
        .filter(|mapping| !skipped.contains(&mapping.range.start) && !mapping.is_special())
}

/// What every round of a scan needs.
struct Scanner<'a> {
    process: &'a Process,
    granules: &'a Granules,
    skipped: Range<u64>,
    resident: Resident<'a>,
    kernel_objects: KernelObjects,
    reader: MemoryReader<'a>,
}

impl<'a> Scanner<'a> {
    /// Does all that can be done before the pause.
    fn prepare(
        process: &'a Process,
        watchdog: &Watchdog,
        granules: &'a Granules,
        skipped: Range<u64>,
    ) -> Result<Scanner<'a>, String> {
        let mut resident = Resident::new(process);
        let mappings = read_mappings(process)?;
        let deadline = Instant::now() + MAX_SURVEY;
        resident.survey(scanned(&mappings, &skipped), deadline, &|| watchdog.beat());

        Ok(Scanner {
            process,
            granules,
            skipped,
            resident,
            kernel_objects: KernelObjects::list(process),
            reader: MemoryReader::new(process),
        })
    }

    /// Starts a scan with the pointers that are not in memory: the kernel's, and the registers.
    fn scan_roots(&self, threads: &HeldThreads, sleepers: &Sleepers, mappings: &[Mapping]) -> Scan {
        let mut scan = Scan {
            sleepers: sleepers.len(),
            doubt: self.kernel_objects.doubt,
            ..Scan::default()
        };

        for value in self.kernel_objects.values(self.process) {
            scan.pointers.add_root(value, self.granules);
        }
        for thread in threads.states(sleepers) {
            self.add_thread(&mut scan, thread, mappings);
        }

        let files = mappings.iter().filter(|mapping| mapping.file.is_some());
        scan.foreign.extend(files.map(|file| file.range.clone()));
        scan
    }

    fn add_thread(&self, scan: &mut Scan, thread: ThreadState, mappings: &[Mapping]) {
        let registers = thread.registers;
        let numbers = (0..REGISTER_COUNT as u16).map(gimli::Register);
        let general = numbers.filter_map(|number| registers.get(number));
        for value in general.chain(thread.vectors) {
            scan.pointers.add_root(value, self.granules);
        }

        if let Some(stack) = PausedStack::copy(self.process, thread.tid, registers, mappings) {
            scan.foreign.push(stack.bounds.clone());
            scan.stacks.push(stack);
        } else if let Some(index) = maps::position(mappings, registers.sp()) {
            scan.foreign.push(mappings[index].range.clone());
        }
    }

    /// Adds the pointers in every resident page that may have been written. The pause began at
    /// `start`.
    fn scan_memory(
        &mut self,
        scan: &mut Scan,
        threads: &mut HeldThreads,
        mappings: &[Mapping],
        start: Instant,
    ) -> Result<(), String> {
        self.resident.forget_sizes();
        let mut search_left = MAX_SEARCH;

        for mapping in scanned(mappings, &self.skipped) {
            let began = Instant::now();
            let pages = memory::written_pages(mapping);
            let runs = self.resident.runs(mapping, pages, began + search_left);
            search_left = search_left.saturating_sub(began.elapsed());
            if !runs.are_all {
                scan.doubt.get_or_insert(Doubt::Unread);
            }

            for chunk in runs.ranges.into_iter().flat_map(memory::chunks) {
                let pointers = &mut scan.pointers;
                if !self.reader.collect(mapping, chunk, pointers, self.granules) {
                    scan.doubt.get_or_insert(Doubt::Unread);
                }

                threads.release_late_stops();
                if start.elapsed() > MAX_PAUSE || scan.pointers.len() > MAX_POINTERS {
                    return Err(TOO_LARGE.into());
                }
            }
        }
        Ok(())
    }
}
