//! The rings of a feed: how large they are, and mapping them.
//!
//! Each CPU has two rings, so that large samples cannot crowd out the switches.

use super::access::map_ring;
use super::record::{self, MAX_STACK_BYTES};
use crate::sys;
use crate::sys::perf::{OWN_THREAD, PerfEvent, Ring, Scope};
use std::io;

/// One CPU takes at most `MAX_RATE_HZ` samples in a second. All CPUs together take at most
/// `MAX_TOTAL_RATE_HZ`, unless that would leave each fewer than `DEFAULT_RATE_HZ`.
const MAX_RATE_HZ: f64 = 2000.0;
const MAX_TOTAL_RATE_HZ: f64 = 10_000.0;
const DEFAULT_RATE_HZ: f64 = 99.0;
/// A ring of samples should hold those of this long, within the bounds that follow.
const RING_SECONDS: f64 = 0.3;
pub const SMALLEST_RING: usize = 64 << 10;
const LARGEST_RING: usize = 16 << 20;
const LARGEST_SWITCH_RING: usize = 512 << 10;
/// The most memory for the rings of all CPUs together.
const BUDGET: usize = 256 << 20;

/// The rings of all CPUs that are online.
pub struct Rings {
    pub by_cpu: Vec<CpuRings>,
    /// The size of each ring of samples.
    pub size: usize,
}

pub struct CpuRings {
    pub cpu: u32,
    pub samples: Ring,
    pub switches: Ring,
}

impl Rings {
    /// Maps rings for this many samples a second on each CPU, or smaller ones if there is too
    /// little locked memory.
    pub fn map(rate_hz: f64) -> io::Result<Rings> {
        let mut size = wanted_size(rate_hz.max(DEFAULT_RATE_HZ), sys::own::online_cpus());
        loop {
            match map_all(size) {
                Ok(by_cpu) => return Ok(Rings { by_cpu, size }),
                Err(error)
                    if error.kind() == io::ErrorKind::OutOfMemory && size > SMALLEST_RING =>
                {
                    log::debug!("cannot map rings of {size} bytes, and trying half: {error}");
                    size /= 2;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// How much of a stack a sample may have. Even a small ring then has room for about eight.
    pub fn stack_bytes(&self) -> u32 {
        MAX_STACK_BYTES.min(self.size as u32 / 8)
    }
}

/// The rate at which each CPU is sampled, if this one is asked for.
pub fn limit_rate(rate_hz: f64) -> f64 {
    let cpus = sys::own::online_cpus() as f64;
    rate_hz.min((MAX_TOTAL_RATE_HZ / cpus).clamp(DEFAULT_RATE_HZ, MAX_RATE_HZ))
}

/// The size for a ring of samples, which is a power of two.
fn wanted_size(rate_hz: f64, online_cpus: usize) -> usize {
    // Probes and sampled events need locked memory too. Of each CPU's share, a fifth is for its
    // ring of switches.
    let total = BUDGET.min(sys::own::lockable_memory() / 2);
    let affordable = total / online_cpus * 4 / 5;

    let samples = (rate_hz * RING_SECONDS) as usize;
    let needed = (samples * MAX_STACK_BYTES as usize).next_power_of_two();

    let size = needed.min(affordable).clamp(SMALLEST_RING, LARGEST_RING);
    1 << size.ilog2()
}

fn map_all(size: usize) -> io::Result<Vec<CpuRings>> {
    let mut rings = Vec::new();
    for cpu in 0..sys::own::configured_cpus() as u32 {
        if !is_online(cpu) {
            continue;
        }

        let switches = map_one(cpu, (size / 4).min(LARGEST_SWITCH_RING))?;
        let samples = map_one(cpu, size)?;
        rings.push(CpuRings {
            cpu,
            samples,
            switches,
        });
    }
    Ok(rings)
}

/// The ring belongs to an event on our own thread, which records nothing itself and lasts as long
/// as we do. Other events are made to write to it.
fn map_one(cpu: u32, size: usize) -> io::Result<Ring> {
    let mut attributes = record::dummy();
    attributes.set_disabled(1);

    let event = PerfEvent::open(attributes, Scope::ThreadOnCpu(OWN_THREAD, cpu))?;
    map_ring(event, size)
}

pub(super) fn is_online(cpu: u32) -> bool {
    // A CPU that cannot be turned off has no such file.
    std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/online"))
        .map_or(true, |state| state.starts_with(b"1"))
}
