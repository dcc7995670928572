//! Who wakes whom, from the kernel's `sched_waking` tracepoint. It takes root.
//!
//! A timer or a packet wakes its thread from whatever runs at that moment, so every CPU is watched,
//! and a filter picks the threads that are woken. Each record costs the waker a little. So where they
//! come fast, they are taken only in windows, whose times do not depend on which thread sleeps.

use super::access::map_ring;
use super::record::{Change, Context, Record};
use super::rings::is_online;
use crate::model::{Nanos, SECOND};
use crate::sys::perf::bindings::{self as perf, perf_event_attr};
use crate::sys::perf::{Fields, PerfEvent, Ring, Scope};
use crate::sys::{self, Tid};
use std::ffi::CString;
use std::io;
use std::ops::RangeInclusive;

const TRACEPOINT: &str = "sched/sched_waking";
/// How many wake-ups are recorded in a second, and how many may be saved up.
const RECORDS_PER_SECOND: u64 = 8000;
const BURST: i64 = 1000;
/// It has room for 2,000 records.
const RING_BYTES: usize = 128 << 10;

/// The filter tests an id against at most so many ranges.
const MAX_RANGES: usize = 8;

/// Every tracepoint has a byte of flags at this offset, and these are two of them.
const FLAGS_OFFSET: usize = 2;
const IN_HARD_INTERRUPT: u8 = 0x08;
const IN_SOFT_INTERRUPT: u8 = 0x10;
const MAX_FIELD_BYTES: usize = 128;

pub struct Wakings {
    rings: Vec<Ring>,
    /// The ids of the threads whose wake-ups pass the filter.
    admitted: Vec<RangeInclusive<Tid>>,
    /// Where the tracepoint has the id of the thread that is woken.
    woken_offset: usize,
    /// When the present window began. `None` between two.
    since: Option<Nanos>,
    /// How many more may be recorded. It is negative after an overrun.
    credit: i64,
    paced_at: Nanos,
    has_overflowed: bool,
}

impl Wakings {
    /// Fails if the kernel has no such tracepoint, or does not let us see it.
    pub fn check() -> io::Result<()> {
        sys::tracefs::tracepoint_id(TRACEPOINT).map(drop)
    }

