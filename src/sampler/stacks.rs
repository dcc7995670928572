//! Numbering the stacks, locations and modules of a run, with a record for each new one.

use crate::profile::record::LocationRecord;
use crate::profile::{Id, KERNEL, Record};
use crate::symbol::kernel::KernelSymbols;
use crate::symbol::{ModuleReport, Resolved, Symbolizer};
use crate::target::Process;
use crate::unwind::{End, Frame, Stack};
use rustc_hash::FxHashMap;
use std::sync::Arc;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// `names` is the address of a [`Resolved`], which the table keeps alive.
    Code {
        module: Option<u32>,
        address: u64,
        names: usize,
        guessed: bool,
    },
    Remark(String),
    Kernel(String),
}

#[derive(Default)]
pub struct Stacks {
    modules: FxHashMap<u32, Id>,
    locations: FxHashMap<Key, (Id, Option<Arc<Resolved>>)>,
    stacks: FxHashMap<(Option<Id>, Id), Id>,
    kernel: KernelSymbols,
}

impl Stacks {
    pub fn of(&mut self, stack: &Stack, process: &Process, symbols: &mut Symbolizer, records: &mut Vec<Record>) -> Id {
        let mut id = match (stack.end, stack.frames.is_empty()) {
            (End::Root, false) => None,
            (end, true) => Some(self.remark(format!("[no stack: {}]", end.code()), Some(end), records)),
            (end, false) => Some(self.remark(format!("[stack cut: {}]", end.code()), Some(end), records)),
        };
        for index in (0..stack.frames.len()).rev() {
            let location = self.location(&stack.frames[index..], process, symbols, records);
            id = Some(self.stack(id, location, records));
        }
        id.expect("a stack without frames has a remark")
    }

    /// A stack of one frame that is not code.
    pub fn remark(&mut self, text: String, cut: Option<End>, records: &mut Vec<Record>) -> Id {
        let next = self.locations.len() as Id;
        let &mut (location, _) = self.locations.entry(Key::Remark(text.clone())).or_insert_with(|| {
            records.push(Record::Location(LocationRecord {
                cut: cut.map(|end| end.code().into()),
                ..LocationRecord::remark(text)
            }));
            (next, None)
        });
        self.stack(None, location, records)
    }

    /// A stack with the kernel's frames on top, which are given innermost first.
    pub fn in_kernel(&mut self, mut stack: Id, addresses: &[u64], records: &mut Vec<Record>) -> Id {
        // All but the first are return addresses.
        let name = |(depth, &address): (usize, &u64)| {
            self.kernel
                .at(address.wrapping_sub(u64::from(depth > 0)))
                .map_or(KERNEL.into(), |name| format!("{name} {KERNEL}"))
        };
        let mut names: Vec<String> = addresses.iter().enumerate().map(name).collect();
        names.dedup();
        for name in names.into_iter().rev() {
            let (next, next_module) = (self.locations.len() as Id, self.modules.len() as Id);
            let module = Some(*self.modules.entry(u32::MAX).or_insert_with(|| {
                records.push(Record::Module(ModuleReport { path: KERNEL.into(), build_id: None, debug_file: None }));
                next_module
            }));
            let &mut (location, _) = self.locations.entry(Key::Kernel(name.clone())).or_insert_with(|| {
                records.push(Record::Location(LocationRecord { module, ..LocationRecord::remark(name) }));
                (next, None)
            });
            stack = self.stack(Some(stack), location, records);
        }
        stack
    }

    fn stack(&mut self, caller: Option<Id>, location: Id, records: &mut Vec<Record>) -> Id {
        let next = self.stacks.len() as Id;
        *self.stacks.entry((caller, location)).or_insert_with(|| {
            records.push(Record::Stack(caller, location));
            next
        })
    }

    fn location(
        &mut self,
        frames: &[Frame],
        process: &Process,
        symbols: &mut Symbolizer,
        records: &mut Vec<Record>,
    ) -> Id {
        let (frame, resolved) = (&frames[0], symbols.frame(process, frames));
        // Generated code moves, and its addresses mean nothing afterwards.
        let (module, address) = (frame.placed.map(|placed| placed.module), frame.svma().map_or(0, |svma| svma.0));
        let key = Key::Code {
            module: module.map(|module| module.id),
            address,
            names: Arc::as_ptr(&resolved).addr(),
            guessed: frame.guessed,
        };
        let next = self.locations.len() as Id;
        let add = || {
            let next_module = self.modules.len() as Id;
            let module = module.map(|module| {
                *self.modules.entry(module.id).or_insert_with(|| {
                    records.push(Record::Module(symbols.report(module)));
                    next_module
                })
            });
            let mut location = LocationRecord { module, address, guessed: frame.guessed, ..LocationRecord::default() };
            location.set_names(&resolved);
            records.push(Record::Location(location));
            (next, Some(resolved))
        };
        self.locations.entry(key).or_insert_with(add).0
    }
}
