//! From the raw stacks of records to numbered stacks, at the rate at which a program allocates.
//!
//! Only a new stack is unwound. One that has been seen before is found in a [`StackTrie`].

use super::built_in::BuiltIn;
use super::channel::HookCall;
use super::hookable::FUNCTIONS;
use super::image::IMAGE;
use super::packed::Packer;
use super::plan::Plan;
use super::precedents::Precedents;
use super::stack_trie::StackTrie;
use super::{HeapReport, exports, mappings_or_none};
use crate::module::{AddressSpace, Module, ModuleCache, Placed};
use crate::perf::RawSample;
use crate::sys::page_size;
use crate::target::maps;
use crate::unwind::{End, Frame, LateUnwinder, Memory, Stack};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

/// Beyond this many stacks, new ones are lumped together.
const MAX_STACKS: usize = 2_000_000;
/// Beyond this many, a stack gets into the trie only when it is seen again.
const ALWAYS_IN_TRIE: usize = 4096;
/// For each late module, so much time passes between two checks that they are all still loaded.
const CHECK_INTERVAL_PER_MODULE: Duration = Duration::from_micros(50);
/// For how many pages of unknown code, how often and at what interval we look for a new module.
const MAX_STRAY_PAGES: usize = 1024;
const MODULE_POLLS: usize = 50;
const MODULE_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Who called the allocator.
pub struct Caller {
    /// The number of the stack.
    pub stack: u32,
    /// Callers are kept for the whole run, so a strong reference would keep the file of an unloaded
    /// library mapped. This leads nowhere if the code is in no module.
    pub module: Weak<Module>,
    /// It was an `operator new`, whose frames are left out of the stack.
    pub is_new: bool,
    /// A built-in allocator has called an entry of its own, on behalf of a call that has a hook too.
    pub is_nested: bool,
    /// The code is a built-in allocator's.
    pub is_allocator: bool,
    /// How many bytes of stack the hook had above it.
    pub depth: u64,
    /// It passes through no module that may be unloaded.
    is_lasting: bool,
}

/// A stack that notes where the unwinder reads it.
struct ReadLog<'a> {
    call: &'a HookCall<'a>,
    reads: RefCell<Vec<u64>>,
}

impl Memory for ReadLog<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        self.reads.borrow_mut().push(address);
        self.call.word(address)
    }
}

/// A digest of what makes two stacks the same. It has 128 bits and random keys, so no two share one.
#[derive(PartialEq, Eq, Hash)]
struct StackKey([u64; 2]);

impl StackKey {
    fn of(stack: &Stack, is_nested: bool) -> StackKey {
        static KEYS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);

        let frame_key = |frame: &Frame| {
            let module = frame.placed.as_ref().map(|placed| placed.module.id);
            (frame.address, module)
        };
        let frames = Vec::from_iter(stack.frames.iter().map(frame_key));
        StackKey(
            KEYS.each_ref()
                .map(|key| key.hash_one((&frames, stack.end, is_nested))),
        )
    }
}

/// The stacks from which the allocator has been called.
pub struct Sites {
    space: AddressSpace,
    unwinder: LateUnwinder,
    /// Where the agent is. Its frames are left out.
    agent: Range<u64>,
    built_in: Option<BuiltIn>,
    trie: StackTrie,
    /// `None` unless tracking is exact.
    precedents: Option<Precedents>,
    ids: FxHashMap<StackKey, u32>,
    /// By the number of the stack.
    callers: Vec<Caller>,
    packer: Packer,
    /// Where each module has its forms of `operator new`, as its file states the addresses.
    operators: ModuleCache<Vec<Range<u64>>>,
    /// The modules that were there before us, and are taken to stay.
    initial_modules: FxHashSet<Placed>,
    /// The other modules that stacks in the trie pass through. They may well be unloaded.
    late_modules: Vec<Placed>,
    last_check: Instant,
    /// The numbers of the pages that a return address led to, and that held no known code.
    stray_pages: FxHashSet<u64>,
}

