//! Traps on instructions, for root. The kernel puts a breakpoint into the process's own copy of a page,
//! and runs our program there.
//!
//! A perf event alone will not do. One that new threads inherit makes the target's `fork` fail, and one
//! on a whole CPU puts its breakpoint into every process that has the file.

use super::assembler::Code;
use super::assembler::Register::{Frame, R1, R6};
use super::heirs::Heirs;
use super::output::{Output, TRACED};
use super::rings::{Batch, Room};
use super::{Trap, TrapKind, Traps};
use crate::arch::exits::BREAKPOINT;
use crate::sys::bpf::{Link, Program, Trigger};
use crate::sys::perf::PerfEvent;
use crate::target::{Process, maps};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

/// So many bytes at a trap have to be the same in memory and in the file.
const COMPARED_BYTES: usize = 4;

pub struct Uprobes {
    process: Arc<Process>,
    output: Output,
    /// Whether one link can have many uprobes. Otherwise each is a perf event.
    has_links: bool,
    entry_program: Program,
    exit_program: Program,
    groups: Vec<Group>,
    /// Empty during a pause.
    attachments: Vec<Attachment>,
    heirs: Heirs,
    /// The thread that ends the latest [`Uprobes::free_heirs`].
    closer: Option<JoinHandle<()>>,
}

/// Traps of one kind in one mapping.
struct Group {
    file: File,
    kind: TrapKind,
    offsets: Vec<u64>,
    first_address: u64,
}

impl Group {
    fn path(&self) -> io::Result<CString> {
        Ok(CString::new(format!(
            "/proc/self/fd/{}",
            self.file.as_raw_fd()
        ))?)
    }
}

#[expect(dead_code, reason = "they are only kept open")]
enum Attachment {
    Link(Link),
    Event(PerfEvent),
}

impl Uprobes {
    pub fn open(process: &Arc<Process>, room: Room) -> io::Result<Uprobes> {
        // Not every kernel updates that stack as it emulates a call, and the return would then fault.
        let status = process.status(process.live_thread());
        if status.is_some_and(|it| it.has_shadow_stack()) {
            return Err(io::Error::other("it has a shadow stack"));
        }

        let output = Output::open(room)?;
        let has_links = has_sound_links(process);
        let trigger = match has_links {
            true => Trigger::UprobeLink,
            false => Trigger::UprobeEvent,
        };

        Ok(Uprobes {
            process: Arc::clone(process),
            entry_program: Program::load(trigger, &program(&output, TrapKind::Entry))?,
            exit_program: Program::load(trigger, &program(&output, TrapKind::Exit))?,
            output,
            has_links,
            groups: Vec::new(),
            attachments: Vec::new(),
            heirs: Heirs::new(),
            closer: None,
        })
    }

    /// Finds the files of traps that are in the order of their kinds and addresses.
    fn locate(&self, traps: &[Trap]) -> io::Result<Vec<Group>> {
        let mappings = self.process.mappings()?;
        let place = |trap: &Trap| (trap.kind, maps::position(&mappings, trap.address));

        let mut groups = Vec::new();
        for alike in traps.chunk_by(|one, next| place(one) == place(next)) {
            let (kind, index) = place(&alike[0]);
            let mapping = index
                .map(|index| &mappings[index])
                .filter(|it| it.executable && !it.writable && it.file.is_some())
                .ok_or_else(|| io::Error::other("its code is not that of a file"))?;

            // This leads to the very file that is mapped, even if its path now has another.
            let (pid, range) = (self.process.pid(), &mapping.range);
            let path = format!("/proc/{pid}/map_files/{:x}-{:x}", range.start, range.end);
            let file = crate::sys::fs::open_regular(path.as_ref())?;

            let mut offsets = Vec::new();
            for trap in alike {
                let offset = mapping.offset + trap.address - range.start;
                self.compare(&file, offset, trap.address)?;
                offsets.push(offset);
            }
            groups.push(Group {
                file,
                kind,
                offsets,
                first_address: alike[0].address,
            });
        }
        Ok(groups)
    }

    /// The kernel runs the file's instruction in place of the one that it has replaced. So the process
    /// must not have changed that.
    fn compare(&self, file: &File, offset: u64, address: u64) -> io::Result<()> {
        let [mut stored, mut loaded] = [[0; COMPARED_BYTES]; 2];
        let length = file.read_at(&mut stored, offset)?;
        let length = self.process.read(address, &mut loaded[..length]);

        let mut pairs =
            (loaded[..length].chunks(BREAKPOINT.len())).zip(stored.chunks(BREAKPOINT.len()));
        match length > 0 && pairs.all(|(now, stored)| now == stored || now == BREAKPOINT) {
            true => Ok(()),
            false => Err(io::Error::other("its code differs from that in its file")),
        }
    }

