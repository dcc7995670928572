//! The thread that empties the ring, from the attach until the hooks are out again.

use super::accounting::Accounting;
use super::channel::Unfinished;
use super::check_tables::quarantine;
use super::leaks::{self, Granules, LostBlocks, Scan};
use super::locks::LockCheck;
use super::precedents::Precedents;
use super::protocol::RING_SIZE;
use super::sites::Sites;
use super::strays::Strays;
use super::words::Words;
use super::{HeapReport, Hooks};
use crate::module::AddressSpace;
use crate::{stop, text};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// So many reports are sent without waiting for that.
const MANY_REPORTS: usize = 256;

/// The sleep between two looks at the ring doubles while there is little in it.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_EXACT_NAP: Duration = Duration::from_millis(1);
const LONGEST_SAMPLED_NAP: Duration = Duration::from_millis(5);
/// A look that finds more than this many bytes is followed by the shortest nap.
const BUSY_BYTES: u64 = RING_SIZE as u64 / 64;
/// A look that finds this many is followed by none.
const URGENT_BYTES: u64 = RING_SIZE as u64 / 16;

/// A hook on a coroutine's stack waits for us. After such a request we spin for the next one for a
/// moment, and take only the shortest naps for a while.
const REQUEST_SPIN: Duration = Duration::from_micros(30);
const REQUEST_ALERT: Duration = Duration::from_secs(1);

/// After each report, blocks are compared for stray writes for this long.
const SWEEP_TIME: Duration = Duration::from_millis(3);
/// At the end, we wait so long for a hook to empty the quarantine, or to finish a record.
const DRAIN_PATIENCE: Duration = Duration::from_millis(250);

/// Tracks until `should_stop` or the process's end, and again after each `exec`. Times are counted
/// from `start`. The blocks of a child stop counting as in use when it exits.
pub fn track(
    mut hooks: Hooks,
    is_child: bool,
    start: Instant,
    should_stop: &AtomicBool,
    mut send: impl FnMut(Vec<HeapReport>),
) {
    let process = Arc::clone(hooks.process());
    let catalog = Arc::clone(&hooks.catalog);
    let options = hooks.options;

    let mut last_reports = Vec::new();
    loop {
        let ending = Tracker::new(&mut hooks, start).run(is_child, should_stop, &mut send);
        drop(hooks);
        if ending != Ending::Exec {
            break;
        }

        hooks = match Hooks::install(&process, &catalog, options) {
            Ok(hooks) => hooks,
            Err(why) => {
                log::debug!("the heap is not tracked after exec: {why}");
                if process.find_live_thread() {
                    last_reports.push(HeapReport::Note(format!("after exec: {why}")));
                }
                break;
            }
        };
        let note = match options.heap {
            true => "the process called exec; its heap was tracked anew from a little later",
            false => "the process called exec; its locks were checked anew from a little later",
        };
        send(vec![HeapReport::Note(note.into())]);
    }

    last_reports.push(HeapReport::Stopped);
    send(last_reports);
}

/// Why the tracking of one program has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    /// The process has gone on to another program.
    Exec,
    /// The process is exiting or gone, or we were told to stop.
    Final,
}

/// The tracking of one program, from one installation of the hooks.
struct Tracker<'a> {
    hooks: &'a mut Hooks,
    words: Words,
    accounting: Accounting,
    strays: Option<Strays>,
    locks: Option<LockCheck>,
}

