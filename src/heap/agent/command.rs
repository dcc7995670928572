//! What a borrowed thread does here, untraced and with its signals blocked, and how it finds its
//! way back.

use crate::check_tables::STRAYS_END;
use crate::kernel::{self, MAP_ANONYMOUS, MAP_SHARED, PROT_READ, PROT_WRITE};
use crate::patch::ERRNO_MASK;
use crate::protocol::{Control, REGION_SIZE, SWITCH, TICK_US, command, event, sharing};
use crate::shared::Shared;
use crate::{get, patch, quarantine, region, ring, sampling, set, stack, switch, table};
use core::sync::atomic::Ordering::{Acquire, Release, SeqCst};

/// How long the thread waits for rtop to take the shared memory.
const OFFER_MS: u64 = 100;
const OFFER_AT_BIRTH_MS: u64 = 5000;
/// How long it waits for the last hooks to leave that memory.
const DRAIN_MS: u64 = 20;
/// For how many ticks an exiting process waits for an rtop that shows no sign of life.
const EXIT_PATIENCE: u64 = 2_000_000 / TICK_US;
/// More stack than any command uses. It is zeroed afterwards, since rtop borrows a thread only if
/// the far end of its stack is all zeros.
pub const USED_STACK: usize = 4 << 10;

const MADV_DONTFORK: u64 = 10;
const MADV_DONTDUMP: u64 = 16;
const MADV_WIPEONFORK: u64 = 18;
const MFD_CLOEXEC: u64 = 1;
const MFD_ALLOW_SEALING: u64 = 2;

/// Runs one of the [`command`]s. `way` is one of the ways of [`sharing`], and `segment` is the id
/// of a System V segment if that is the way.
pub extern "C" fn run(what: u64, ticket: u64, way: u64, segment: u64) {
    let is_alone = switch().is_running_command.swap(1, Acquire) == 0;
    let result = match what {
        _ if !is_alone => Err(kernel::EAGAIN),
        command::INSTALL => install(ticket, way, segment, OFFER_MS),
        command::INSTALL_AT_BIRTH => {
            install(ticket, way, segment, OFFER_AT_BIRTH_MS).map(|()| register_exit_handler())
        }
        command::REMOVE => remove(false),
        command::REMOVE_AND_DRAIN => remove(true),
        _ => Ok(()),
    };

    if is_alone {
        switch().is_running_command.store(0, Release);
    }
    let number = switch().commands_ended.fetch_add(1, SeqCst) as usize;
    let outcome = &table().outcomes[number % crate::protocol::OUTCOME_COUNT];
    let errno = result.err().unwrap_or(0);
    outcome.store(ticket << 32 | errno & ERRNO_MASK, Release);

    // A new process is held until rtop first looks at the ring. Otherwise a short program would be
    // over before rtop had opened its libraries.
    if what == command::INSTALL_AT_BIRTH {
        kernel::wait(OFFER_AT_BIRTH_MS, || {
            Shared::enter().is_none_or(|shared| get(&shared.control().heartbeat.0) != 0)
        });
    }
}

fn install(ticket: u64, way: u64, segment: u64, patience_ms: u64) -> Result<(), u64> {
    if Shared::enter().is_some() {
        return Err(kernel::EBUSY);
    }

    let state = (region() + SWITCH) as u64;
    advise(state, REGION_SIZE - SWITCH, MADV_WIPEONFORK)?;

    // An rtop that was killed may have left its shared memory mapped. If a hook is still using that
    // memory, it stays mapped for good, and only its address is forgotten.
    let _ = unmap_shared();
    set(&switch().shared, 0);

    let installed = map_shared(ticket, way, segment, patience_ms).and_then(|control| {
        sampling::reset(get(&control.is_exact) != 0);
        set(&switch().skipped_allocations.0, 0);
        set(&switch().skipped_frees.0, 0);
        set(&switch().skipped_locks.0, 0);
        set(
            &switch().has_clock,
            (get(&table().wants_clock) != 0 && may_read_clock()).into(),
        );
        stack::find_offsets((&raw const ticket) as u64);
        patch::install().inspect_err(|_| _ = patch::remove())
    });
    installed.inspect_err(|_| _ = unmap_shared())?;

    set(&table().session, ticket);
    // The hooks are switched on last, because only now is every free seen.
    switch().is_on.store(1, SeqCst);
    Ok(())
}

/// Whether this thread may read the time stamp counter. Threads inherit that from each other.
fn may_read_clock() -> bool {
    const PR_GET_TSC: u64 = 25;
    const PR_TSC_ENABLE: u32 = 1;

    let mut mode = 0_u32;
    // SAFETY: it writes to `mode` only.
    let answer = unsafe {
        kernel::call(
            kernel::PRCTL,
            [PR_GET_TSC, (&raw mut mode) as u64, 0, 0, 0, 0],
        )
    };
    // A kernel that does not know the setting on this processor lets every thread read it.
    mode == PR_TSC_ENABLE || (crate::arch::MAY_LACK_CLOCK_SETTING && answer == Err(kernel::EINVAL))
}

