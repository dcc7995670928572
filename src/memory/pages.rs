//! Reading memory without changing how much of it the process has.
//!
//! A read of a page that is not resident would bring it in, so `pagemap` is asked before each read.
//! The bytes come through `/proc/PID/mem`, because `process_vm_readv` makes the kernel copy every
//! page that the process still shares with a parent or a child.

use super::WORD;
use crate::sys::page_size;
use crate::sys::pagemap::{PageState, Pagemap, Pages};
use crate::target::Process;
use crate::target::maps::Mapping;
use crate::target::resident::Resident;
use std::cell::Cell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// How much is read at once. It stays in the processor's cache while it is scanned.
const WINDOW_SIZE: u64 = 256 << 10;
/// How long the resident pages of one mapping are looked for, on a kernel that cannot list them.
const MAX_SEARCH: Duration = Duration::from_secs(10);
/// How long one reading waits in all for pages that the kernel is moving, and how long at a time.
const MAX_WAIT_FOR_MOVES: Duration = Duration::from_secs(1);
const WAIT_FOR_MOVE: Duration = Duration::from_micros(100);

pub struct PageReader<'a> {
    process: &'a Process,
    /// `pagemap` and `mem`. A core has neither.
    files: Option<(Pagemap, File)>,
    /// What is left of [`MAX_WAIT_FOR_MOVES`].
    patience: Cell<Duration>,
}

/// A copy of some whole pages. Those that are not resident read as zeros.
#[derive(Default)]
struct Window {
    start: u64,
    bytes: Vec<u8>,
    states: Vec<PageState>,
}

impl<'a> PageReader<'a> {
    pub fn open(process: &'a Process) -> io::Result<PageReader<'a>> {
        let mut files = None;
        if process.has_all_memory() {
            let pagemap = Pagemap(File::open(process.path("pagemap"))?);
            files = Some((pagemap, File::open(process.path("mem"))?));
        }
        // With pages that really are in swap, the waits would be in vain.
        let status = process.status(process.live_thread());
        let patience = Cell::new(match status.and_then(|it| it.number::<u64>("VmSwap")) {
            Some(0) => MAX_WAIT_FOR_MOVES,
            _ => Duration::ZERO,
        });
        Ok(PageReader {
            process,
            files,
            patience,
        })
    }

    /// `None` unless all of them are resident.
    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut window = Window::default();
        self.load(address..address.checked_add(length)?, &mut window);

        let is_whole = window.states.iter().all(|&it| it == PageState::Resident);
        let bytes = window.bytes.get((address - window.start) as usize..)?;
        Some(bytes.get(..length as usize).filter(|_| is_whole)?.to_vec())
    }

    pub fn words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let bytes = self.bytes(address, N as u64 * WORD)?;
        Vec::from_iter(words_of(&bytes)).try_into().ok()
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.words(address).map(|[word]| word)
    }

    /// The parts of a mapping that have contents, and whether those are all.
    pub fn runs(&self, resident: &mut Resident, mapping: &Mapping) -> (Vec<Range<u64>>, bool) {
        if self.files.is_none() {
            return (Vec::from_iter(saved_part(self.process, mapping)), true);
        }

        let is_unwritten_file = mapping.file.is_some() && !mapping.is_shared_memory();
        let pages = if is_unwritten_file {
            Pages::Anonymous
        } else {
            Pages::All
        };
        let runs = resident.runs(mapping, pages, Instant::now() + MAX_SEARCH);
        (runs.ranges, runs.are_all)
    }

    /// Fills the window with the pages that have a part of `range`.
    fn load(&self, range: Range<u64>, window: &mut Window) {
        let page = page_size();
        let start = range.start - range.start % page;
        let end = range.end.checked_next_multiple_of(page).unwrap_or(start);
        let count = ((end - start) / page) as usize;

        window.start = start;
        window.bytes.resize((end - start) as usize, 0);
        window.states = match &self.files {
            Some((pagemap, _)) => self.settled_states(pagemap, start..end),
            None => vec![PageState::Resident; count],
        };
        window.states.resize(count, PageState::Absent);

        let mut index = 0;
        while index < count {
            let rest = window.states[index..].iter();
            let wanted = rest.take_while(|&&it| it == PageState::Resident).count();
            let bytes = &mut window.bytes[index * page as usize..];
            let address = start + index as u64 * page;

            let done = self.read(address, &mut bytes[..wanted * page as usize]) / page as usize;
            if done == 0 {
                bytes[..page as usize].fill(0);
                if wanted > 0 {
                    window.states[index] = PageState::Absent;
                }
            }
            index += done.max(1);
        }
    }

    /// A page that the kernel is moving, as it does to compact memory, looks like one in swap until
    /// it has arrived.
    fn settled_states(&self, pagemap: &Pagemap, range: Range<u64>) -> Vec<PageState> {
        loop {
            let states = pagemap.states(range.clone()).unwrap_or_default();
            if self.patience.get().is_zero() || !states.contains(&PageState::Swapped) {
                return states;
            }

            let start = Instant::now();
            std::thread::sleep(WAIT_FOR_MOVE);
            self.patience
                .update(|it| it.saturating_sub(start.elapsed()));
        }
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        match &self.files {
            _ if buffer.is_empty() => 0,
            Some((_, memory)) => memory.read_at(buffer, address).unwrap_or(0),
            None => self.process.read(address, buffer),
        }
    }
}

