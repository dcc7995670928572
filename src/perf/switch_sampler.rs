//! Samples of threads as they leave a CPU: one for every so many context switches of each CPU.
//!
//! Which switch is sampled depends on nothing but the count. A look or a probe comes when we get a
//! CPU ourselves, which on a busy machine is no random moment for the target, and it is too slow
//! for a wait of less than a millisecond.

use super::access::map_ring;
use super::record::{Change, Format, Record};
use crate::sys::Tid;
use crate::sys::perf::{PerfEvent, Ring, Scope};
use std::io;

/// A period is replaced after this many samples, even if the rate of switches has stayed the same.
const SAMPLES_FOR_A_PERIOD: u32 = 32;

/// The sampler of one CPU. It has a ring of its own, so that a burst of switches cannot crowd out
/// the clock's samples.
pub(super) struct SwitchSampler {
    ring: Ring,
    format: Format,
    period: u64,
    /// How many samples it has taken with the present period.
    samples: u32,
}

impl SwitchSampler {
    /// It samples about one switch in `wanted_period`.
    pub fn open(
        format: Format,
        scope: Scope,
        ring_bytes: usize,
        wanted_period: f64,
    ) -> io::Result<SwitchSampler> {
        let period = period_near(wanted_period);
        let event = PerfEvent::open(format.switches(period), scope)?;
        let ring = map_ring(event, ring_bytes)?;

        Ok(SwitchSampler {
            ring,
            format,
            period,
            samples: 0,
        })
    }

    /// Follows a change in the rate of switches.
    pub fn adjust(&mut self, wanted_period: f64) {
        let ratio = wanted_period.max(1.0) / self.period as f64;
        if (0.5..2.0).contains(&ratio) && self.samples < SAMPLES_FOR_A_PERIOD {
            return;
        }

        let period = period_near(wanted_period);
        if period == self.period {
            return;
        }
        if let Err(error) = self.ring.event().set_period(period) {
            log::trace!("a sampler of switches keeps its old period: {error}");
            return;
        }

        self.period = period;
        self.samples = 0;
    }

    /// Moves the samples of the `wanted` processes into `records`.
    pub fn pull(&mut self, wanted: impl Fn(Tid) -> bool, records: &mut Vec<Record>) {
        self.ring.drain(|fields| {
            // A new period makes the kernel sample the very next switch, which is likely to be one
            // that we caused.
            self.samples = self.samples.saturating_add(1);
            if self.samples == 1 && self.period > 1 {
                return;
            }

            if let Some(record) = self.format.parse(fields, &wanted)
                && let Change::Sample(sample) = record.change
            {
                let change = Change::Leaving(sample);
                records.push(Record { change, ..record });
            }
        });
    }
}

/// A program that repeats a few switches would show only some of them to a period that shares a
/// factor with their number. So the period is 1 or a prime, and not always the same one.
fn period_near(wanted: f64) -> u64 {
    const LEAST_PRIME: u64 = 5;

    let jitter = 0.75 + fastrand::f64() / 2.0;
    let least = (wanted * jitter) as u64;
    if least < LEAST_PRIME / 2 {
        return 1;
    }

    let is_prime =
        |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    (least.max(LEAST_PRIME)..).find(is_prime).unwrap_or(least)
}
