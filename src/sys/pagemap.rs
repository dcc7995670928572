//! `/proc/PID/pagemap`: which pages of another process have contents.
//!
//! rustix has no safe form of the `PAGEMAP_SCAN` ioctl.

use super::{check, page_size};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

/// `_IOWR('f', 16, struct pm_scan_arg)`, and the categories of a page for it.
const PAGEMAP_SCAN: u32 = 0xc060_6610;
const PAGE_IS_FILE: u64 = 1 << 2;
const PAGE_IS_PRESENT: u64 = 1 << 3;
const PAGE_IS_SWAPPED: u64 = 1 << 4;
const PAGE_IS_PFNZERO: u64 = 1 << 5;

/// The file has an entry of this size for each page.
const ENTRY_BYTES: usize = 8;

/// The bits of an entry.
const PM_MMAP_EXCLUSIVE: u64 = 1 << 56;
const PM_GUARD_REGION: u64 = 1 << 58;
const PM_FILE: u64 = 1 << 61;
const PM_SWAP: u64 = 1 << 62;
const PM_PRESENT: u64 = 1 << 63;

/// The kernel's `struct pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct ScanArguments {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// The kernel's `struct page_region`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Region {
    start: u64,
    end: u64,
    categories: u64,
}

/// Which of the pages that are in memory or in swap are asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    All,
    /// Not those of a file or of shared memory. A page of a private file mapping is anonymous once
    /// it is written to.
    Anonymous,
}

/// Where the contents of a page are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageState {
    /// It has never been touched, or only its file has it.
    Absent,
    Resident,
    Swapped,
}

/// The open `pagemap` file of a process.
pub struct Pagemap(pub File);

impl Pagemap {
    /// Appends to `runs` each stretch of such `pages` in a range. The kernel skips what is empty,
    /// however large. It needs Linux 6.7.
    pub fn scan(
        &self,
        mut range: Range<u64>,
        pages: Pages,
        runs: &mut Vec<Range<u64>>,
    ) -> io::Result<()> {
        let excluded = match pages {
            Pages::All => PAGE_IS_PFNZERO,
            Pages::Anonymous => PAGE_IS_PFNZERO | PAGE_IS_FILE,
        };
        let mut regions = [Region::default(); 256];

        while !range.is_empty() {
            let mut arguments = ScanArguments {
                size: size_of::<ScanArguments>() as u64,
                start: range.start,
                end: range.end,
                vec: regions.as_mut_ptr() as u64,
                vec_len: regions.len() as u64,
                category_inverted: excluded,
                category_mask: excluded,
                category_anyof_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
                return_mask: PAGE_IS_PRESENT,
                ..ScanArguments::default()
            };
            // SAFETY: the kernel writes only to the arguments, and to at most `vec_len` of the
            // regions.
            let count = check(unsafe {
                libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut arguments)
            })?;

            let count = count as usize;
            let found = regions.iter().take(count);
            runs.extend(found.map(|region| region.start..region.end));

            // A full array may have cut the scan short.
            range.start = if count == regions.len() {
                regions[count - 1].end
            } else {
                range.end
            };
        }
        Ok(())
    }

    /// As [`Pagemap::scan`] on any kernel, at a cost for every page of the range.
    ///
    /// Returns how many of its bytes are in swap, or in memory and mapped by this process alone.
    pub fn read(
        &self,
        range: Range<u64>,
        pages: Pages,
        runs: &mut Vec<Range<u64>>,
    ) -> io::Result<u64> {
        let page = page_size();
        let entries = self.entries(range.clone())?;

        let mut private_bytes = 0;
        for (entry, address) in entries.zip(range.step_by(page as usize)) {
            if entry & (PM_PRESENT | PM_SWAP) == 0 {
                continue;
            }

            if entry & (PM_MMAP_EXCLUSIVE | PM_SWAP) != 0 {
                private_bytes += page;
            }
            if pages == Pages::Anonymous && entry & PM_FILE != 0 {
                continue;
            }

            match runs.last_mut() {
                Some(run) if run.end == address => run.end += page,
                _ => runs.push(address..address + page),
            }
        }
        Ok(private_bytes)
    }

    /// The state of each page of a range.
    pub fn states(&self, range: Range<u64>) -> io::Result<Vec<PageState>> {
        let state = |entry: u64| {
            if entry & PM_PRESENT != 0 {
                PageState::Resident
            } else if entry & (PM_SWAP | PM_GUARD_REGION) == PM_SWAP {
                PageState::Swapped
            } else {
                PageState::Absent
            }
        };
        Ok(self.entries(range)?.map(state).collect())
    }

    fn entries(&self, range: Range<u64>) -> io::Result<impl Iterator<Item = u64>> {
        let page = page_size();
        let mut entries = vec![[0; ENTRY_BYTES]; ((range.end - range.start) / page) as usize];
        let offset = range.start / page * ENTRY_BYTES as u64;
        self.0.read_exact_at(entries.as_flattened_mut(), offset)?;
        Ok(entries.into_iter().map(u64::from_ne_bytes))
    }
}
