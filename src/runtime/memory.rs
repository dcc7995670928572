//! Reading many small fields of a target with few system calls.

use crate::arch::Memory;
use crate::module::{AddressSpace, Placed};
use crate::target::Process;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

/// All that has been read is dropped when it comes to more than this many bytes.
const MAX_KEPT: u64 = 32 << 20;

/// A process, and for a core the modules whose files have the constants that it leaves out.
pub struct Target {
    pub process: Arc<Process>,
    modules: Vec<Placed>,
}

impl Target {
    pub fn of(space: &mut AddressSpace) -> Target {
        let process = Arc::clone(space.process());
        let modules = if process.has_all_memory() {
            Vec::new()
        } else {
            space.modules()
        };
        Target { process, modules }
    }

    /// Returns whether the block could be read. It must lie within one page.
    fn read_block(&self, start: u64, buffer: &mut [u8]) -> bool {
        if self.process.read(start, buffer) == buffer.len() {
            return true;
        }

        let size = buffer.len() as u64;
        let mut pages = self
            .modules
            .iter()
            .map(|it| it.module.elf.constant_page(it.svma(start), size));
        let constants = pages.find(|bytes| !bytes.is_empty()).unwrap_or_default();
        buffer[..constants.len()].copy_from_slice(constants);
        !constants.is_empty()
    }
}

/// A target's memory, in aligned blocks that are each read once. It serves one walk, since it does
/// not notice changes.
///
/// A field is given by a base and an offset. A base of 0 is a null pointer, and has no fields.
pub struct Blocks<'a> {
    target: &'a Target,
    /// A power of two, and at most a page, so that a block can be read whole or not at all.
    size: u64,
    kept: RefCell<Kept>,
}

#[derive(Default)]
struct Kept {
    /// By address. An unreadable block is `None`.
    blocks: FxHashMap<u64, Option<Block>>,
    bytes: Vec<u8>,
    /// The addresses of the blocks that have been asked for, in that order.
    used: Vec<u64>,
}

struct Block {
    /// Where it starts in the bytes.
    offset: usize,
    is_used: bool,
}