    fn attach(&self, groups: &[Group]) -> io::Result<Vec<Attachment>> {
        let mut attachments = Vec::new();
        for group in groups {
            let program = match group.kind {
                TrapKind::Entry => &self.entry_program,
                _ => &self.exit_program,
            };
            let path = group.path()?;

            if self.has_links {
                let link = program.link_to_uprobes(&path, &group.offsets, self.process.pid())?;
                attachments.push(Attachment::Link(link));
                continue;
            }
            // The event is one thread's, but its program runs for all that share that thread's memory.
            for &offset in &group.offsets {
                let event = PerfEvent::open_uprobe(&path, offset, self.process.live_thread())?;
                event.set_program(program)?;
                attachments.push(Attachment::Event(event));
            }
        }
        Ok(attachments)
    }

    /// When a link is closed, the kernel takes its breakpoints out of every process for which no other link
    /// wants them. So a second link, which does nothing, frees the children and leaves the parent as it is.
    /// A perf event needs none of this: a child loses such a breakpoint at its first hit.
    fn free_heirs(&mut self) -> io::Result<()> {
        let (pid, addresses) = (
            self.process.pid(),
            self.groups.iter().map(|it| it.first_address),
        );
        let is_ready = self.closer.as_ref().is_none_or(JoinHandle::is_finished);
        if !self.has_links
            || self.attachments.is_empty()
            || !is_ready
            || !self.heirs.has_new(pid, addresses)
        {
            return Ok(());
        }

        if !self.process.live_threads().contains(&pid) {
            return Err(io::Error::other(
                "without its main thread, the parent would lose them too",
            ));
        }

        let program = empty_program()?;
        let mut links = Vec::new();
        for group in &self.groups {
            let link = program.link_to_uprobes(&group.path()?, &group.offsets, pid)?;
            links.push(Attachment::Link(link));
        }
        let closer = std::thread::Builder::new().name("closer".into());
        self.closer = Some(closer.spawn(move || close(links))?);
        Ok(())
    }
}

impl Traps for Uprobes {
    fn add(&mut self, traps: &[Trap]) -> io::Result<()> {
        // The exits come first, so that no call begins without its end being seen.
        let mut traps = traps.to_vec();
        traps.sort_by_key(|trap| (trap.kind == TrapKind::Entry, trap.address));
        let groups = self.locate(&traps)?;
        let attachments = self.attach(&groups)?;

        let is_set = |trap: &Trap| self.process.read_array(trap.address) == Some(BREAKPOINT);
        if !traps.iter().all(is_set) {
            close(attachments);
            return Err(io::Error::other("the kernel has not set the uprobe"));
        }
        self.groups.extend(groups);
        self.attachments.extend(attachments);
        Ok(())
    }

    fn set_armed(&mut self, is_armed: bool) -> io::Result<()> {
        if !is_armed {
            close(std::mem::take(&mut self.attachments));
        } else if self.attachments.is_empty() {
            self.groups.sort_by_key(|it| it.kind == TrapKind::Entry);
            self.attachments = self.attach(&self.groups)?;
        }
        Ok(())
    }

    /// The kernel knows the process by one thread, and forgets it when that has exited.
    fn check(&self) -> io::Result<()> {
        let is_gone = |it: &Group| {
            self.process
                .read_array(it.first_address)
                .is_some_and(|code| code != BREAKPOINT)
        };
        if !self.attachments.is_empty() && self.groups.iter().any(is_gone) {
            let why = "its uprobes have gone, as when the main thread exits; a new run will do without them";
            return Err(io::Error::other(why));
        }
        Ok(())
    }

    fn take(&mut self, timeout: Duration) -> Batch {
        if let Err(error) = self.free_heirs() {
            log::trace!("children keep their uprobes for now: {error}");
        }
        self.output.take(timeout)
    }
}

/// Each takes its breakpoints out at once, and then waits for long. So they are closed side by side.
fn close(attachments: Vec<Attachment>) {
    std::thread::scope(|scope| {
        for attachment in attachments {
            let closer = std::thread::Builder::new().name("closer".into());
            if let Err(error) = closer.spawn_scoped(scope, move || drop(attachment)) {
                log::debug!("uprobes are closed one by one: {error}");
            }
        }
    });
}

/// Until Linux 6.10, a link saw only the main thread. The fix for that also changed the error for a
/// negative pid. A kernel without links gives that same error, but then not for a bad path either.
fn has_sound_links(process: &Process) -> bool {
    let Ok(program) = empty_program() else {
        return false;
    };
    let error_for = |pid| {
        let error = program.link_to_uprobes(c"/", &[0], pid).err();
        error.and_then(|error| error.raw_os_error())
    };
    error_for(process.pid()) == Some(libc::EBADF) && error_for(-1) == Some(libc::EINVAL)
}

fn empty_program() -> io::Result<Program> {
    Program::load(Trigger::UprobeLink, &Code::default().finish([]))
}

fn program(output: &Output, kind: TrapKind) -> Vec<u64> {
    let mut code = Code::default();
    code.set(R6, R1);
    for slot in TRACED {
        code.store(Frame, slot, 0);
    }

    let written = (kind == TrapKind::Entry).then(|| output.write_whole(&mut code));
    output.write_brief(&mut code);
    code.finish(written)
}