impl Tracker<'_> {
    fn new(hooks: &mut Hooks, start: Instant) -> Tracker<'_> {
        let process = Arc::clone(hooks.process());
        let spare = AddressSpace::new(Arc::clone(&process), Arc::clone(&hooks.catalog));
        let space = std::mem::replace(&mut hooks.space, spare);

        let words = hooks.channel.words();
        let precedents = hooks
            .options
            .is_exact()
            .then(|| Precedents::new(words.clone()));
        let sites = Sites::new(space, hooks.agent(), &hooks.plan, precedents);
        let accounting = Accounting::new(&process, hooks.options, &hooks.plan, sites, start);
        let has_strays = !hooks.plan.strays.checks.is_none();
        Tracker {
            strays: has_strays.then(|| Strays::new(&process, &hooks.plan, words.clone())),
            locks: hooks.options.locks.then(|| LockCheck::new(words.clone())),
            hooks,
            words,
            accounting,
        }
    }

    fn run(
        mut self,
        is_child: bool,
        should_stop: &AtomicBool,
        send: &mut impl FnMut(Vec<HeapReport>),
    ) -> Ending {
        let ending = self.follow(should_stop, send);
        self.end_strays();
        let notes = self.strays.iter().flat_map(Strays::notes);
        self.accounting.reports.extend(notes.map(HeapReport::Note));
        // A cycle that has an outer lock is reported only at a second look, after later records.
        self.take(self.head(), Unfinished::Stop);
        self.report_locks();

        if self.hooks.options.leaks && ending != Ending::Exec {
            let report = match self.find_leaks() {
                Ok(leaks) => HeapReport::Leaks(leaks),
                Err(why) => HeapReport::Note(format!("there was no scan for leaks: {why}")),
            };
            self.accounting.reports.push(report);
        } else {
            self.take_last(u64::MAX);
        }
        if let Some(locks) = &mut self.locks {
            locks.is_at_end = true;
        }
        self.report_locks();
        self.flush(send);
        if ending == Ending::Exec || (is_child && !self.hooks.are_in_place()) {
            self.accounting.ledger.clear();
            self.flush(send);
        }

        if !self.accounting.is_exiting && self.hooks.are_in_place() {
            let trouble = self.hooks.remove(self.held_bytes() > 0);
            let notes = trouble.into_iter().chain(self.note_on_quarantine());
            send(notes.map(HeapReport::Note).collect());
        }
        ending
    }

    /// Compares all blocks once more, and has the hooks empty the quarantine.
    fn end_strays(&mut self) {
        let Some(strays) = &mut self.strays else {
            return;
        };
        strays.begin_last_round();
        if !self.hooks.are_in_place() {
            let note =
                "the process ended, or called exec, before its blocks could be compared once more";
            return self.accounting.note(note);
        }

        self.take(self.head(), Unfinished::Stop);
        while !self.sweep() {
            self.take(self.head(), Unfinished::Stop);
        }
        self.take_until(|it| !it.strays.as_ref().is_some_and(Strays::has_suspects));

        // A block can come in just behind the hook that drains, so that is asked for again.
        if !self.accounting.is_exiting {
            self.take_until(|it| {
                it.words.set_quarantine(quarantine::DRAINING);
                it.held_bytes() == 0
            });
        }
    }

    fn take_until(&mut self, is_done: impl Fn(&Tracker) -> bool) {
        let start = Instant::now();
        while !is_done(self) && start.elapsed() < DRAIN_PATIENCE {
            self.take(self.head(), Unfinished::Stop);
            std::thread::sleep(LONGEST_EXACT_NAP);
        }
    }

    /// Returns whether a round of all blocks is over.
    fn sweep(&mut self) -> bool {
        let strays = self.strays.as_mut();
        strays.is_none_or(|strays| strays.sweep(SWEEP_TIME, &mut self.accounting))
    }

    fn held_bytes(&self) -> u64 {
        self.strays.as_ref().map_or(0, Strays::held_bytes)
    }

    fn note_on_quarantine(&self) -> Option<String> {
        let bytes = Some(self.held_bytes()).filter(|&it| it > 0 && self.hooks.are_in_place())?;
        Some(format!(
            "the process has lost the {} in the quarantine, since it did not call its allocator as \
             rtop left",
            text::size(bytes as f64)
        ))
    }

    fn report_locks(&mut self) {
        if let Some(locks) = &mut self.locks {
            let has_skipped = self.hooks.has_skipped_locks();
            locks.report(has_skipped, self.hooks.channel.tail(), &mut self.accounting);
        }
    }

    /// Takes records and sends reports for as long as the program is tracked.
    fn follow(
        &mut self,
        should_stop: &AtomicBool,
        send: &mut impl FnMut(Vec<HeapReport>),
    ) -> Ending {
        let mut next_report = Instant::now();
        let mut nap = SHORTEST_NAP;
        let mut is_hooked = true;

        while is_hooked && !self.accounting.is_exiting && !should_stop.load(SeqCst) {
            let taken = self.take(self.head(), Unfinished::Stop);
            if Instant::now() >= next_report {
                if self.locks.as_ref().is_some_and(LockCheck::is_due) {
                    self.report_locks();
                }
                self.sweep();
                self.flush(send);
                next_report = Instant::now() + REPORT_INTERVAL;
                is_hooked = self.hooks.are_in_place();
            } else if self.accounting.reports.len() >= MANY_REPORTS {
                send(std::mem::take(&mut self.accounting.reports));
            }
            self.rest(taken, &mut nap);
        }

        // A process that has lost the hooks but still has mappings has not exited.
        if !is_hooked && self.hooks.process().mappings().is_ok() && !should_stop.load(SeqCst) {
            Ending::Exec
        } else {
            Ending::Final
        }
    }

    /// Waits for more records, after a look that found `taken` bytes. `nap` is the latest sleep.
    fn rest(&self, taken: u64, nap: &mut Duration) {
        let channel = &self.hooks.channel;
        let is_recent = |time: Instant| time.elapsed() < REQUEST_ALERT;
        let is_awaited = channel.last_request.is_some_and(is_recent);
        if is_awaited && taken > 0 && channel.spin_for_record(REQUEST_SPIN) {
            return;
        }

        let longest = if is_awaited || taken > BUSY_BYTES {
            SHORTEST_NAP
        } else if self.hooks.options.is_exact() {
            LONGEST_EXACT_NAP
        } else {
            LONGEST_SAMPLED_NAP
        };
        *nap = (2 * *nap).min(longest);
        if taken < URGENT_BYTES {
            std::thread::sleep(*nap);
        }
    }

    fn flush(&mut self, send: &mut impl FnMut(Vec<HeapReport>)) {
        self.accounting.report_changes();
        send(std::mem::take(&mut self.accounting.reports));
    }

    fn head(&self) -> u64 {
        self.words.head()
    }

    /// Takes the records before the position `end`, and returns how many bytes that was.
    fn take(&mut self, end: u64, unfinished: Unfinished) -> u64 {
        let Tracker {
            hooks,
            accounting,
            strays,
            locks,
            ..
        } = self;
        hooks.channel.beat();

        let dropped = hooks.channel.dropped();
        if let Some(skipped) = hooks.skipped() {
            accounting.update_skipped(skipped);
        }
        accounting.update_dropped(dropped);

        accounting.sites.begin_batch();
        let channel = &mut hooks.channel;
        let taken = channel.take(end, unfinished, |call| {
            if let Some(strays) = strays {
                strays.handle(call, accounting);
            }
            if let Some(locks) = locks {
                locks.handle(call, accounting);
            }
            accounting.handle(call)
        });

        if let Some(strays) = strays {
            strays.catch_up(channel.tail(), accounting);
        }
        taken
    }

    /// Stops listening, and takes the records that are left before the position `limit`.
    fn take_last(&mut self, limit: u64) {
        self.hooks.channel.stop_listening();
        self.take(self.head().min(limit), Unfinished::Skip);
    }

    /// Scans for leaks, and stops listening. It leaves the ledger as it was at the moment of the
    /// scan.
    fn find_leaks(&mut self) -> Result<Vec<LostBlocks>, String> {
        let mut ways = self.hooks.plan.unhooked.iter();
        if let Some(way) = ways.find(|it| it.frees).cloned() {
            self.take_last(u64::MAX);
            return Err(format!(
                "blocks that are freed through {} would pass for leaks",
                way.name
            ));
        }

        self.take(self.head(), Unfinished::Stop);
        let blocks = self.accounting.ledger.blocks.iter();
        let ranges = blocks.map(|(start, block)| start..start.saturating_add(block.size));
        let granules = Arc::new(Granules::new(ranges));

        let head_at_scan = Arc::new(AtomicU64::new(u64::MAX));
        let scan = self.scan_while_taking(&granules, &head_at_scan);
        let was_complete = self.accounting.is_complete();
        self.take_last(head_at_scan.load(SeqCst));

        let scan = scan?;
        if !was_complete {
            return Err("records were dropped, so freed blocks would pass for leaks".into());
        }

        let accounting = &mut self.accounting;
        let pause = text::time(scan.pause.as_secs_f64() * 1e6);
        accounting.note(format!("the scan for leaks paused the process for {pause}"));
        let mut lost = leaks::find(
            &scan,
            &accounting.ledger,
            &granules,
            accounting.recent_frees.ranges(),
            accounting.sites.space(),
            &self.hooks.plan.libc,
        );

        let (count, unseen) = (lost.len(), &accounting.ledger.freed_unseen);
        lost.retain(|it| {
            [Some(it.site), it.head]
                .iter()
                .flatten()
                .all(|site| !unseen.contains(&site.stack))
        });
        if lost.len() < count {
            accounting.note("some sites are left out of the leaks, since blocks of theirs were freed by a call that has no hook");
        }
        Ok(lost)
    }

    /// Scans on another thread, while this one goes on taking records, since a hook may be waiting
    /// for room. `head_at_scan` gets the ring's head while the process is paused, and no record
    /// beyond that is taken.
    fn scan_while_taking(
        &mut self,
        granules: &Arc<Granules>,
        head_at_scan: &Arc<AtomicU64>,
    ) -> Result<Scan, String> {
        const EXITED: &str =
            "the process has exited (with `-- COMMAND`, the scan is made as it calls exit)";

        let pid = self.hooks.process().pid();
        let scan = {
            let is_hooked = self.hooks.are_in_place();
            let process = Arc::clone(self.hooks.process());
            let granules = Arc::clone(granules);
            let shared_memory = self.hooks.shared_memory();
            let words = self.words.clone();
            let head_at_scan = Arc::clone(head_at_scan);
            move |watchdog| {
                if !is_hooked {
                    return Err(EXITED.to_owned());
                }
                let note_head = || head_at_scan.store(words.head(), SeqCst);
                leaks::scan(&process, watchdog, &granules, shared_memory, note_head)
            }
        };

        let joined = std::thread::scope(|scope| {
            let scanning = scope.spawn(move || stop::trace(pid, scan));
            while !scanning.is_finished() {
                // The head is read first. Read second, it could be from after a pause that the
                // limit does not show yet.
                let head = self.head();
                let end = head.min(head_at_scan.load(SeqCst));
                if self.take(end, Unfinished::Stop) == 0 {
                    std::thread::sleep(4 * SHORTEST_NAP);
                }
            }
            scanning.join()
        });
        let traced = joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        traced.map_err(|error| error.to_string())?
    }
}
