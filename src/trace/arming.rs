//! From a request to traps that are set, by the best means that we are allowed. An `Err` says why that
//! cannot be done.

use super::calls::Calls;
use super::cost::{Costs, HitKind};
use super::ledger::Reader;
use super::sites::Sites;
use super::syscalls::Syscalls;
use super::{Request, lookup};
#[cfg(target_arch = "x86_64")]
use super::{variable, writes::Writes};
use crate::model::probe::{About, Method, ProbeKind};
use crate::module::{AddressSpace, Catalog, Placed};
use crate::perf::traps::{Breakpoints, Room, SystemCalls, Traps, Uprobes};
use crate::symbol::Symbolizer;
use crate::target::Process;
use crate::{perf, sys};
use std::io;
use std::sync::Arc;

const MISSES_THREADS: &str =
    "threads were born all the while that the probe was set, and some may lack it";
const BY_LANDINGS: &str = "some calls are seen to end only in their caller, so the first \
    from each place may not be timed";
const FILTERED: &str = "the calls that its seccomp filter refuses are not seen";
const NO_DESCRIPTORS: &str = "descriptors that stay open are not followed, since on this processor \
    the end of a close does not show which one it has closed";
const LOOPS: &str = "it jumps back to its own start, and such a pass is not counted as a call";

pub struct Armed {
    pub about: About,
    pub costs: Costs,
    pub traps: Box<dyn Traps>,
    pub reader: Box<dyn Reader>,
    /// The traps mean something only while this module is in its place.
    pub home: Option<Placed>,
    pub remarks: Vec<String>,
}

impl Armed {
    pub fn may_miss_threads(&self) -> bool {
        self.remarks.iter().any(|it| it == MISSES_THREADS)
    }
}

pub fn arm(
    request: &Request,
    space: &mut AddressSpace,
    catalog: &Arc<Catalog>,
) -> Result<Armed, String> {
    match request {
        Request::Function(name) => trace(name, space),
        Request::Syscalls => count_syscalls(space.process()),
        Request::Writes(expression) => watch(expression, space, catalog),
    }
}

fn trace(name: &str, space: &mut AddressSpace) -> Result<Armed, String> {
    let function = lookup::find(name, space, &mut Symbolizer::new(false))?;
    let sites = Sites::of(&function);
    let process = space.process();
    let mut remarks = function.remarks;

    let by_uprobes = || {
        let mut traps = Uprobes::open(process, Room::Usual)?;
        let mut costs = Costs::of_kind(HitKind::Uprobe);
        if sites.has_light_entries {
            costs.entries = (sites.entries.clone(), HitKind::LightUprobe.cost());
        }
        let calls = Calls::arm(&sites, function.is_go, &mut traps)?;
        io::Result::Ok((
            Method::Uprobes,
            costs,
            Box::new(traps) as Box<dyn Traps>,
            calls,
        ))
    };
    let by_breakpoints = |why: io::Error| {
        log::debug!("{name} is traced with hardware breakpoints, for want of uprobes: {why}");
        let mut traps = Breakpoints::open(process, Room::Usual)?;
        let costs = Costs::of_kind(HitKind::Breakpoint);
        let mut calls = Calls::arm(&sites, function.is_go, &mut traps)?;
        calls.may_repeat_entries = function.is_go;
        remarks.extend(traps.may_miss_threads.then(|| MISSES_THREADS.into()));
        Ok((
            Method::Breakpoints,
            costs,
            Box::new(traps) as Box<dyn Traps>,
            calls,
        ))
    };
    let (method, costs, traps, calls) = by_uprobes().or_else(by_breakpoints).map_err(|error| {
        let why = why_no_breakpoints(&error);
        match sys::own::uid() {
            0 => why,
            _ => format!("{why}; root can use uprobes instead"),
        }
    })?;

    remarks.extend(calls.needs_landings().then(|| BY_LANDINGS.into()));
    remarks.extend(sites.loops_to_entry.then(|| LOOPS.into()));
    Ok(Armed {
        about: About {
            kind: ProbeKind::Function,
            name: function.name,
            place: Some(function.placed.module.name.clone()),
            method,
            cost: costs.entries.1 + costs.usual,
        },
        costs,
        traps,
        reader: Box::new(calls),
        home: Some(function.placed),
        remarks,
    })
}

fn count_syscalls(process: &Process) -> Result<Armed, String> {
    let status = process.status(process.live_thread());
    let is_filtered =
        status.is_some_and(|it| it.number("Seccomp") == Some(libc::SECCOMP_MODE_FILTER));
    let costs = Costs::of_kind(HitKind::SystemCall);
    let traps = SystemCalls::open(process, Room::Usual).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "it takes root, or CAP_BPF and CAP_PERFMON, and a kernel that is not locked down".into()
        }
        _ => format!(
            "it takes Linux 5.7 or later, with BPF and tracepoints: {}",
            sys::reason(&error)
        ),
    })?;

    let remarks = [
        is_filtered.then_some(FILTERED),
        (!crate::arch::KEEPS_FIRST_ARGUMENT).then_some(NO_DESCRIPTORS),
    ];
    Ok(Armed {
        about: About {
            kind: ProbeKind::Syscalls,
            name: "system calls".into(),
            place: None,
            method: Method::Tracepoints,
            cost: costs.usual,
        },
        costs,
        traps: Box::new(traps),
        reader: Box::new(Syscalls::default()),
        home: None,
        remarks: remarks.into_iter().flatten().map(String::from).collect(),
    })
}

#[cfg(target_arch = "aarch64")]
fn watch(_: &str, _: &mut AddressSpace, _: &Arc<Catalog>) -> Result<Armed, String> {
    Err(crate::arch::WHY_NO_HARDWARE_TRAPS
        .unwrap_or_default()
        .into())
}

#[cfg(target_arch = "x86_64")]
fn watch(
    expression: &str,
    space: &mut AddressSpace,
    catalog: &Arc<Catalog>,
) -> Result<Armed, String> {
    let bytes = variable::locate(expression, space, catalog)?;
    let wanted = variable::traps_for(bytes.clone())?;
    let costs = Costs::of_kind(HitKind::Breakpoint);
    let open = || {
        let mut traps = Breakpoints::open(space.process(), Room::Usual)?;
        traps.add(&wanted).map(|()| traps)
    };
    let traps = open().map_err(|error| why_no_breakpoints(&error))?;

    let size = crate::text::count((bytes.end - bytes.start) as usize, "byte");
    Ok(Armed {
        about: About {
            kind: ProbeKind::Writes,
            name: expression.trim().into(),
            place: Some(format!("{size} at {:#x}", bytes.start)),
            method: Method::Breakpoints,
            cost: costs.usual,
        },
        costs,
        remarks: Vec::from_iter(traps.may_miss_threads.then(|| MISSES_THREADS.into())),
        traps: Box::new(traps),
        reader: Box::new(Writes::default()),
        home: space.module_at(bytes.start).or_else(|| space.program()),
    })
}

fn why_no_breakpoints(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ENOSPC) => {
            "no debug register is free: a thread has four, which probes and debuggers share".into()
        }
        Some(libc::ENOENT | libc::EOPNOTSUPP) => "this machine has no hardware breakpoints".into(),
        None if error.kind() == io::ErrorKind::Unsupported => error.to_string(),
        _ => perf::why_refused(error, false),
    }
}
