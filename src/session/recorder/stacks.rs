//! Numbering the stacks, locations and modules of a run, with a record for each new one.

use crate::model::record::{LocationRecord, Record};
use crate::model::{Id, LocationId, ModuleIndex, StackId};
use crate::module::ModuleId;
use crate::profile::KERNEL;
use crate::symbol::{ModuleRecord, Resolved, Symbolizer};
use crate::target::Process;
use crate::unwind::{End, Frame, FrameKind, Stack};
use rustc_hash::FxHashMap;
use std::sync::Arc;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// `names` is the address of a [`Resolved`], which the table keeps alive.
    Code {
        module: Option<ModuleId>,
        address: u64,
        names: usize,
        guessed: bool,
    },
    Remark(String),
    /// The address of the [`Resolved`] that names a function of the kernel.
    Kernel(usize),
}

#[derive(Default)]
pub struct Stacks {
    /// `None` stands for the kernel.
    modules: FxHashMap<Option<ModuleId>, ModuleIndex>,
    locations: FxHashMap<Key, (LocationId, Option<Arc<Resolved>>)>,
    stacks: FxHashMap<(Option<StackId>, LocationId), StackId>,
}

impl Stacks {
    pub fn of(
        &mut self,
        stack: &Stack,
        process: &Process,
        symbols: &mut Symbolizer,
        records: &mut Vec<Record>,
    ) -> StackId {
        let mut id = match (stack.end, stack.native().is_empty()) {
            (End::Root, false) => None,
            (End::InKernel, true) => {
                Some(self.remark("[in the kernel]".into(), Some(End::InKernel), records))
            }
            (end, true) => {
                Some(self.remark(format!("[no stack: {}]", end.code()), Some(end), records))
            }
            (end, false) => {
                Some(self.remark(format!("[stack cut: {}]", end.code()), Some(end), records))
            }
        };

        let mut outer = None;
        for (index, frame) in stack.frames.iter().enumerate().rev() {
            let resolved = symbols.frame(process, &stack.frames[index..]);
            let location = match frame.kind {
                FrameKind::Native => self.location(frame, resolved, symbols, records),
                FrameKind::Kernel { .. } => self.kernel_location(resolved, records),
            };
            // A run of the kernel's frames that have one name, or none, is shown once.
            if outer.replace(location) != Some(location) || frame.is_native() {
                id = Some(self.stack(id, location, records));
            }
        }
        id.expect("a stack without frames has a remark")
    }

    /// A stack of one frame that is not code.
    pub fn remark(&mut self, text: String, cut: Option<End>, records: &mut Vec<Record>) -> StackId {
        let next = LocationId::from_index(self.locations.len());
        let &mut (location, _) = self
            .locations
            .entry(Key::Remark(text.clone()))
            .or_insert_with(|| {
                records.push(Record::Location(LocationRecord {
                    cut: cut.map(|end| end.code().into()),
                    ..LocationRecord::remark(text)
                }));
                (next, None)
            });
        self.stack(None, location, records)
    }

    fn stack(
        &mut self,
        caller: Option<StackId>,
        location: LocationId,
        records: &mut Vec<Record>,
    ) -> StackId {
        let next = StackId::from_index(self.stacks.len());
        *self.stacks.entry((caller, location)).or_insert_with(|| {
            records.push(Record::Stack { caller, location });
            next
        })
    }

    fn kernel_location(
        &mut self,
        resolved: Arc<Resolved>,
        records: &mut Vec<Record>,
    ) -> LocationId {
        let next_module = ModuleIndex::from_index(self.modules.len());
        let module = Some(*self.modules.entry(None).or_insert_with(|| {
            records.push(Record::Module(ModuleRecord {
                path: KERNEL.into(),
                build_id: None,
                debug_file: None,
            }));
            next_module
        }));

        let next = LocationId::from_index(self.locations.len());
        let key = Key::Kernel(Arc::as_ptr(&resolved).addr());
        let add = || {
            let name = resolved.calls[0]
                .function
                .as_ref()
                .map_or(KERNEL.into(), |name| format!("{name} {KERNEL}"));
            records.push(Record::Location(LocationRecord {
                module,
                ..LocationRecord::remark(name)
            }));
            (next, Some(resolved))
        };
        self.locations.entry(key).or_insert_with(add).0
    }

    fn location(
        &mut self,
        frame: &Frame,
        resolved: Arc<Resolved>,
        symbols: &mut Symbolizer,
        records: &mut Vec<Record>,
    ) -> LocationId {
        // Generated code moves, and its addresses mean nothing afterwards.
        let (module, address) = (
            frame.placed.as_ref().map(|placed| &placed.module),
            frame.svma().map_or(0, |svma| svma.0),
        );
        let key = Key::Code {
            module: module.map(|module| module.id),
            address,
            names: Arc::as_ptr(&resolved).addr(),
            guessed: frame.guessed,
        };
        let next = LocationId::from_index(self.locations.len());
        let add = || {
            let next_module = ModuleIndex::from_index(self.modules.len());
            let module = module.map(|module| {
                *self.modules.entry(Some(module.id)).or_insert_with(|| {
                    records.push(Record::Module(symbols.report(module)));
                    next_module
                })
            });
            let mut location = LocationRecord {
                module,
                address,
                guessed: frame.guessed,
                ..LocationRecord::default()
            };
            resolved.write_to(&mut location);
            records.push(Record::Location(location));
            (next, Some(resolved))
        };
        self.locations.entry(key).or_insert_with(add).0
    }
}
