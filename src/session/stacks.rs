//! Numbering the stacks, locations and modules of a run, with a record for each new one.

use crate::analysis::clues::{Clue, ForeignLock};
use crate::inspect::{Inspector, spin};
use crate::model::record::{LocationRecord, Record};
use crate::model::script::ScriptPlace;
use crate::model::{Id, LocationId, ModuleIndex, StackId, StackNode, Table};
use crate::module::ModuleId;
use crate::profile::KERNEL;
use crate::symbol::{Call, ModuleRecord, Resolved};
use crate::target::Process;
use crate::unwind::{End, Frame, FrameKind, Stack};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

#[derive(PartialEq, Eq, Hash)]
enum ModuleKey {
    Kernel,
    File(ModuleId),
}

/// `names` is the address of a [`Resolved`], which is quicker to hash than its contents.
#[derive(PartialEq, Eq, Hash)]
enum LocationKey {
    Code {
        module: Option<ModuleId>,
        address: u64,
        names: usize,
        guessed: bool,
    },
    Kernel {
        names: usize,
    },
    Script(ScriptPlace),
    /// The function of an interpreter that runs scripts.
    Evaluator(Option<ModuleId>, String),
    Remark(String),
}

struct Location {
    id: LocationId,
    /// The names are kept alive, or others could get the address that is in the key.
    _names: Option<Arc<Resolved>>,
}

#[derive(Default)]
pub struct Stacks {
    modules: Modules,
    locations: FxHashMap<LocationKey, Location>,
    /// A stack whose id follows that of its caller is not in here. Most are such, since the frames of a
    /// new stack are numbered one after the other.
    stacks: FxHashMap<StackNode, StackId>,
    nodes: Table<StackId, StackNode>,
    /// Few locations and stacks tell anything, and only those are in these.
    location_signs: FxHashMap<LocationId, Signs>,
    stack_signs: FxHashMap<StackId, Signs>,
}

/// What a stack's frames tell of a thread that is in it.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Signs {
    /// If it is blocked, it waits for this lock of its program's own making.
    pub lock: Option<ForeignLock>,
    /// If it runs, it spins for a lock.
    pub is_spinning: bool,
    /// If it waits for a CPU, it has given that up itself.
    pub yields: bool,
}

impl Signs {
    fn of(frame: &Frame, names: &Resolved) -> Signs {
        let mut outermost_first = names.calls.iter().rev();
        let lock_of = |call: &Call| match Clue::of_call(call)? {
            Clue::Lock(lock) => Some(lock),
            _ => None,
        };
        Signs {
            lock: outermost_first.find_map(lock_of),
            is_spinning: spin::is_spinning(frame, names),
            yields: spin::yields(names),
        }
    }

    /// A lock is best described by the function that asks for it.
    fn with_inner(self, inner: Signs) -> Signs {
        Signs {
            lock: self.lock.or(inner.lock),
            is_spinning: self.is_spinning || inner.is_spinning,
            yields: self.yields || inner.yields,
        }
    }
}

impl Stacks {
    /// Names the frames of a stack. If it is not whole, its outermost frame says why.
    pub fn id_of(
        &mut self,
        stack: &Stack,
        process: &Process,
        inspector: &mut Inspector,
        records: &mut Vec<Record>,
    ) -> StackId {
        self.id_below(None, stack, process, inspector, records)
    }

    /// As [`Stacks::id_of`], with the frames of `root` outside those of the stack.
    pub fn id_below(
        &mut self,
        root: Option<StackId>,
        stack: &Stack,
        process: &Process,
        inspector: &mut Inspector,
        records: &mut Vec<Record>,
    ) -> StackId {
        let remark = remark_on_end(stack);
        let remark = remark.map(|text| self.remark(root, text, Some(stack.end), records));
        let mut id = remark.or(root);

        let mut outer_location = None;
        for (index, frame) in stack.frames.iter().enumerate().rev() {
            let names = inspector.name_frame(process, &stack.frames[index..]);
            if frame.script.is_some() {
                for location in self.script_locations(frame, &names, inspector, records) {
                    id = Some(self.extend(id, location, records));
                }
                continue;
            }

            let location = match frame.kind {
                FrameKind::Native => self.native_location(frame, names, inspector, records),
                FrameKind::Kernel { .. } => self.kernel_location(names, records),
            };

            // A run of the kernel's frames that have one name, or none, is shown once.
            if outer_location != Some(location) || frame.is_native() {
                id = Some(self.extend(id, location, records));
            }
            outer_location = Some(location);
        }
        id.expect("a stack without frames has a remark")
    }

