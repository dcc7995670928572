//! From the evidence of a wait to its meaning.

use super::clues::Clues;
use super::futex::{self, Futex, Owner};
use super::glibc::Layouts;
use super::socket::Sockets;
use super::{Holder, Kind, Object, OwnerField, Wait, file};
use crate::arch::syscall::{self, Syscall};
use crate::capture::evidence::{Evidence, READS, WRITES};
use crate::module::{AddressSpace, Catalog, Libc, ModuleId};
use crate::symbol::Symbolizer;
use crate::sys::Tid;
use crate::target::Process;
use crate::text;
use crate::unwind::Frame;
use libc::*;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How many of the innermost frames are asked what kind of wait it is.
const FRAMES_ASKED: usize = 12;
/// Caches of things that a process can make without end are emptied at this size.
const MAX_CACHED: usize = 1 << 16;
/// Reading `/proc/locks` holds up every file lock on the machine for a moment, so an answer is kept
/// this long.
const FILE_LOCK_LIFETIME: Duration = Duration::from_secs(1);

/// Explains the waits of one process.
pub struct Explainer {
    process: Arc<Process>,
    catalog: Arc<Catalog>,
    space: Option<AddressSpace>,
    sockets: Sockets,
    layouts: Layouts,
    clues: FxHashMap<Vec<(Option<ModuleId>, u64)>, Clues>,
    names: FxHashMap<u64, Option<String>>,
    /// From the ids that threads have in their pid namespace to ours, and back.
    outer_ids: FxHashMap<Tid, Tid>,
    own_ids: FxHashMap<Tid, Tid>,
    file_locks: FxHashMap<i32, (Instant, Option<Tid>)>,
}

