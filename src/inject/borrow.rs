//! Making a thread of the target run our code, such that it finds its way back without us.
//!
//! Before anything is changed, the thread's whole state goes into a signal frame below its red zone. Whatever it is
//! then made to run returns into `rt_sigreturn`, so at every step it would restore itself if we died.

use super::moment::{Moment, Watch};
use crate::arch::frame::{self, Frame};
use crate::arch::syscall::Syscall;
use crate::arch::{Registers, code};
use crate::module::{AddressSpace, Catalog, Placed, Svma};
use crate::stop::{self, Stopped, Stops, calls};
use crate::sys::wait::Event;
use crate::sys::{self, Tid, ptrace};
use crate::target::{Process, why_not_stoppable};
use crate::unwind::{Memory, Options, Unwinder};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a thread that can be borrowed is waited for, and one that has been asked to stop.
const PATIENCE: Duration = Duration::from_secs(5);
const STOP_PATIENCE: Duration = Duration::from_secs(2);
/// So many threads are considered at a time.
const CANDIDATES: usize = 24;
/// What the frame and the agent need of a thread's stack.
const STACK_NEEDED: u64 = 20 << 10;
const SYSCALL_LENGTH: u64 = 2;

/// Two pieces of code that every glibc has.
#[derive(Clone, Copy)]
pub struct Gadgets {
    syscall_and_return: u64,
    sigreturn: u64,
}

impl Gadgets {
    pub fn find(libc: Placed) -> Option<Gadgets> {
        let elf = &libc.module.elf;
        let find = |test: &dyn Fn(&[u8]) -> bool| {
            elf.segments.iter().filter(|segment| segment.is_load() && segment.executable).find_map(|segment| {
                let offset = elf.segment_bytes(segment).windows(9).position(test)?;
                Some(libc.address(Svma(segment.address + offset as u64)))
            })
        };
        Some(Gadgets {
            syscall_and_return: find(&|code| code.starts_with(&[0x0f, 0x05, 0xc3]))?,
            sigreturn: find(&code::is_signal_trampoline)?,
        })
    }
}

/// A stopped thread whose state is safe on its stack. Whoever stopped it lets it go.
pub struct Borrowed {
    tid: Tid,
    gadgets: Gadgets,
    /// What it goes on with, a system call that it was in being due again.
    resumed: libc::user_regs_struct,
    mask: u64,
    frame: u64,
}

impl Borrowed {
    pub fn new(tid: Tid, gadgets: Gadgets) -> io::Result<Borrowed> {
        let (mut resumed, mask) = (ptrace::registers(tid)?, ptrace::signal_mask(tid)?);
        let interrupted = Syscall::returning(&resumed).filter(|&(_, result)| calls::will_restart(result));
        if let Some((call, _)) = interrupted {
            (resumed.rip, resumed.rax) = (resumed.rip - SYSCALL_LENGTH, call.number as u64);
        }
        resumed.orig_rax = u64::MAX;
        let Frame { address, bytes } =
            frame::restoring(&resumed, &ptrace::extended_state(tid)?, mask, gadgets.sigreturn)
                .ok_or(io::Error::other("its vector registers cannot be saved"))?;
        sys::memory::write(tid, address, &bytes)?;
        // The frame, which serves only if we die, starts such a sleep over. We and the agent have it go on.
        if interrupted.is_some_and(|(_, result)| result == calls::RESTART_WITH_TIME_LEFT) {
            resumed.rax = libc::SYS_restart_syscall as u64;
        }
        Ok(Borrowed { tid, gadgets, resumed, mask, frame: address })
    }

    fn aim(&self, pc: u64, rax: u64, [rdi, rsi, rdx, r10, r8, r9]: [u64; 6]) -> io::Result<()> {
        const PLAIN_FLAGS: u64 = 0x202;
        let (rip, rsp, eflags) = (pc, self.frame, PLAIN_FLAGS);
        let registers = libc::user_regs_struct { rip, rsp, eflags, rax, rdi, rsi, rdx, r10, r8, r9, ..self.resumed };
        ptrace::set_registers(self.tid, &registers)?;
        // Only now is the thread sure to get its own mask back.
        ptrace::set_signal_mask(self.tid, u64::MAX)
    }

