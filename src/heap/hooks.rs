//! Getting the agent into a process, and having it put its hooks in and take them out.
//!
//! The agent is not loaded with `dlopen`. That would allocate, would wait for any constructor that hangs, and would
//! need a path that the target can open. Two system calls map it, and it stays for the next attach.

use super::channel::Channel;
use super::functions::{self, FUNCTIONS, Plan};
use super::protocol::{self, CODE_SIZE, Control, Function, REGION_SIZE, Switch, TABLE, Table, errand};
use super::{Options, refusal};
use crate::Result;
use crate::inject::borrow::{self, Borrowed, Errand, Gadgets};
use crate::module::{AddressSpace, Catalog};
use crate::sys::{self, Tid};
use crate::target::Process;
use std::fs::{File, OpenOptions};
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
const _: () = assert!(AGENT.len() <= CODE_SIZE);
const MEMFD: &str = "/memfd:rtop-heap";
/// How often an errand is tried that met a library in the middle of loading, or found us too slow.
const ATTEMPTS: usize = 30;
const ERRAND_PATIENCE: Duration = Duration::from_secs(10);

/// The agent's place in a process.
#[derive(Clone)]
struct Region {
    process: Arc<Process>,
    start: u64,
}

impl Region {
    /// One that an earlier attach left, to this process or to the one that it was forked from.
    fn find(process: &Arc<Process>) -> Option<Region> {
        let mut code = vec![0; AGENT.len()];
        let found = process.mappings().ok()?.into_iter().find(|mapping| {
            mapping.executable
                && mapping.range.end - mapping.range.start == CODE_SIZE as u64
                && (mapping.file.is_none() || mapping.path.as_os_str() == MEMFD)
                && process.read(mapping.range.start, &mut code) == code.len()
                && code == AGENT
        });
        Some(Region { process: Arc::clone(process), start: found?.range.start })
    }

    fn map(process: &Arc<Process>, thread: &Borrowed) -> io::Result<Region> {
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE) as u64;
        let [readable, writable, executable] =
            [libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC].map(|right| right as u64);
        let start = thread.syscall(libc::SYS_mmap, [0, REGION_SIZE as u64, readable | writable, flags, u64::MAX, 0])?;
        let region = Region { process: Arc::clone(process), start };
        region
            .write(0, AGENT)
            .and_then(|()| {
                thread.syscall(libc::SYS_mprotect, [start, CODE_SIZE as u64, readable | executable, 0, 0, 0])
            })
            .inspect_err(|_| _ = thread.syscall(libc::SYS_munmap, [start, REGION_SIZE as u64, 0, 0, 0, 0]))?;
        Ok(region)
    }

    fn addresses(&self) -> Range<u64> {
        self.start..self.start + REGION_SIZE as u64
    }

    fn word(&self, offset: usize) -> Option<u64> {
        self.process.read_array(self.start + offset as u64).map(u64::from_ne_bytes)
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        sys::memory::write(self.process.live_thread(), self.start + offset as u64, bytes)
    }

    fn send(&self, thread: &Borrowed, errand: u64, ticket: u64) -> io::Result<()> {
        let entry = u64::from_le_bytes(*AGENT[24..].first_chunk().expect("an ELF header has its entry point there"));
        thread.send(self.start + entry, errand, ticket)
    }

    fn is_in_use(&self) -> bool {
        self.word(protocol::SWITCH + offset_of!(Switch, is_on)).is_some_and(|is_on| is_on != 0)
            && self
                .word(protocol::SHARED + offset_of!(Control, owner))
                .is_some_and(|owner| owner & protocol::OWNER_MASK != 0)
    }

    /// Waits for the end of an errand, and meanwhile lets `serve` take the memfd. `Ok(false)` asks for another try.
    fn outcome(&self, ticket: u64, mut serve: impl FnMut(i32) -> io::Result<()>) -> Result<bool, String> {
        let (start, mut served) = (Instant::now(), None);
        let mine = |field| Some(self.word(TABLE + field).map(|word| (word >> 32 == ticket).then_some(word as i32)));
        while start.elapsed() < ERRAND_PATIENCE {
            match mine(offset_of!(Table, outcome)).flatten().ok_or("it has exited, or replaced its program")? {
                Some(0) => return Ok(true),
                Some(libc::EAGAIN) => return served.unwrap_or(Ok(())).map(|()| false),
                Some(libc::EBUSY) => return Err(IN_USE.into()),
                Some(error) => {
                    return Err(format!("the agent failed: {}", sys::reason(&io::Error::from_raw_os_error(error))));
                }
                None => {}
            }
            if let Some(fd) = mine(offset_of!(Table, offer)).flatten().flatten().filter(|_| served.is_none()) {
                let answered =
                    serve(fd).and_then(|()| self.write(TABLE + offset_of!(Table, answer), &ticket.to_ne_bytes()));
                // If the agent has given up on us and closed it, that is no reason not to try again.
                let answered = answered.or_else(|error| {
                    if sys::is_gone(&error) || error.raw_os_error() == Some(libc::EBADF) { Ok(()) } else { Err(error) }
                });
                served =
                    Some(answered.map_err(|error| format!("memory cannot be shared with it: {}", sys::reason(&error))));
            }
            std::thread::sleep((start.elapsed() / 20).clamp(Duration::from_micros(20), Duration::from_millis(2)));
        }
        Err("the borrowed thread has not come back in 10 s: the process is stopped, or its loader's lock is stuck"
            .into())
    }
}

