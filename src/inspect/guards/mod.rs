//! Which locks a thread holds, where the locks themselves do not say.
//!
//! Debug information cannot tell. It has no address for the guard of a static lock, no entry for a
//! temporary one, and keeps a guard in scope that has been moved or dropped. The code can: the
//! thread holds the locks that its frames would release, if they were unwound or went on. So we
//! follow that code with the frame's registers and stack, and none of it runs in the target.

mod code;
mod memo;
mod memory;
mod paths;

use super::wait::{Guard, Kind, Object, Route, Sign, clues};
use crate::arch::machine::Machine;
use crate::arch::{CALLEE_SAVED, Memory, RED_ZONE, Registers};
use crate::capture::Snapshot;
use crate::module::{AddressSpace, ModuleCache, Placed};
use crate::symbol::Symbolizer;
use crate::sys::Tid;
use crate::target::Process;
use crate::unwind::{self, Frame, Options, Recovered, Stack, Unwinder};
use code::Code;
use memo::{Memo, Outcome};
use memory::{Pages, ThreadMemory};
use paths::{EXCEPTION, Effects, Follower, LockSet, Locks};
use rustc_hash::FxHashMap;

/// Only so many of the innermost frames are asked.
const MAX_FRAMES: usize = 512;

/// Serves as a pointer, and as a flag that is set.
const ANY_VALUE: u64 = 0x1001;

/// A thread at one instant.
pub struct Suspect<'a> {
    /// Its native frames, innermost first.
    pub frames: &'a [Frame],
    pub registers: Registers,
    /// Without one, the stack is read from the process, so the thread must be at rest.
    pub snapshot: Option<&'a Snapshot>,
    /// The caller vouches that it has not run since that instant.
    pub is_at_rest: bool,
    /// Whether [`Guards::lacks_register`] is of use to the caller.
    pub can_be_stopped: bool,
    /// What it waits for. `None` if it can run.
    pub awaited: Option<&'a Object>,
}

/// What a thread's frames have told.
#[derive(Clone, Default)]
pub struct Guards {
    pub held: Vec<Guard>,
    /// Some frame has code that releases a lock. If none has, no thread with this stack holds one.
    pub can_hold: bool,
    /// It may hold more, which only its other registers could tell.
    pub lacks_register: bool,
}

/// Finds the guards of threads, and keeps what it has learnt of their code.
#[derive(Default)]
pub(super) struct GuardFinder {
    modules: ModuleCache<Code>,
    unwinder: Unwinder,
    memo: Memo,
    /// By pid, the pages that only the loader writes to.
    constants: FxHashMap<Tid, Pages>,
}

/// One search in one thread.
struct Inquiry<'a> {
    process: &'a Process,
    suspect: &'a Suspect<'a>,
    memory: ThreadMemory<'a>,
    recovered: Vec<Recovered>,
    locks: Locks,
}

/// Where the following of a frame's code begins.
#[derive(Clone, Copy)]
struct Start {
    frame: usize,
    route: Route,
    address: u64,
}

impl GuardFinder {
    pub fn forget(&mut self, pid: Tid) {
        self.constants.remove(&pid);
    }

    /// Reads the stack of a thread that stays in its wait.
    pub fn unwind_asleep(&mut self, space: &mut AddressSpace, registers: Registers) -> Stack {
        let process = std::sync::Arc::clone(space.process());
        let memory = ThreadMemory::new(&process, None, Some(registers.sp()..u64::MAX));
        let options = Options::default();

        let stack = self.unwinder.unwind(registers, &memory, space, options);
        if space.refresh_for_unexplained_code() {
            return self.unwinder.unwind(registers, &memory, space, options);
        }
        stack
    }

    pub fn find(
        &mut self,
        process: &Process,
        suspect: &Suspect,
        symbols: &mut Symbolizer,
    ) -> Guards {
        let mut guards = Guards::default();
        if unwind::begins_at(suspect.frames, &suspect.registers) {
            guards = self.find_in_machine_code(process, suspect, symbols);
        }

        guards.held.extend(Guard::in_scripts(suspect.frames));
        guards.can_hold |= !guards.held.is_empty();
        guards
    }

