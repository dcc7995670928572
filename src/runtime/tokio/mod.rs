//! tokio's tasks, read through the program's DWARF by the names of members.
//!
//! Each thread of a runtime has a handle to it in the thread-local `CONTEXT`. The runtime owns lists of
//! its tasks. A task's vtable has the function that polls it, and that function's variables have the
//! type of its future.

mod functions;
mod futures;
mod place;

use super::memory::{Blocks, Target, field};
use super::tasks::{Listing, MAX_TASKS, Task, TaskStacks, TaskState};
use crate::model::task::Runtime;
use crate::module::{AddressSpace, Placed, symtab};
use crate::symbol::types::{Type, Types};
use crate::symbol::{Die, NameKind, Symbolizer, name};
use crate::sys::Tid;
use crate::target::locals;
use crate::unwind::End;
use functions::{Functions, Known};
use futures::Follower;
use place::{Place, Reader};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::rc::Rc;

const CONTEXT: &str = "tokio::runtime::context::CONTEXT";
const MAX_LISTS: u64 = 1 << 16;
/// How often a list is read that changes meanwhile.
const MAX_TRIES: usize = 16;

/// Bits of a task's state.
const IS_RUNNING: u64 = 1;
const IS_COMPLETE: u64 = 2;
const IS_NOTIFIED: u64 = 4;

const NO_DEBUG_INFO: &str = "the program has no debug information with types; it needs `debug = true` \
    in its profile, or --debuginfo-path DIR";
const CHANGING: &str = "some lists of them changed too fast, or are damaged";

/// The copy of tokio in one module.
pub struct Tokio {
    placed: Placed,
    /// The mangled name of `CONTEXT`, and its offset among the module's thread-locals.
    context: Option<(Vec<u8>, u64)>,
    /// Its type, once that has been looked for.
    context_type: Option<Option<Rc<Type>>>,
    types: RefCell<Types>,
    known: Known,
}

/// A list of tasks. A runtime spreads its tasks over several.
struct List {
    ty: Rc<Type>,
    address: u64,
    /// The id of the runtime, which each of its tasks has too.
    owner: u64,
}

/// Why the tasks cannot be listed.
type Shortfall = String;

fn unknown(member: &str) -> Shortfall {
    format!("this release of tokio has no `{member}` where we know it")
}

impl Tokio {
    /// `None` if the module has no runtime of tokio's, as far as its symbols or its data tell.
    pub fn find(placed: &Placed) -> Option<Tokio> {
        let module = &placed.module;
        module
            .elf
            .segment(object::elf::PT_TLS)
            .filter(|_| !module.is_libc())?;

        let debug = module.debug_file().map(|file| &file.elf);
        let mut variables = symtab::thread_locals(&module.elf, debug).into_iter();
        let context = variables.find(|(symbol, _)| name::demangle(symbol).starts_with(CONTEXT));
        let is_stripped_tokio = || !module.symbols().is_full && has_paths_of_tokio(placed);

        (context.is_some() || is_stripped_tokio()).then(|| Tokio {
            placed: placed.clone(),
            context,
            context_type: None,
            types: RefCell::default(),
            known: Known::default(),
        })
    }

    pub fn list(
        &mut self,
        space: &mut AddressSpace,
        symbols: &mut Symbolizer,
        listing: &mut Listing,
    ) {
        if let Err(why) = self.try_list(space, symbols, listing) {
            let shortfall = format!("could not list tokio's tasks, since {why}");
            listing.shortfalls.push(shortfall);
        } else if self
            .placed
            .module
            .symbols()
            .mentioning(b"LocalSet")
            .next()
            .is_some()
        {
            let shortfall =
                "could not list the tasks of tokio's `LocalSet`s, which no runtime owns";
            listing.shortfalls.push(shortfall.into());
        }
    }

