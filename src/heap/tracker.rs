//! The thread that empties the ring into the ledger, from the attach until the hooks are out again.

use super::channel::Entry;
use super::functions::Family;
use super::leaks::Granules;
use super::ledger::Ledger;
use super::misuse::{Checker, Graveyard, Release};
use super::protocol::{RING_SIZE, STACK_RESERVE, event};
use super::sites::Sites;
use super::{Hooks, Options, Report, Site, leaks};
use crate::module::AddressSpace;
use crate::sys::Tid;
use crate::target::Process;
use crate::{stop, text};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// The longest sleep between two looks at the ring, when tracking is exact and when it is not.
const LONGEST_NAPS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(5)];
const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// A hook on a coroutine's stack waits for us. After such a request we spin for the next one for a
/// moment, and take only the shortest naps for a while.
const REQUEST_SPIN: Duration = Duration::from_micros(30);
const REQUEST_ALERT: Duration = Duration::from_secs(1);
/// Beyond this many, the target's thread ids are looked up afresh.
const MAX_THREAD_IDS: usize = 100_000;

/// Tracks until `should_stop` or the process's end, and again after each `exec`. Times are counted
/// from `start`.
pub fn track(
    mut hooks: Hooks,
    start: Instant,
    should_stop: &AtomicBool,
    mut send: impl FnMut(Vec<Report>),
) {
    loop {
        let (process, catalog, options) = (
            Arc::clone(hooks.process()),
            Arc::clone(&hooks.catalog),
            hooks.options,
        );
        let was_replaced = Tracker::run(&mut hooks, start, should_stop, &mut send);
        drop(hooks);
        let again = was_replaced.then(|| Hooks::install(&process, &catalog, options));
        match again {
            Some(Ok(again)) => {
                send(vec![Report::Note(
                    "the process called exec; its heap was tracked anew from a little later".into(),
                )]);
                hooks = again;
            }
            failure => {
                let why = failure
                    .and_then(Result::err)
                    .filter(|_| process.find_live_thread());
                return send(
                    why.map(|why| Report::Note(format!("after exec: {why}")))
                        .into_iter()
                        .chain([Report::Stopped])
                        .collect(),
                );
            }
        }
    }
}

struct Tracker {
    options: Options,
    process: Arc<Process>,
    start: Instant,
    sites: Sites,
    ledger: Ledger,
    graveyard: Graveyard,
    checker: Checker,
    checks_families: bool,
    /// From the ids that the target has for its threads to ours.
    tids: FxHashMap<Tid, Tid>,
    /// The threads whose last `munmap` or `mremap` concerned a tracked mapping.
    remapping: FxHashSet<Tid>,
    /// Allocations and frees that we know nothing of, as far as they have been reported, and those
    /// we had no room for.
    dropped: [u64; 2],
    refused: u64,
    /// Those of threads whose stacks were nearly full.
    skipped: [u64; 2],
    is_exiting: bool,
    reports: Vec<Report>,
}

impl Tracker {
    /// Returns whether the process has gone on to another program.
    fn run(
        hooks: &mut Hooks,
        start: Instant,
        should_stop: &AtomicBool,
        send: &mut impl FnMut(Vec<Report>),
    ) -> bool {
        let (options, process) = (hooks.options, Arc::clone(hooks.process()));
        let spare = AddressSpace::new(Arc::clone(&process), Arc::clone(&hooks.catalog));
        let notes = hooks.plan.notes.iter().cloned().map(Report::Note);
        let mut tracker = Tracker {
            reports: [Report::Started(options)]
                .into_iter()
                .chain(notes)
                .collect(),
            sites: Sites::new(
                std::mem::replace(&mut hooks.space, spare),
                hooks.agent(),
                &hooks.plan.modules,
            ),
            ledger: Ledger::new(options.interval),
            graveyard: Graveyard::default(),
            checker: Checker::default(),
            checks_families: hooks.plan.has_plain_new,
            tids: process
                .own_tid(process.pid())
                .map(|own| (own, process.pid()))
                .into_iter()
                .collect(),
            remapping: FxHashSet::default(),
            dropped: [0; 2],
            refused: 0,
            skipped: [0; 2],
            is_exiting: false,
            options,
            process,
            start,
        };
        let (mut next_report, mut nap, mut is_there) = (Instant::now(), SHORTEST_NAP, true);
        while is_there && !tracker.is_exiting && !should_stop.load(Ordering::SeqCst) {
            let taken = tracker.take(hooks, hooks.channel.head().get(), false);
            if Instant::now() >= next_report {
                tracker.flush(send);
                (next_report, is_there) = (Instant::now() + REPORT_INTERVAL, hooks.are_in_place());
            }
            let is_awaited = hooks
                .channel
                .last_request
                .is_some_and(|time| time.elapsed() < REQUEST_ALERT);
            if is_awaited && taken > 0 && hooks.channel.spin_for_record(REQUEST_SPIN) {
                continue;
            }
            let longest = if is_awaited {
                SHORTEST_NAP
            } else {
                LONGEST_NAPS[usize::from(!options.is_exact())]
            };
            nap = if taken > RING_SIZE as u64 / 64 {
                SHORTEST_NAP
            } else {
                (2 * nap).min(longest)
            };
            if taken < RING_SIZE as u64 / 16 {
                std::thread::sleep(nap);
            }
        }
        let was_replaced =
            !is_there && tracker.process.mappings().is_ok() && !should_stop.load(Ordering::SeqCst);
        if options.leaks && !was_replaced {
            let found = tracker.find_leaks(hooks);
            tracker.reports.push(
                found.unwrap_or_else(|why| {
                    Report::Note(format!("there was no scan for leaks: {why}"))
                }),
            );
        } else {
            hooks.channel.stop_listening();
            tracker.take(hooks, hooks.channel.head().get(), true);
        }
        hooks.channel.stop_listening();
        tracker.flush(send);
        if !tracker.is_exiting && hooks.are_in_place() {
            send(hooks.remove().map(Report::Note).into_iter().collect());
        }
        was_replaced
    }