impl Sites {
    pub fn new(
        space: AddressSpace,
        agent: Range<u64>,
        plan: &Plan,
        precedents: Option<Precedents>,
    ) -> Sites {
        Sites {
            space,
            unwinder: LateUnwinder::default(),
            agent,
            built_in: plan.built_in.clone(),
            trie: StackTrie::default(),
            precedents,
            ids: FxHashMap::default(),
            callers: Vec::new(),
            packer: Packer::default(),
            operators: ModuleCache::default(),
            initial_modules: plan.modules.iter().cloned().collect(),
            late_modules: Vec::new(),
            last_check: Instant::now(),
            stray_pages: FxHashSet::default(),
        }
    }

    pub fn space(&mut self) -> &mut AddressSpace {
        &mut self.space
    }

    /// The module among whose variables an address is. Those that were there before us are known even
    /// once the process is gone.
    pub fn module_of_variable(&mut self, address: u64) -> Option<Placed> {
        let has_it = |placed: &&Placed| {
            let mut segments = placed.module.elf.segments.iter();
            segments.any(|it| it.is_load() && it.addresses().contains(&placed.svma(address).0))
        };
        let initial = self.initial_modules.iter().find(has_it).cloned();
        initial.or_else(|| self.space.module_at(address))
    }

    pub fn caller(&self, stack: u32) -> &Caller {
        &self.callers[stack as usize]
    }

    /// Starts on a batch of records. If a library has been unloaded, the trie is emptied, since the
    /// same return addresses may now mean other code.
    pub fn begin_batch(&mut self) {
        let interval = CHECK_INTERVAL_PER_MODULE * self.late_modules.len() as u32;
        if self.last_check.elapsed() < interval {
            return;
        }
        self.last_check = Instant::now();
        self.unwinder.begin();

        let is_unloaded = |placed: &Placed| self.space.has_left(placed, self.agent.start);
        if self.late_modules.iter().any(is_unloaded) {
            self.clear_trie();
        }
    }

    fn clear_trie(&mut self) {
        self.trie.clear();
        self.late_modules.clear();
    }

    /// The number of the call's stack. A new stack is added to the reports.
    pub fn stack_of(&mut self, call: &HookCall, reports: &mut Vec<HeapReport>) -> u32 {
        if call.pc == 0 && call.fp < self.callers.len() as u64 {
            return call.fp as u32;
        }
        let Some(id) = self.trie.find(call, |_, _, _| {}) else {
            return self.unwind(call, reports);
        };

        if let Some(precedents) = &mut self.precedents
            && self.callers[id as usize].is_lasting
        {
            precedents.offer(call, &self.trie);
        }
        id
    }

    /// The same for a watchpoint's hit, which comes after the instruction. `None` if the agent has
    /// made the write.
    pub fn stack_of_write(
        &mut self,
        hit: &RawSample,
        reports: &mut Vec<HeapReport>,
    ) -> Option<u32> {
        let registers = hit.registers.filter(|it| !self.agent.contains(&it.pc()))?;
        let mut stack = self.unwinder.unwind(registers, hit, &mut self.space);
        stack.frames.first_mut()?.is_return_address = true;
        Some(self.number(stack, 0, reports))
    }

    #[cold]
    fn unwind(&mut self, call: &HookCall, reports: &mut Vec<HeapReport>) -> u32 {
        let (stack, reads) = self.unwind_noting_reads(call);
        let returns: FxHashSet<u64> = stack.addresses().collect();
        let modules = stack.modules();
        // A stack that ends in any other way may unwind further the next time.
        let is_final = matches!(stack.end, End::Root | End::CopyLimit);

        // Many stacks are seen only once, and the trie would take a kilobyte for each.
        let next_id = self.callers.len() as u32;
        let id = self.number(stack, call.stack_size(), reports);
        if !is_final || (id == next_id && self.callers.len() > ALWAYS_IN_TRIE) {
            return id;
        }

        if !self.trie.has_room_for(reads.len()) {
            log::debug!("the trie of allocation stacks is full, and starts afresh");
            self.clear_trie();
        }
        self.trie.insert(call, &reads, &returns, id);
        for placed in modules {
            if !self.stays(&placed) && !self.late_modules.contains(&placed) {
                self.late_modules.push(placed);
            }
        }
        id
    }

    fn stays(&self, placed: &Placed) -> bool {
        self.initial_modules.contains(placed) || self.agent.contains(&placed.bias)
    }