    fn find_in_machine_code(
        &mut self,
        process: &Process,
        suspect: &Suspect,
        symbols: &mut Symbolizer,
    ) -> Guards {
        let frames = &suspect.frames[..suspect.frames.len().min(MAX_FRAMES)];
        // The C library starts a thread with no lock held, and has much code for ending it.
        let is_in_libc =
            |frame: &Frame| frame.placed.as_ref().is_some_and(|it| it.module.is_libc());
        let own = frames.iter().rposition(|frame| !is_in_libc(frame));
        let is_interpreter = |it: &Placed| it.module.python().is_some();
        let starts: Vec<Start> = (0..own.map_or(0, |last| last + 1))
            .filter(|&index| !frames[index].placed.as_ref().is_some_and(is_interpreter))
            .filter_map(|index| self.start(process, frames, index))
            .collect();
        let (Some(root), Some(outermost)) = (suspect.frames.last(), starts.last()) else {
            return Guards::default();
        };

        let stack = suspect.registers.sp().saturating_sub(RED_ZONE)..root.sp;
        let memory = ThreadMemory::new(
            process,
            suspect.snapshot,
            suspect.is_at_rest.then_some(stack),
        );
        let needed = &frames[..frames.len().min(outermost.frame + 2)];
        let mut inquiry = self.inquiry(process, suspect, needed, memory);

        // The frames beyond a step that no rule confirms may be guessed, or gone.
        let confirmed = inquiry.recovered.iter().take_while(|it| it.cfa.is_some());
        let last_sure = confirmed.count();

        let mut guards = Guards {
            can_hold: true,
            ..Guards::default()
        };
        let is_sure = |start: &&Start| start.frame <= last_sure && !frames[start.frame].guessed;
        for &start in starts.iter().filter(is_sure) {
            let effects = self.follow(&mut inquiry, start);
            guards.lacks_register |=
                suspect.can_be_stopped && self.lacks_register(&mut inquiry, start, effects.held());

            // A thread goes on to release what it waits for, once it has got that.
            let mut claimed = effects.held();
            if start.route == Route::Onwards {
                claimed &= !inquiry.locks.at(suspect.awaited.and_then(|it| it.address));
            }
            if claimed != 0 {
                let mut held = self.check(&mut inquiry, start, claimed, effects.shared, symbols);
                held.retain(|new| guards.held.iter().all(|known| known.lock != new.lock));
                guards.held.extend(held);
            }
        }
        guards
    }

    /// The address of the lock that a thread spins for in one of its frames. It is the only one that
    /// this frame goes on to take, or else the one of those that its caller then releases.
    pub fn find_wanted(
        &mut self,
        process: &Process,
        suspect: &Suspect,
        frame: usize,
    ) -> Option<u64> {
        let frames = suspect.frames.get(..frame + 2)?;
        let memory = ThreadMemory::new(process, suspect.snapshot, None);
        let mut inquiry = self.inquiry(process, suspect, frames, memory);

        let mut follow =
            |index: usize| self.follow(&mut inquiry, Start::onwards(index, &frames[index]));
        let mut taken = follow(frame).taken;
        if taken.count_ones() > 1 {
            taken &= follow(frame + 1).held();
        }
        let (_, lock) = inquiry.locks.members(taken).next()?;
        (taken.count_ones() == 1).then_some(lock)
    }

