//! The pause of a leak scan: holding the threads still, and collecting every word that may point to a tracked block.

use crate::arch::{RED_ZONE, REGISTER_COUNT};
use crate::inject::borrow;
use crate::inject::moment::{self, Moment, Watch};
use crate::stop::{Lifeline, Stopped, Stops};
use crate::sys::{self, Tid};
use crate::target::Process;
use crate::target::maps::{self, Mapping};
use crate::target::thread::{Position, Schedule};
use rustc_hash::{FxHashMap, FxHashSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_PAUSE: Duration = Duration::from_secs(10);
const MAX_POINTERS: usize = 100_000_000;
const ROUNDS: usize = 4;
const PAGE: u64 = 4096;
const CHUNK: u64 = 1 << 20;

/// The parts of the address space that have tracked blocks, coarsely.
#[derive(Default)]
pub struct Granules {
    set: FxHashSet<u64>,
    span: Range<u64>,
}

impl Granules {
    const BITS: u32 = 18;

    pub fn new(blocks: impl Iterator<Item = Range<u64>>) -> Granules {
        let set: FxHashSet<u64> =
            blocks.flat_map(|block| block.start >> Self::BITS..=block.end >> Self::BITS).collect();
        Granules { span: set.iter().min().map_or(0, |&first| first)..set.iter().max().map_or(0, |last| last + 1), set }
    }

    pub fn has(&self, address: u64) -> bool {
        self.span.contains(&(address >> Self::BITS)) && self.set.contains(&(address >> Self::BITS))
    }
}

pub struct Scan {
    /// Where a word is and what it holds, by address. Registers are at 0.
    pub pointers: Vec<(u64, u64)>,
    /// Thread stacks and file mappings: memory that is no allocator's.
    pub foreign: Vec<Range<u64>>,
    /// Sleeping threads that were not disturbed, and whose registers are therefore unknown.
    pub undisturbed: usize,
    pub pause: Duration,
}

/// Calls `on_still` after the last read, while the threads are still held.
pub fn scan(
    process: &Process,
    lifeline: Arc<Lifeline>,
    granules: &Granules,
    skipped: Range<u64>,
    on_still: impl FnOnce(),
) -> Result<Scan, String> {
    let _awake = sys::signal::defer_suspension();
    let (mut stops, start) = (Stops::new(lifeline), Instant::now());
    let (mut held, mut watch) = (FxHashMap::default(), Watch::default());
    for _ in 0..ROUNDS {
        let asleep = hold(process, &mut stops, &mut watch, &mut held)?;
        let mappings = process.mappings().map_err(|error| sys::reason(&error))?;
        let mut scan =
            Scan { pointers: Vec::new(), foreign: Vec::new(), undisturbed: asleep.len(), pause: Duration::ZERO };
        let mut unused = vec![skipped.clone()];
        for (sp, thread_pointer) in registers(process, &held, &asleep, &mut scan) {
            let Some(stack) = maps::position(&mappings, sp).map(|index| &mappings[index]) else { continue };
            scan.foreign.push(stack.range.clone());
            // Below the stack pointer is only what calls have left behind, if the mapping is nothing but that stack.
            let has_guard =
                maps::position(&mappings, stack.range.start - 1).is_some_and(|index| !mappings[index].readable);
            let is_own = thread_pointer.is_some_and(|block| has_guard && (sp..stack.range.end).contains(&block));
            if is_own || stack.path.as_os_str() == "[stack]" {
                unused.push(stack.range.start..sp.saturating_sub(RED_ZONE));
            }
        }
        scan.pointers.retain(|&(_, value)| granules.has(value));
        scan.foreign
            .extend(mappings.iter().filter(|mapping| mapping.file.is_some()).map(|mapping| mapping.range.clone()));
        let mut reader =
            Reader { process, pages: File::open(process.path("pagemap")).ok(), buffer: vec![0; CHUNK as usize] };
        for mapping in mappings.iter().filter(|mapping| is_scanned(mapping)) {
            let dead = unused.iter().find(|range| range.contains(&mapping.range.start));
            let from = dead.map_or(mapping.range.start, |dead| dead.end & !7);
            for chunk in (from & !(PAGE - 1)..mapping.range.end).step_by(CHUNK as usize) {
                reader.read(chunk..(chunk + CHUNK).min(mapping.range.end), |address, value| {
                    if granules.has(value) && address >= from && !skipped.contains(&address) {
                        scan.pointers.push((address, value));
                    }
                });
                while stops.next().is_some() {}
                if start.elapsed() > MAX_PAUSE || scan.pointers.len() > MAX_POINTERS {
                    return Err(
                        "its memory is too large to be read within a pause of 10 s and 100 million pointers".into()
                    );
                }
            }
        }
        let has_stayed = |(&tid, before): (&Tid, &Option<Schedule>)| moment::schedule(process, tid) == *before;
        if asleep.iter().all(has_stayed) {
            on_still();
            return Ok(Scan { pause: start.elapsed(), ..scan });
        }
    }
    Err("threads that cannot be stopped without harm kept waking up during the scan".into())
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
                    held.extend(borrow::stop(stops, process, tid).ok().flatten().map(|stopped| (tid, stopped)));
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

/// Adds what the threads have in their registers, and returns each one's stack pointer and thread pointer.
fn registers(
    process: &Process,
    held: &FxHashMap<Tid, Stopped>,
    asleep: &FxHashMap<Tid, Option<Schedule>>,
    scan: &mut Scan,
) -> Vec<(u64, Option<u64>)> {
    let mut stacks = Vec::new();
    for (&tid, registers) in held.iter().filter_map(|(tid, stopped)| Some((tid, stopped.registers?))) {
        let general = (0..REGISTER_COUNT as u16).filter_map(|number| registers.get(gimli::Register(number)));
        // No vector register lives across a call, so those of a thread in the kernel hold only stale copies.
        let extended =
            held[&tid].returning.map_or_else(|| sys::ptrace::extended_state(tid).unwrap_or_default(), |_| Vec::new());
        let vector = extended.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
        scan.pointers.extend(general.chain(vector).map(|value| (0, value)));
        stacks.push((registers.sp(), sys::ptrace::registers(tid).ok().map(|registers| registers.fs_base)));
    }
    for &tid in asleep.keys() {
        let position = process.read_thread_file(tid, "syscall").ok().and_then(|text| Position::parse(&text));
        if let Some(Position::Blocked { call, sp, .. }) = position {
            scan.pointers.extend(call.iter().flat_map(|call| call.args).map(|value| (0, value)));
            stacks.push((sp, None));
        }
    }
    stacks
}

/// Reading a device's memory can act on the device.
fn is_scanned(mapping: &Mapping) -> bool {
    let is_device = mapping.path.starts_with("/dev")
        && !mapping.path.starts_with("/dev/shm")
        && !mapping.path.starts_with("/dev/zero");
    mapping.readable && mapping.writable && !is_device
}

struct Reader<'a> {
    process: &'a Process,
    pages: Option<File>,
    buffer: Vec<u8>,
}

impl Reader<'_> {
    /// Pages that were never touched are left out. Reading them would cost the target page tables.
    fn read(&mut self, range: Range<u64>, mut visit: impl FnMut(u64, u64)) {
        const PRESENT_OR_SWAPPED: u8 = 0xc0;
        let mut entries = vec![[u8::MAX; 8]; ((range.end - range.start) / PAGE) as usize];
        if let Some(pages) = &self.pages {
            let _ = pages.read_exact_at(entries.as_flattened_mut(), range.start / PAGE * 8);
        }
        let is_there = |entry: &[u8; 8]| entry[7] & PRESENT_OR_SWAPPED != 0;
        let mut address = range.start;
        for run in entries.chunk_by(|a, b| is_there(a) == is_there(b)) {
            let length = run.len() * PAGE as usize;
            let read = if is_there(&run[0]) { self.process.read(address, &mut self.buffer[..length]) } else { 0 };
            for (&word, at) in self.buffer[..read].as_chunks().0.iter().zip((address..).step_by(8)) {
                visit(at, u64::from_ne_bytes(word));
            }
            address += length as u64;
        }
    }
}