const IN_USE: &str = "another rtop is tracking it";

/// The memfd that the agent offers. The number may by now be that of one of the program's own files.
fn take_memfd(process: &Process, fd: i32) -> io::Result<File> {
    let by_path = |_| OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(process.path(&format!("fd/{fd}")));
    let handle = sys::descriptor::copy(process.pid(), fd).map(Ok).or_else(|error| by_path(error).map(Err))?;
    let (Ok(file) | Err(file)) = &handle;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    if std::fs::read_link(&path)?.to_str() != Some(&format!("{MEMFD} (deleted)")) || file.metadata()?.len() != 0 {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
    }
    handle.or_else(|_handle| OpenOptions::new().read(true).write(true).open(&path))
}

/// Refuses a process that our system calls, or our way of returning, might end.
fn check_guards(process: &Process, force: bool) -> Result<(), String> {
    for status in process.live_threads().into_iter().filter_map(|tid| process.status(tid)) {
        match status.number("Seccomp") {
            Some(1) => return Err("it runs in seccomp's strict mode, which would kill it".into()),
            Some(2) if !force => {
                return Err(
                    "it has a seccomp filter, which may kill it for the agent's system calls (--force goes ahead; \
                            docs/heap.md lists the calls)"
                        .into(),
                );
            }
            _ if status.words("x86_Thread_features").any(|feature| feature == "shstk") => {
                return Err("it uses a shadow stack, which forbids borrowing a thread".into());
            }
            _ => {}
        }
    }
    Ok(())
}

/// The part of the agent's table that we write. `earlier` is where hooks of an earlier attach may still be in place.
fn table(plan: &Plan, process: &Process, earlier: Option<&Region>) -> Result<Vec<u8>, String> {
    let mut bytes = vec![0; offset_of!(Table, session)];
    let mut put = |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
    for (index, (hook, (name, _))) in plan.hooks.iter().zip(FUNCTIONS).enumerate() {
        let at = index * size_of::<Function>();
        let kept = |field| earlier.and_then(|region| region.word(TABLE + at + field)).unwrap_or(0);
        let is_ours = |address: u64| earlier.is_some_and(|region| region.addresses().contains(&address));
        // A module that is known from memory alone shows the hook as the symbol's value.
        let past_hook = |address: u64, field| if is_ours(address) { kept(field) } else { address };
        put(at + offset_of!(Function, name), name.as_bytes());
        let Some(hook) = hook else { continue };
        let (real, bias) = (past_hook(hook.export.code.start, offset_of!(Function, real)), hook.export.placed.bias);
        let bound = process.read_array(hook.export.value_at).map(|value| u64::from_ne_bytes(value).wrapping_add(bias));
        if !hook.export.placed.module.elf.is_code(hook.export.placed.svma(real))
            || bound.is_some_and(|bound| bound != real && !is_ours(bound))
        {
            return Err(format!("its {name} is already hooked, by another tool or another version of rtop"));
        }
        let fields = [
            (offset_of!(Function, real), real),
            (offset_of!(Function, callee), past_hook(hook.callee, offset_of!(Function, callee))),
            (offset_of!(Function, symbol), hook.export.value_at),
            (offset_of!(Function, bias), bias),
            (offset_of!(Function, role), hook.role),
            (offset_of!(Function, is_wanted), hook.is_wanted.into()),
        ];
        fields.into_iter().for_each(|(field, value)| put(at + field, &value.to_ne_bytes()));
    }
    let inside = |placed: crate::module::Placed| {
        let first = placed.module.elf.segments.iter().find(|segment| segment.is_load());
        first.map_or(0, |segment| placed.address(crate::module::Svma(segment.address)))
    };
    let fields = [
        (offset_of!(Table, iterate), plan.iterate.start),
        (offset_of!(Table, at_exit), plan.at_exit),
        (offset_of!(Table, loader), inside(plan.loader)),
        (offset_of!(Table, allocator), if plan.allocator == plan.libc { 0 } else { inside(plan.allocator) }),
        (offset_of!(Table, stack_top), stack_top(plan, process).ok_or("its main stack cannot be found")?),
    ];
    fields.into_iter().for_each(|(field, value)| put(field, &value.to_ne_bytes()));
    Ok(bytes)
}

/// Above this are only the arguments and the environment. The agent copies up to it, so it must be on the main stack.
fn stack_top(plan: &Plan, process: &Process) -> Option<u64> {
    let stack = process.mappings().ok()?.into_iter().find(|mapping| mapping.path.as_os_str() == "[stack]")?.range;
    let noted =
        super::exports::find(plan.loader, "__libc_stack_end").and_then(|export| process.read_array(export.code.start));
    Some(noted.map(u64::from_ne_bytes).filter(|top| stack.contains(top)).unwrap_or(stack.end))
}