    /// Has the thread make a system call, and stop again.
    pub fn syscall(&self, number: i64, arguments: [u64; 6]) -> io::Result<u64> {
        self.aim(self.gadgets.syscall_and_return, number as u64, arguments)?;
        for _ in ["entry", "exit"] {
            ptrace::run_to_syscall(self.tid, 0)?;
            match next_stop(self.tid, STOP_PATIENCE)? {
                ptrace::SYSCALL_STOP => {}
                // Only `SIGSTOP` gets through. The thread takes it, and finishes by itself.
                signal => return ptrace::detach(self.tid, signal).and(Err(io::ErrorKind::Interrupted.into())),
            }
        }
        match ptrace::registers(self.tid)?.rax as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    /// Sets the thread to call a function once it is let go. The third argument is the rax that it is to resume with.
    pub fn send(&self, function: u64, first: u64, second: u64) -> io::Result<()> {
        self.aim(function, 0, [first, second, self.resumed.rax, 0, 0, 0])
    }

    /// Sets the thread to go on with its own work.
    pub fn give_back(&self) -> io::Result<()> {
        ptrace::set_signal_mask(self.tid, self.mask)?;
        ptrace::set_registers(self.tid, &self.resumed)
    }
}

/// Waits for a traced thread to stop, and returns the signal that it stopped with.
pub fn next_stop(tid: Tid, patience: Duration) -> io::Result<i32> {
    let start = Instant::now();
    loop {
        match sys::wait::peek(tid) {
            Some(Event::Stopped { signal }) => return Ok(signal),
            Some(Event::Exited) => return Err(io::Error::from_raw_os_error(libc::ESRCH)),
            None if start.elapsed() > patience => return Err(io::ErrorKind::TimedOut.into()),
            None if start.elapsed() < Duration::from_micros(100) => std::thread::yield_now(),
            None => std::thread::sleep(start.elapsed().min(Duration::from_millis(4)) / 4),
        }
    }
}

/// Stops a thread. `None` if it has exited, or has not stopped in time.
pub fn stop(stops: &mut Stops, process: &Process, tid: Tid) -> io::Result<Option<Stopped>> {
    let stopped = stops.ask(process, tid)?;
    Ok(stopped.or_else(|| {
        let _ = next_stop(tid, STOP_PATIENCE).inspect_err(|_| stops.forget(tid));
        std::iter::from_fn(|| stops.next()).find(|stopped| stopped.tid == tid)
    }))
}

/// What a borrowed thread is about to do, as far as it limits the choice of the thread.
#[derive(Clone)]
pub struct Errand {
    pub gadgets: Gadgets,
    /// It takes the loader's lock, so it must not be in the loader, nor in any of these.
    pub loader: Placed,
    pub avoided: Vec<Range<u64>>,
    /// A timeout may start over, if there is no other way.
    pub force: bool,
}

struct Live<'a>(&'a Process);

impl Memory for Live<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        self.0.read_array(address).map(u64::from_ne_bytes)
    }
}