    /// For these threads, and those that are born from now on until the ids wrap around. `None`
    /// stands for all threads. The first window begins with [`Wakings::pace`].
    pub fn open(tids: Option<Vec<Tid>>) -> io::Result<Wakings> {
        let mut attributes = perf_event_attr {
            type_: perf::PERF_TYPE_TRACEPOINT,
            config: sys::tracefs::tracepoint_id(TRACEPOINT)?,
            sample_type: (perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_RAW)
                .into(),
            clockid: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        attributes.sample_period = 1;
        attributes.set_use_clockid(1);
        attributes.set_disabled(1);

        let admitted = tids.map_or(vec![0..=Tid::MAX], |tids| {
            ranges_around(tids, sys::own::tid())
        });
        let test =
            |ids: &RangeInclusive<Tid>| format!("(pid >= {} && pid <= {})", ids.start(), ids.end());
        let filter = CString::new(Vec::from_iter(admitted.iter().map(test)).join(" || "))?;

        let cpus = (0..sys::own::configured_cpus() as u32).filter(|&cpu| is_online(cpu));
        let open = |cpu| {
            let event = PerfEvent::open(attributes, Scope::Cpu(cpu))?;
            event.set_filter(&filter)?;
            map_ring(event, RING_BYTES)
        };
        Ok(Wakings {
            rings: cpus.map(open).collect::<io::Result<_>>()?,
            woken_offset: sys::tracefs::field_offset(TRACEPOINT, "pid")?,
            admitted,
            since: None,
            credit: BURST,
            paced_at: sys::clock::now(),
            has_overflowed: false,
        })
    }

    pub fn admits(&self, tid: Tid) -> bool {
        self.admitted.iter().any(|ids| ids.contains(&tid))
    }

    /// Since when every wake-up has been recorded. `None` between two windows.
    pub fn known_since(&self) -> Option<Nanos> {
        self.since
    }

    /// Ends a window that has used up its credit, or begins one when that is full again.
    pub fn pace(&mut self) {
        let now = sys::clock::now();
        let earned = (now - self.paced_at).min(SECOND) * RECORDS_PER_SECOND / SECOND;
        self.credit = BURST.min(self.credit + earned as i64);
        self.paced_at = now;

        let was_on = self.since.is_some();
        let is_on = if was_on {
            self.credit > 0
        } else {
            self.credit == BURST
        };
        if is_on != was_on {
            for ring in &self.rings {
                if let Err(error) = ring.event().set_enabled(is_on) {
                    log::debug!("cannot pause or resume the recording of wake-ups: {error}");
                }
            }
        }
        if is_on != was_on || std::mem::take(&mut self.has_overflowed) {
            self.since = is_on.then(sys::clock::now);
        }
    }

    /// Moves the wake-ups, of which some may be of other threads, into `records`.
    pub fn pull(&mut self, records: &mut Vec<Record>) {
        for ring in &mut self.rings {
            // The kernel tells of a loss only with the next record that it has room for.
            self.has_overflowed |= ring.waiting() + MAX_FIELD_BYTES >= RING_BYTES;
            ring.drain(|fields| {
                self.credit -= 1;
                records.extend(parse(fields, self.woken_offset));
            });
        }
    }
}

/// A few ranges that have all these ids and all above `newest`. They leave out the widest gaps.
fn ranges_around(mut tids: Vec<Tid>, newest: Tid) -> Vec<RangeInclusive<Tid>> {
    tids.push(newest);
    tids.sort_unstable();

    let mut gaps: Vec<[Tid; 2]> = tids.array_windows().copied().collect();
    gaps.retain(|&[_, above]| above <= newest);
    gaps.sort_by_key(|[below, above]| below - above);
    gaps.truncate(MAX_RANGES - 1);
    gaps.sort_unstable();

    let starts = std::iter::once(tids[0]).chain(gaps.iter().map(|&[_, above]| above));
    let ends = gaps.iter().map(|&[below, _]| below).chain([Tid::MAX]);
    starts.zip(ends).map(|(start, end)| start..=end).collect()
}

fn parse(mut fields: Fields, woken_offset: usize) -> Option<Record> {
    if fields.word()? as u32 != perf::PERF_RECORD_SAMPLE {
        return None;
    }
    let ids = fields.word()?;
    let at = fields.word()?;

    let mut bytes = [0; MAX_FIELD_BYTES];
    fields.skip(size_of::<u32>())?;
    fields.read(bytes.get_mut(..woken_offset + size_of::<Tid>())?)?;

    let context = match bytes[FLAGS_OFFSET] {
        flags if flags & IN_HARD_INTERRUPT != 0 => Context::HardInterrupt,
        flags if flags & IN_SOFT_INTERRUPT != 0 => Context::SoftInterrupt,
        _ => Context::Thread,
    };
    let woken = Tid::from_ne_bytes(*bytes[woken_offset..].first_chunk()?);
    Some(Record {
        at,
        pid: ids as Tid,
        tid: (ids >> u32::BITS) as Tid,
        change: Change::Woke { woken, context },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_ranges_have_every_id_and_leave_out_the_widest_gaps() {
        let tids: Vec<Tid> = (100..200).step_by(2).chain([5000, 9500]).collect();
        let ranges = ranges_around(tids.clone(), 9000);
        let admits = |tid: Tid| ranges.iter().any(|ids| ids.contains(&tid));

        assert_eq!(ranges.len(), MAX_RANGES);
        assert!(tids.into_iter().chain([9001, 20_000]).all(admits));
        assert!(![99, 200, 4999, 5001, 8999].into_iter().any(admits));
    }
}
