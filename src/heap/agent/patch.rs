//! Pointing the program's references to the allocator at the hooks, and back.
//!
//! A GOT slot is pointed at a hook, atomically, only if it holds the very function that the hook
//! forwards to. Slots that are not yet bound, and libraries that come later, get the hook from the
//! loader itself, because the function's entry in its library's symbol table is changed too. An
//! allocator other than libc has its own slots bound to the real functions instead, for good. All
//! this runs under `dl_iterate_phdr`, which keeps modules from unloading.

use crate::arch::relocations::{ABSOLUTE, GLOB_DAT, JUMP_SLOT};
use crate::hookable::{CALLOC, FREE, MALLOC, REALLOC};
use crate::kernel::{self, PROT_EXEC, PROT_READ, PROT_WRITE};
use crate::protocol::Function;
use crate::{arch, get, hooks, table};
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

/// The sizes of `Elf64_Rela`, `Elf64_Sym` and `Elf64_Dyn`.
const RELA_SIZE: u64 = 24;
const SYM_SIZE: u64 = 24;
const DYN_SIZE: u64 = 16;

/// The bits of an error from this module that are the `errno`.
pub const ERRNO_MASK: u64 = 0xffff;
/// Set in an error that another attempt will not cure. That makes it larger than `EAGAIN`, which
/// then cannot replace it.
pub const LASTING: u64 = ERRNO_MASK + 1;

/// `Elf64_Phdr`.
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

/// One pass over all modules.
struct Pass {
    installs: bool,
    /// Symbols are changed in a first pass, so that nothing binds to the old value behind us.
    is_for_symbols: bool,
    /// The worst error so far, or 0.
    error: u64,
}

/// Fails with `EAGAIN` if a library was being loaded, and had to be left as it was.
#[inline(always)]
pub fn install() -> Result<(), u64> {
    patch_all(true)
}

/// Fails as [`install`] does.
#[inline(always)]
pub fn remove() -> Result<(), u64> {
    patch_all(false)
}

fn patch_all(installs: bool) -> Result<(), u64> {
    type Visit = extern "C" fn(&Module, usize, &mut Pass) -> i32;
    type Iterate = extern "C" fn(Visit, &mut Pass) -> i32;

    let code_error = arch::patch_code(installs).err().unwrap_or(0);
    if get(&table().dl_iterate_phdr) == 0 {
        return if code_error == 0 {
            Ok(())
        } else {
            Err(code_error)
        };
    }
    // SAFETY: rtop has put the address of `dl_iterate_phdr` there.
    let iterate = unsafe { core::mem::transmute::<u64, Iterate>(get(&table().dl_iterate_phdr)) };

    let mut pass = Pass {
        installs,
        is_for_symbols: true,
        error: code_error,
    };
    iterate(visit, &mut pass);
    pass.is_for_symbols = false;
    iterate(visit, &mut pass);

    if pass.error == 0 {
        Ok(())
    } else {
        Err(pass.error)
    }
}

/// # Safety
/// The address is in a module that the loader lists.
unsafe fn read<T>(address: u64) -> T {
    // SAFETY: as the caller says.
    unsafe { (address as *const T).read_volatile() }
}

/// The functions that the process reaches through slots, with their positions in the table.
fn functions() -> impl Iterator<Item = (usize, &'static Function)> {
    table()
        .functions
        .iter()
        .enumerate()
        .filter(|(_, function)| get(&function.real) != 0 && get(&function.site) == 0)
}

extern "C" fn visit(module: &Module, _: usize, pass: &mut Pass) -> i32 {
    if pass.is_for_symbols {
        pass.symbols(module);
        return 0;
    }

    // The relative relocations come first, and name no symbol.
    let relative_count = module.dynamic(DT_RELACOUNT);
    let data_table = module.table(DT_RELA);
    let data_count = module.dynamic(DT_RELASZ) / RELA_SIZE;
    pass.relocations(module, data_table, relative_count..data_count);

    let plt_table = module.table(DT_JMPREL);
    let plt_count = module.dynamic(DT_PLTRELSZ) / RELA_SIZE;
    pass.relocations(module, plt_table, 0..plt_count);

    if module.segment_at(get(&table().loader)).is_some() {
        pass.loader_variables(module);
    }
    0
}

