//! Events by perf's names, and whether this machine lets us have them.

use crate::perf::record::{Callchain, Format};
use crate::sys::Tid;
use crate::sys::perf::bindings::{self as perf, perf_event_attr};
use crate::sys::perf::{PerfEvent, Scope};
use std::io;
use std::sync::LazyLock;

/// In the order of the kernel's numbers for them. A second name follows a space.
const HARDWARE: [&str; 10] = [
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];
const SOFTWARE: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];
const CACHE_OPERATIONS: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];

/// Clocks and hardware events are sampled about this often in a second of CPU time, unless given a
/// period.
const FREQUENCY: u64 = 999;
/// How much of the stack the kernel copies. A deeper stack is cut.
const STACK_BYTES: u32 = 32 << 10;
/// Minor faults come by the hundred thousand in a second. Other software events are sampled every
/// time.
const FAULT_PERIOD: u64 = 64;
/// The kernel's shortest period for a clock, in nanoseconds.
const MIN_CLOCK_PERIOD: u64 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub name: String,
    kind: u32,
    config: u64,
    /// For a clock, in nanoseconds.
    pub period: Option<u64>,
}

/// Every event that has a name, with its other names.
fn named() -> impl Iterator<Item = (String, u32, u64)> {
    let numbered = |names: &'static [&str], kind| {
        (0..)
            .zip(names)
            .map(move |(config, &names)| (names.to_owned(), kind, config))
    };
    let caches = (0..).zip(CACHES).flat_map(|(cache, name)| {
        let results = (0..)
            .zip(CACHE_OPERATIONS)
            .flat_map(|(operation, results)| {
                (0..)
                    .zip(results)
                    .map(move |(result, word)| (operation << 8 | result << 16, word))
            });
        results.map(move |(config, word): (u64, _)| {
            (
                format!("{name}-{word}"),
                perf::PERF_TYPE_HW_CACHE,
                config | cache,
            )
        })
    });
    numbered(&SOFTWARE, perf::PERF_TYPE_SOFTWARE)
        .chain(numbered(&HARDWARE, perf::PERF_TYPE_HARDWARE))
        .chain(caches)
}

/// A hybrid CPU has a unit for each kind of core, and a hardware event counts on one only.
static UNITS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let kind_of = |unit| {
        std::fs::read_to_string(format!("/sys/bus/event_source/devices/{unit}/type"))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    ["cpu_core", "cpu_atom", "cpu_lowpower"]
        .into_iter()
        .filter_map(kind_of)
        .collect()
});

/// An event that this machine has given us, and so is likely to give us again.
#[derive(Clone, Debug)]
pub struct Granted {
    pub event: Event,
    pub with_kernel: bool,
}

impl Event {
    /// `NAME[:PERIOD]`, where a name may be a raw code such as `r01c2`.
    pub fn parse(text: &str) -> Result<Event, String> {
        let (name, period) = text
            .split_once(':')
            .map_or((text, None), |(name, period)| (name, Some(period)));
        let period = period.map(|period| {
            period
                .parse()
                .ok()
                .filter(|period| (1..1 << 62).contains(period))
                .ok_or("the period after : must be a whole number above 0")
        });
        let (wanted, period) = (name.replace('_', "-"), period.transpose()?);
        let known = named().find(|(names, ..)| {
            names
                .split(' ')
                .any(|name| name.eq_ignore_ascii_case(&wanted))
        });
        let raw = || {
            Some((
                name.to_owned(),
                perf::PERF_TYPE_RAW,
                u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?,
            ))
        };
        let (names, kind, config) = known
            .or_else(raw)
            .ok_or("there is no such event; rtop --list-events names them")?;
        let event = Event {
            name: names.split(' ').next().unwrap_or(name).to_owned(),
            kind,
            config,
            period,
        };
        match period {
            Some(..MIN_CLOCK_PERIOD) if event.is_clock() => Err(format!(
                "a clock's period is in nanoseconds, and at least {MIN_CLOCK_PERIOD}"
            )),
            _ => Ok(event),
        }
    }

    pub fn all() -> impl Iterator<Item = Event> {
        named().filter_map(|(names, ..)| Event::parse(names.split(' ').next()?).ok())
    }

    pub fn is_hardware(&self) -> bool {
        self.kind != perf::PERF_TYPE_SOFTWARE
    }

    pub fn is_clock(&self) -> bool {
        self.name.ends_with("-clock")
    }

    /// Whether it happens in the kernel only, and so reads 0 where the kernel is left out.
    pub fn needs_kernel(&self) -> bool {
        self.name == "context-switches" || self.name == "cpu-migrations"
    }

    /// One set of attributes for each unit that counts it.
    fn attributes(&self, with_kernel: bool, units: &[u32]) -> Vec<perf_event_attr> {
        let on_unit = |unit: Option<u32>| {
            let (type_, config) = match unit {
                Some(unit) if self.kind == perf::PERF_TYPE_RAW => (unit, self.config),
                unit => (self.kind, self.config | u64::from(unit.unwrap_or(0)) << 32),
            };
            let mut attributes = perf_event_attr {
                type_,
                config,
                ..Default::default()
            };
            attributes.set_exclude_kernel((!with_kernel).into());
            attributes.set_exclude_hv(1);
            attributes
        };
        if self.is_hardware() && !units.is_empty() {
            units.iter().map(|&unit| on_unit(Some(unit))).collect()
        } else {
            vec![on_unit(None)]
        }
    }

