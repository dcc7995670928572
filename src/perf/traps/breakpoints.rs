//! Traps in the processor's debug registers, which any user may set. They change no memory, and each
//! thread has four.
//!
//! There is an event for each trap, thread and CPU, since only such events can share a ring with those
//! that new threads inherit.

use super::rings::{Batch, Rings, Room};
use super::{Trap, TrapKind, Traps};
use crate::perf::record::{self, Callchain, Format};
use crate::sys::perf::bindings::{self as perf, perf_event_attr};
use crate::sys::perf::{PerfEvent, Scope};
use crate::sys::{self, Tid};
use crate::target::Process;
use rustc_hash::FxHashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

const FORMAT: Format = Format {
    stack_bytes: 16 << 10,
    with_address: true,
    callchain: Callchain::None,
    ..Format::STACKS
};
/// A ring should hold so many records, for which stacks are cut down to the least size here.
const RECORDS_IN_RING: usize = 256;
const LEAST_STACK_BYTES: u32 = 4 << 10;
const MAX_EVENTS: usize = 1 << 14;
/// A thread that is born while traps are set may or may not inherit them. If it is still there after
/// this time, they are set anew.
const BRIEF_LIFE: Duration = Duration::from_millis(20);
const ATTEMPTS: usize = 5;

pub struct Breakpoints {
    process: Arc<Process>,
    rings: Rings,
    stack_bytes: u32,
    events: Vec<PerfEvent>,
    /// How many hits the batches have had or have counted as lost.
    told: u64,
    /// Threads were born at each attempt to set the traps, and may lack them.
    pub may_miss_threads: bool,
}

impl Breakpoints {
    pub fn open(process: &Arc<Process>, room: Room) -> io::Result<Breakpoints> {
        if let Some(why) = crate::arch::WHY_NO_HARDWARE_TRAPS {
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        }

        let mut owner = record::dummy();
        owner.set_disabled(1);
        let on_main_thread = |cpu| Scope::ThreadOnCpu(std::process::id() as Tid, cpu);

        let mut rings = Rings::new(FORMAT);
        let size = rings.add_set(owner, on_main_thread, room, Some(FORMAT.stack_bytes))?;
        let affordable = match room {
            Room::Few => FORMAT.stack_bytes,
            _ => (size / RECORDS_IN_RING) as u32,
        };
        Ok(Breakpoints {
            process: Arc::clone(process),
            rings,
            stack_bytes: affordable.clamp(LEAST_STACK_BYTES, FORMAT.stack_bytes),
            events: Vec::new(),
            told: 0,
            may_miss_threads: false,
        })
    }

    fn attributes(&self, trap: Trap) -> perf_event_attr {
        let (access, length, stack_bytes) = match trap.kind {
            TrapKind::Entry => (perf::HW_BREAKPOINT_X, 8, self.stack_bytes),
            TrapKind::Exit => (perf::HW_BREAKPOINT_X, 8, 8),
            TrapKind::Write(length) => (perf::HW_BREAKPOINT_W, length, self.stack_bytes),
        };

        let mut attributes = perf_event_attr {
            type_: perf::PERF_TYPE_BREAKPOINT,
            bp_type: access,
            ..Default::default()
        };
        attributes.bp_addr = trap.address;
        attributes.bp_len = length.into();
        attributes.sample_period = 1;
        FORMAT.apply(&mut attributes);
        attributes.sample_stack_user = stack_bytes;

        attributes.set_disabled(1);
        attributes.set_exclude_kernel(1);
        attributes.set_exclude_hv(1);
        attributes.set_inherit(1);
        if sys::kernel::version() >= Some((5, 13)) {
            attributes.set_inherit_thread(1);
            attributes.set_remove_on_exec(1);
        }
        attributes
    }

    fn open_events(&self, traps: &[Trap], threads: &[Tid]) -> io::Result<Vec<PerfEvent>> {
        if self.events.len() + traps.len() * threads.len() * self.rings.by_cpu().len() > MAX_EVENTS
        {
            return Err(io::Error::other(format!(
                "it would take more than {MAX_EVENTS} descriptors, one for each thread and CPU"
            )));
        }

        let mut events = Vec::new();
        for (&tid, &trap) in threads
            .iter()
            .flat_map(|tid| traps.iter().map(move |it| (tid, it)))
        {
            for (cpu, ring) in self.rings.by_cpu() {
                match PerfEvent::open(self.attributes(trap), Scope::ThreadOnCpu(tid, cpu)) {
                    Ok(event) => {
                        event.write_to(ring)?;
                        events.push(event);
                    }
                    Err(error) if sys::is_gone(&error) => break,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(events)
    }

    /// Sets a trap at once, in as many of these threads as `max_events` descriptors allow.
    pub fn add_to_some(
        &mut self,
        trap: Trap,
        threads: &[Tid],
        max_events: usize,
    ) -> io::Result<()> {
        let count = (max_events / self.rings.by_cpu().len().max(1)).max(1);
        let events = self.open_events(&[trap], &threads[..count.min(threads.len())])?;
        events.iter().try_for_each(|it| it.set_enabled(true))?;
        self.events.extend(events);
        Ok(())
    }

    /// Takes all traps out for good. Their records stay in the rings.
    pub fn clear(&mut self) {
        self.events.clear();
    }

    /// Whether a thread that is not among these is there now, and stays for a while.
    fn has_lasting_newcomer(&self, known: &[Tid]) -> bool {
        let mut newcomers = FxHashSet::from_iter(self.process.live_threads());
        known.iter().for_each(|tid| _ = newcomers.remove(tid));
        if newcomers.is_empty() {
            return false;
        }

        std::thread::sleep(BRIEF_LIFE);
        let threads = self.process.live_threads();
        threads.iter().any(|tid| newcomers.contains(tid))
    }
}

impl Traps for Breakpoints {
    fn add(&mut self, traps: &[Trap]) -> io::Result<()> {
        for attempt in 1..=ATTEMPTS {
            let threads = self.process.live_threads();
            let events = self.open_events(traps, &threads)?;
            let may_miss_threads = self.has_lasting_newcomer(&threads);
            if may_miss_threads && attempt < ATTEMPTS {
                continue;
            }

            events.iter().try_for_each(|it| it.set_enabled(true))?;
            self.events.extend(events);
            self.may_miss_threads |= may_miss_threads;
            break;
        }
        Ok(())
    }

    fn set_armed(&mut self, is_armed: bool) -> io::Result<()> {
        let mut events = self.events.iter();
        events.try_for_each(|event| event.set_enabled(is_armed))
    }

    fn take(&mut self, timeout: Duration) -> Batch {
        let batch = self.rings.take(timeout);
        self.told += batch.hits.len() as u64 + batch.lost;
        batch
    }

    /// The kernel tells of a loss only with the next record, but each event counts all its hits.
    fn lost_at_end(&self) -> u64 {
        let counts = self.events.iter().filter_map(|it| Some(it.read()?.value));
        counts.sum::<u64>().saturating_sub(self.told)
    }
}
