//! Where Go's runtime keeps its goroutines, and their fields. It takes neither symbols nor DWARF.
//!
//! The addresses come from the code of the runtime's own functions, which the table of functions
//! names. The offsets come from the descriptions of types that every Go program has for reflection and
//! for its garbage collector. So no table here goes by version.

use crate::arch::code;
use crate::elf::Svma;
use crate::module::Placed;
use crate::runtime::memory::{Blocks, WORD, field};
use crate::text;

/// Offsets in the description of a type. A pointer's has its target where a struct's has its package.
const TYPE_KIND: u64 = 23;
const TYPE_TARGET: u64 = 48;
const TYPE_FIELDS: u64 = 56;
const TYPE_FIELD_COUNT: u64 = 64;
const KIND_BITS: u8 = 31;
const KIND_POINTER: u8 = 22;
const KIND_STRUCT: u8 = 25;
/// The description of a field has its name, its type and its offset.
const FIELD_WORDS: u64 = 3;

const MAX_FIELDS: u64 = 256;
/// A `g` takes about 450 bytes, and an `m` some thousands.
const MAX_OFFSET: u64 = 1 << 13;
const MAX_CODE: usize = 1 << 14;
const MAX_REASON: u64 = 64;
/// In every version, this is the reason that has the number 1.
const FIRST_REASON: &str = "GC assist marking";

pub struct Layout {
    /// The address of `allgs`, the slice of all goroutines.
    pub all: u64,
    /// The address of `waitReasonStrings`.
    reasons: Option<u64>,
    pub g: G,
    /// The offset of the thread's id in an `m`.
    pub thread_id: u64,
    pub waiter: Waiter,
}

/// Offsets in a `g`, which is one goroutine.
pub struct G {
    /// How many bytes have all these fields.
    pub size: u64,
    pub stack_low: u64,
    pub stack_high: u64,
    pub thread: u64,
    pub sp: u64,
    pub pc: u64,
    pub fp: u64,
    pub syscall_sp: u64,
    pub syscall_pc: u64,
    pub status: u64,
    pub id: u64,
    pub reason: u64,
    pub creator: u64,
    pub function: u64,
    pub waiting: u64,
}

/// Offsets in a `sudog`, which is a goroutine's place in one queue.
pub struct Waiter {
    pub goroutine: u64,
    pub semaphore: u64,
    pub channel: u64,
    pub next: u64,
}

impl Layout {
    /// The error is the name of what was not found.
    pub fn find(placed: &Placed, memory: &Blocks) -> Result<Layout, &'static str> {
        // A slice has a pointer, a length and a capacity, and `append` uses all three.
        let used = addresses_in(placed, "runtime.allgadd");
        let is_slice = |&&address: &&u64| {
            let words = [1, 2].map(|index| address.wrapping_add(index * WORD));
            words.iter().all(|word| used.contains(word))
                && (1..=memory.u64(words[1], 0).unwrap_or(0))
                    .contains(&memory.u64(words[0], 0).unwrap_or(0))
        };
        let all = *used.iter().find(is_slice).ok_or("runtime.allgs")?;

        let tables = addresses_in(placed, "runtime.goroutineheader").into_iter();
        let mut tables = tables.chain(addresses_in(placed, "runtime.waitReason.String"));
        let reasons =
            tables.find(|&it| reason_in(memory, it, 1).is_some_and(|it| it == FIRST_REASON));

        let types = addresses_in(placed, "runtime.malg").into_iter();
        let mut layouts = types.filter_map(|address| {
            let g = Struct::of_g(memory, address)?;
            Some(Layout {
                all,
                reasons,
                thread_id: g.target_of("m")?.offset("procid")?,
                waiter: Waiter::of(&g.target_of("waiting")?)?,
                g: G::of(&g)?,
            })
        });
        layouts.next().ok_or("the type runtime.g")
    }

    /// "chan receive". The numbers change from one release to the next.
    pub fn reason(&self, memory: &Blocks, number: u8) -> Option<String> {
        reason_in(memory, self.reasons?, number)
    }
}

fn reason_in(memory: &Blocks, table: u64, number: u8) -> Option<String> {
    let string = field(table, 2 * WORD * u64::from(number))?;
    let length = memory
        .u64(string, WORD)
        .filter(|it| (1..=MAX_REASON).contains(it))?;
    Some(text::from_bytes(&memory.bytes(
        memory.u64(string, 0)?,
        0,
        length,
    )?))
}

