//! The pause of a leak scan: holding the threads still, and reading all that may point to a tracked
//! block.

use super::in_kernel::Keepers;
use super::pointers::{Granules, Pointers};
use super::stacks::PausedStack;
use crate::arch::{REGISTER_COUNT, Registers};
use crate::inject::moment::{self, Moment, Watch};
use crate::inject::stopping;
use crate::model::heap::Doubt;
use crate::stop::{Stopped, Stops, Watchdog};
use crate::sys::page_size;
use crate::sys::pagemap::Pages;
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::maps::{self, Mapping};
use crate::target::resident::Resident;
use crate::target::thread::{Position, Schedule};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_PAUSE: Duration = Duration::from_secs(10);
const MAX_POINTERS: usize = 100_000_000;
const ROUNDS: usize = 4;
/// How long the search for resident pages may take on an old kernel: before the pause, and in it.
const MAX_SURVEY: Duration = Duration::from_secs(60);
const MAX_SEARCH: Duration = Duration::from_millis(500);
const CHUNK: usize = 1 << 20;

#[derive(Default)]
pub struct Scan {
    pub pointers: Pointers,
    /// Thread stacks and file mappings: memory that is no allocator's.
    pub foreign: Vec<Range<u64>>,
    pub stacks: Vec<PausedStack>,
    /// Sleeping threads that were not disturbed, and whose registers are therefore unknown.
    pub undisturbed: usize,
    /// Why a pointer to any block may have been missed.
    pub doubt: Option<Doubt>,
    pub pause: Duration,
}

/// Calls `on_still` after the last read, while the threads are still held. `skipped` is the agent's
/// memory.
pub fn scan(
    process: &Process,
    watchdog: Arc<Watchdog>,
    granules: &Granules,
    skipped: Range<u64>,
    on_still: impl FnOnce(),
) -> Result<Scan, String> {
    let read_mappings = || process.mappings().map_err(|error| sys::reason(&error));
    let is_scanned =
        |mapping: &&Mapping| !skipped.contains(&mapping.range.start) && !is_special(mapping);
    let mut resident = Resident::new(process);
    resident.survey(
        read_mappings()?.iter().filter(is_scanned),
        Instant::now() + MAX_SURVEY,
        &|| watchdog.beat(),
    );
    let keepers = Keepers::list(process);
    let mut reader = Reader {
        process,
        memory: File::open(process.path("mem")).ok(),
        buffer: vec![0; CHUNK + 16],
    };

    let _awake = sys::signal::defer_suspension();
    let mut stops = Stops::new(watchdog);
    let mut held = FxHashMap::default();
    let mut watch = Watch::default();
    let start = Instant::now();

    for _ in 0..ROUNDS {
        let asleep = hold(process, &mut stops, &mut watch, &mut held)?;
        let mappings = read_mappings()?;

        let doubt = keepers.has_io_uring.then_some(Doubt::IoUring);
        let mut scan = Scan {
            undisturbed: asleep.len(),
            doubt,
            ..Scan::default()
        };
        keepers
            .values(process)
            .into_iter()
            .for_each(|value| scan.pointers.add_root(value, granules));
        for (tid, registers, vectors) in thread_states(process, &held, &asleep) {
            let general = (0..REGISTER_COUNT as u16)
                .filter_map(|number| registers.get(gimli::Register(number)));
            general
                .chain(vectors)
                .for_each(|value| scan.pointers.add_root(value, granules));
            scan.add_stack(process, tid, registers, &mappings);
        }
        scan.foreign.extend(
            mappings
                .iter()
                .filter(|it| it.file.is_some())
                .map(|it| it.range.clone()),
        );

        resident.forget_sizes();
        let mut search_left = MAX_SEARCH;
        for mapping in mappings.iter().filter(is_scanned) {
            let began = Instant::now();
            let runs = resident.runs(mapping, written_pages(mapping), began + search_left);
            search_left = search_left.saturating_sub(began.elapsed());
            scan.doubt = scan.doubt.or((!runs.are_all).then_some(Doubt::Unread));

            for chunk in runs.ranges.into_iter().flat_map(chunks) {
                reader.read(mapping, chunk, &mut scan, granules);
                while stops.next().is_some() {}
                if start.elapsed() > MAX_PAUSE || scan.pointers.len() > MAX_POINTERS {
                    return Err(
                        "its memory is too large to be read within a pause of 10 s and 100 million pointers".into()
                    );
                }
            }
        }

        let has_stayed =
            |(&tid, before): (&Tid, &Option<Schedule>)| moment::schedule(process, tid) == *before;
        if asleep.iter().all(has_stayed) {
            on_still();
            return Ok(Scan {
                pause: start.elapsed(),
                ..scan
            });
        }
    }
    Err("threads that cannot be stopped without harm kept waking up during the scan".into())
}

impl Scan {
    fn add_stack(
        &mut self,
        process: &Process,
        tid: Tid,
        registers: Registers,
        mappings: &[Mapping],
    ) {
        let stack = PausedStack::copy(process, tid, registers, mappings);
        let mapping =
            || maps::position(mappings, registers.sp()).map(|index| mappings[index].range.clone());
        self.foreign.extend(
            stack
                .as_ref()
                .map(|stack| stack.bounds.clone())
                .or_else(mapping),
        );
        self.stacks.extend(stack);
    }
}