    /// As [`Stacks::id_of`], without what is inlined at the innermost frame's first instruction.
    pub fn id_of_entry(
        &mut self,
        stack: &Stack,
        process: &Process,
        inspector: &mut Inspector,
        records: &mut Vec<Record>,
    ) -> StackId {
        let id = self.id_of(stack, process, inspector, records);
        let Some(frame) = stack.frames.first() else {
            return id;
        };
        let mut names = inspector.name_frame(process, &stack.frames);
        let inlined = names.calls.len() - 1;
        if inlined == 0 {
            return id;
        }

        Arc::make_mut(&mut names).calls.drain(..inlined);
        let location = self.native_location(frame, names, inspector, records);
        self.extend(self.nodes[id].caller(), location, records)
    }

    /// The outermost of a stack's callers, up to the stack itself but at most so many.
    pub fn outermost(&self, stack: StackId, most: usize) -> Vec<StackId> {
        let outwards = std::iter::successors(Some(stack), |&stack| self.nodes[stack].caller());
        let mut calls: Vec<StackId> = outwards.collect();
        calls.reverse();
        calls.truncate(most);
        calls
    }

    pub fn signs(&self, stack: StackId) -> Signs {
        self.stack_signs.get(&stack).copied().unwrap_or_default()
    }

    /// The id of a stack with a remark before its outermost frame.
    pub fn marked(&mut self, text: &str, stack: StackId, records: &mut Vec<Record>) -> StackId {
        let mut id = self.remark(None, text.into(), None, records);
        for call in self.outermost(stack, usize::MAX) {
            id = self.extend(Some(id), self.nodes[call].location, records);
        }
        id
    }

    /// The id of the caller's stack with one more frame, which is not code.
    pub fn remark(
        &mut self,
        caller: Option<StackId>,
        text: String,
        cut: Option<End>,
        records: &mut Vec<Record>,
    ) -> StackId {
        let key = LocationKey::Remark(text.clone());
        let describe = || LocationRecord {
            cut: cut.map(|end| end.code().into()),
            ..LocationRecord::remark(text)
        };
        let location = self.plain_location(key, describe, records);
        self.extend(caller, location, records)
    }

    /// A location whose key holds all that describes it.
    fn plain_location(
        &mut self,
        key: LocationKey,
        describe: impl FnOnce() -> LocationRecord,
        records: &mut Vec<Record>,
    ) -> LocationId {
        let id = LocationId::from_index(self.locations.len());
        let known = self.locations.entry(key).or_insert_with(|| {
            records.push(Record::Location(describe()));
            Location { id, _names: None }
        });
        known.id
    }

    /// The locations of a frame that runs a script, outermost first. The interpreter's own address and
    /// inlined calls are left out: they would split the time of each line in thousands.
    fn script_locations(
        &mut self,
        frame: &Frame,
        names: &Resolved,
        inspector: &mut Inspector,
        records: &mut Vec<Record>,
    ) -> Vec<LocationId> {
        let module_id = frame.placed.as_ref().map(|placed| placed.module.id);
        let module = self.modules.index_of_frame(frame, inspector, records);

        let mut locations = Vec::new();
        if let Some(function) = names.calls.last().and_then(|call| call.function.clone()) {
            let key = LocationKey::Evaluator(module_id, function.clone());
            let describe = || LocationRecord {
                module,
                ..LocationRecord::remark(function)
            };
            locations.push(self.plain_location(key, describe, records));
        }

        for call in frame.script().iter().rev() {
            let key = LocationKey::Script(call.place.clone());
            let describe = || LocationRecord {
                calls: vec![Call::of_script(&call.place).to_record()],
                ..LocationRecord::default()
            };
            let location = self.plain_location(key, describe, records);
            locations.push(location);
        }
        locations
    }

    /// The id of the caller's stack with one more frame.
    fn extend(
        &mut self,
        caller: Option<StackId>,
        location: LocationId,
        records: &mut Vec<Record>,
    ) -> StackId {
        let key = StackNode::new(caller, location);
        let follower = caller.map(|caller| StackId::from_index(caller.index() + 1));
        let is_it = |&id: &StackId| self.nodes.get(id) == Some(&key);
        if let Some(known) = follower
            .filter(is_it)
            .or_else(|| self.stacks.get(&key).copied())
        {
            return known;
        }

        records.push(Record::Stack { caller, location });
        let id = self.nodes.push(key);
        if Some(id) != follower {
            self.stacks.insert(key, id);
        }

        let outer = caller.map(|caller| self.signs(caller)).unwrap_or_default();
        let inner = self.location_signs.get(&location).copied();
        let signs = outer.with_inner(inner.unwrap_or_default());
        if signs != Signs::default() {
            self.stack_signs.insert(id, signs);
        }
        id
    }

