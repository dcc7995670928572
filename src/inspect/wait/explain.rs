//! From the evidence of a wait to its meaning.

use super::call::CallExplainer;
use super::clues::{Clues, Family};
use super::futex::{self, Futex, Owner};
use super::glibc::Layouts;
use super::thread_ids::ThreadIds;
use super::{Holder, Kind, MAX_CACHED, Object, OwnerField, SpunLock, Wait, primitive, rust};
use crate::arch::syscall::Syscall;
use crate::capture::Evidence;
use crate::module::{AddressSpace, Catalog, Libc, ModuleId};
use crate::runtime::{RuntimeOwner, RuntimeWait, Scripts};
use crate::symbol::Symbolizer;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::Frame;
use libc::{FUTEX_TID_MASK, SYS_futex, SYS_restart_syscall};
use log::trace;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// How many of the innermost frames are asked what kind of wait it is.
const FRAMES_ASKED: usize = 12;

/// Explains the waits of one process.
pub(in crate::inspect) struct Explainer {
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    /// It is read when the first variable has to be named.
    space: Option<AddressSpace>,
    calls: CallExplainer,
    layouts: Layouts,
    thread_ids: ThreadIds,
    /// By the innermost frames of a stack.
    clues: FxHashMap<Vec<FrameKey>, Clues>,
    /// By address.
    variables: FxHashMap<u64, Option<String>>,
    /// The types of locks that are no global variables, by address.
    types: FxHashMap<u64, String>,
    scripts: Scripts,
    /// The addresses of the owner fields that hold tokens.
    token_fields: FxHashSet<u64>,
}

#[derive(PartialEq, Eq, Hash)]
struct FrameKey {
    module: Option<ModuleId>,
    address: u64,
}