    /// Recovers the registers of `frames`, which are the innermost of the suspect's.
    fn inquiry<'a>(
        &mut self,
        process: &'a Process,
        suspect: &'a Suspect<'a>,
        frames: &[Frame],
        memory: ThreadMemory<'a>,
    ) -> Inquiry<'a> {
        Inquiry {
            process,
            suspect,
            recovered: self.unwinder.recover(frames, suspect.registers, &memory),
            memory,
            locks: Locks::default(),
        }
    }

    /// Which code of a frame is to be followed. `None` if that releases no lock, as most does not.
    fn start(&mut self, process: &Process, frames: &[Frame], index: usize) -> Option<Start> {
        let frame = &frames[index];
        let placed = frame.placed.as_ref()?;
        // Go keeps what it has deferred in records of its own.
        if frame.is_signal || placed.module.go().is_some() {
            return None;
        }
        let module = &placed.module;
        let code = self
            .modules
            .get_or_insert_with(module, || Code::new(module));

        let instruction = frame.svma()?;
        let function = code.function_at(instruction)?;
        let next = placed.svma(frame.address);
        let (route, svma) = match function.pads.of_call(instruction) {
            Some(pad) if frame.is_return_address => (Route::Cleanup, pad),
            _ if frame.is_return_address && !function.can_resume_at(next) => return None,
            _ => (Route::Onwards, next),
        };
        let start = Start {
            frame: index,
            route,
            address: placed.address(svma),
        };

        let can_release = code.can_release.get(&svma).copied().unwrap_or_else(|| {
            let constants = self.constants.entry(process.pid()).or_default();
            let mut follower = Follower {
                placed,
                code,
                route,
                locks: &mut Locks::default(),
                load: &mut |address| constants.constant(process, placed, address),
            };
            let machine = start.machine(&Registers::at(frame.address, frame.sp));
            let can_release = follower.follow(machine).can_hold();
            code.can_release.insert(svma, can_release);
            can_release
        });
        can_release.then_some(start)
    }

    /// Whether a frame would hold more than it does, if its unknown registers had some value.
    fn lacks_register(&mut self, inquiry: &mut Inquiry, start: Start, held: LockSet) -> bool {
        let known = inquiry.recovered[start.frame].registers;
        let mut made_up = known;
        for register in CALLEE_SAVED {
            made_up.set(register, known.get(register).or(Some(ANY_VALUE)));
        }
        made_up != known && self.follow_with(inquiry, start, &made_up).held() & !held != 0
    }

    fn follow(&mut self, inquiry: &mut Inquiry, start: Start) -> Effects {
        let registers = inquiry.recovered[start.frame].registers;
        self.follow_with(inquiry, start, &registers)
    }

    fn follow_with(
        &mut self,
        inquiry: &mut Inquiry,
        start: Start,
        registers: &Registers,
    ) -> Effects {
        let Some(placed) = &inquiry.suspect.frames[start.frame].placed else {
            return Effects::default();
        };
        let module = &placed.module;
        let constants = self.constants.entry(inquiry.process.pid()).or_default();

        // What the thread will find outside its stack when it goes on is up to other threads.
        let memory = &inquiry.memory;
        let mut load = |address| {
            let known = memory.word(address);
            let known = known.or_else(|| constants.constant(inquiry.process, placed, address));
            known.or_else(|| (start.route == Route::Cleanup).then(|| memory.owned_word(address))?)
        };
        let key = (module.id, start.address, registers.sp());
        if let Some(known) = self.memo.get(key, registers, &mut load) {
            return known.effects.renumbered(&known.locks, &mut inquiry.locks);
        }

        let mut loads = FxHashMap::default();
        let mut locks = Locks::default();
        let mut follower = Follower {
            placed,
            code: self
                .modules
                .get_or_insert_with(module, || Code::new(module)),
            route: start.route,
            locks: &mut locks,
            load: &mut |address| *loads.entry(address).or_insert_with(|| load(address)),
        };
        let outcome = Outcome {
            effects: follower.follow(start.machine(registers)),
            registers: *registers,
            loads,
            locks,
        };
        let effects = outcome
            .effects
            .renumbered(&outcome.locks, &mut inquiry.locks);
        self.memo.insert(key, outcome);
        effects
    }

    /// The guards for those of the locks that a frame has `claimed` which the calls within it have
    /// neither lent out, as a condition variable does, nor yet to take.
    fn check(
        &mut self,
        inquiry: &mut Inquiry,
        start: Start,
        mut claimed: LockSet,
        shared: LockSet,
        symbols: &mut Symbolizer,
    ) -> Vec<Guard> {
        let frames = &inquiry.suspect.frames[..=start.frame];
        let names: Vec<Vec<String>> = frames.iter().map(|it| symbols.all_names(it)).collect();
        let is_within = |test: fn(&str) -> bool| names.iter().flatten().any(|name| test(name));
        let awaited = inquiry.suspect.awaited;
        let is_lending = is_within(clues::lends_lock)
            || awaited.is_some_and(|it| matches!(it.kind, Kind::Condvar | Kind::Futex));

        // A thread that is not blocked may be in the middle of taking what it goes on to release.
        if start.route == Route::Onwards && awaited.is_none() && is_within(clues::takes_lock) {
            return Vec::new();
        }

        // A cleanup never releases a lock that is still being taken. So a thread whose cleanup
        // releases what it waits for has taken that twice.
        let awaited = inquiry.locks.at(awaited.and_then(|it| it.address)) & claimed;
        let is_named = names.iter().all(|names| !names.is_empty());
        let is_exact = start.route == Route::Cleanup && is_named && !is_lending;

        let mut knows_lent_lock = awaited != 0;
        let inner = if is_exact {
            0
        } else {
            start.frame + usize::from(is_lending)
        };
        for (frame, it) in frames.iter().enumerate().take(inner) {
            let effects = self.follow(inquiry, Start::onwards(frame, it));
            claimed &= !effects.taken;
            knows_lent_lock |= effects.takes_known_lock && frame < start.frame;
        }
        if !is_exact {
            claimed &= !awaited;
        }

        // The C library's condition variable has locks of its own, which look like Rust's mutex.
        let may_be_lent = is_lending && (!knows_lent_lock || is_within(clues::is_condvar_of_libc));
        let guard = |(member, lock): (LockSet, u64)| Guard {
            lock,
            is_shared: shared & member != 0,
            may_be_lent,
            frame: start.frame,
            sign: Sign::Code(start.route),
        };
        inquiry.locks.members(claimed).map(guard).collect()
    }
}

impl Start {
    fn onwards(index: usize, frame: &Frame) -> Start {
        Start {
            frame: index,
            route: Route::Onwards,
            address: frame.address,
        }
    }

    fn machine(self, registers: &Registers) -> Machine {
        let mut machine = Machine::new(registers);
        if self.route == Route::Cleanup {
            machine.land(self.address, EXCEPTION);
        }
        machine
    }
}