    /// The stack, and the addresses that were read to unwind it.
    fn unwind_noting_reads(&mut self, call: &HookCall) -> (Stack, Vec<u64>) {
        loop {
            let log = ReadLog {
                call,
                reads: RefCell::default(),
            };
            let registers = call.registers();
            let stack = self.unwinder.unwind(registers, &log, &mut self.space);
            match stack.end {
                End::BadReturnAddress(address) if self.await_module_at(address) => {}
                _ => return (stack, log.reads.into_inner()),
            }
        }
    }

    /// If there is new code at an address, waits until the address space knows of it, and returns
    /// whether it does. It reads the mappings again only now and then, and a library's first
    /// allocations should not suffer for that.
    fn await_module_at(&mut self, address: u64) -> bool {
        let page = address / page_size();
        if self.stray_pages.len() >= MAX_STRAY_PAGES || !self.stray_pages.insert(page) {
            return false;
        }

        let mappings = mappings_or_none(self.space.process(), "look for a new library");
        let index = maps::position(&mappings, address);
        if !index.is_some_and(|index| mappings[index].executable) {
            return false;
        }

        for _ in 0..MODULE_POLLS {
            std::thread::sleep(MODULE_POLL_INTERVAL);
            if self.space.has_changed_at(address) {
                return true;
            }
        }
        false
    }

    /// The number of a stack. A new one is reported, without the frames of the agent and of `new`.
    fn number(&mut self, mut stack: Stack, depth: u64, reports: &mut Vec<HeapReport>) -> u32 {
        let is_nested = self.built_in.is_some() && self.has_outer_hook(&stack);
        let frames = &mut stack.frames;
        frames.retain(|frame| !self.agent.contains(&frame.address));
        let caller = self.built_in.as_ref().zip(frames.first());
        let is_allocator = caller.is_some_and(|(it, frame)| it.is_inside(frame.instruction()));
        let top = frames.first().and_then(|frame| frame.placed.as_ref());
        let module = top.map_or_else(Weak::new, |placed| Arc::downgrade(&placed.module));

        let mut key = StackKey::of(&stack, is_nested);
        if self.ids.len() >= MAX_STACKS && !self.ids.contains_key(&key) {
            stack = Stack::missing(End::DepthLimit);
            key = StackKey::of(&stack, is_nested);
        }
        if let Some(&id) = self.ids.get(&key) {
            return id;
        }

        let is_lasting = stack.modules().into_iter().all(|it| self.stays(&it));
        let frames = stack.frames.iter();
        let operator_frames = frames.take_while(|frame| self.is_in_new(frame)).count();
        stack.frames.drain(..operator_frames);

        let id = self.callers.len() as u32;
        self.ids.insert(key, id);
        self.callers.push(Caller {
            stack: id,
            module,
            is_new: operator_frames > 0,
            is_nested,
            is_allocator,
            depth,
            is_lasting,
        });
        reports.push(HeapReport::Stack(self.packer.pack(&stack)));
        id
    }

    /// Whether the agent has a frame beyond that of the hook which has made the record.
    fn has_outer_hook(&self, stack: &Stack) -> bool {
        let is_hook = |address: u64| {
            IMAGE
                .hooks
                .contains(&address.wrapping_sub(self.agent.start))
        };
        let mut outer = stack.addresses().skip_while(|&it| !is_hook(it)).skip(1);
        outer.any(|address| self.agent.contains(&address))
    }

    fn is_in_new(&mut self, frame: &Frame) -> bool {
        let Some(placed) = &frame.placed else {
            return false;
        };
        let module = &placed.module;
        let operators = self
            .operators
            .get_or_insert_with(module, || forms_of_new(module));

        let address = placed.svma(frame.instruction()).0;
        operators.iter().any(|code| code.contains(&address))
    }
}

/// The code of each form of `operator new` that a module exports.
fn forms_of_new(module: &Module) -> Vec<Range<u64>> {
    FUNCTIONS
        .iter()
        .filter(|function| function.is_operator() && function.allocates())
        .filter_map(|function| exports::stated_range(&module.elf, function.symbol))
        .collect()
}
