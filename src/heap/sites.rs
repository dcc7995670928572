//! From the raw stacks of records to numbered stacks, at the rate at which a program allocates.
//!
//! The unwinder's course depends only on the words that it reads. So each course is kept in a trie
//! of those words, and a stack that has been seen before is recognised by reading the same places,
//! without unwinding.

use super::channel::Entry;
use super::functions::FUNCTIONS;
use super::{Report, exports};
use crate::module::{AddressSpace, ModuleId, Placed};
use crate::unwind::{End, LateUnwinder, Memory, Stack};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::ops::Range;
use std::time::{Duration, Instant};

/// Beyond this many nodes the trie starts afresh, and beyond this many stacks new ones are lumped
/// together.
const MAX_NODES: usize = 4_000_000;
const MAX_STACKS: usize = 2_000_000;
const MAX_STRAY_PAGES: usize = 1024;
const MISSING: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Node {
    /// Reads the word this far above the stack pointer. `first` is its first value seen, and the
    /// node that follows.
    Read {
        offset: u32,
        is_return_address: bool,
        first: (u64, u32),
    },
    Stack(u32),
}

/// Who called the allocator.
#[derive(Clone)]
pub struct Caller {
    pub module: Option<Placed>,
    /// It was an `operator new`, whose frames are left out of the stack.
    pub is_new: bool,
}

struct Noting<'a> {
    entry: &'a Entry<'a>,
    reads: RefCell<Vec<u64>>,
}

impl Memory for Noting<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        self.reads.borrow_mut().push(address);
        self.entry.word(address)
    }
}

/// A frame's address, and the id of its module.
type Key = (Vec<(u64, Option<ModuleId>)>, End);

pub struct Sites {
    space: AddressSpace,
    unwinder: LateUnwinder,
    agent: Range<u64>,
    nodes: Vec<Node>,
    roots: FxHashMap<(u64, u64), u32>,
    branches: FxHashMap<(u32, u64), u32>,
    ids: FxHashMap<Key, u32>,
    /// By stack.
    pub callers: Vec<Caller>,
    /// For each module met: where its `operator new` are.
    operators: FxHashMap<Placed, Vec<Range<u64>>>,
    /// The modules that were there before us, and those in the trie that were not and so may well
    /// leave.
    settled: FxHashSet<Placed>,
    guests: Vec<Placed>,
    checked: Instant,
    stray_pages: FxHashSet<u64>,
}

/// What matters of a word that is no return address: where in the stack it points, if it does.
fn gist(entry: &Entry, word: u64) -> u64 {
    let offset = word.wrapping_sub(entry.sp);
    if offset <= entry.stack_size() {
        offset + 1
    } else {
        0
    }
}

fn value(entry: &Entry, offset: u32, is_return_address: bool) -> u64 {
    let word = entry.word(entry.sp.wrapping_add(offset.into()));
    word.map_or(MISSING, |word| {
        if is_return_address {
            word
        } else {
            gist(entry, word)
        }
    })
}

impl Sites {
    pub fn new(space: AddressSpace, agent: Range<u64>, settled: &[Placed]) -> Sites {
        let (unwinder, nodes, roots, branches, ids, callers, operators, guests, stray_pages) =
            Default::default();
        let (settled, checked) = (settled.iter().cloned().collect(), Instant::now());
        Sites {
            space,
            unwinder,
            agent,
            nodes,
            roots,
            branches,
            ids,
            callers,
            operators,
            settled,
            guests,
            checked,
            stray_pages,
        }
    }

    /// Starts on a batch of records, and forgets what rests on a library that has left.
    pub fn begin(&mut self) {
        if self.checked.elapsed() < Duration::from_micros(50) * self.guests.len() as u32 {
            return;
        }
        self.checked = Instant::now();
        self.unwinder.begin();
        let is_alive =
            |space: &AddressSpace| space.process().read_array::<1>(self.agent.start).is_some();
        if self
            .guests
            .iter()
            .any(|guest| is_alive(&self.space) && !self.space.is_loaded(guest))
        {
            self.forget();
        }
    }

    pub fn space(&mut self) -> &mut AddressSpace {
        &mut self.space
    }

    fn forget(&mut self) {
        self.nodes.clear();
        self.roots.clear();
        self.branches.clear();
        self.guests.clear();
    }

    /// The number of the record's stack. A new stack is added to the reports.
    pub fn of(&mut self, entry: &Entry, reports: &mut Vec<Report>) -> u32 {
        self.recognise(entry)
            .unwrap_or_else(|| self.unwind(entry, reports))
    }

    fn recognise(&self, entry: &Entry) -> Option<u32> {
        let mut node = *self.roots.get(&(entry.pc, gist(entry, entry.fp)))?;
        loop {
            match self.nodes[node as usize] {
                Node::Stack(id) => return Some(id),
                Node::Read {
                    offset,
                    is_return_address,
                    first,
                } => {
                    let value = value(entry, offset, is_return_address);
                    node = if value == first.0 {
                        first.1
                    } else {
                        *self.branches.get(&(node, value))?
                    };
                }
            }
        }
    }