/// Stops every thread that comes to no harm by it, and returns the others.
fn hold(
    process: &Process,
    stops: &mut Stops,
    watch: &mut Watch,
    held: &mut FxHashMap<Tid, Stopped>,
) -> Result<FxHashMap<Tid, Option<Schedule>>, String> {
    let start = Instant::now();
    loop {
        let (mut asleep, mut is_settled) = (FxHashMap::default(), true);
        for tid in process.live_threads() {
            if held.contains_key(&tid) {
                continue;
            }
            let schedule = moment::schedule(process, tid);
            match watch.look(process, tid) {
                Moment::Gone => {}
                Moment::Parked | Moment::Asleep | Moment::Running | Moment::Suspended => {
                    held.extend(
                        stopping::stop(stops, process, tid)
                            .ok()
                            .flatten()
                            .map(|stopped| (tid, stopped)),
                    );
                    is_settled = false;
                }
                Moment::AsleepAfterCut | Moment::Timed | Moment::Engaged => {
                    is_settled &= process.stat(tid).is_none_or(|stat| stat.state != 'R');
                    asleep.insert(tid, schedule);
                }
            }
        }
        if is_settled {
            return Ok(asleep);
        } else if start.elapsed() > MAX_PAUSE / 5 {
            return Err("some of its threads cannot be stopped".into());
        }
        while stops.next().is_some() {}
    }
}

/// Each thread's general registers, as far as they are known, and the words of its vector
/// registers.
fn thread_states(
    process: &Process,
    held: &FxHashMap<Tid, Stopped>,
    asleep: &FxHashMap<Tid, Option<Schedule>>,
) -> impl Iterator<Item = (Tid, Registers, Vec<u64>)> {
    let of_held = held.iter().filter_map(|(&tid, stopped)| {
        // No vector register lives across a call, so those of a thread in the kernel hold only
        // stale copies.
        let state = stopped
            .returning
            .is_none()
            .then(|| sys::ptrace::extended_state(tid).ok())
            .flatten();
        let vectors = state
            .unwrap_or_default()
            .as_chunks()
            .0
            .iter()
            .map(|&word| u64::from_ne_bytes(word))
            .collect();
        Some((tid, stopped.registers?, vectors))
    });

    let of_asleep = asleep.keys().filter_map(|&tid| {
        let Position::Blocked { call, sp, pc } =
            Position::parse(&process.read_thread_file(tid, "syscall").ok()?)?
        else {
            return None;
        };
        Some((
            tid,
            Registers::of_blocked(pc, sp, call.as_ref()),
            Vec::new(),
        ))
    });
    of_held.chain(of_asleep)
}

/// Reading a device's memory can act on the device. `[vdso]`, `[vvar]` and `[vsyscall]` are the
/// kernel's.
fn is_special(mapping: &Mapping) -> bool {
    let is_device = mapping.path.starts_with("/dev") && !is_shared_memory(mapping);
    is_device || mapping.path.as_os_str().as_bytes().starts_with(b"[v")
}

fn is_shared_memory(mapping: &Mapping) -> bool {
    let path = mapping.path.as_os_str().as_bytes();
    ["/dev/shm/", "/dev/zero", "/memfd:", "/SYSV"]
        .iter()
        .any(|prefix| path.starts_with(prefix.as_bytes()))
}

/// The pages that the program may have written to. What it may do with them now says nothing:
/// tables are made read-only once they are filled, and secrets are kept without any access.
fn written_pages(mapping: &Mapping) -> Pages {
    if mapping.writable || is_shared_memory(mapping) {
        Pages::All
    } else {
        Pages::Anonymous
    }
}

fn chunks(run: Range<u64>) -> impl Iterator<Item = Chunk> {
    run.clone().step_by(CHUNK).map(move |start| {
        let end = run.end.min(start + CHUNK as u64);
        Chunk {
            range: start..end,
            has_more: end < run.end,
        }
    })
}

struct Chunk {
    range: Range<u64>,
    /// The word after it has contents too.
    has_more: bool,
}

struct Reader<'a> {
    process: &'a Process,
    /// Unlike `process_vm_readv`, this file can read a mapping that allows no access.
    memory: Option<File>,
    buffer: Vec<u8>,
}

impl Reader<'_> {
    fn read(
        &mut self,
        mapping: &Mapping,
        Chunk {
            mut range,
            has_more,
        }: Chunk,
        scan: &mut Scan,
        granules: &Granules,
    ) {
        while !range.is_empty() {
            let length = (range.end - range.start) as usize;
            let buffer = &mut self.buffer[..length + if has_more { 8 } else { 0 }];
            let copied = match &self.memory {
                _ if mapping.readable => self.process.read(range.start, buffer),
                Some(memory) => memory.read_at(buffer, range.start).unwrap_or(0),
                None => 0,
            };

            let taken = copied.min(length);
            self.buffer[copied..][..8].fill(0);
            scan.pointers
                .add_memory(range.start, &self.buffer[..taken + 8], granules);

            // The guard of a thread's stack can be a page that is listed, and that nobody can read.
            if taken < length && !mapping.readable {
                scan.doubt.get_or_insert(Doubt::Unread);
            }
            range.start += taken as u64 + page_size();
        }
    }
}