/// The part of a mapping that a core has, which is always its start.
pub fn saved_part(process: &Process, mapping: &Mapping) -> Option<Range<u64>> {
    let Range { start, end } = mapping.range;
    let page = page_size();
    let (mut saved, mut most) = (0, (end - start) / page);
    while saved < most {
        let middle = saved + (most - saved) / 2;
        match process.read_array::<1>(start + middle * page) {
            Some(_) => saved = middle + 1,
            None => most = middle,
        }
    }
    (saved > 0).then_some(start..start + saved * page)
}

pub fn words_of(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(u64::from_ne_bytes)
}

/// Reads memory in the order of its addresses, a window at a time.
pub struct Cursor<'a> {
    pub reader: &'a PageReader<'a>,
    window: Window,
    /// No window reaches beyond this address, after which a device may be mapped.
    pub limit: u64,
    /// It is told the size of each window that has been read.
    on_read: &'a mut dyn FnMut(u64),
}

/// A stretch of memory whose pages are all in one state.
pub struct Piece<'a> {
    pub start: u64,
    pub bytes: &'a [u8],
    pub state: PageState,
}

impl<'a> Cursor<'a> {
    pub fn new(reader: &'a PageReader<'a>, on_read: &'a mut dyn FnMut(u64)) -> Cursor<'a> {
        Cursor {
            reader,
            window: Window::default(),
            limit: 0,
            on_read,
        }
    }

    /// Makes the next read see the memory as it is then.
    pub fn forget(&mut self) {
        self.window.states.clear();
    }

    fn state_at(&self, address: u64) -> Option<PageState> {
        let index = address.checked_sub(self.window.start)? >> page_size().trailing_zeros();
        self.window.states.get(index as usize).copied()
    }

    /// Moves the window to an address, unless it has that already.
    pub fn seek(&mut self, address: u64) -> PageState {
        if let Some(state) = self.state_at(address) {
            return state;
        }

        let end = address.saturating_add(WINDOW_SIZE).min(self.limit);
        let range = address..end.max(address.saturating_add(1));
        self.reader.load(range, &mut self.window);

        let states = self.window.states.iter();
        let resident = states.filter(|&&it| it == PageState::Resident).count();
        (self.on_read)(resident as u64 * page_size());
        self.state_at(address).unwrap_or(PageState::Absent)
    }

    /// Two words at a multiple of their size, without moving the window. `None` unless they are
    /// resident.
    pub fn pair(&self, address: u64) -> Option<[u64; 2]> {
        match self.state_at(address) {
            None => self.reader.words(address),
            Some(PageState::Resident) => {
                let offset = (address - self.window.start) as usize;
                let mut words = words_of(&self.window.bytes[offset..]);
                Some([words.next()?, words.next()?])
            }
            Some(_) => None,
        }
    }

    /// The start of a range, up to the end of its first page at most.
    pub fn piece(&mut self, range: Range<u64>) -> Piece<'_> {
        let state = self.seek(range.start);
        let end = range
            .end
            .min((range.start | (page_size() - 1)).saturating_add(1));

        let offset = range.start.wrapping_sub(self.window.start);
        Piece {
            start: range.start,
            bytes: crate::elf::clipped(&self.window.bytes, offset, end - range.start),
            state,
        }
    }
}