/// Hooks that are in place.
pub struct Hooks {
    pub(super) options: Options,
    pub(super) channel: Channel,
    pub(super) plan: Plan,
    /// It has every module that was loaded, so that their frames have names even once the process is gone.
    pub(super) space: AddressSpace,
    pub(super) catalog: Arc<Catalog>,
    region: Region,
    errand: Errand,
    ticket: u64,
}

fn new_ticket() -> u64 {
    fastrand::u64(1..1 << 31)
}

impl Hooks {
    pub fn install(process: &Arc<Process>, catalog: &Arc<Catalog>, options: Options) -> Result<Hooks> {
        Hooks::install_with(process, catalog, options, None).map_err(|why| refusal(process.pid(), why))
    }

    /// `newborn` is a main thread that the caller has stopped before the program's first code. It is let go here.
    pub(super) fn install_with(
        process: &Arc<Process>,
        catalog: &Arc<Catalog>,
        options: Options,
        mut newborn: Option<Tid>,
    ) -> Result<Hooks, String> {
        let mut space = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
        let plan = functions::plan(&mut space, options.check)?;
        check_guards(process, options.force)?;
        let gadgets =
            Gadgets::find(plan.libc).ok_or("its libc lacks the code that a borrowed thread returns through")?;
        let mut errand =
            Errand { gadgets, loader: plan.loader, avoided: vec![plan.iterate.clone()], force: options.force };
        for _ in 0..ATTEMPTS {
            let (earlier, ticket, theirs) = (Region::find(process), new_ticket(), Arc::clone(process));
            if earlier.as_ref().is_some_and(Region::is_in_use) {
                return Err(IN_USE.into());
            }
            errand.avoided.extend(earlier.as_ref().map(Region::addresses));
            let table = table(&plan, process, earlier.as_ref())?;
            let what = if newborn.is_some() { errand::INSTALL_AT_BIRTH } else { errand::INSTALL };
            let work = move |thread: &Borrowed| {
                let region = earlier.clone().map_or_else(|| Region::map(&theirs, thread), Ok)?;
                region.write(TABLE, &table)?;
                region.send(thread, what, ticket).map(|()| region)
            };
            let region = match newborn.take() {
                Some(tid) => Borrowed::new(tid, gadgets)
                    .and_then(|thread| work(&thread))
                    .and_then(|region| sys::ptrace::detach(tid, 0).map(|()| region))
                    .map_err(|error| format!("it cannot take the agent: {}", sys::reason(&error)))?,
                None => borrow::borrow(process, catalog, errand.clone(), work)?,
            };
            let mut channel = None;
            let serve = |fd| Channel::new(take_memfd(process, fd)?, AGENT, options).map(|new| channel = Some(new));
            if let (true, Some(channel)) = (region.outcome(ticket, serve)?, channel) {
                channel.take_memory();
                errand.avoided.push(region.addresses());
                // The agent's code has a name now, and the pages that it changed may have become mappings of their own.
                let mut fresh = AddressSpace::new(Arc::clone(process), Arc::clone(catalog));
                let code = plan.modules.iter().flat_map(|placed| {
                    let segments =
                        placed.module.elf.segments.iter().filter(|segment| segment.is_load() && segment.executable);
                    segments.map(|segment| placed.bias.wrapping_add(segment.address))
                });
                code.chain([region.start]).for_each(|address| _ = fresh.site(address));
                return Ok(Hooks {
                    options,
                    channel,
                    plan,
                    space: fresh,
                    catalog: Arc::clone(catalog),
                    region,
                    errand,
                    ticket,
                });
            }
        }
        Err("it was loading libraries at every attempt, or the machine is too busy".into())
    }

    pub(super) fn process(&self) -> &Arc<Process> {
        &self.region.process
    }

    pub(super) fn region(&self) -> Range<u64> {
        self.region.addresses()
    }

    /// False once the process has exited or called `exec`, or another rtop has taken over.
    pub(super) fn are_in_place(&self) -> bool {
        self.region.word(TABLE + offset_of!(Table, session)) == Some(self.ticket)
    }

    /// Restores every slot.
    pub(super) fn remove(&mut self) -> Result<(), String> {
        self.channel.stop_listening();
        for _ in 0..ATTEMPTS {
            // The program may have installed a filter, or called `exec`, since we came.
            check_guards(self.process(), self.options.force)?;
            let (region, session, ticket) = (self.region.clone(), self.ticket, new_ticket());
            let work = move |thread: &Borrowed| match region.word(TABLE + offset_of!(Table, session)) == Some(session) {
                true => region.send(thread, errand::REMOVE, ticket),
                false => Err(io::Error::other("the agent is gone")),
            };
            borrow::borrow(self.process(), &self.catalog, self.errand.clone(), work)?;
            if self.region.outcome(ticket, |_| Ok(()))? {
                return Ok(());
            }
        }
        Err("it was loading libraries at every attempt".into())
    }
}