impl<'a> Blocks<'a> {
    /// For a few objects that lie far apart, such as the frames of one thread.
    pub fn small(target: &'a Target) -> Blocks<'a> {
        Blocks::with_size(target, 512)
    }

    /// For many objects.
    pub fn large(target: &'a Target) -> Blocks<'a> {
        Blocks::with_size(target, 4096)
    }

    fn with_size(target: &'a Target, size: u64) -> Blocks<'a> {
        let kept = RefCell::default();
        Blocks { target, size, kept }
    }

    /// Reads the blocks that an earlier walk has used, in their order and with one system call. So
    /// they are from nearly the same instant.
    pub fn prefetch(&self, starts: &[u64]) {
        let kept = &mut *self.kept.borrow_mut();
        let ranges = Vec::from_iter(starts.iter().map(|&start| start..start + self.size));
        let size = self.size as usize;

        let first = kept.bytes.len();
        kept.bytes.resize(first + size * ranges.len(), 0);
        let copied = self
            .target
            .process
            .read_all(&ranges, &mut kept.bytes[first..]);
        for (index, &start) in starts[..copied / size].iter().enumerate() {
            let block = Block {
                offset: first + size * index,
                is_used: false,
            };
            kept.blocks.insert(start, Some(block));
        }
    }

    /// From now on, each block is read anew.
    pub fn forget(&self) {
        self.kept.take();
    }

    /// What to give to [`Blocks::prefetch`] for another walk like this one.
    pub fn used(&self) -> Vec<u64> {
        self.kept.borrow().used.clone()
    }

    fn fill(&self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        let kept = &mut *self.kept.borrow_mut();
        while !buffer.is_empty() {
            let within = (address % self.size) as usize;
            let offset = self.offset_of(address - within as u64, kept)? + within;

            let length = buffer.len().min(self.size as usize - within);
            let piece = buffer.split_off_mut(..length)?;
            piece.copy_from_slice(&kept.bytes[offset..offset + length]);
            address = address.checked_add(length as u64)?;
        }
        Some(())
    }

    /// Where the block that starts at this address is in the kept bytes.
    fn offset_of(&self, start: u64, kept: &mut Kept) -> Option<usize> {
        if kept.blocks.len() as u64 * self.size > MAX_KEPT {
            *kept = Kept::default();
        }

        let block = kept.blocks.entry(start).or_insert_with(|| {
            let offset = kept.bytes.len();
            kept.bytes.resize(offset + self.size as usize, 0);
            let is_read = self.target.read_block(start, &mut kept.bytes[offset..]);
            is_read.then_some(Block {
                offset,
                is_used: false,
            })
        });

        let block = block.as_mut()?;
        if !std::mem::replace(&mut block.is_used, true) {
            kept.used.push(start);
        }
        Some(block.offset)
    }

    fn array<const N: usize>(&self, base: u64, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(field(base, offset)?, &mut bytes)?;
        Some(bytes)
    }

    /// The caller must have bounded the length.
    pub fn bytes(&self, base: u64, offset: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.fill(field(base, offset)?, &mut bytes)?;
        Some(bytes)
    }

    pub fn u8(&self, base: u64, offset: u64) -> Option<u8> {
        self.array(base, offset).map(u8::from_le_bytes)
    }

    pub fn u32(&self, base: u64, offset: u64) -> Option<u32> {
        self.array(base, offset).map(u32::from_le_bytes)
    }

    pub fn u64(&self, base: u64, offset: u64) -> Option<u64> {
        self.array(base, offset).map(u64::from_le_bytes)
    }

    /// `None` for a null pointer too.
    pub fn pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.u64(base, offset).filter(|&address| address != 0)
    }

    /// An element of an array of words.
    pub fn item(&self, base: u64, offset: u64, index: u64) -> Option<u64> {
        self.u64(field(base, offset)?, index.checked_mul(WORD)?)
    }

    /// A string that ends with a zero. `None` if it is longer than `most`.
    pub fn c_string(&self, address: u64, most: u64) -> Option<Vec<u8>> {
        let bytes = (0..=most).map_while(|index| self.u8(address, index));
        let mut text = Vec::new();
        for byte in bytes {
            if byte == 0 {
                return Some(text);
            }
            text.push(byte);
        }
        None
    }
}

impl Memory for Blocks<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        self.u64(address, 0)
    }
}

/// The size of a pointer.
pub const WORD: u64 = crate::arch::WORD_SIZE;

/// The address of a field. `None` for a null pointer, and beyond the address space.
pub fn field(base: u64, offset: u64) -> Option<u64> {
    let address = base.checked_add(offset)?;
    (base != 0 && address < crate::arch::USER_ADDRESS_LIMIT).then_some(address)
}

/// Copies of many ranges of a target, made with few system calls.
#[derive(Default)]
pub struct Pieces {
    bytes: Vec<u8>,
    /// Where each is in the bytes. One that could not be read whole is empty.
    places: Vec<Range<usize>>,
}

impl Pieces {
    /// Replaces the copies. The caller must have bounded the lengths.
    pub fn read(&mut self, process: &Process, ranges: &[Range<u64>]) {
        let length = |range: &Range<u64>| (range.end - range.start) as usize;
        self.bytes.resize(ranges.iter().map(length).sum(), 0);
        self.places.clear();

        // A read ends at the first range that fails, and the next goes on after that.
        let mut offset = 0;
        while let rest @ [_, ..] = &ranges[self.places.len()..] {
            let end = offset + process.read_all(rest, &mut self.bytes[offset..]);
            for range in rest {
                let place = offset..offset + length(range);
                offset = place.end;
                if place.end > end {
                    self.places.push(0..0);
                    break;
                }
                self.places.push(place);
            }
        }
    }

    pub fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.places[index].clone()]
    }
}

/// The word at an offset in some bytes.
pub fn word_in(bytes: &[u8], offset: u64) -> Option<u64> {
    let word = bytes.get(offset as usize..)?.first_chunk()?;
    Some(u64::from_le_bytes(*word))
}