    fn flush(&mut self, send: &mut impl FnMut(Vec<Report>)) {
        self.report_changes();
        send(std::mem::take(&mut self.reports));
    }

    fn report_changes(&mut self) {
        self.reports
            .push(self.ledger.report(self.start.elapsed().as_micros() as u64));
    }

    fn take(&mut self, hooks: &mut Hooks, end: u64, is_last: bool) -> u64 {
        hooks.channel.beat();
        let [allocations, frees] = hooks.channel.dropped();
        self.note_skipped(hooks);
        let allocations = allocations
            .saturating_add(self.refused)
            .saturating_add(self.skipped[0]);
        let now = [allocations, frees.saturating_add(self.skipped[1])];
        if now != self.dropped {
            let [allocations, frees] =
                [0, 1].map(|index| now[index].saturating_sub(self.dropped[index]));
            self.reports.push(Report::Dropped { allocations, frees });
            if self.options.check && self.dropped == [0; 2] {
                self.reports.push(Report::Note(
                    "the check for misuse ended when records were dropped".into(),
                ));
            }
            self.dropped = now;
        }
        self.sites.begin();
        hooks.channel.take(end, is_last, |entry| self.handle(entry))
    }

    fn note_skipped(&mut self, hooks: &Hooks) {
        let Some(skipped) = hooks.skipped().filter(|&now| now != self.skipped) else {
            return;
        };
        if self.skipped == [0; 2] {
            self.reports.push(Report::Note(format!(
                "a thread had less than {} KiB of its stack left, so its calls were not tracked, and count as dropped",
                STACK_RESERVE >> 10
            )));
        }
        self.skipped = skipped;
    }

    fn site(&mut self, entry: &Entry) -> Site {
        let stack = self.sites.of(entry, &mut self.reports);
        let tid = self
            .tids
            .get(&entry.tid)
            .copied()
            .unwrap_or_else(|| self.meet(entry.tid));
        Site { tid, stack }
    }

    #[cold]
    fn meet(&mut self, own: Tid) -> Tid {
        if self.tids.len() >= MAX_THREAD_IDS {
            self.tids.clear();
        }
        if self.process.in_pid_namespace() {
            let known: FxHashSet<Tid> = self.tids.values().copied().collect();
            let new = self
                .process
                .threads()
                .into_iter()
                .filter(|tid| !known.contains(tid));
            self.tids
                .extend(new.filter_map(|tid| Some((self.process.own_tid(tid)?, tid))));
        } else if self.process.stat(own).is_some() {
            self.tids.insert(own, own);
        }
        *self.tids.entry(own).or_insert(0)
    }

    fn is_checking(&self) -> bool {
        self.options.check && self.dropped == [0; 2]
    }

