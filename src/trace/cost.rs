//! What one hit costs a thread on this machine. We measure that on ourselves, once for each kind.

use crate::arch::exits;
use crate::model::{MICROSECOND, Nanos};
use crate::perf::Hit;
use crate::perf::traps::{Breakpoints, Room, SystemCalls, Trap, TrapKind, Traps, Uprobes};
use crate::sys::{Tid, clock};
use crate::target::Process;
use std::hint::black_box;
use std::io;
use std::sync::{Arc, OnceLock};

const ROUNDS: usize = 25;
const HITS_IN_ROUND: Nanos = 4;
const LEAST: Nanos = 100;
/// Copying so many bytes of a stack adds a nanosecond to a hit.
const BYTES_PER_NANOSECOND: Nanos = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum HitKind {
    SystemCall,
    Breakpoint,
    Uprobe,
    /// A uprobe on an instruction that the kernel [emulates](exits::is_emulated).
    LightUprobe,
}

/// The costs of one probe's hits.
pub struct Costs {
    pub usual: Nanos,
    /// The entries of a function, with what each of them costs.
    pub entries: (Vec<u64>, Nanos),
}

impl Costs {
    pub fn of_kind(kind: HitKind) -> Costs {
        let usual = kind.cost();
        let entries = (Vec::new(), usual);
        Costs { usual, entries }
    }

    pub fn of(&self, hit: &Hit) -> Nanos {
        let (entries, at_entry) = &self.entries;
        let is_entry = hit
            .sample
            .registers
            .is_some_and(|it| entries.contains(&it.pc()));
        let copying = hit.sample.stack.len() as Nanos / BYTES_PER_NANOSECOND;
        copying + if is_entry { *at_entry } else { self.usual }
    }
}

impl HitKind {
    pub fn cost(self) -> Nanos {
        static COSTS: [OnceLock<Nanos>; 4] = [const { OnceLock::new() }; 4];
        *COSTS[self as usize].get_or_init(|| {
            measure(self).unwrap_or_else(|error| {
                log::debug!("a hit is taken to cost what it does in a virtual machine: {error}");
                match self {
                    HitKind::SystemCall => MICROSECOND,
                    HitKind::LightUprobe => 5 * MICROSECOND,
                    HitKind::Uprobe | HitKind::Breakpoint => 10 * MICROSECOND,
                }
            })
        })
    }
}

/// It has no branch, and both kinds of instruction, since it has to keep its stack aligned for a call.
#[inline(never)]
fn trial_function() {
    black_box(nothing as fn())();
    black_box("rtop's trial of a trap");
}

fn nothing() {}

fn trial_call() {
    black_box(std::os::unix::process::parent_id());
}

fn measure(kind: HitKind) -> io::Result<Nanos> {
    let own = Arc::new(Process::open(std::process::id() as Tid).map_err(io::Error::other)?);
    let work: fn() = match kind {
        HitKind::SystemCall => trial_call,
        _ => trial_function,
    };
    let without = usual_time(work);

    let mut traps: Box<dyn Traps + Send> = match kind {
        HitKind::SystemCall => Box::new(SystemCalls::open(&own, Room::Least)?),
        HitKind::Breakpoint => Box::new(Breakpoints::open(&own, Room::Least)?),
        _ => Box::new(Uprobes::open(&own, Room::Least)?),
    };
    if kind != HitKind::SystemCall {
        let start = work as usize as u64;
        let code = own.read_array::<32>(start).ok_or(io::ErrorKind::NotFound)?;
        let address = exits::trial_point(&code, start, kind == HitKind::LightUprobe);
        traps.add(&[Trap {
            address: address.ok_or(io::ErrorKind::NotFound)?,
            kind: TrapKind::Exit,
        }])?;
    }
    let with = usual_time(work);

    // The next trial must not meet this trap, and need not wait until it is closed.
    let closer = std::thread::Builder::new().name("closer".into());
    let closer = closer.spawn(move || drop(traps))?;
    while kind != HitKind::SystemCall
        && !closer.is_finished()
        && usual_time(work) > without.midpoint(with)
    {
        std::thread::yield_now();
    }
    Ok(with.saturating_sub(without).max(LEAST))
}

/// Whatever disturbs a round makes it longer, so this is the lower quartile.
fn usual_time(work: fn()) -> Nanos {
    let mut times = [0; ROUNDS].map(|_| {
        let start = clock::now();
        (0..HITS_IN_ROUND).for_each(|_| black_box(work)());
        (clock::now() - start) / HITS_IN_ROUND
    });
    times.sort_unstable();
    times[ROUNDS / 4]
}
