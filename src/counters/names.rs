//! The events that have a name in perf, with their kinds and the kernel's numbers for them.

use crate::sys::perf::bindings as perf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A software event that counts nanoseconds.
    Clock,
    /// A software event of the scheduler, which happens in the kernel only.
    Scheduling,
    /// A software event for faults that can come by the hundred thousand in a second.
    FrequentFault,
    RareFault,
    Hardware,
    /// A hardware event of one of the caches.
    Cache,
    /// A hardware event by the CPU's own code for it.
    Raw,
    /// One of the kernel's tracepoints, whose number only the running kernel knows.
    Tracepoint,
}

impl Kind {
    /// The `type` in `perf_event_attr`.
    pub fn perf_type(self) -> u32 {
        match self {
            Kind::Clock | Kind::Scheduling | Kind::FrequentFault | Kind::RareFault => {
                perf::PERF_TYPE_SOFTWARE
            }
            Kind::Hardware => perf::PERF_TYPE_HARDWARE,
            Kind::Cache => perf::PERF_TYPE_HW_CACHE,
            Kind::Raw => perf::PERF_TYPE_RAW,
            Kind::Tracepoint => perf::PERF_TYPE_TRACEPOINT,
        }
    }
}

// Each of these lists is in the order of the kernel's numbers.
const SOFTWARE: [(&str, Kind); 9] = [
    ("cpu-clock", Kind::Clock),
    ("task-clock", Kind::Clock),
    ("page-faults", Kind::FrequentFault),
    ("context-switches", Kind::Scheduling),
    ("cpu-migrations", Kind::Scheduling),
    ("minor-faults", Kind::FrequentFault),
    ("major-faults", Kind::RareFault),
    ("alignment-faults", Kind::RareFault),
    ("emulation-faults", Kind::RareFault),
];
const HARDWARE: [&str; 10] = [
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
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
/// For each operation on a cache, the words for all accesses and for the misses.
const CACHE_OPERATIONS: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];

/// Second names, each with the name that it stands for.
const ALIASES: [(&str, &str); 5] = [
    ("faults", "page-faults"),
    ("cs", "context-switches"),
    ("migrations", "cpu-migrations"),
    ("cpu-cycles", "cycles"),
    ("branch-instructions", "branches"),
];

pub struct Named {
    pub name: String,
    pub kind: Kind,
    /// The `config` in `perf_event_attr`.
    pub config: u64,
}

pub fn all() -> Vec<Named> {
    let mut events = Vec::new();
    let mut add = |name, kind, config| events.push(Named { name, kind, config });

    for (config, (name, kind)) in (0..).zip(SOFTWARE) {
        add(name.to_owned(), kind, config);
    }
    for (config, name) in (0..).zip(HARDWARE) {
        add(name.to_owned(), Kind::Hardware, config);
    }
    for (cache, cache_name) in (0_u64..).zip(CACHES) {
        for (operation, words) in (0_u64..).zip(CACHE_OPERATIONS) {
            for (result, word) in (0_u64..).zip(words) {
                let config = result << 16 | operation << 8 | cache;
                add(format!("{cache_name}-{word}"), Kind::Cache, config);
            }
        }
    }
    events
}

/// An event by its name, in any case and with `_` for `-`, by a raw code such as `r01c2`, or as
/// `sched:sched_switch`.
pub fn find(name: &str) -> Option<Named> {
    (by_name(&name.replace('_', "-")))
        .or_else(|| by_raw_code(name))
        .or_else(|| tracepoint(name))
}

fn tracepoint(name: &str) -> Option<Named> {
    let (group, event) = name.split_once(':')?;
    let is_letter = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == '-';
    let is_word = |word: &str| !word.is_empty() && word.chars().all(is_letter);
    (is_word(group) && is_word(event)).then(|| Named {
        name: name.to_owned(),
        kind: Kind::Tracepoint,
        config: 0,
    })
}

fn by_name(name: &str) -> Option<Named> {
    let mut aliases = ALIASES.into_iter();
    let alias = aliases.find(|(alias, _)| alias.eq_ignore_ascii_case(name));
    let name = alias.map_or(name, |(_, meant)| meant);

    let mut events = all().into_iter();
    events.find(|event| event.name.eq_ignore_ascii_case(name))
}

fn by_raw_code(name: &str) -> Option<Named> {
    let config = u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?;
    Some(Named {
        name: name.to_owned(),
        kind: Kind::Raw,
        config,
    })
}