    fn handle(&mut self, entry: &Entry) {
        let &Entry {
            tid, address, size, ..
        } = entry;
        let pages =
            || -> Range<u64> { address..address.saturating_add(size).saturating_add(4095) & !4095 };
        match entry.event {
            event::ALLOCATED => self.allocate(entry),
            event::FREED | event::RESIZING => self.free(entry),
            event::KEPT => {
                self.graveyard.reuse(address);
                if let Some((_, block)) = self
                    .ledger
                    .resizing
                    .remove(&tid)
                    .filter(|&(old, _)| old == address)
                {
                    self.ledger.enter(address, block);
                }
            }
            event::INTENT if self.is_checking() => {
                self.checker
                    .intend(tid, Family::of(entry.function), address)
            }
            event::UNMAPPED if self.ledger.unmap(pages()) => _ = self.remapping.insert(tid),
            event::UNMAPPED => _ = self.remapping.remove(&tid),
            event::MAPPED | event::REMAPPED
                if self.remapping.remove(&tid) || entry.event == event::MAPPED =>
            {
                let site = self.site(entry);
                let site = self.ledger.site(site);
                self.ledger.map(pages(), site);
            }
            event::EXITING => self.is_exiting = true,
            _ => {}
        }
    }

    fn allocate(&mut self, entry: &Entry) {
        let site = self.site(entry);
        let family = (self.is_checking() && self.checks_families).then(|| {
            self.checker.allocating(
                entry.tid,
                Family::of(entry.function),
                &self.sites.callers[site.stack as usize],
            )
        });
        if !self.ledger.resizing.is_empty() {
            self.ledger.resizing.remove(&entry.tid);
        }
        self.graveyard.reuse(entry.address);
        let site = self.ledger.site(site);
        self.refused += u64::from(!self.ledger.allocate(
            entry.address,
            entry.size,
            site,
            family.flatten(),
        ));
    }

    fn free(&mut self, entry: &Entry) {
        let site = self.is_checking().then(|| self.site(entry));
        if let Some(site) = site {
            let caller = &self.sites.callers[site.stack as usize];
            let family =
                self.checker
                    .freeing(entry.tid, Family::of(entry.function), entry.address, caller);
            let release = Release {
                address: entry.address,
                site,
                family,
            };
            self.reports.extend(
                self.checker
                    .check(&release, &self.ledger, &self.graveyard)
                    .map(Report::Misuse),
            );
        }
        if self.ledger.is_at_peak() {
            self.report_changes();
        }
        let block = self.ledger.free(entry.address);
        if let Some(block) = block.filter(|_| entry.event == event::RESIZING) {
            self.ledger
                .resizing
                .insert(entry.tid, (entry.address, block));
        }
        if self.options.is_exact() && (self.options.check || self.options.leaks) {
            self.graveyard.add(entry.address, block, site);
        }
    }

    /// Leaves the ledger as it was at the moment of the scan.
    fn find_leaks(&mut self, hooks: &mut Hooks) -> Result<Report, String> {
        self.take(hooks, hooks.channel.head().get(), false);
        let granules = Arc::new(Granules::new(
            self.ledger
                .blocks
                .iter()
                .map(|(start, block)| start..start.saturating_add(block.size)),
        ));
        let (end, is_there) = (Arc::new(AtomicU64::new(u64::MAX)), hooks.are_in_place());
        let (process, theirs, their_end) = (
            Arc::clone(&self.process),
            Arc::clone(&granules),
            Arc::clone(&end),
        );
        let (head, region, pid) = (hooks.channel.head(), hooks.region(), process.pid());
        let scan = std::thread::scope(|scope| {
            let scan = move |watchdog| match is_there {
                true => leaks::scan(&process, watchdog, &theirs, region, || {
                    their_end.store(head.get(), Ordering::SeqCst)
                }),
                false => Err(
                    "the process has exited (with `-- COMMAND`, the scan is made as it calls exit)"
                        .into(),
                ),
            };
            let scanning = scope.spawn(move || stop::trace(pid, scan));
            while !scanning.is_finished() {
                let head = hooks.channel.head().get();
                if self.take(hooks, head.min(end.load(Ordering::SeqCst)), false) == 0 {
                    std::thread::sleep(4 * SHORTEST_NAP);
                }
            }
            scanning
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let was_complete =
            self.dropped[1] == 0 && (self.dropped[0] == 0 || !self.options.is_exact());
        hooks.channel.stop_listening();
        self.take(
            hooks,
            hooks.channel.head().get().min(end.load(Ordering::SeqCst)),
            true,
        );
        let scan = scan.map_err(|error| error.to_string())??;
        if !was_complete {
            return Err("records were dropped, so freed blocks would pass for leaks".into());
        }

        let pause = text::time(scan.pause.as_secs_f64() * 1e6);
        self.reports.push(Report::Note(format!(
            "the scan for leaks paused the process for {pause}"
        )));

        let freed = self.graveyard.ranges();
        Ok(Report::Leaks(leaks::find(
            &scan,
            &self.ledger,
            &granules,
            freed,
            self.sites.space(),
            &hooks.plan.libc,
        )))
    }
}
