//! Pointing the program's references to the allocator at the hooks, and back.
//!
//! A slot is changed, atomically, only if it holds the very function that its hook forwards to.
//! Slots that are not yet bound, and libraries that come later, get the hook from the loader
//! itself, because the function's entry in its library's symbol table is changed too. All this runs
//! under `dl_iterate_phdr`, which keeps modules from unloading.

use crate::kernel::{self, PROT_EXEC, PROT_READ, PROT_WRITE};
use crate::protocol::{FIRST_FREE, FIRST_OTHER, Function, PAGE};
use crate::{get, hooks, table};
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_RELRO: u32 = 0x6474_e552;
const PF_X: u32 = 1;
const PF_W: u32 = 2;
const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const R_ABSOLUTE: u64 = 1;
const R_GLOB_DAT: u64 = 6;
const R_JUMP_SLOT: u64 = 7;

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    _offset: u64,
    address: u64,
    _unused: [u64; 2],
    size: u64,
    _align: u64,
}

/// The start of `struct dl_phdr_info`.
#[repr(C)]
struct Module {
    bias: u64,
    _name: u64,
    segments: *const Segment,
    count: u16,
}

struct Job {
    installs: bool,
    /// Symbols are changed first, so that nothing binds to the old value behind us.
    is_for_symbols: bool,
    error: u64,
}

/// Fails with `EAGAIN` if a library was being loaded, and had to be left as it was.
pub fn all(installs: bool) -> Result<(), u64> {
    type Iterate = extern "C" fn(extern "C" fn(&Module, usize, &mut Job) -> i32, &mut Job) -> i32;
    // SAFETY: rtop has put the address of `dl_iterate_phdr` there.
    let iterate = unsafe { core::mem::transmute::<u64, Iterate>(get(&table().iterate)) };
    let mut job = Job {
        installs,
        is_for_symbols: true,
        error: 0,
    };
    iterate(visit, &mut job);
    job.is_for_symbols = false;
    iterate(visit, &mut job);
    if job.error == 0 {
        Ok(())
    } else {
        Err(job.error)
    }
}

/// # Safety
/// The address is in a module that the loader lists.
unsafe fn read<T>(address: u64) -> T {
    // SAFETY: as the caller says.
    unsafe { (address as *const T).read_volatile() }
}

fn functions() -> impl Iterator<Item = (usize, &'static Function)> {
    table()
        .functions
        .iter()
        .enumerate()
        .filter(|(_, function)| get(&function.real) != 0)
}

extern "C" fn visit(module: &Module, _: usize, job: &mut Job) -> i32 {
    if job.is_for_symbols {
        for (index, function) in
            functions().filter(|(_, function)| module.holder(get(&function.symbol)).is_some())
        {
            job.redirect(
                module,
                get(&function.symbol),
                index,
                function,
                get(&function.bias),
            );
        }
        return 0;
    }
    let count = module.dynamic(DT_RELACOUNT);
    job.relocations(
        module,
        module.table(DT_RELA),
        count..module.dynamic(DT_RELASZ) / 24,
    );
    job.relocations(
        module,
        module.table(DT_JMPREL),
        0..module.dynamic(DT_PLTRELSZ) / 24,
    );
    // The loader keeps the four functions that it uses in variables of its own.
    if module.holder(get(&table().loader)).is_some() {
        let is_used = |index| {
            index == 0 || index == FIRST_FREE || index == FIRST_OTHER || index == FIRST_OTHER + 1
        };
        for (index, function) in functions().filter(|&(index, _)| is_used(index)) {
            let Range { start, end } = module.protected();
            (start / 8..end / 8)
                .for_each(|word| job.redirect(module, 8 * word, index, function, 0));
        }
    }
    0
}

impl Job {
    fn relocations(&mut self, module: &Module, start: u64, indices: Range<u64>) {
        let (symbols, names) = (module.table(DT_SYMTAB), module.table(DT_STRTAB));
        let is_allocator = module.holder(get(&table().allocator)).is_some();
        for entry in indices
            .map(|index| start + 24 * index)
            .filter(|_| start != 0 && symbols != 0 && names != 0)
        {
            // SAFETY: the loader goes by these same tables.
            let (slot, info) = unsafe {
                (
                    module.bias.wrapping_add(read(entry)),
                    read::<u64>(entry + 8),
                )
            };
            let kind = info & 0xffff_ffff;
            if kind != R_JUMP_SLOT && kind != R_GLOB_DAT && kind != R_ABSOLUTE {
                continue;
            }
            // SAFETY: as above.
            let (name, start) = unsafe {
                let name = names + u64::from(read::<u32>(symbols + 24 * (info >> 32)));
                (name, read::<u8>(name))
            };
            // Most names of a large C++ library are ruled out by their third letter.
            // SAFETY: no byte after the terminator is read.
            let is_operator =
                || unsafe { read::<u8>(name + 1) == b'Z' && matches!(read(name + 2), b'n' | b'd') };
            if start == b'_' && !is_operator() {
                continue;
            }
            let Some((index, function)) =
                functions().find(|(_, function)| is_named(function, name))
            else {
                continue;
            };
            if !slot.is_multiple_of(8)
                || module
                    .holder(slot)
                    .is_none_or(|segment| segment.flags & PF_W == 0)
            {
                continue;
            }
            if !is_allocator {
                self.redirect(module, slot, index, function, 0);
                continue;
            }
            // The allocator's calls to itself are no allocations of their own. It is bound here,
            // past the hooks.
            // SAFETY: the slot is in the module.
            let now = unsafe { read::<u64>(slot) };
            if now == hooks::address(index) || (kind == R_JUMP_SLOT && module.holder(now).is_some())
            {
                self.replace(module, slot, now, get(&function.real));
            }
        }
    }