    fn try_list(
        &mut self,
        space: &mut AddressSpace,
        symbols: &mut Symbolizer,
        listing: &mut Listing,
    ) -> Result<(), Shortfall> {
        let target = Target::of(space);
        let context_type = self.context_type(symbols).ok_or(NO_DEBUG_INFO)?;
        let contexts = self.contexts(space)?;

        let memory = Blocks::small(&target);
        let reader = Reader {
            memory: &memory,
            types: &self.types,
        };
        let mut lists = Vec::new();
        let mut runtimes = FxHashSet::default();
        let mut threads = FxHashMap::default();
        for (tid, address) in contexts {
            let context = reader.place(Rc::clone(&context_type), address);
            let handle = context.find(&["current", "handle"]);
            let Some(runtime) = handle.ok_or_else(|| unknown("current.handle"))?.target() else {
                continue;
            };
            if runtimes.insert(runtime.address) {
                lists.extend(lists_of(&runtime).ok_or_else(|| unknown("shared.owned.lists"))?);
            }
            let task = context.find(&["current_task_id"]).and_then(|it| it.word());
            threads.extend(task.zip(target.process.own_tid(tid)));
        }

        let mut walk = Walk {
            target: &target,
            types: &self.types,
            functions: Functions {
                placed: &self.placed,
                symbols,
                known: &mut self.known,
            },
            threads,
            stacks: TaskStacks::default(),
            seen: FxHashSet::default(),
            tasks: Vec::new(),
        };
        let result = lists
            .iter()
            .map(|list| walk.add_list(list))
            .fold(Ok(()), Result::and);
        walk.tasks.sort_by_key(|task| task.id);
        listing.tasks.append(&mut walk.tasks);
        result
    }

    /// The search goes through all the debug information, so it is made once.
    fn context_type(&mut self, symbols: &mut Symbolizer) -> Option<Rc<Type>> {
        let search = || {
            let path = name::demangle(&self.context.as_ref()?.0);
            let is_it = |die: &Die| {
                let linkage_name = die.linkage_name();
                linkage_name.is_some_and(|it| name::demangle(&it).starts_with(CONTEXT))
            };

            let plain = path.rsplit("::").next()?;
            let found =
                symbols.entries_named(&self.placed.module, NameKind::Variable, plain, is_it);
            let variable = found.iter().find(|die| is_it(die))?;
            Some(self.types.borrow_mut().of_variable(variable))
        };
        self.context_type.get_or_insert_with(search).clone()
    }

    /// The address of `CONTEXT` in each thread.
    fn contexts(&self, space: &mut AddressSpace) -> Result<Vec<(Tid, u64)>, Shortfall> {
        if space.program().as_ref() != Some(&self.placed) {
            return Err(format!("it is in a library, {}", self.placed.module.name));
        }

        let offset = self.context.as_ref().map_or(0, |(_, offset)| *offset);
        let process = space.process();
        let context_of = |tid| {
            let start = locals::of_program(process, tid, &self.placed.module.elf)?;
            Some((tid, field(start, offset)?))
        };
        let contexts = Vec::from_iter(process.threads().into_iter().filter_map(context_of));
        match contexts.is_empty() {
            true => Err("the thread-locals of no thread were found".into()),
            false => Ok(contexts),
        }
    }
}

/// The messages of a program's panics have the paths of their sources.
fn has_paths_of_tokio(placed: &Placed) -> bool {
    let constants = placed.module.elf.section(".rodata");
    constants
        .is_some_and(|it| memchr::memmem::find(&it.bytes, b"/runtime/task/harness.rs").is_some())
}

fn lists_of(runtime: &Place) -> Option<Vec<List>> {
    let owned = runtime.find(&["shared", "owned"])?;
    let owner = owned.field("id")?.word()?;
    let lists = owned.find(&["lists"])?;

    let first = lists.field("data_ptr")?.target()?;
    let size = first.ty.size?;
    let list = |index: u64| {
        Some(List {
            ty: Rc::clone(&first.ty),
            address: field(first.address, index.checked_mul(size)?)?,
            owner,
        })
    };
    (0..lists.field("length")?.word()?.min(MAX_LISTS))
        .map(list)
        .collect()
}

/// One listing, while it is made.
struct Walk<'a> {
    target: &'a Target,
    types: &'a RefCell<Types>,
    functions: Functions<'a>,
    /// By the id of a task, the thread that runs it.
    threads: FxHashMap<u64, Tid>,
    stacks: TaskStacks,
    /// The addresses of the tasks that have been read.
    seen: FxHashSet<u64>,
    tasks: Vec<Task>,
}

/// The header of a task, which is at its start.
type Header = (Rc<Type>, u64);