/// Borrows a thread at a harmless moment. Unless `work` succeeds, and so has sent it somewhere, it is given back.
pub fn borrow<T: Send + 'static>(
    process: &Arc<Process>,
    catalog: &Arc<Catalog>,
    errand: Errand,
    mut work: impl FnMut(&Borrowed) -> io::Result<T> + Send + 'static,
) -> Result<T, String> {
    let (process, catalog) = (Arc::clone(process), Arc::clone(catalog));
    let traced = stop::trace(process.pid(), move |lifeline| {
        let (mut stops, mut watch, mut unwinder) = (Stops::new(lifeline), Watch::default(), Unwinder::default());
        let (start, mut best, mut refusals, mut was_unfit) = (Instant::now(), Moment::Gone, 0, false);
        let mut space = AddressSpace::new(Arc::clone(&process), Arc::clone(&catalog));
        while start.elapsed() < PATIENCE {
            // A thread that stops late is let go at once.
            while stops.next().is_some() {}
            let mut threads = process.live_threads();
            if threads.is_empty() && !process.find_live_thread() {
                return Err("it has exited".into());
            }
            fastrand::shuffle(&mut threads);
            let mut moments: Vec<_> =
                threads.iter().take(CANDIDATES).map(|&tid| (watch.look(&process, tid), tid)).collect();
            moments.sort_by_key(|&(moment, _)| moment);
            best = moments.first().map_or(best, |&(moment, _)| best.min(moment));
            let worst = match start.elapsed() > PATIENCE / 2 {
                false => Moment::Running,
                true if errand.force => Moment::Timed,
                true => Moment::AsleepAfterCut,
            };
            for (_, tid) in moments.into_iter().filter(|&(moment, _)| moment <= worst) {
                if stops.is_asked(tid) || watch.look(&process, tid) > worst {
                    continue;
                }
                let _awake = sys::signal::defer_suspension();
                let stopped = match stop(&mut stops, &process, tid) {
                    Ok(Some(stopped)) => stopped,
                    Ok(None) => continue,
                    // Our own sampler may have had it a moment ago, which looks like any other refusal.
                    Err(_) => match why_not_stoppable(&process, tid) {
                        Some(refusal) if refusals >= 20 => return Err(refusal.to_string()),
                        refusal => {
                            refusals += u32::from(refusal.is_some());
                            continue;
                        }
                    },
                };
                if !is_fit(&stopped, &errand, &mut space, &mut unwinder) {
                    let returning = stopped.returning;
                    drop(stopped);
                    watch.saw_stop(&process, tid, returning);
                    was_unfit = true;
                    space = AddressSpace::new(Arc::clone(&process), Arc::clone(&catalog));
                    continue;
                }
                let done = Borrowed::new(tid, errand.gadgets)
                    .and_then(|thread| work(&thread).inspect_err(|_| _ = thread.give_back()));
                match done {
                    Err(error) if sys::is_gone(&error) || error.kind() == io::ErrorKind::Interrupted => {}
                    done => {
                        return done.map_err(|error| {
                            format!("its thread {tid} cannot take the agent: {}", sys::reason(&error))
                        });
                    }
                }
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        Err(match best {
            Moment::Timed => {
                "its threads sleep with timeouts that would start over, and none woke in 5 s (--force accepts that)"
            }
            Moment::Suspended => "it is stopped",
            Moment::Engaged | Moment::Gone => "all its threads are in system calls that must not be interrupted",
            _ if !was_unfit => "no thread could be caught at a harmless moment in 5 s (--force accepts more of them)",
            _ => "for 5 s, no thread was outside the dynamic loader and on its own stack, with room to spare",
        }
        .into())
    });
    traced.map_err(|error| error.to_string())?
}

fn is_fit(stopped: &Stopped, errand: &Errand, space: &mut AddressSpace, unwinder: &mut Unwinder) -> bool {
    let (tid, process) = (stopped.tid, Arc::clone(space.process()));
    let Ok(registers) = ptrace::registers(tid) else { return false };
    // A coroutine's stack may end anywhere. A thread's own is the main one, or has the thread's control block on top.
    let has_room = space.mapping(registers.rsp).is_some_and(|stack| {
        let is_own =
            stack.path.as_os_str() == "[stack]" || (registers.rsp..stack.range.end).contains(&registers.fs_base);
        is_own && registers.rsp - stack.range.start >= STACK_NEEDED
    });
    // The kernel restarts such a sequence only if it finds the thread inside it.
    let is_in_sequence = || {
        let descriptor = ptrace::rseq_area(tid).and_then(|area| Live(&process).word(area + 8));
        let [start, length] = [8, 16].map(|field| Live(&process).word(descriptor?.wrapping_add(field)));
        start.zip(length).is_some_and(|(start, length)| registers.rip.wrapping_sub(start) < length)
    };
    let is_failing = stopped
        .returning
        .is_some_and(|(call, result)| result == -i64::from(libc::EINTR) && !calls::needs_restart(&call, result));
    if !has_room || is_failing || sys::wait::peek(tid) != Some(Event::Stopped { signal: 0 }) || is_in_sequence() {
        return false;
    }
    let stack = unwinder.unwind(
        Registers::of_stopped(&registers),
        &Shallow(Live(&process), registers.rsp),
        space,
        Options::default(),
    );
    !stack.frames.iter().any(|frame| {
        frame.placed == Some(errand.loader) || errand.avoided.iter().any(|code| code.contains(&frame.instruction()))
    })
}

/// The innermost part of a stack. Further out, the loader holds its locks only while it runs the program's code, and
/// they are recursive.
struct Shallow<'a>(Live<'a>, u64);

impl Memory for Shallow<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        (address.abs_diff(self.1) < 8 << 10).then(|| self.0.word(address))?
    }
}
