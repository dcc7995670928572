//! Events by perf's names, and whether this machine lets us have them.

use super::names::{self, Kind, Named};
use crate::perf::record::{Callchain, Format};
use crate::sys::Tid;
use crate::sys::perf::bindings::perf_event_attr;
use crate::sys::perf::{PerfEvent, Scope};
use crate::target::{Process, smaps};
use std::io;
use std::sync::LazyLock;
use std::time::Duration;

/// Clocks and hardware events are sampled about this often in a second of CPU time, unless given a
/// period.
const FREQUENCY: u64 = 999;
/// How much of the stack the kernel copies. A deeper stack is cut.
const STACK_BYTES: u32 = 32 << 10;
/// One in this many of the frequent faults is sampled. Other software events are sampled every
/// time.
const FAULT_PERIOD: u64 = 64;
/// The kernel's shortest period for a clock, in nanoseconds.
const MIN_CLOCK_PERIOD: u64 = 10_000;
/// The kernel's `PERF_PMU_TYPE_SHIFT`: where the `config` of a hardware event names its PMU.
const PMU_TYPE_SHIFT: u32 = 32;

/// A hybrid CPU has a performance monitoring unit (PMU) for each kind of core, and a hardware event
/// counts on one only. These are their types. Any other CPU has none here.
static HYBRID_PMUS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    ["cpu_core", "cpu_atom", "cpu_lowpower"]
        .into_iter()
        .filter_map(pmu_type)
        .collect()
});

fn pmu_type(name: &str) -> Option<u32> {
    let path = format!("/sys/bus/event_source/devices/{name}/type");
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Something that the kernel can count, and sample on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub name: String,
    kind: Kind,
    config: u64,
    /// The number of events between samples, if the user has given one. For a clock it is in
    /// nanoseconds.
    pub period: Option<u64>,
}

/// An event that this machine has given us, and so is likely to give us again.
#[derive(Clone, Debug)]
pub struct Granted {
    pub event: Event,
    /// What happens in the kernel is counted too.
    pub with_kernel: bool,
}

impl Event {
    fn new(Named { name, kind, config }: Named, period: Option<u64>) -> Event {
        Event {
            name,
            kind,
            config,
            period,
        }
    }

    /// One fault in a huge page stands for hundreds of ordinary ones, so a process that has such pages
    /// can grow fast with hardly any. Unless the user has given a period, this lowers it to suit the rate
    /// at which the process faults now.
    pub fn adapt_to_huge_pages(&mut self, process: &Process) {
        const LOOK: Duration = Duration::from_millis(50);
        const SAMPLES_IN_LOOK: u64 = 50;

        let has_huge_pages =
            || smaps::read(process).is_ok_and(|all| all.iter().any(|(_, it)| it.huge > 0));
        if self.kind != Kind::FrequentFault || self.period.is_some() || !has_huge_pages() {
            return;
        }

        let before = process.faults();
        std::thread::sleep(LOOK);
        let faults = process
            .faults()
            .zip(before)
            .map(|(now, before)| now.saturating_sub(before));
        self.period = faults.map(|it| (it / SAMPLES_IN_LOOK).clamp(1, FAULT_PERIOD));
    }

    /// `NAME[:PERIOD]`, where a name may be a raw code such as `r01c2`, or a tracepoint's.
    pub fn parse(text: &str) -> Result<Event, String> {
        let is_period = |&(name, last): &(&str, &str)| {
            names::find(name).is_some() || last.starts_with(|it: char| it.is_ascii_digit())
        };
        let (name, period) = match text.rsplit_once(':').filter(is_period) {
            Some((name, period)) => (name, Some(parse_period(period)?)),
            None => (text, None),
        };
        let named =
            names::find(name).ok_or("there is no such event; rtop --list-events names them")?;

        let event = Event::new(named, period);
        if event.is_clock() && period.is_some_and(|period| period < MIN_CLOCK_PERIOD) {
            return Err(format!(
                "a clock's period is in nanoseconds, and at least {MIN_CLOCK_PERIOD}"
            ));
        }
        Ok(event)
    }