    /// Tries it on a thread, with the kernel's share if that is allowed. `Err` says why it cannot
    /// be had.
    pub fn probe(&self, tid: Tid, sampled: bool) -> Result<Granted, String> {
        let attempt = |with_kernel| {
            let granted = Granted {
                event: self.clone(),
                with_kernel,
            };
            let adjust = |attributes: &mut perf_event_attr| {
                if sampled {
                    granted.configure_sampling(attributes)
                }
            };
            granted.open(tid, adjust).map(|_| granted.clone())
        };
        let is_denied = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        let granted = attempt(true).or_else(|error| {
            if is_denied(&error) && !self.needs_kernel() {
                attempt(false)
            } else {
                Err(error)
            }
        });
        granted.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV | libc::EINVAL)
                if self.is_hardware() =>
            {
                "this machine has no such hardware counter, as is usual in a VM".into()
            }
            _ => crate::perf::why_refused(&error, self.needs_kernel()),
        })
    }
}

impl Granted {
    /// Asking a software event for its period would sample each occurrence, so only a frequency's
    /// samples say theirs.
    pub fn sample_format(&self) -> Format {
        Format {
            stack_bytes: STACK_BYTES,
            with_period: self.period().is_none(),
            callchain: if self.with_kernel {
                Callchain::Kernel
            } else {
                Callchain::None
            },
        }
    }

    /// Makes the event one that takes samples.
    pub fn configure_sampling(&self, attributes: &mut perf_event_attr) {
        self.sample_format().apply(attributes);
        // The frequency shares the period's field.
        attributes.sample_period = self.period().unwrap_or(FREQUENCY);
        attributes.set_freq(self.period().is_none().into());
    }

    /// Succeeds if any of the units that count it does.
    pub fn open(
        &self,
        tid: Tid,
        adjust: impl Fn(&mut perf_event_attr),
    ) -> io::Result<Vec<PerfEvent>> {
        let open = |mut attributes| {
            adjust(&mut attributes);
            PerfEvent::open(attributes, Scope::Thread(tid))
        };
        let (opened, mut failed): (Vec<_>, Vec<_>) = self
            .event
            .attributes(self.with_kernel, &UNITS)
            .into_iter()
            .map(open)
            .partition(Result::is_ok);
        if opened.is_empty() {
            failed.drain(..).collect()
        } else {
            opened.into_iter().collect()
        }
    }

    /// How many events a sample stands for. `None` if the kernel adapts that to a frequency.
    pub fn period(&self) -> Option<u64> {
        self.event.period.or(match self.event.name.as_str() {
            _ if self.event.is_clock() => Some(1_000_000_000 / FREQUENCY),
            _ if self.event.is_hardware() => None,
            "page-faults" | "minor-faults" => Some(FAULT_PERIOD),
            _ => Some(1),
        })
    }
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Preset {
    Cpu,
    Cache,
    Branch,
    Memory,
}

impl Preset {
    /// The events to sample, each with what may stand in for it after a space, and how to read the
    /// result.
    pub fn contents(self) -> (&'static [&'static str], &'static str) {
        match self {
            Preset::Cpu => (
                &["cycles cpu-clock"],
                "the functions with the most self are where the CPU goes; under 1 instruction a cycle, it waits for memory",
            ),
            Preset::Cache => (
                &["cache-misses", "L1-dcache-load-misses"],
                "a function with a larger share of the misses than of cpu has data that is scattered or shared",
            ),
            Preset::Branch => (
                &["branch-misses"],
                "a function with a larger share of the misses than of cpu branches on data that cannot be predicted",
            ),
            Preset::Memory => (
                &["page-faults", "major-faults", "dTLB-load-misses"],
                "page faults show where fresh memory is first touched, and major ones where it is read from disk",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn codes(text: &str, units: &[u32]) -> Vec<(u32, u64)> {
        Event::parse(text)
            .unwrap()
            .attributes(true, units)
            .iter()
            .map(|attributes| (attributes.type_, attributes.config))
            .collect()
    }

    #[test]
    fn names_have_the_kernels_codes() {
        assert_eq!(
            codes("branch_misses:1000", &[]),
            [(
                perf::PERF_TYPE_HARDWARE,
                perf::PERF_COUNT_HW_BRANCH_MISSES.into()
            )]
        );
        assert_eq!(
            codes("major-faults", &[]),
            [(
                perf::PERF_TYPE_SOFTWARE,
                perf::PERF_COUNT_SW_PAGE_FAULTS_MAJ.into()
            )]
        );
        assert_eq!(
            codes("dtlb-store-misses", &[]),
            [(perf::PERF_TYPE_HW_CACHE, 0x1_01_03)]
        );
        assert!(
            ["", "r", "rxyz", "cycles:0", "cycles:", "cpu-clock:5"]
                .iter()
                .all(|text| Event::parse(text).is_err())
        );
    }

    #[test]
    fn a_hybrid_cpu_counts_on_each_of_its_units() {
        assert_eq!(
            codes("instructions", &[4, 10]),
            [
                (perf::PERF_TYPE_HARDWARE, 4 << 32 | 1),
                (perf::PERF_TYPE_HARDWARE, 10 << 32 | 1)
            ]
        );
        assert_eq!(codes("r1c2", &[4, 10]), [(4, 0x1c2), (10, 0x1c2)]);
        assert_eq!(codes("faults", &[4, 10]).len(), 1);
    }
}
