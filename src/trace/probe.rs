//! The life of a probe whose traps are set: reading its hits, pausing it, and sending its reports.

use super::arming::Armed;
use super::burst::{Burst, EndedBurst, MAX_CORRECTION};
use super::ledger::{Ledger, Report};
use super::throttle::Throttle;
use crate::model::probe::ProbeKind;
use crate::model::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::module::AddressSpace;
use crate::sys::{self, clock};
use crate::target::Process;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

const BATCH_INTERVAL: Duration = Duration::from_millis(10);
const REPORT_INTERVAL: Nanos = 200 * MILLISECOND;
/// An estimate rests on the hits of at most this time before its pause.
const LONGEST_BURST: Nanos = 2 * SECOND;
/// The user is told if the probe has taken more than this share of a burst.
const NOTABLE_LOAD: f64 = 0.2;

const SLOWED: &str =
    "the probe slowed a thread markedly while it was in, so the estimates are rough";
const SWAMPED: &str = "the probe took most of a thread's time while it was in, so the true figures may be \
    far from these, and most likely higher";
const SUSPENDED: &str = "nothing was counted while rtop was suspended";
const CODE_GONE: &str =
    "the probe ended early: the process replaced its program or unloaded the library";

/// What a probe's thread shares with its owner.
#[derive(Default)]
pub struct Control {
    pub should_end: AtomicBool,
    pub should_suspend: AtomicBool,
    pub is_suspended: AtomicBool,
    /// It is there once the traps are set.
    pub name: OnceLock<String>,
}

struct Probe {
    armed: Armed,
    ledger: Ledger,
    throttle: Throttle,
    burst: Burst,
    /// During a pause, the burst before it.
    pause: Option<EndedBurst>,
    /// Traps go out and come back one by one, and what they see meanwhile is not counted.
    ignored: std::ops::Range<Nanos>,
    covered_until: Nanos,
    start_vector: Option<Vec<u8>>,
}

pub fn run(
    armed: Armed,
    space: AddressSpace,
    share: f64,
    control: &Control,
    send: impl Fn(Vec<Report>),
) {
    let now = clock::now();
    let throttle = Throttle::new(share, now);
    let mut probe = Probe {
        burst: Burst::begin(now, &throttle, space.process()),
        start_vector: auxiliary_vector(space.process()),
        armed,
        ledger: Ledger::new(space),
        throttle,
        pause: None,
        ignored: 0..0,
        covered_until: now,
    };
    probe.ledger.coverage.is_partial = probe.armed.may_miss_threads();
    if let Err(error) = probe.run(control, &send) {
        let remark = format!("the probe ended early: {}", sys::reason(&error));
        probe.ledger.may_have_missed(remark);
    }
    send(probe.finish());
}

/// It changes with an `exec`, even of the same program at the same address.
fn auxiliary_vector(process: &Process) -> Option<Vec<u8>> {
    let vector = process.read_thread_file(process.live_thread(), "auxv");
    vector.ok().filter(|it| !it.is_empty())
}

impl Probe {
    fn run(&mut self, control: &Control, send: impl Fn(Vec<Report>)) -> io::Result<()> {
        let mut next_report = 0;
        while !control.should_end.load(SeqCst) {
            self.read_batch(BATCH_INTERVAL);
            if control.should_suspend.load(SeqCst) {
                self.suspend(control)?;
            }
            self.keep_budget()?;

            if clock::now() >= next_report {
                next_report = clock::now() + REPORT_INTERVAL;
                if !self.has_its_code() {
                    return Ok(());
                }
                self.armed.traps.check()?;
                self.cover();
                send(self.take_reports(false));
            }
        }
        if self.has_its_code() {
            self.armed.traps.check()
        } else {
            Ok(())
        }
    }

    fn has_its_code(&mut self) -> bool {
        let Some(home) = &self.armed.home else {
            return true;
        };
        let space = &mut self.ledger.space;
        let vector = auxiliary_vector(space.process());
        let is_same_program = vector
            .zip(self.start_vector.as_ref())
            .is_none_or(|(now, first)| now == *first);
        let is_in_place = is_same_program && space.is_loaded(home);
        if !is_in_place && space.process().find_live_thread() {
            self.ledger.remark(CODE_GONE);
        }
        is_in_place
    }