impl Walk<'_> {
    /// A task that ends as it is read cuts the list, which is then read again from its start.
    fn add_list(&mut self, list: &List) -> Result<(), Shortfall> {
        let mut result = Ok(());
        for _ in 0..MAX_TRIES {
            result = self.try_list(list);
            if result.is_ok() || !self.target.process.can_run() {
                break;
            }
        }
        result
    }

    fn try_list(&mut self, list: &List) -> Result<(), Shortfall> {
        let mut passed = FxHashSet::default();
        let mut next = self.end_of(list, "head")?;
        while let Some(header) = next {
            if !passed.insert(header.1) || self.seen.len() >= MAX_TASKS {
                return Err(CHANGING.into());
            }
            next = self.add_task(header, list.owner)?;
        }

        // A task that has been taken out looks like the last. New ones go to the head, so a list that
        // was empty has missed none.
        match self.end_of(list, "tail")? {
            Some((_, tail)) if !passed.is_empty() && !passed.contains(&tail) => {
                Err(CHANGING.into())
            }
            _ => Ok(()),
        }
    }

    /// The first or the last task of a list as it is now.
    fn end_of(&self, list: &List, end: &str) -> Result<Option<Header>, Shortfall> {
        let memory = Blocks::small(self.target);
        let reader = Reader {
            memory: &memory,
            types: self.types,
        };
        let link = reader.place(Rc::clone(&list.ty), list.address).find(&[end]);
        let header = link.ok_or_else(|| unknown(end))?.target();
        Ok(header.map(|it| (it.ty, it.address)))
    }

    /// Returns the next task of its list.
    fn add_task(&mut self, (ty, address): Header, owner: u64) -> Result<Option<Header>, Shortfall> {
        let memory = Blocks::small(self.target);
        let reader = Reader {
            memory: &memory,
            types: self.types,
        };
        let header = reader.place(ty, address);
        let number = |place: &Place, name| place.field(name).and_then(|it| it.word());
        if number(&header, "owner_id") != Some(owner) {
            return Err(CHANGING.into());
        }

        let vtable = header.field("vtable").and_then(|it| it.target());
        let poll = vtable.and_then(|vtable| number(&vtable, "poll"));
        let poll = poll.ok_or_else(|| unknown("vtable.poll"))?;
        let cell = self.functions.cell_polled_by(poll, reader);
        let cell = reader.place(cell.ok_or(NO_DEBUG_INFO)?, address);

        let next = cell.find(&["trailer", "owned", "next"]);
        let next = next.ok_or_else(|| unknown("trailer.owned.next"))?.target();
        let state = number(&header, "state").ok_or_else(|| unknown("state"))?;
        if self.seen.insert(address) && state & IS_COMPLETE == 0 {
            let task = self
                .task_in(&cell, state)
                .ok_or_else(|| unknown("core.stage"))?;
            self.tasks.extend(task);
        }
        Ok(next.map(|it| (it.ty, it.address)))
    }

    /// The inner `None` is for a task whose future is done.
    fn task_in(&mut self, cell: &Place, flags: u64) -> Option<Option<Task>> {
        let id = id_in(cell)?;
        let stage = cell.find(&["core", "stage", "value"])?;
        let (_, fields) = stage.variant()?;
        let Some(future) = fields.field("__0").filter(|_| fields.ty.name == "Running") else {
            return Some(None);
        };

        let mut awaits = Follower::new(&mut self.functions).follow(future);
        let flags_now = self.target.process.read_word(cell.address);
        let state = match awaits.wait {
            // Its future says where it last waited, so only the outermost call is known.
            _ if (flags | flags_now.unwrap_or(0)) & IS_RUNNING != 0 => {
                awaits.calls.truncate(1);
                awaits
                    .calls
                    .iter_mut()
                    .for_each(|call| call.place.line = None);
                awaits.end = End::TaskRuns;
                TaskState::Running
            }
            Some(mut wait) if flags & IS_NOTIFIED == 0 => {
                wait.task = awaits
                    .handle
                    .and_then(|handle| id_of_header(&handle.target()?));
                wait.object.name = wait.object.name.or(wait.task.map(|id| id.to_string()));
                TaskState::Waiting(wait)
            }
            _ => TaskState::Runnable,
        };

        let thread = self
            .threads
            .get(&id)
            .filter(|_| matches!(state, TaskState::Running));
        Some(Some(Task {
            runtime: Runtime::Tokio,
            id,
            name: None,
            thread: thread.copied(),
            state,
            stack_memory: 0..0,
            stack: self.stacks.share_awaits(awaits.calls, awaits.end),
        }))
    }
}

fn id_in(cell: &Place) -> Option<u64> {
    cell.find(&["core", "task_id"])?.word()
}

fn id_of_header(header: &Place) -> Option<u64> {
    let offset = header
        .field("vtable")?
        .target()?
        .field("id_offset")?
        .word()?;
    header.reader.memory.u64(header.address, offset)
}