impl Pass {
    /// Patches the symbols of the functions that this module defines.
    #[inline(always)]
    fn symbols(&mut self, module: &Module) {
        let is_here = |function: &Function| module.segment_at(get(&function.symbol)).is_some();
        for (index, function) in functions().filter(|(_, function)| is_here(function)) {
            let symbols = [get(&function.symbol), get(&function.old_symbol)];
            for symbol in symbols.into_iter().filter(|&symbol| symbol != 0) {
                self.redirect(module, symbol, index, function, get(&function.bias));
            }
        }
    }

    /// The loader keeps the four functions that it uses in variables of its own. No relocation
    /// names those, so all of its protected data is searched for them.
    #[inline(always)]
    fn loader_variables(&mut self, loader: &Module) {
        let is_used = |index| matches!(index, MALLOC | FREE | REALLOC | CALLOC);
        for (index, function) in functions().filter(|&(index, _)| is_used(index)) {
            let Range { start, end } = loader.protected();
            for word in start / 8..end / 8 {
                self.redirect(loader, 8 * word, index, function, 0);
            }
        }
    }

    /// Patches the slots of these entries of the relocation table at `start`.
    fn relocations(&mut self, module: &Module, start: u64, indices: Range<u64>) {
        let symbols = module.table(DT_SYMTAB);
        let names = module.table(DT_STRTAB);
        let is_allocator = module.segment_at(get(&table().allocator)).is_some();
        if start == 0 || symbols == 0 || names == 0 {
            return;
        }

        for entry in indices.map(|index| start + RELA_SIZE * index) {
            // SAFETY: the loader goes by these same tables.
            let (offset, info) = unsafe { (read::<u64>(entry), read::<u64>(entry + 8)) };
            let slot = module.bias.wrapping_add(offset);
            let kind = info & 0xffff_ffff;
            if kind != JUMP_SLOT && kind != GLOB_DAT && kind != ABSOLUTE {
                continue;
            }

            // SAFETY: as above.
            let name = names + u64::from(unsafe { read::<u32>(symbols + SYM_SIZE * (info >> 32)) });
            let Some((index, function)) = function_named(name) else {
                continue;
            };
            let is_read_only = |segment: &Segment| segment.flags & PF_W == 0;
            if !slot.is_multiple_of(8) || module.segment_at(slot).is_none_or(is_read_only) {
                continue;
            }

            if !is_allocator {
                self.redirect(module, slot, index, function, 0);
                continue;
            }

            // The allocator's calls to itself are no allocations of their own. So its slots are
            // bound here to the real functions, before the loader can bind them to the hooks.
            // SAFETY: the slot is in the module.
            let now = unsafe { read::<u64>(slot) };
            let is_unbound = || kind == JUMP_SLOT && module.segment_at(now).is_some();
            if now == hooks::address(index) || is_unbound() {
                self.replace(module, slot, now, get(&function.real));
            }
        }
    }