    fn read_batch(&mut self, timeout: Duration) {
        let Armed {
            about,
            costs,
            reader,
            traps,
            ..
        } = &mut self.armed;
        let batch = traps.take(timeout);
        let pid = self.ledger.space.process().pid();
        // A system call that has begun before a pause still has its record.
        let is_always_valid = about.kind == ProbeKind::Syscalls;

        self.ledger.stacks.begin_batch();
        for hit in batch.hits {
            self.throttle.charge(hit.tid, costs.of(&hit));
            if batch.has_holes {
                reader.note_hole();
            }
            if hit.pid == pid && (is_always_valid || !self.ignored.contains(&hit.sample.at)) {
                reader.read(hit, &mut self.ledger);
            }
        }
        if batch.has_holes {
            reader.note_hole();
            self.throttle.charge_busiest(batch.lost * costs.usual);
        }

        if self.pause.is_none() {
            self.ledger.coverage.lost += batch.lost;
            reader.end_batch(&mut **traps, &mut self.ledger);
        }
        self.ledger.end_batch();
    }

    fn keep_budget(&mut self) -> io::Result<()> {
        let now = clock::now();
        self.throttle.pay(now);
        let debt = self.throttle.largest_debt();

        if self.pause.is_some() {
            if self.throttle.allows_burst() {
                self.resume()?;
            }
        } else if self.throttle.needs_pause() {
            self.begin_pause(now)?;
        } else if debt == 0 || now > self.burst.start + LONGEST_BURST {
            self.begin_burst(now);
        }
        Ok(())
    }

    fn begin_burst(&mut self, now: Nanos) {
        self.burst = Burst::begin(now, &self.throttle, self.ledger.space.process());
        self.ledger.begin_burst();
    }

    fn begin_pause(&mut self, now: Nanos) -> io::Result<()> {
        let burst = self
            .burst
            .end(now, &self.throttle, self.ledger.space.process());
        if burst.load > MAX_CORRECTION {
            self.ledger.may_have_missed(SWAMPED);
        } else if burst.load > NOTABLE_LOAD {
            self.ledger.remark(SLOWED);
        }

        self.cover();
        self.pause = Some(burst);
        self.ignored = now..Nanos::MAX;
        self.armed.traps.set_armed(false)
    }

    fn resume(&mut self) -> io::Result<()> {
        self.armed.traps.set_armed(true)?;
        self.cover();
        self.pause = None;
        self.ignored.end = self.covered_until;
        self.armed.reader.note_hole();
        self.begin_burst(self.covered_until);
        Ok(())
    }

    fn suspend(&mut self, control: &Control) -> io::Result<()> {
        self.cover();
        self.take_out()?;
        self.ledger.may_have_missed(SUSPENDED);

        control.is_suspended.store(true, SeqCst);
        while control.should_suspend.load(SeqCst) {
            std::thread::sleep(BATCH_INTERVAL);
        }
        control.is_suspended.store(false, SeqCst);

        self.covered_until = clock::now();
        self.resume()
    }

    /// Takes the traps out, and reads all that they have left.
    fn take_out(&mut self) -> io::Result<()> {
        if self.pause.is_none() {
            self.ignored = clock::now()..Nanos::MAX;
        }
        let result = self.armed.traps.set_armed(false);
        self.read_batch(Duration::ZERO);
        result
    }

    /// Accounts for the time up to now, with estimates if it was a pause.
    fn cover(&mut self) {
        let now = clock::now();
        let length = now - std::mem::replace(&mut self.covered_until, now);
        match &mut self.pause {
            Some(burst) => {
                self.ledger.coverage.paused += length / MICROSECOND;
                let factors = burst.factors(length, self.ledger.space.process());
                self.ledger.extrapolate(factors);
            }
            None => self.ledger.coverage.armed += length / MICROSECOND,
        }
    }

    fn take_reports(&mut self, is_last: bool) -> Vec<Report> {
        self.armed.reader.report(&mut self.ledger, is_last);
        self.ledger.take_reports()
    }

    fn finish(&mut self) -> Vec<Report> {
        self.cover();
        if let Err(error) = self.take_out() {
            log::debug!("traps stay in until they are closed: {error}");
        }
        self.ledger.coverage.lost += self.armed.traps.lost_at_end();

        let mut reports = self.take_reports(true);
        reports.push(Report::Ended);
        reports
    }
}
