//! Numbering the stacks, locations and modules of a run, with a record for each new one.

use crate::profile::record::LocationRecord;
use crate::profile::{Id, Record};
use crate::symbol::{Resolved, Symbolizer};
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
}

#[derive(Default)]
pub struct Stacks {
    modules: FxHashMap<u32, Id>,
    locations: FxHashMap<Key, (Id, Option<Arc<Resolved>>)>,
    stacks: FxHashMap<(Option<Id>, Id), Id>,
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