    #[cold]
    fn unwind(&mut self, entry: &Entry, reports: &mut Vec<Report>) -> u32 {
        let noting = Noting {
            entry,
            reads: RefCell::default(),
        };
        let mut stack = self
            .unwinder
            .unwind(entry.registers(), &noting, &mut self.space);
        while matches!(stack.end, End::BadReturnAddress(address) if self.awaits_module_at(address))
        {
            noting.reads.take();
            stack = self
                .unwinder
                .unwind(entry.registers(), &noting, &mut self.space);
        }
        let returns: FxHashSet<u64> = stack.addresses().collect();
        let (is_lasting, modules) = (
            matches!(stack.end, End::Root | End::CopyLimit),
            stack.modules(),
        );
        let id = self.number(stack, reports);
        if is_lasting {
            self.learn(entry, &noting.reads.into_inner(), &returns, id);
            for module in modules
                .into_iter()
                .filter(|module| !self.settled.contains(module))
            {
                if !self.guests.contains(&module) && !self.agent.contains(&module.bias) {
                    self.guests.push(module);
                }
            }
        }
        id
    }

    /// The mappings are read again only now and then, and a library's first allocations should not
    /// suffer for it.
    fn awaits_module_at(&mut self, address: u64) -> bool {
        let is_code_now = |space: &AddressSpace| {
            let mappings = space.process().mappings().unwrap_or_default();
            crate::target::maps::position(&mappings, address)
                .is_some_and(|index| mappings[index].executable)
        };
        let is_new = self.stray_pages.len() < MAX_STRAY_PAGES
            && self.stray_pages.insert(address >> 12)
            && is_code_now(&self.space);
        let has_come = |_| {
            std::thread::sleep(Duration::from_micros(200));
            self.space.has_changed_at(address)
        };
        is_new && (0..50).any(has_come)
    }

    fn learn(&mut self, entry: &Entry, reads: &[u64], returns: &FxHashSet<u64>, id: u32) {
        if self.nodes.len() + reads.len() > MAX_NODES {
            self.forget();
        }
        let offsets: Option<Vec<u32>> = reads
            .iter()
            .map(|address| address.wrapping_sub(entry.sp).try_into().ok())
            .collect();
        let Some(offsets) = offsets else { return };
        let (mut rest, new) = (&offsets[..], self.nodes.len() as u32);
        let mut node = *self
            .roots
            .entry((entry.pc, gist(entry, entry.fp)))
            .or_insert(new);
        while node != new {
            // A walk that had to start over reads more than one that did not, and is not worth
            // keeping.
            let Node::Read {
                offset,
                is_return_address,
                first,
            } = self.nodes[node as usize]
            else {
                return;
            };
            if rest.split_off_first() != Some(&offset) {
                return;
            }
            let value = value(entry, offset, is_return_address);
            node = if value == first.0 {
                first.1
            } else {
                *self.branches.entry((node, value)).or_insert(new)
            };
        }
        for &offset in rest {
            let is_return_address = returns.contains(&value(entry, offset, true));
            let first = (
                value(entry, offset, is_return_address),
                self.nodes.len() as u32 + 1,
            );
            self.nodes.push(Node::Read {
                offset,
                is_return_address,
                first,
            });
        }
        self.nodes.push(Node::Stack(id));
    }

    fn number(&mut self, mut stack: Stack, reports: &mut Vec<Report>) -> u32 {
        stack
            .frames
            .retain(|frame| !self.agent.contains(&frame.address));
        let module = stack.frames.first().and_then(|frame| frame.placed.clone());
        let key = |stack: &Stack| -> Key {
            (
                stack
                    .frames
                    .iter()
                    .map(|frame| {
                        (
                            frame.address,
                            frame.placed.as_ref().map(|placed| placed.module.id),
                        )
                    })
                    .collect(),
                stack.end,
            )
        };
        if self.ids.len() >= MAX_STACKS && !self.ids.contains_key(&key(&stack)) {
            stack = Stack::missing(End::DepthLimit);
        }
        let next = self.callers.len() as u32;
        *self.ids.entry(key(&stack)).or_insert_with(|| {
            let is_operator = |frame: &&crate::unwind::Frame| {
                let Some(placed) = &frame.placed else {
                    return false;
                };
                let names = FUNCTIONS.iter().filter(|(name, _)| name.starts_with("_Zn"));
                let find = || {
                    names
                        .filter_map(|(name, _)| Some(exports::find(placed, name)?.code))
                        .collect()
                };
                self.operators
                    .entry(placed.clone())
                    .or_insert_with(find)
                    .iter()
                    .any(|code| code.contains(&frame.instruction()))
            };
            let operators = stack.frames.iter().take_while(is_operator).count();
            stack.frames.drain(..operators);
            self.callers.push(Caller {
                module,
                is_new: operators > 0,
            });
            reports.push(Report::Stack(stack));
            next
        })
    }
}