    /// Points the word at `place` at the hook, or back. The word holds an address less `bias`.
    #[inline(always)]
    fn redirect(
        &mut self,
        module: &Module,
        place: u64,
        index: usize,
        function: &Function,
        bias: u64,
    ) {
        let real = get(&function.real).wrapping_sub(bias);
        let hook = hooks::address(index).wrapping_sub(bias);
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

    /// Changes a word from `old` to `new`. If it is read-only, it is made writable for the moment.
    #[inline(never)]
    fn replace(&mut self, module: &Module, place: u64, old: u64, new: u64) {
        let Some(segment) = module.segment_at(place).filter(|_| old != new) else {
            return;
        };
        // SAFETY: the place is an aligned word of the module, and is written only while it is
        // writable.
        let word = unsafe { &*(place as *const AtomicU64) };
        let swap = || _ = word.compare_exchange(old, new, SeqCst, Relaxed);

        let (pages, usual) = if segment.flags & PF_W == 0 {
            let Range { start, end } = module.range(segment);
            let pages = page_of(start)..page_of(end + arch::page_size() - 1);
            let is_code = segment.flags & PF_X != 0;
            (
                pages,
                PROT_READ
                    | if is_code {
                        PROT_EXEC | arch::guard_rights(place)
                    } else {
                        0
                    },
            )
        } else if !module.protected().contains(&place) {
            return swap();
        } else if is_writable(place) {
            // The loader is still relocating it, and may protect it at any moment.
            self.error = self.error.max(kernel::EAGAIN);
            return;
        } else {
            (module.protected(), PROT_READ)
        };

        let protect = |rights| {
            let arguments = [pages.start, pages.end - pages.start, rights, 0, 0, 0];
            // SAFETY: the pages keep every right that they had.
            unsafe { kernel::call(kernel::MPROTECT, arguments) }
        };
        match protect(usual | PROT_WRITE) {
            Ok(_) => {
                swap();
                let _ = protect(usual);
            }
            Err(error) => self.error = error | LASTING,
        }
    }
}

fn page_of(address: u64) -> u64 {
    address & !arch::page_size().wrapping_sub(1)
}

/// Tries a write without the risk of a fault: the kernel adds 0 to the word, atomically, and wakes
/// nobody.
fn is_writable(address: u64) -> bool {
    const WAKE_OP_PRIVATE: u64 = 5 | 128;
    const ADD_ZERO: u64 = 1 << 28;

    let unused = 0_u32;
    let futex = (&raw const unused) as u64;
    let arguments = [futex, WAKE_OP_PRIVATE, 0, 0, address, ADD_ZERO];
    // SAFETY: it changes nothing.
    unsafe { kernel::call(kernel::FUTEX, arguments) }.is_ok()
}

/// The function whose name is at this address in a module's string table.
#[inline(always)]
fn function_named(name: u64) -> Option<(usize, &'static Function)> {
    // SAFETY: no byte after the terminator is read.
    let byte = |offset: u64| unsafe { read::<u8>(name + offset) };

    // Most names of a large C++ library are ruled out by their third letter. `hookable` checks that
    // none of ours is.
    let is_operator = || byte(1) == b'Z' && matches!(byte(2), b'n' | b'd');
    if byte(0) == b'_' && !is_operator() && !(byte(1) == b'r' && byte(2) == b'j') {
        return None;
    }
    functions().find(|(_, function)| is_named(function, name))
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
        // The pointer is null for a module that the loader has not mapped yet.
        let indices = (0..usize::from(self.count)).filter(|_| !self.segments.is_null());
        // SAFETY: the loader gives this many.
        indices.map(|index| unsafe { &*self.segments.add(index) })
    }

    fn range(&self, segment: &Segment) -> Range<u64> {
        let start = self.bias.wrapping_add(segment.address);
        start..start.wrapping_add(segment.size)
    }

    /// The loaded segment that holds an address.
    fn segment_at(&self, address: u64) -> Option<&Segment> {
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

    /// The value of an entry in the dynamic section, or 0 if there is no such entry.
    fn dynamic(&self, tag: u64) -> u64 {
        let Some(segment) = self.segments().find(|segment| segment.kind == PT_DYNAMIC) else {
            return 0;
        };

        let count = segment.size / DYN_SIZE;
        let entries = (0..count).map(|index| self.range(segment).start + DYN_SIZE * index);
        // SAFETY: the entries are within the segment.
        let mut entries =
            entries.map(|entry| unsafe { (read::<u64>(entry), read::<u64>(entry + 8)) });
        entries
            .find(|&(found, _)| found == tag || found == 0)
            .filter(|&(found, _)| found == tag)
            .map_or(0, |(_, value)| value)
    }

    /// The address of the table that a dynamic entry points to, or 0. The loader has added the bias
    /// to such an entry only if the dynamic section is writable.
    fn table(&self, tag: u64) -> u64 {
        let value = self.dynamic(tag);
        let address = if self.segment_at(value).is_some() {
            value
        } else {
            self.bias.wrapping_add(value)
        };
        if value != 0 && self.segment_at(address).is_some() {
            address
        } else {
            0
        }
    }
}