impl Explainer {
    pub fn new(process: Arc<Process>, catalog: Arc<Catalog>) -> Explainer {
        Explainer {
            process,
            catalog,
            space: None,
            sockets: Sockets::default(),
            layouts: Layouts::default(),
            clues: FxHashMap::default(),
            names: FxHashMap::default(),
            outer_ids: FxHashMap::default(),
            own_ids: FxHashMap::default(),
            file_locks: FxHashMap::default(),
        }
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    pub fn explain(
        &mut self,
        evidence: &Evidence,
        frames: &[Frame],
        symbols: &mut Symbolizer,
    ) -> Wait {
        let mut wait = Wait {
            object: Object::of_kind(Kind::Syscall),
            access: None,
            holder: Holder::Nobody,
            owner_field: None,
            fd: None,
            timed: true,
            call: evidence.call,
            sp: evidence.sp,
        };
        let named = |kind, name: &str| Object {
            name: Some(name.to_owned()),
            ..Object::of_kind(kind)
        };
        match (evidence.state, &evidence.call) {
            ('T', _) => wait.object = named(Kind::Stopped, "a signal"),
            ('t', _) => wait.object = named(Kind::Stopped, "a debugger"),
            (_, None) if evidence.sp == 0 => {}
            ('D', None) => wait.object.kind = Kind::PageFault,
            (_, None) => {}
            (_, Some(call)) if call.number == SYS_futex || call.number == SYS_restart_syscall => {
                let clues = self.clues(frames, symbols);
                match clues
                    .restarted
                    .filter(|_| call.number == SYS_restart_syscall)
                {
                    Some(kind) => wait.object.kind = kind,
                    None => self.explain_futex(call, evidence, clues, symbols, &mut wait),
                }
            }
            // Older releases of glibc sleep in `pause` when the kernel has refused them a mutex.
            (_, Some(call))
                if call.number == SYS_pause && self.clues(frames, symbols).is_in_glibc_mutex() =>
            {
                wait.object.kind = Kind::Mutex;
                wait.holder = Holder::Refused;
                wait.timed = false;
            }
            (_, Some(call)) => self.explain_call(call, evidence, &mut wait),
        }
        wait
    }

    #[expect(non_upper_case_globals, reason = "libc's names for system calls")]
    fn explain_call(&mut self, call: &Syscall, evidence: &Evidence, wait: &mut Wait) {
        let mut name = evidence.file.as_ref().map(|(fd, target)| {
            wait.fd = Some(*fd);
            let target = text::from_path(target);
            let inode = target
                .strip_prefix("socket:[")
                .and_then(|rest| rest.strip_suffix(']')?.parse().ok());
            inode
                .and_then(|inode| self.sockets.describe(&self.process, inode))
                .unwrap_or(target)
        });
        let is_uninterruptible = evidence.state == 'D';
        wait.object.kind = match call.number {
            number if READS.contains(&number) => Kind::Read,
            number if WRITES.contains(&number) => Kind::Write,
            SYS_nanosleep | SYS_clock_nanosleep => Kind::Sleep,
            SYS_poll | SYS_ppoll if call.int(1) == 0 => Kind::Sleep,
            SYS_select | SYS_pselect6 if call.int(0) == 0 => Kind::Sleep,
            SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 => Kind::Poll,
            SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 => Kind::Epoll,
            SYS_accept | SYS_accept4 => Kind::Accept,
            SYS_connect => Kind::Connect,
            SYS_pause | SYS_rt_sigsuspend | SYS_rt_sigtimedwait => Kind::Signal,
            SYS_semop | SYS_semtimedop => {
                name = Some(format!("set {} (System V)", call.int(0)));
                Kind::Semaphore
            }
            SYS_futex_waitv | syscall::SYS_FUTEX_WAIT => Kind::Futex,
            SYS_wait4 | SYS_waitid => {
                let child = if call.number == SYS_wait4 {
                    call.int(0)
                } else if call.int(0) == P_PID as i32 {
                    call.int(1)
                } else {
                    0
                };
                if child > 0 && !self.process.in_pid_namespace() {
                    wait.holder = Holder::Process(child);
                }
                Kind::Child
            }
            SYS_vfork | SYS_clone | SYS_clone3 if is_uninterruptible && self.is_vfork(call) => {
                name = Some("vfork".into());
                Kind::Child
            }
            SYS_flock | SYS_fcntl
                if call.number == SYS_flock || [F_SETLKW, F_OFD_SETLKW].contains(&call.int(1)) =>
            {
                wait.holder = self
                    .file_lock_holder(call.int(0))
                    .map_or(Holder::Unknown, Holder::Process);
                wait.timed = false;
                Kind::FileLock
            }
            number => {
                let call =
                    syscall::name(number).map_or(format!("system call {number}"), str::to_owned);
                name = Some(name.map_or(call.clone(), |file| format!("{call} on {file}")));
                if is_uninterruptible {
                    Kind::Disk
                } else {
                    Kind::Syscall
                }
            }
        };
        wait.object.name = name;
    }

    fn is_vfork(&self, call: &Syscall) -> bool {
        let flags = if call.number == SYS_clone3 {
            self.process
                .read_array(call.args[0])
                .map_or(0, u64::from_le_bytes)
        } else {
            call.args[0]
        };
        call.number == SYS_vfork || flags & CLONE_VFORK as u64 != 0
    }

    fn file_lock_holder(&mut self, fd: i32) -> Option<Tid> {
        self.file_locks
            .retain(|_, (asked, _)| asked.elapsed() < FILE_LOCK_LIFETIME);
        self.file_locks
            .entry(fd)
            .or_insert_with(|| (Instant::now(), file::lock_holder(&self.process, fd)))
            .1
    }

    fn explain_futex(
        &mut self,
        call: &Syscall,
        evidence: &Evidence,
        clues: Clues,
        symbols: &mut Symbolizer,
        wait: &mut Wait,
    ) {
        let process = Arc::clone(&self.process);
        let futex = Futex::new(&process, call, evidence);
        let mut layouts = self.layouts;
        let meaning = futex::interpret(&futex, clues, &mut layouts, |id| {
            OwnerField::owner(id)
                .and_then(|id| self.thread_with_own_id(id))
                .is_some()
        });
        self.layouts = layouts;

        wait.access = clues
            .rule
            .and_then(|rule| rule.2)
            .filter(|_| meaning.kind == Kind::Rwlock);
        wait.timed = call.args[3] != 0;
        let name = meaning
            .address
            .and_then(|address| self.variable(address, symbols));
        wait.object = Object {
            kind: meaning.kind,
            address: meaning.address,
            name,
        };
        wait.holder = match meaning.owner {
            Owner::At(address) => {
                wait.owner_field = Some(OwnerField(address));
                self.holder(
                    futex.word_at(address),
                    futex.is_shared && meaning.kind != Kind::Join,
                )
            }
            Owner::Unknown => Holder::Unknown,
            Owner::Readers => Holder::Readers,
            Owner::Refused => Holder::Refused,
            Owner::NotRecorded if meaning.kind.is_lock() => Holder::Unknown,
            Owner::NotRecorded => Holder::Nobody,
        };
    }

    /// Reads anew who holds the lock, which changes while a waiter sleeps on.
    pub fn refresh(&mut self, wait: &mut Wait) {
        if let (Some(OwnerField(address)), Some(call)) = (wait.owner_field, wait.call) {
            let is_shared = call.int(1) & FUTEX_PRIVATE_FLAG == 0 && wait.object.kind != Kind::Join;
            wait.holder = self.holder(
                self.process.read_array(address).map(u32::from_le_bytes),
                is_shared,
            );
        } else if let (Kind::FileLock, Some(fd)) = (wait.object.kind, wait.fd) {
            wait.holder = self
                .file_lock_holder(fd)
                .map_or(Holder::Unknown, Holder::Process);
        }
    }

    /// Who the value of an owner field stands for.
    pub fn holder(&mut self, value: Option<u32>, is_shared: bool) -> Holder {
        let Some(id) = value.and_then(OwnerField::owner) else {
            return if value.is_some_and(|value| value & FUTEX_TID_MASK == 0) {
                Holder::Changing
            } else {
                Holder::Unknown
            };
        };
        match self.thread_with_own_id(id) {
            Some(tid) => Holder::Thread(tid),
            None if !self.process.has_all_threads() => Holder::Unknown,
            None if !is_shared => Holder::Gone(id),
            None if self.process.in_pid_namespace() || !self.process.has_current_ids() => {
                Holder::Foreign { tid: id, pid: None }
            }
            None => Process::open(id).map_or(Holder::Gone(id), |other| Holder::Foreign {
                tid: id,
                pid: Some(other.pid()),
            }),
        }
    }

    /// The id that a thread writes into the locks that it takes.
    pub fn own_id(&mut self, tid: Tid) -> Option<Tid> {
        if !self.process.in_pid_namespace() {
            return Some(tid);
        }
        if self.own_ids.len() > MAX_CACHED {
            (self.own_ids, self.outer_ids) = Default::default();
        }
        if !self.own_ids.contains_key(&tid) {
            let own = self.process.own_tid(tid)?;
            self.own_ids.insert(tid, own);
            self.outer_ids.insert(own, tid);
        }
        self.own_ids.get(&tid).copied()
    }

    /// The live thread that calls itself by this id.
    fn thread_with_own_id(&mut self, id: Tid) -> Option<Tid> {
        let tid = match self.outer_ids.get(&id) {
            _ if !self.process.in_pid_namespace() => id,
            Some(&tid) => tid,
            None => self
                .process
                .threads()
                .into_iter()
                .find(|&tid| self.own_id(tid) == Some(id))?,
        };
        // A main thread that has exited stays listed.
        let is_live = match tid == self.process.pid() || !self.process.can_run() {
            true => self
                .process
                .stat(tid)
                .is_some_and(|stat| !stat.is_exiting()),
            false => self.process.open_thread_file(tid, "").is_ok(),
        };
        is_live.then_some(tid)
    }

    fn clues(&mut self, frames: &[Frame], symbols: &mut Symbolizer) -> Clues {
        let frames = &frames[..frames.len().min(FRAMES_ASKED)];
        if self.clues.len() > MAX_CACHED {
            self.clues.clear();
        }
        let key = frames.iter().map(|frame| {
            (
                frame.placed.as_ref().map(|placed| placed.module.id),
                frame.address,
            )
        });
        *self.clues.entry(key.collect()).or_insert_with(|| {
            // What a signal interrupted is not what waits.
            let waiting = frames.iter().take_while(|frame| !frame.is_signal);
            let names: Vec<String> = waiting.flat_map(|frame| symbols.all_names(frame)).collect();
            let innermost = frames.first().and_then(|frame| frame.placed.as_ref());
            Clues::of(
                &names,
                innermost.map_or(Libc::Unknown, |placed| symbols.libc(&placed.module)),
            )
        })
    }

    /// The global variable at an address: `accounts_lock`, or `server+0x40`.
    fn variable(&mut self, address: u64, symbols: &mut Symbolizer) -> Option<String> {
        if self.names.len() > MAX_CACHED {
            self.names.clear();
        }
        let space = self.space.get_or_insert_with(|| {
            AddressSpace::new(Arc::clone(&self.process), Arc::clone(&self.catalog))
        });
        let find = || {
            if space.mapping(address).is_none() {
                space.has_changed_at(address);
            }
            let placed = space
                .module_at(address)
                .filter(|placed| space.is_loaded(placed))?;
            symbols.variable(&placed.module, placed.svma(address))
        };
        self.names.entry(address).or_insert_with(find).clone()
    }
}
