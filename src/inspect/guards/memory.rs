//! The memory that following a thread's code may rely on.

use crate::arch::{Memory, WORD_SIZE};
use crate::capture::Snapshot;
use crate::module::Placed;
use crate::sys::page_size;
use crate::target::Process;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::ops::Range;

/// The cache of pages is emptied at this size.
const MAX_PAGES: usize = 256;

/// Pages of a process, each as it was when it was first asked for.
#[derive(Default)]
pub struct Pages(RefCell<FxHashMap<u64, Vec<u8>>>);

impl Pages {
    fn word(&self, process: &Process, address: u64) -> Option<u64> {
        let mut pages = self.0.borrow_mut();
        if pages.len() >= MAX_PAGES {
            pages.clear();
        }

        let offset = address % page_size();
        let page = pages.entry(address - offset).or_insert_with_key(|&start| {
            let mut bytes = vec![0; page_size() as usize];
            let length = process.read(start, &mut bytes);
            bytes.truncate(length);
            bytes
        });
        word_of(page.get(offset as usize..)?)
    }

    /// A word that a module does not change once it is loaded, such as one of its GOT.
    pub fn constant(&self, process: &Process, placed: &Placed, address: u64) -> Option<u64> {
        let elf = &placed.module.elf;
        let svma = placed.svma(address);
        let relocated = elf.segment(object::elf::PT_GNU_RELRO);
        if relocated.is_some_and(|segment| segment.addresses().contains(&svma.0)) {
            return self.word(process, address);
        }
        word_of(elf.constant_page(svma, WORD_SIZE))
    }
}

fn word_of(bytes: &[u8]) -> Option<u64> {
    bytes.first_chunk().copied().map(u64::from_le_bytes)
}

/// One thread's stack, and the memory that the stack leads to.
pub struct ThreadMemory<'a> {
    process: &'a Process,
    snapshot: Option<&'a Snapshot>,
    /// Where the stack is, if the process still has it as it was.
    unchanged_stack: Option<Range<u64>>,
    pages: Pages,
}

impl<'a> ThreadMemory<'a> {
    pub fn new(
        process: &'a Process,
        snapshot: Option<&'a Snapshot>,
        unchanged_stack: Option<Range<u64>>,
    ) -> ThreadMemory<'a> {
        ThreadMemory {
            process,
            snapshot,
            unchanged_stack,
            pages: Pages::default(),
        }
    }

    /// A word of anything that the thread owns, such as a guard in a box. It is known only if the
    /// thread has not run since its stack was read.
    pub fn owned_word(&self, address: u64) -> Option<u64> {
        self.unchanged_stack.as_ref()?;
        self.pages.word(self.process, address)
    }
}

/// Gives the words of the stack alone.
impl Memory for ThreadMemory<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        if let Some(snapshot) = self.snapshot {
            return snapshot.word(address);
        }
        let is_on_stack = self.unchanged_stack.as_ref()?.contains(&address);
        is_on_stack.then(|| self.owned_word(address))?
    }
}