/// Maps the shared memory, and returns once rtop has filled it.
fn map_shared(
    ticket: u64,
    way: u64,
    segment: u64,
    patience_ms: u64,
) -> Result<&'static Control, u64> {
    let size = get(&table().shared_size);
    // SAFETY: each of these calls makes something new, at a place that the kernel chooses.
    let make = |number, arguments| unsafe { kernel::call(number, arguments) };
    let map = |flags, file| {
        let rights = PROT_READ | PROT_WRITE;
        let arguments = [0, size, rights, flags, file, 0];
        make(kernel::MMAP, arguments)
    };
    let offer = |descriptor: u64| {
        table().offer.store(ticket << 32 | descriptor, SeqCst);
        let is_taken = kernel::wait(patience_ms, || table().answer.load(Acquire) == ticket);
        table().offer.store(0, SeqCst);
        if is_taken {
            Ok(())
        } else {
            Err(kernel::EAGAIN)
        }
    };

    let start = match way {
        sharing::ANONYMOUS => map(MAP_SHARED | MAP_ANONYMOUS, u64::MAX)?,
        sharing::SEGMENT => make(kernel::SHMAT, [segment, 0, 0, 0, 0, 0])?,
        sharing::MEMFD => {
            let name = c"rtop-heap".as_ptr() as u64;
            let flags = MFD_CLOEXEC | MFD_ALLOW_SEALING;
            let file = make(kernel::MEMFD_CREATE, [name, flags, 0, 0, 0, 0])?;
            let mapped = offer(file).and_then(|()| map(MAP_SHARED, file));
            // SAFETY: the descriptor is ours.
            let _ = unsafe { kernel::call(kernel::CLOSE, [file, 0, 0, 0, 0, 0]) };
            mapped?
        }
        _ => return Err(kernel::EINVAL),
    };
    set(&switch().shared_size, size);
    set(&switch().shared, start);
    let _ = advise(start, size as usize, MADV_DONTFORK);
    let _ = advise(start, size as usize, MADV_DONTDUMP);

    // SAFETY: it has just been mapped, and only a command unmaps it.
    let control = unsafe { &*(start as *const Control) };
    if way == sharing::ANONYMOUS {
        set(&control.ticket, ticket);
        offer(0)?;
    }
    if get(&control.ticket) == ticket {
        Ok(control)
    } else {
        Err(kernel::EINVAL)
    }
}

/// Fails with `ETIMEDOUT` if a hook still uses the memory.
fn unmap_shared() -> Result<(), u64> {
    let start = get(&switch().shared);
    if start == 0 {
        return Ok(());
    }

    // A hook counts itself before it looks at the switch, so any that we miss here stays out.
    switch().is_on.store(0, SeqCst);
    let is_unused = || {
        let mut slots = sampling::slots().iter();
        slots.all(|slot| slot.users.load(SeqCst) == 0)
    };
    if !kernel::wait(DRAIN_MS, is_unused) {
        return Err(kernel::ETIMEDOUT);
    }

    set(&switch().shared, 0);
    let size = get(&switch().shared_size);
    // SAFETY: the mapping is ours, and no hook uses it.
    unsafe { kernel::call(kernel::MUNMAP, [start, size, 0, 0, 0, 0]) }.map(drop)
}

fn advise(start: u64, size: usize, advice: u64) -> Result<u64, u64> {
    // SAFETY: the memory is ours, and the advice concerns only forks and core dumps.
    unsafe { kernel::call(kernel::MADVISE, [start, size as u64, advice, 0, 0, 0]) }
}

fn remove(drains: bool) -> Result<(), u64> {
    // The rtop that sends this command has stopped listening. So if one listens, it is another that
    // has installed the hooks since, and they must stay.
    if Shared::enter().is_some() {
        return Ok(());
    }

    if drains {
        drain_quarantine();
    }
    let unmapped = unmap_shared();
    patch::remove().and(unmapped)
}

/// The thread was taken from its work at a moment at which `errno` may matter.
fn drain_quarantine() {
    type Locate = extern "C" fn() -> *mut i32;

    let locate = get(&table().errno_location);
    if let Some(shared) = Shared::of_command(STRAYS_END).filter(|_| locate != 0) {
        // SAFETY: rtop has put the address of `__errno_location` there.
        unsafe {
            let errno = core::mem::transmute::<u64, Locate>(locate)();
            let before = errno.read();
            quarantine::drain_by_command(&shared);
            errno.write(before);
        }
    }
}

/// Exit handlers run in reverse order, so ours, which is the first of the process, runs last.
fn register_exit_handler() {
    type Register = extern "C" fn(extern "C" fn(), u64, u64) -> i32;
    // SAFETY: rtop has put the address of `__cxa_atexit` there.
    unsafe { core::mem::transmute::<u64, Register>(get(&table().cxa_atexit))(at_exit, 0, 0) };
}

/// Holds the exiting process until rtop lets go, so that rtop can scan it for leaks. Like a hook,
/// it makes no system call, since it runs under whatever seccomp filter the program has by then.
extern "C" fn at_exit() {
    let mut is_alive = ring::report(event::EXITING, 0, 0, 0);
    while is_alive && let Some(shared) = Shared::enter() {
        let heartbeat = &shared.control().heartbeat.0;
        let beat = get(heartbeat);
        is_alive = shared.spin_until(EXIT_PATIENCE, || get(heartbeat) != beat);
    }
}
