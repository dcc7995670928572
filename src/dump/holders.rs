//! The holders that a dump has to search for: those of locks that record none, and those that were
//! not asked for. The names of locks on the heap take a search too.
//!
//! Wherever a function here takes threads and raw stacks, they go together one for one.

use super::data::Thread;
use super::details::RawStack;
use crate::arch::Registers;
use crate::inspect::Inspector;
use crate::inspect::guards::{Guards, Suspect};
use crate::inspect::likely::Claims;
use crate::inspect::wait::{Access, Guard, Holder, Wait};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::thread::Schedule;
use rustc_hash::{FxHashMap, FxHashSet};

/// How many threads of a process are asked what their locks are.
const MAX_WAITERS_ASKED: usize = 64;

/// Whether a thread waits for a lock of which no holder has been found.
pub fn is_any_untold(threads: &[Thread]) -> bool {
    threads
        .iter()
        .any(|it| it.wait.as_ref().is_some_and(is_untold))
}

/// The same for the locks whose guards are in machine code, and so are costly to find.
pub fn needs_machine_guards(threads: &[Thread]) -> bool {
    let mut waits = threads.iter().filter_map(|thread| thread.wait.as_ref());
    waits.any(|wait| is_untold(wait) && !wait.is_in_script)
}

fn is_untold(wait: &Wait) -> bool {
    wait.unowned_lock().is_some() && wait.likely.is_none()
}

/// Gives the waits their likely holders. Returns the sleeping threads whose other registers could
/// tell of more.
pub fn add_likely(
    inspector: &mut Inspector,
    process: &Process,
    threads: &mut [Thread],
    stacks: &[RawStack],
) -> Vec<Tid> {
    let mut claims = Claims::default();
    let mut unclear = Vec::new();
    let needs_machine_guards = needs_machine_guards(threads);
    for (thread, stack) in threads.iter().zip(stacks) {
        if !needs_machine_guards {
            claims.add(thread.tid, &Guard::in_scripts(&stack.frames));
            continue;
        }

        let guards = guards_of(inspector, process, thread, stack).unwrap_or_default();
        claims.add(thread.tid, &guards.held);
        if guards.lacks_register {
            unclear.push(thread.tid);
        }
    }

    for (thread, stack) in threads.iter_mut().zip(stacks) {
        let Some(wait) = &mut thread.wait else {
            continue;
        };
        claims.explain(wait);
        if !thread.stopped.is_zero() {
            wait.registers = stack.snapshot.as_ref().map(|it| Box::new(it.registers));
        }
    }
    unclear
}

/// Names the locks that have only an address, where the variables of a waiter tell what they are.
pub fn name_locks(
    inspector: &mut Inspector,
    process: &Process,
    threads: &mut [Thread],
    stacks: &[RawStack],
) {
    let mut names: FxHashMap<u64, String> = FxHashMap::default();
    let mut asked = FxHashSet::default();
    for (thread, stack) in threads.iter().zip(stacks) {
        let Some(lock) = thread.wait.as_ref().and_then(Wait::nameless_lock) else {
            continue;
        };

        // Waiters with the same frames would give the same answer.
        let addresses = Vec::from_iter(stack.frames.iter().map(|frame| frame.address));
        if !names.contains_key(&lock)
            && asked.len() < MAX_WAITERS_ASKED
            && asked.insert((lock, addresses))
            && let Some(waiter) = suspect(process, thread, stack)
            && let Some(name) = inspector.name_awaited_lock(process.pid(), &waiter)
        {
            names.insert(lock, name);
        }
    }

    for wait in threads.iter_mut().filter_map(|thread| thread.wait.as_mut()) {
        if let Some(lock) = wait.nameless_lock() {
            wait.object.name = names.get(&lock).cloned();
        }
    }
}

fn suspect<'a>(process: &Process, thread: &'a Thread, stack: &'a RawStack) -> Option<Suspect<'a>> {
    let wait = thread.wait.as_ref();
    let registers = match &stack.snapshot {
        Some(snapshot) => snapshot.registers,
        None => Registers::of_blocked(stack.frames.first()?.address, wait?.sp, wait?.call.as_ref()),
    };
    Some(Suspect {
        frames: &stack.frames,
        registers,
        snapshot: stack.snapshot.as_ref(),
        is_at_rest: wait.is_some() || !process.can_run(),
        can_be_stopped: wait.is_some(),
        awaited: wait.map(|wait| &wait.object),
    })
}

fn guards_of(
    inspector: &mut Inspector,
    process: &Process,
    thread: &Thread,
    stack: &RawStack,
) -> Option<Guards> {
    let mut suspect = suspect(process, thread, stack)?;

    // Most threads hold nothing, so it is cheaper to ask afterwards whether one was at rest.
    let guards = inspector.find_guards(process.pid(), &suspect);
    if guards.held.is_empty() || !suspect.is_at_rest || !has_run(process, thread) {
        return Some(guards);
    }
    suspect.is_at_rest = false;
    Some(inspector.find_guards(process.pid(), &suspect))
}

/// Whether it may have run since it was captured.
pub fn has_run(process: &Process, thread: &Thread) -> bool {
    let read_schedule =
        || Schedule::parse(&process.read_thread_file(thread.tid, "schedstat").ok()?);
    process.can_run() && (thread.schedule.is_none() || read_schedule() != thread.schedule)
}

/// The threads of the same process that can end this thread's wait.
pub fn awaited_threads(thread: &Thread) -> impl Iterator<Item = Tid> {
    thread.wait.iter().flat_map(|wait| {
        let recorded = match wait.holder {
            Holder::Thread(tid) => Some(tid),
            _ => None,
        };
        recorded.into_iter().chain(wait.likely_owners())
    })
}

/// Of the threads that were not asked for, keeps those that the others lead to. A thread that wants
/// to read may be queued behind any other waiter for its lock.
pub fn drop_unawaited_hidden(threads: &mut Vec<Thread>) {
    if threads.iter().all(|thread| !thread.is_hidden) {
        return;
    }
    let wants = |thread: &Thread, access| {
        let wait = thread.wait.as_ref()?;
        wait.unowned_lock().filter(|_| wait.access == Some(access))
    };
    let by_tid: FxHashMap<Tid, &Thread> = threads.iter().map(|it| (it.tid, it)).collect();
    let writers = threads
        .iter()
        .filter_map(|it| Some((wants(it, Access::Write)?, it.tid)));
    let writers: FxHashMap<u64, Tid> = writers.collect();

    let mut open: Vec<&Thread> = threads.iter().filter(|it| !it.is_hidden).collect();
    let mut kept: FxHashSet<Tid> = open.iter().map(|thread| thread.tid).collect();
    while let Some(thread) = open.pop() {
        let writer = wants(thread, Access::Read).and_then(|lock| writers.get(&lock).copied());
        let new = awaited_threads(thread)
            .chain(writer)
            .filter(|&tid| kept.insert(tid));
        open.extend(new.filter_map(|tid| by_tid.get(&tid)));
    }
    threads.retain(|thread| kept.contains(&thread.tid));
}