    /// The word at `place` holds an address less `bias`.
    #[inline(always)]
    fn redirect(
        &mut self,
        module: &Module,
        place: u64,
        index: usize,
        function: &Function,
        bias: u64,
    ) {
        let (real, hook) = (
            get(&function.real).wrapping_sub(bias),
            hooks::address(index).wrapping_sub(bias),
        );
        let (old, new) = if self.installs && get(&function.is_wanted) != 0 {
            (real, hook)
        } else {
            (hook, real)
        };
        // SAFETY: the place is in the module.
        if unsafe { read::<u64>(place) } == old {
            self.replace(module, place, old, new);
        }
    }

    #[inline(never)]
    fn replace(&mut self, module: &Module, place: u64, old: u64, new: u64) {
        let Some(segment) = module.holder(place).filter(|_| old != new) else {
            return;
        };
        // SAFETY: the place is an aligned word of the module, and is written only while it is
        // writable.
        let word = unsafe { &*(place as *const AtomicU64) };
        let swap = || _ = word.compare_exchange(old, new, SeqCst, Relaxed);
        let (pages, usual) = if segment.flags & PF_W == 0 {
            let Range { start, end } = module.range(segment);
            let runs = if segment.flags & PF_X == 0 {
                0
            } else {
                PROT_EXEC
            };
            (
                page_of(start)..page_of(end + PAGE as u64 - 1),
                PROT_READ | runs,
            )
        } else if !module.protected().contains(&place) {
            return swap();
        } else if is_writable(place) {
            // The loader is still relocating it, and may protect it at any moment.
            return self.error = self.error.max(kernel::EAGAIN);
        } else {
            (module.protected(), PROT_READ)
        };
        // SAFETY: the pages keep every right that they had.
        let protect = |rights| unsafe {
            kernel::call(
                kernel::MPROTECT,
                [pages.start, pages.end - pages.start, rights, 0, 0, 0],
            )
        };
        match protect(usual | PROT_WRITE) {
            Ok(_) => {
                swap();
                let _ = protect(usual);
            }
            Err(error) => self.error = error | 1 << 16,
        }
    }
}

fn page_of(address: u64) -> u64 {
    address & !(PAGE as u64 - 1)
}

/// Has the kernel add 0 to the word, atomically, and wake nobody.
fn is_writable(address: u64) -> bool {
    const WAKE_OP_PRIVATE: u64 = 5 | 128;
    const ADD_ZERO: u64 = 1 << 28;
    let unused = 0_u32;
    // SAFETY: it changes nothing.
    unsafe {
        kernel::call(
            kernel::FUTEX,
            [
                (&raw const unused) as u64,
                WAKE_OP_PRIVATE,
                0,
                0,
                address,
                ADD_ZERO,
            ],
        )
    }
    .is_ok()
}

fn is_named(function: &Function, name: u64) -> bool {
    for (&byte, place) in function.name.iter().zip(name..u64::MAX) {
        // SAFETY: all bytes before this one were equal to ours, and so no terminator.
        if unsafe { read::<u8>(place) } != byte {
            return false;
        } else if byte == 0 {
            break;
        }
    }
    true
}

impl Module {
    fn segments(&self) -> impl Iterator<Item = &Segment> {
        // SAFETY: the loader gives this many, unless it has not mapped the module yet.
        (0..usize::from(self.count))
            .filter(|_| !self.segments.is_null())
            .map(|index| unsafe { &*self.segments.add(index) })
    }

    fn range(&self, segment: &Segment) -> Range<u64> {
        let start = self.bias.wrapping_add(segment.address);
        start..start.wrapping_add(segment.size)
    }

    fn holder(&self, address: u64) -> Option<&Segment> {
        self.segments()
            .find(|segment| segment.kind == PT_LOAD && self.range(segment).contains(&address))
    }

    /// The pages that the loader makes read-only once it has relocated them.
    fn protected(&self) -> Range<u64> {
        let range = self
            .segments()
            .find(|segment| segment.kind == PT_GNU_RELRO)
            .map(|segment| self.range(segment));
        range.map_or(0..0, |range| page_of(range.start)..page_of(range.end))
    }

    /// 0 if there is no such entry.
    fn dynamic(&self, tag: u64) -> u64 {
        let Some(segment) = self.segments().find(|segment| segment.kind == PT_DYNAMIC) else {
            return 0;
        };
        let entries = (0..segment.size / 16).map(|index| self.range(segment).start + 16 * index);
        // SAFETY: the entries are within the segment.
        let mut entries =
            entries.map(|entry| unsafe { (read::<u64>(entry), read::<u64>(entry + 8)) });
        entries
            .find(|&(found, _)| found == tag || found == 0)
            .filter(|&(found, _)| found == tag)
            .map_or(0, |(_, value)| value)
    }

    /// The loader adds the bias to such an entry only if the section is writable.
    fn table(&self, tag: u64) -> u64 {
        let value = self.dynamic(tag);
        let address = if self.holder(value).is_some() {
            value
        } else {
            self.bias.wrapping_add(value)
        };
        if value != 0 && self.holder(address).is_some() {
            address
        } else {
            0
        }
    }
}