    /// Every event that has a name.
    pub fn all() -> impl Iterator<Item = Event> {
        let events = names::all().into_iter();
        events.map(|named| Event::new(named, None))
    }

    pub fn is_hardware(&self) -> bool {
        matches!(self.kind, Kind::Hardware | Kind::Cache | Kind::Raw)
    }

    pub fn is_clock(&self) -> bool {
        self.kind == Kind::Clock
    }

    /// Whether it happens in the kernel only, and so reads 0 where the kernel is left out.
    pub fn needs_kernel(&self) -> bool {
        matches!(self.kind, Kind::Scheduling | Kind::Tracepoint)
    }

    /// One set of attributes for each PMU that counts it.
    fn attributes(&self, with_kernel: bool, hybrid_pmus: &[u32]) -> Vec<perf_event_attr> {
        let mut plain = perf_event_attr {
            type_: self.kind.perf_type(),
            config: self.config,
            ..Default::default()
        };
        plain.set_exclude_kernel((!with_kernel).into());
        plain.set_exclude_hv(1);
        if !self.is_hardware() || hybrid_pmus.is_empty() {
            return vec![plain];
        }

        let on_pmu = |&pmu: &u32| {
            let mut attributes = plain;
            if self.kind == Kind::Raw {
                attributes.type_ = pmu;
            } else {
                attributes.config |= u64::from(pmu) << PMU_TYPE_SHIFT;
            }
            attributes
        };
        hybrid_pmus.iter().map(on_pmu).collect()
    }

    /// Tries it on a thread, with the kernel's share if that is allowed: for sampling if `sampled`,
    /// and otherwise for counting. `Err` says why it cannot be had.
    pub fn probe(&self, tid: Tid, sampled: bool) -> Result<Granted, String> {
        let mut granted = Granted {
            event: self.clone(),
            with_kernel: true,
        };
        if self.kind == Kind::Tracepoint {
            granted.event.config = tracepoint_id(&self.name)?;
        }

        let mut result = granted.try_on(tid, sampled);
        if let Err(error) = &result
            && error.kind() == io::ErrorKind::PermissionDenied
            && !self.needs_kernel()
        {
            log::debug!("{} is tried without the kernel's share: {error}", self.name);
            granted.with_kernel = false;
            result = granted.try_on(tid, sampled);
        }

        match result {
            Ok(()) => Ok(granted),
            Err(error) => {
                log::debug!("cannot open {} on thread {tid}: {error}", self.name);
                Err(self.why_refused(&error))
            }
        }
    }

    fn why_refused(&self, error: &io::Error) -> String {
        let is_unknown = matches!(
            error.raw_os_error(),
            Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV | libc::EINVAL)
        );
        if is_unknown && self.is_hardware() {
            "this machine has no such hardware counter, as is usual in a VM".into()
        } else {
            crate::perf::why_refused(error, self.needs_kernel())
        }
    }
}

fn tracepoint_id(name: &str) -> Result<u64, String> {
    let id = crate::sys::tracefs::tracepoint_id(&name.replace(':', "/"));
    id.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            "the kernel has no such tracepoint; `perf list tracepoint` names them".into()
        }
        io::ErrorKind::PermissionDenied => "the kernel's tracepoints take root".into(),
        _ => crate::sys::reason(&error),
    })
}

fn parse_period(text: &str) -> Result<u64, String> {
    match text.parse() {
        Ok(period) if (1..1 << 62).contains(&period) => Ok(period),
        _ => Err("the period after : must be a whole number above 0".into()),
    }
}

impl Granted {
    /// What each sample holds. Only an event that is sampled by frequency gives its period, since
    /// asking a software event for that would sample each occurrence.
    pub fn sample_format(&self) -> Format {
        let callchain = if self.with_kernel {
            Callchain::Kernel
        } else {
            Callchain::None
        };
        Format {
            stack_bytes: STACK_BYTES,
            with_period: self.period().is_none(),
            callchain,
            ..Format::STACKS
        }
    }

    /// Makes the event one that takes samples.
    pub fn configure_sampling(&self, attributes: &mut perf_event_attr) {
        self.sample_format().apply(attributes);
        // The frequency shares the period's field.
        attributes.sample_period = self.period().unwrap_or(FREQUENCY);
        attributes.set_freq(self.period().is_none().into());
    }