    fn kernel_location(&mut self, names: Arc<Resolved>, records: &mut Vec<Record>) -> LocationId {
        let describe_kernel = || ModuleRecord {
            path: KERNEL.into(),
            ..ModuleRecord::default()
        };
        let module = self
            .modules
            .index_of(ModuleKey::Kernel, describe_kernel, records);

        let key = LocationKey::Kernel {
            names: Arc::as_ptr(&names).addr(),
        };
        let id = LocationId::from_index(self.locations.len());
        let slot = match self.locations.entry(key) {
            Entry::Occupied(known) => return known.get().id,
            Entry::Vacant(slot) => slot,
        };

        let text = match &names.calls[0].function {
            Some(function) => format!("{function} {KERNEL}"),
            None => KERNEL.into(),
        };
        records.push(Record::Location(LocationRecord {
            module: Some(module),
            ..LocationRecord::remark(text)
        }));
        slot.insert(Location {
            id,
            _names: Some(names),
        });
        id
    }

    fn native_location(
        &mut self,
        frame: &Frame,
        names: Arc<Resolved>,
        inspector: &mut Inspector,
        records: &mut Vec<Record>,
    ) -> LocationId {
        let module = frame.placed.as_ref().map(|placed| &placed.module);
        // Generated code moves, and its addresses mean nothing afterwards.
        let address = frame.svma().map_or(0, |svma| svma.0);

        let key = LocationKey::Code {
            module: module.map(|module| module.id),
            address,
            names: Arc::as_ptr(&names).addr(),
            guessed: frame.guessed,
        };
        let id = LocationId::from_index(self.locations.len());
        let slot = match self.locations.entry(key) {
            Entry::Occupied(known) => return known.get().id,
            Entry::Vacant(slot) => slot,
        };

        let mut location = LocationRecord {
            address,
            guessed: frame.guessed,
            module: self.modules.index_of_frame(frame, inspector, records),
            ..LocationRecord::default()
        };
        let signs = Signs::of(frame, &names);
        if signs != Signs::default() {
            self.location_signs.insert(id, signs);
        }

        names.write_to(&mut location);
        records.push(Record::Location(location));
        slot.insert(Location {
            id,
            _names: Some(names),
        });
        id
    }
}

#[derive(Default)]
struct Modules {
    by_key: FxHashMap<ModuleKey, ModuleIndex>,
    /// One build at one path is one module, though each container may have a copy of its own.
    by_build: FxHashMap<(String, String), ModuleIndex>,
    count: usize,
}

impl Modules {
    fn index_of_frame(
        &mut self,
        frame: &Frame,
        inspector: &mut Inspector,
        records: &mut Vec<Record>,
    ) -> Option<ModuleIndex> {
        let module = &frame.placed.as_ref()?.module;
        let describe = || inspector.report_module(module);
        Some(self.index_of(ModuleKey::File(module.id), describe, records))
    }

    fn index_of(
        &mut self,
        key: ModuleKey,
        describe: impl FnOnce() -> ModuleRecord,
        records: &mut Vec<Record>,
    ) -> ModuleIndex {
        *self.by_key.entry(key).or_insert_with(|| {
            let module = describe();
            let next = ModuleIndex::from_index(self.count);
            let index = match module.build_id.clone() {
                Some(id) => *self
                    .by_build
                    .entry((module.path.clone(), id))
                    .or_insert(next),
                None => next,
            };

            if index == next {
                self.count += 1;
                records.push(Record::Module(module));
            }
            index
        })
    }
}

/// The frame that stands for what a stack lacks. `None` if it is whole.
fn remark_on_end(stack: &Stack) -> Option<String> {
    let has_frames = !stack.native().is_empty();
    match stack.end {
        End::Root if !stack.frames.is_empty() => None,
        end if has_frames => Some(format!("[stack cut: {}]", end.code())),
        End::InKernel => Some("[in the kernel]".into()),
        end => Some(format!("[no stack: {}]", end.code())),
    }
}