/// The addresses of data that the code of a function refers to.
fn addresses_in(placed: &Placed, name: &str) -> Vec<u64> {
    let module = &placed.module;
    let Some(function) = module.go().and_then(|table| table.function_named(name)) else {
        return Vec::new();
    };

    let start = Svma(function.range.start);
    let bytes = module.elf.bytes_at(start);
    let length = (function.range.end - function.range.start) as usize;
    let bytes = &bytes[..length.min(bytes.len()).min(MAX_CODE)];
    code::data_addresses(bytes, placed.address(start))
}

impl G {
    fn of(g: &Struct) -> Option<G> {
        let (stack, saved) = (g.inner("stack")?, g.inner("sched")?);
        Some(G {
            size: g.size()?,
            stack_low: stack.offset("lo")?,
            stack_high: stack.offset("hi")?,
            thread: g.offset("m")?,
            sp: saved.offset("sp")?,
            pc: saved.offset("pc")?,
            fp: saved.offset("bp")?,
            syscall_sp: g.offset("syscallsp")?,
            syscall_pc: g.offset("syscallpc")?,
            status: g.offset("atomicstatus")?,
            id: g.offset("goid")?,
            reason: g.offset("waitreason")?,
            creator: g.offset("gopc")?,
            function: g.offset("startpc")?,
            waiting: g.offset("waiting")?,
        })
    }
}

impl Waiter {
    fn of(sudog: &Struct) -> Option<Waiter> {
        Some(Waiter {
            goroutine: sudog.offset("g")?,
            semaphore: sudog.address_in("elem")?,
            channel: sudog.address_in("c")?,
            next: sudog.offset("waitlink")?,
        })
    }
}

/// The description of a struct in the target.
#[derive(Clone, Copy)]
struct Struct<'a> {
    memory: &'a Blocks<'a>,
    address: u64,
    /// Where it lies within another, which its offsets count from.
    base: u64,
    /// Go 1.18 keeps a flag in the lowest bit of each offset.
    shift: u32,
}

impl<'a> Struct<'a> {
    /// `None` unless the description is that of `g`, whose second field follows two words.
    fn of_g(memory: &'a Blocks, address: u64) -> Option<Struct<'a>> {
        let with_shift = |shift| Struct {
            memory,
            address,
            base: 0,
            shift,
        };
        let mut forms = [0, 1].into_iter().map(with_shift);
        forms.find(|g| g.offset("stackguard0") == Some(2 * WORD))
    }

    fn is_of_kind(&self, kind: u8) -> bool {
        let found = self.memory.u8(self.address, TYPE_KIND);
        found.is_some_and(|it| it & KIND_BITS == kind)
    }

    fn size(&self) -> Option<u64> {
        self.memory
            .u64(self.address, 0)
            .filter(|&it| it < MAX_OFFSET)
    }

    fn offset(&self, name: &str) -> Option<u64> {
        Some(self.inner(name)?.base)
    }

    /// A field, which need not be a struct itself.
    fn inner(&self, name: &str) -> Option<Struct<'a>> {
        let memory = self.memory;
        let fields = memory.pointer(self.address, TYPE_FIELDS)?;
        let count = memory.u64(self.address, TYPE_FIELD_COUNT)?.min(MAX_FIELDS);
        let word = |index, which| memory.item(fields, 0, FIELD_WORDS * index + which);

        // A name has a byte of flags, and then its length.
        let wanted = [&[name.len() as u8], name.as_bytes()].concat();
        let is_named = |&index: &u64| {
            let bytes = word(index, 0).and_then(|it| memory.bytes(it, 1, wanted.len() as u64));
            bytes.is_some_and(|bytes| bytes == wanted)
        };
        let index = self
            .is_of_kind(KIND_STRUCT)
            .then(|| (0..count).find(is_named))??;
        Some(Struct {
            address: word(index, 1)?,
            base: self.base + Some(word(index, 2)? >> self.shift).filter(|&it| it < MAX_OFFSET)?,
            ..*self
        })
    }

    /// What a field points to.
    fn target_of(&self, name: &str) -> Option<Struct<'a>> {
        let pointer = self.inner(name).filter(|it| it.is_of_kind(KIND_POINTER))?;
        Some(Struct {
            address: self.memory.pointer(pointer.address, TYPE_TARGET)?,
            base: 0,
            ..*self
        })
    }

    /// The offset of the address in a field that holds one. From Go 1.26 on, some are wrapped so that
    /// they can be hidden from the garbage collector.
    fn address_in(&self, name: &str) -> Option<u64> {
        let outer = self.inner(name)?;
        let wrapper = outer.inner("maybeTraceablePtr").unwrap_or(outer);
        Some(wrapper.offset("vu").unwrap_or(outer.base))
    }
}