    /// Opens it on a thread, once for each PMU that counts it. It succeeds if any of them does.
    pub fn open(
        &self,
        tid: Tid,
        adjust: impl Fn(&mut perf_event_attr),
    ) -> io::Result<Vec<PerfEvent>> {
        let mut opened = Vec::new();
        let mut first_error = None;

        for mut attributes in self.event.attributes(self.with_kernel, &HYBRID_PMUS) {
            adjust(&mut attributes);
            match PerfEvent::open(attributes, Scope::Thread(tid)) {
                Ok(event) => opened.push(event),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }

        match first_error {
            Some(error) if opened.is_empty() => return Err(error),
            Some(error) => log::debug!("{} counts on some cores only: {error}", self.event.name),
            None => {}
        }
        Ok(opened)
    }

    fn try_on(&self, tid: Tid, sampled: bool) -> io::Result<()> {
        let adjust = |attributes: &mut perf_event_attr| {
            if sampled {
                self.configure_sampling(attributes);
            }
        };
        self.open(tid, adjust).map(drop)
    }

    /// How many events a sample stands for. `None` if the kernel adapts that to a frequency.
    pub fn period(&self) -> Option<u64> {
        let default = match self.event.kind {
            Kind::Clock => Some(1_000_000_000 / FREQUENCY),
            Kind::FrequentFault => Some(FAULT_PERIOD),
            Kind::Scheduling | Kind::RareFault | Kind::Tracepoint => Some(1),
            Kind::Hardware | Kind::Cache | Kind::Raw => None,
        };
        self.event.period.or(default)
    }
}

/// A set of events that answers one question.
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
                "the functions with the most self are where the CPU goes; under 1 instruction a \
                 cycle, it waits for memory",
            ),
            Preset::Cache => (
                &["cache-misses", "L1-dcache-load-misses"],
                "a function with a larger share of the misses than of cpu has data that is \
                 scattered or shared",
            ),
            Preset::Branch => (
                &["branch-misses"],
                "a function with a larger share of the misses than of cpu branches on data that \
                 cannot be predicted",
            ),
            Preset::Memory => (
                &["page-faults", "major-faults", "dTLB-load-misses"],
                "page faults show where fresh memory is first touched, and major ones where it is \
                 read from disk",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::perf::bindings::{
        PERF_COUNT_HW_BRANCH_MISSES, PERF_COUNT_SW_PAGE_FAULTS_MAJ, PERF_TYPE_HARDWARE,
        PERF_TYPE_HW_CACHE, PERF_TYPE_SOFTWARE,
    };

    /// The `type` and `config` on each PMU.
    fn codes(text: &str, hybrid_pmus: &[u32]) -> Vec<(u32, u64)> {
        Event::parse(text)
            .unwrap()
            .attributes(true, hybrid_pmus)
            .iter()
            .map(|attributes| (attributes.type_, attributes.config))
            .collect()
    }

    #[test]
    fn names_have_the_kernels_codes() {
        assert_eq!(
            codes("branch_misses:1000", &[]),
            [(PERF_TYPE_HARDWARE, PERF_COUNT_HW_BRANCH_MISSES.into())]
        );
        assert_eq!(
            codes("major-faults", &[]),
            [(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS_MAJ.into())]
        );
        assert_eq!(
            codes("dtlb-store-misses", &[]),
            [(PERF_TYPE_HW_CACHE, 0x1_01_03)]
        );
        for text in ["", "r", "rxyz", "cycles:0", "cycles:", "cpu-clock:5"] {
            assert!(Event::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_hybrid_cpu_counts_on_each_of_its_units() {
        assert_eq!(
            codes("instructions", &[4, 10]),
            [
                (PERF_TYPE_HARDWARE, 4 << 32 | 1),
                (PERF_TYPE_HARDWARE, 10 << 32 | 1)
            ]
        );
        assert_eq!(codes("r1c2", &[4, 10]), [(4, 0x1c2), (10, 0x1c2)]);
        assert_eq!(codes("faults", &[4, 10]).len(), 1);
    }
}