impl Explainer {
    pub fn new(process: Arc<Process>, catalog: Arc<Catalog>) -> Explainer {
        Explainer {
            scripts: Scripts::new(&process, false),
            token_fields: FxHashSet::default(),
            process,
            catalog,
            space: None,
            calls: CallExplainer::default(),
            layouts: Layouts::default(),
            thread_ids: ThreadIds::default(),
            clues: FxHashMap::default(),
            variables: FxHashMap::default(),
            types: FxHashMap::default(),
        }
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    /// What a thread waits for. `frames` are its native ones, innermost first.
    pub fn explain(
        &mut self,
        evidence: &Evidence,
        frames: &[Frame],
        symbols: &mut Symbolizer,
    ) -> Wait {
        let mut wait = Wait::unexplained(evidence);
        let has_position = evidence.sp != 0;

        match (evidence.state, &evidence.call) {
            ('T', _) => wait.object = stopped_by("a signal"),
            ('t', _) => wait.object = stopped_by("a debugger"),
            ('D', None) if has_position => wait.object.kind = Kind::PageFault,
            (_, None) => {}
            (_, Some(call)) if let Some(told) = &evidence.runtime_wait => {
                let (space, scripts) = self.space_and_scripts();
                scripts.notice(frames, space);
                self.explain_as_told(call, told, &mut wait);
            }
            (_, Some(call)) if call.number == SYS_futex || call.number == SYS_restart_syscall => {
                let clues = self.clues(frames, symbols);
                match clues.restarted {
                    Some(kind) if call.number == SYS_restart_syscall => wait.object.kind = kind,
                    _ => self.explain_futex(call, evidence, frames, clues, symbols, &mut wait),
                }
            }
            // Older releases of glibc sleep in `pause` when the kernel has refused them a mutex.
            (_, Some(call))
                if call.is_pause() && self.clues(frames, symbols).is_in_glibc_mutex() =>
            {
                wait.object.kind = Kind::Mutex;
                wait.holder = Holder::Refused;
                wait.timed = false;
            }
            (_, Some(call)) => self.calls.explain(&self.process, call, evidence, &mut wait),
        }
        wait
    }

    fn explain_as_told(&mut self, call: &Syscall, told: &RuntimeWait, wait: &mut Wait) {
        wait.object = told.object.clone();
        wait.timed = futex::has_timeout(call);
        wait.is_in_script = true;

        let has_holder = wait.object.kind.is_lock() || wait.object.kind == Kind::Join;
        match told.owner {
            RuntimeOwner::NotRecorded if has_holder => wait.holder = Holder::Unknown,
            RuntimeOwner::NotRecorded => {}
            RuntimeOwner::Id(address) => {
                wait.owner_field = Some(OwnerField(address));
                self.refresh(wait);
            }
            RuntimeOwner::Token { address, token } => {
                if self.token_fields.len() > MAX_CACHED {
                    self.token_fields.clear();
                }
                self.token_fields.insert(address);
                wait.owner_field = Some(OwnerField(address));
                wait.owner_token = Some(token);
                wait.holder = self.holder_of_token(token);
            }
        }
    }

    fn explain_futex(
        &mut self,
        call: &Syscall,
        evidence: &Evidence,
        frames: &[Frame],
        clues: Clues,
        symbols: &mut Symbolizer,
        wait: &mut Wait,
    ) {
        let process = Arc::clone(&self.process);
        let futex = Futex::new(&process, call, evidence);
        let is_thread = |value| {
            let id = OwnerField::owner(value);
            id.is_some_and(|id| self.thread_ids.live_thread(&process, id).is_some())
        };
        let meaning = primitive::interpret(&futex, clues, &mut self.layouts, is_thread);

        if meaning.kind == Kind::Rwlock {
            wait.access = clues.rule.and_then(|rule| rule.access);
        }
        wait.timed = futex::has_timeout(call);
        wait.object.kind = meaning.kind;
        wait.object.address = meaning.address;
        if let Some(address) = meaning.address {
            let variable = self.variable_at(address, symbols);
            wait.object.name = variable.or_else(|| self.type_at(address, frames, clues, symbols));
        }

        wait.holder = match meaning.owner {
            Owner::At(address) => {
                wait.owner_field = Some(OwnerField(address));
                self.holder(futex.word_at(address), is_shared_lock(call, meaning.kind))
            }
            Owner::Unknown => Holder::Unknown,
            Owner::Readers => Holder::Readers,
            Owner::Refused => Holder::Refused,
            Owner::NotRecorded if meaning.kind.is_lock() => Holder::Unknown,
            Owner::NotRecorded => Holder::Nobody,
        };
    }

    /// `frames` begin with the one that spins.
    pub fn explain_spinning(
        &mut self,
        address: u64,
        frames: &[Frame],
        symbols: &mut Symbolizer,
    ) -> SpunLock {
        let clues = self.clues(frames, symbols);
        let rule = clues.rule.filter(|rule| rule.kind.is_lock());
        let variable = self.variable_at(address, symbols);
        SpunLock {
            object: Object {
                address: Some(address),
                name: variable.or_else(|| self.type_at(address, frames, clues, symbols)),
                ..Object::of_kind(rule.map_or(Kind::Mutex, |rule| rule.kind))
            },
            needs_guards: rule.is_some_and(|rule| rule.family != Family::Pthread),
        }
    }

    /// Reads anew who holds the lock, which changes while a waiter sleeps on.
    pub fn refresh(&mut self, wait: &mut Wait) {
        if let (Some(OwnerField(address)), Some(call)) = (wait.owner_field, wait.call) {
            let value = self.process.read_array(address).map(u32::from_le_bytes);
            wait.owner_token = wait.owner_token.and(value);
            wait.holder = match wait.owner_token {
                Some(token) => self.holder_of_token(token),
                None => self.holder(value, is_shared_lock(&call, wait.object.kind)),
            };
        } else if let (Kind::FileLock, Some(fd)) = (wait.object.kind, wait.fd) {
            wait.holder = self.calls.file_locks.holder(&self.process, fd);
        }
    }

    /// As [`Explainer::holder`], for the field of any lock of this process alone.
    pub fn holder_in(&mut self, field: OwnerField, value: u32) -> Holder {
        if self.token_fields.contains(&field.0) {
            self.holder_of_token(value)
        } else {
            self.holder(Some(value), false)
        }
    }

    /// Whether the value of an owner field names a thread, which may have exited since.
    pub fn names(&mut self, field: OwnerField, value: u32, tid: Tid) -> bool {
        let owner = if self.token_fields.contains(&field.0) {
            self.scripts.thread_with_token(value)
        } else {
            OwnerField::owner(value)
        };
        owner.is_some() && self.thread_ids.own_id(&self.process, tid) == owner
    }

    fn holder_of_token(&mut self, token: u32) -> Holder {
        if token == 0 {
            return Holder::Changing;
        }
        let id = self.scripts.thread_with_token(token);
        let tid = id.and_then(|id| self.thread_ids.live_thread(&self.process, id));
        tid.map_or(Holder::Unknown, Holder::Thread)
    }

    /// Who the value of an owner field stands for. It is `None` if the field could not be read.
    /// `is_shared` says that a thread of another process may hold the lock.
    fn holder(&mut self, value: Option<u32>, is_shared: bool) -> Holder {
        let Some(value) = value else {
            return Holder::Unknown;
        };
        if value & FUTEX_TID_MASK == 0 {
            return Holder::Changing;
        }
        let Some(id) = OwnerField::owner(value) else {
            return Holder::Unknown;
        };

        match self.thread_ids.live_thread(&self.process, id) {
            Some(tid) => Holder::Thread(tid),
            None if !self.process.has_all_threads() => Holder::Unknown,
            None if is_shared => self.foreign_holder(id),
            None => Holder::Gone(id),
        }
    }

    /// The holder of a shared lock that names none of the process's own threads.
    fn foreign_holder(&self, tid: Tid) -> Holder {
        if self.process.in_pid_namespace() || !self.process.has_current_ids() {
            return Holder::Foreign { tid, pid: None };
        }

        match Process::open(tid) {
            // A zombie keeps its id until its parent collects it.
            Ok(other)
                if other
                    .stat(tid)
                    .is_none_or(|stat| matches!(stat.state, 'Z' | 'X')) =>
            {
                Holder::Gone(tid)
            }
            Ok(other) => Holder::Foreign {
                tid,
                pid: Some(other.pid()),
            },
            Err(error) => {
                trace!("the holder of a shared lock counts as gone: {error}");
                Holder::Gone(tid)
            }
        }
    }

    fn clues(&mut self, frames: &[Frame], symbols: &mut Symbolizer) -> Clues {
        if self.clues.len() > MAX_CACHED {
            self.clues.clear();
        }

        let frames = &frames[..frames.len().min(FRAMES_ASKED)];
        let key = frames.iter().map(|frame| FrameKey {
            module: frame.placed.as_ref().map(|placed| placed.module.id),
            address: frame.address,
        });
        let entry = self.clues.entry(key.collect());
        *entry.or_insert_with(|| clues_from_names(frames, symbols))
    }

    /// The global variable at an address: `accounts_lock`, or `server+0x40`.
    fn variable_at(&mut self, address: u64, symbols: &mut Symbolizer) -> Option<String> {
        if self.variables.len() > MAX_CACHED {
            self.variables.clear();
        }

        if let Some(known) = self.variables.get(&address) {
            return known.clone();
        }
        let name = find_variable(address, self.space(), symbols);
        self.variables.insert(address, name.clone());
        name
    }

    /// `Mutex<Ledger>`. A waiter whose frames do not tell, such as one that comes out of a condition
    /// variable, goes by the last that did.
    fn type_at(
        &mut self,
        address: u64,
        frames: &[Frame],
        clues: Clues,
        symbols: &mut Symbolizer,
    ) -> Option<String> {
        if !clues.rule?.kind.is_lock() {
            return None;
        }
        if self.types.len() > MAX_CACHED {
            self.types.clear();
        }

        let mut innermost = frames.iter().take(FRAMES_ASKED);
        if let Some(name) = innermost.find_map(|frame| rust::lock_type(frame, symbols)) {
            self.types.insert(address, name);
        }
        self.types.get(&address).cloned()
    }

    fn space(&mut self) -> &mut AddressSpace {
        self.space_and_scripts().0
    }

    pub fn space_and_scripts(&mut self) -> (&mut AddressSpace, &mut Scripts) {
        let read = || AddressSpace::new(Arc::clone(&self.process), Arc::clone(&self.catalog));
        (self.space.get_or_insert_with(read), &mut self.scripts)
    }
}

fn stopped_by(cause: &str) -> Object {
    Object {
        name: Some(cause.to_owned()),
        ..Object::of_kind(Kind::Stopped)
    }
}

/// Whether a thread of another process may be the holder. The futex of a join is a shared one too,
/// but only because the kernel wakes it as such.
fn is_shared_lock(call: &Syscall, kind: Kind) -> bool {
    futex::is_shared(call) && kind != Kind::Join
}

fn clues_from_names(frames: &[Frame], symbols: &mut Symbolizer) -> Clues {
    // The code that a signal interrupted is not the code that waits.
    let waiting = frames.iter().take_while(|frame| !frame.is_signal);
    let names: Vec<String> = waiting.flat_map(|frame| symbols.all_names(frame)).collect();

    let innermost = frames.first().and_then(|frame| frame.placed.as_ref());
    let libc = innermost.map_or(Libc::Unknown, |placed| symbols.libc(&placed.module));
    let clues = Clues::of(&names, libc);
    Clues {
        is_rust_mutex: clues.rule.is_none() && rust::is_in_mutex(frames),
        ..clues
    }
}

fn find_variable(
    address: u64,
    space: &mut AddressSpace,
    symbols: &mut Symbolizer,
) -> Option<String> {
    // The address may have been mapped since the mappings were read. Asking reads them again.
    if space.mapping(address).is_none() {
        space.has_changed_at(address);
    }

    let placed = space.module_at(address)?;
    if !space.is_loaded(&placed) {
        return None;
    }
    symbols.variable(&placed.module, placed.svma(address))
}
