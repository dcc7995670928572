//! Sampling a process through the library, and checking each sample's unwinding against a slower,
//! surer way.

use rstack_tools::arch::{FP, Registers};
use rstack_tools::capture::{Capturer, Outcome, Settings, Source};
use rstack_tools::module::Catalog;
use rstack_tools::target::Process;
use rstack_tools::unwind::{End, Options, Unwinder};
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

#[derive(Debug, Default)]
pub struct Audit {
    /// Fresh captures. A thread that has not run is not counted again.
    pub samples: u64,
    pub ends: BTreeMap<&'static str, u64>,
    /// The module of the innermost frame of each sample that did not reach its root.
    pub cut_in: Vec<String>,
    /// Samples on which the fast unwinder and the full one differ.
    pub disagreements: u64,
    /// The distinct call sites at which rbp was worked out from the code and compared with its real
    /// value.
    pub checked_sites: usize,
    pub wrong_frame_pointers: Vec<String>,
    /// Samples of running threads that gave another stack when unwound from rip and rsp alone.
    pub wrong_without_registers: Vec<String>,
}

impl Audit {
    pub fn root_percent(&self) -> f64 {
        100.0 * self.ends.get("root").copied().unwrap_or(0) as f64 / self.samples as f64
    }

    #[track_caller]
    pub fn assert_exact(&self) {
        assert!(
            self.disagreements == 0
                && self.wrong_frame_pointers.is_empty()
                && self.wrong_without_registers.is_empty(),
            "{self:#?}"
        );
    }
}

/// Samples until it has `wanted` fresh captures, the processes end, or `limit` has passed.
pub fn audit(pids: &[i32], wanted: u64, limit: Duration) -> Audit {
    let processes: Vec<Arc<Process>> = pids
        .iter()
        .filter_map(|&pid| Process::open(pid).ok())
        .map(Arc::new)
        .collect();
    let work = move |watchdog| {
        let settings = Settings {
            keep_snapshots: true,
            ..Settings::default()
        };
        let (mut capturer, mut unwinder) = (
            Capturer::new(settings, Arc::new(Catalog::default()), watchdog),
            Unwinder::default(),
        );
        let (mut audit, mut sites, start) = (Audit::default(), HashSet::new(), Instant::now());
        while audit.samples < wanted
            && start.elapsed() < limit
            && processes.iter().any(|process| process.thread_count() > 0)
        {
            for (process, tid) in processes.iter().flat_map(|process| {
                process
                    .live_threads()
                    .into_iter()
                    .map(move |tid| (process, tid))
            }) {
                capturer.follow(process, tid, true);
                let Outcome::Captured(capture) = capturer.look(tid, &[Source::Stop]) else {
                    continue;
                };
                audit.samples += 1;
                *audit.ends.entry(capture.stack.end.code()).or_default() += 1;
                if capture.stack.end != End::Root {
                    let innermost = capture
                        .stack
                        .frames
                        .first()
                        .and_then(|frame| frame.placed.as_ref());
                    audit.cut_in.push(
                        innermost
                            .map(|placed| placed.module.name.clone())
                            .unwrap_or_default(),
                    );
                }
                let (Some(snapshot), Some(space)) =
                    (&capture.snapshot, capturer.space(process.pid()))
                else {
                    continue;
                };
                let registers = snapshot.registers;
                let mut unwind = |registers, fast| {
                    unwinder.unwind(
                        registers,
                        snapshot,
                        space,
                        Options {
                            fast,
                            search: false,
                        },
                    )
                };
                let (fast, full, bare) = (
                    unwind(registers, true),
                    unwind(registers, false),
                    unwind(Registers::at(registers.pc(), registers.sp()), true),
                );
                audit.disagreements +=
                    u64::from(!fast.addresses().eq(full.addresses()) || fast.end != full.end);
                if registers.get(FP).is_none() || full.end != End::Root {
                    continue;
                }
                let place = |frame: &rstack_tools::unwind::Frame| {
                    format!(
                        "{:?} {:x?}",
                        frame.placed.as_ref().map(|placed| &placed.module),
                        frame.svma()
                    )
                };
                let mut certain = bare
                    .frames
                    .iter()
                    .take_while(|frame| !frame.guessed)
                    .zip(&full.frames);
                audit.wrong_without_registers.extend(
                    certain
                        .find(|(bare, full)| bare.address != full.address)
                        .map(|(_, frame)| place(frame)),
                );
                for frame in full.frames.iter().take_while(|frame| !frame.guessed) {
                    if let Some((real, worked_out)) =
                        frame.fp.zip(unwinder.frame_pointer_from_code(frame))
                        && sites.insert(frame.address)
                        && real != worked_out
                    {
                        audit.wrong_frame_pointers.push(place(frame));
                    }
                }
            }
            capturer.wait(Duration::from_micros(500));
        }
        Audit {
            checked_sites: sites.len(),
            ..audit
        }
    };
    rstack_tools::stop::trace(pids[0], work).unwrap()
}
