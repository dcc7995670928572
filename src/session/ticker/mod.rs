//! The sampling loop. It runs from attaching until a pause, and leaves nothing seized and no event
//! open when it ends.

mod budget;
mod dormant;
mod family;
mod intake;
mod listener;
mod looks;
mod pace;
mod preemptions;
mod probing;
mod remappings;
mod roster;
mod switches;
mod usage;

use super::observation::{Event, Origin, Spacing, Tick};
use super::{MAX_BACKLOG, Options, Shared};
use crate::capture::{Capturer, Words, read_words};
use crate::counters::Hint;
use crate::model::{Nanos, SECOND, record};
use crate::module::Catalog;
use crate::perf::{self, Feed, FeedOptions};
use crate::stop::{self, cuts};
use crate::sys::{self, Tid};
use crate::target::thread::Schedule;
use crate::target::{Process, Shortage};
use crate::{Error, Result};
use family::{Births, LoadFile};
use listener::Listener;
use looks::{Conditions, Looks, Tally};
use pace::{Cost, Pace};
use probing::{Probing, Runnable};
use roster::Roster;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use usage::Usage;

/// Events are passed on this often, so that the other thread wakes seldom.
const BATCH: Duration = Duration::from_millis(100);
/// How long a tick waits for its stops. Those that come later go to a later tick.
const STOP_WAIT: Duration = Duration::from_millis(2);
/// The rings of a feed are emptied at least this often, whatever the rate.
const LISTEN_INTERVAL: Duration = Duration::from_millis(20);
/// For this long, the samples of a child that has mapped no code are unwound with the code of its
/// parent.
const FORK_YOUTH: Nanos = SECOND / 5;
const LOOKS_BETWEEN_PULLS: usize = 256;
/// After so many ticks in a row that ran out of descriptors, sampling ends.
const MAX_SHORT_TICKS: u32 = 5;

const WITHOUT_KERNEL: &str = "time in the kernel has no stack, and time waiting for a CPU is shown where the thread \
                              ran; to tell more takes root or CAP_PERFMON";

#[derive(Clone)]
pub struct Setup {
    pub root: Arc<Process>,
    pub options: Options,
    pub catalog: Arc<Catalog>,
    pub shared: Arc<Shared>,
    pub events: Sender<Vec<Event>>,
    pub hints: Sender<Hint>,
}

/// Why a ticker has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    RunIsOver,
    Paused,
}

/// Samples until the run is over.
pub fn sample(setup: &Setup) -> Result<()> {
    let shared = &setup.shared;
    let mut is_first = true;
    loop {
        if shared.should_end.load(Ordering::SeqCst) && !is_first {
            return Ok(());
        }

        shared.is_tracing.store(true, Ordering::SeqCst);
        let mut ending = Ok(Ending::Paused);
        if !shared.should_pause.load(Ordering::SeqCst) {
            let (theirs, is_first) = (setup.clone(), std::mem::take(&mut is_first));
            let work = move |watchdog| Ticker::new(theirs, watchdog, is_first)?.run();
            ending = stop::trace(setup.root.pid(), work).flatten();
        }
        shared.is_tracing.store(false, Ordering::SeqCst);

        if ending? == Ending::RunIsOver {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

struct Ticker {
    setup: Setup,
    capturer: Capturer,
    roster: Roster,
    /// Both are there if perf events serve.
    perf: Option<(Listener, Probing)>,
    usage: Usage,
    pace: Pace,
    load: LoadFile,
    births: Births,
    events: Vec<Event>,
    has_schedules: bool,
    /// When the last tick began. `None` before the first.
    last_tick: Option<Nanos>,
    /// Where the children come from that are there at the first tick.
    first_origin: Origin,
    /// The CPU time of the present tick that unwinding took, which has a budget of its own.
    unwinding: Nanos,
    short_ticks: u32,
    has_stopped_running: bool,
}

impl Ticker {
    fn new(setup: Setup, watchdog: Arc<stop::Watchdog>, is_first: bool) -> Result<Ticker> {
        let options = &setup.options;
        let is_new = is_first && options.is_ours;
        let own_schedule = std::fs::read("/proc/thread-self/schedstat").unwrap_or_default();

        let mut ticker = Ticker {
            capturer: Capturer::new(options.capture, Arc::clone(&setup.catalog), watchdog),
            roster: Roster::default(),
            perf: None,
            usage: Usage::new(options.children),
            pace: Pace::new(options.rate_hz),
            load: LoadFile::open(),
            births: Births::default(),
            events: Vec::new(),
            has_schedules: Schedule::parse(&own_schedule).is_some(),
            last_tick: None,
            first_origin: if is_new {
                Origin::After(options.start.at)
            } else {
                Origin::Old
            },
            unwinding: 0,
            short_ticks: 0,
            has_stopped_running: false,
            setup,
        };
        ticker.open_feed()?;

        if !is_first {
            ticker.events.push(Event::Gap {
                until: sys::clock::now(),
            });
        }
        let origin = if is_new {
            Origin::Born(ticker.setup.options.start.at)
        } else {
            Origin::Old
        };
        ticker.adopt(Arc::clone(&ticker.setup.root), origin);
        Ok(ticker)
    }

    fn open_feed(&mut self) -> Result<()> {
        let Options {
            ref plan,
            rate_hz,
            children,
            feed_files,
            ..
        } = self.setup.options;
        let pid = self.setup.root.pid();
        let open = |access| match self.setup.options.early_feed.take(pid) {
            Some(feed) => Ok(feed),
            None => Feed::open(FeedOptions {
                access,
                rate_hz,
                pid,
                children,
                files: feed_files,
            }),
        };

        let why_not = match plan.perf.map(open) {
            Some(Ok(feed)) => {
                let access = feed.access();
                self.perf = Some((Listener::new(feed, children), Probing::new(access)));
                self.events.push(Event::Capture(record::Capture::Perf));
                self.events
                    .extend((!access.with_kernel).then(|| Event::Note(WITHOUT_KERNEL.into())));
                return Ok(());
            }
            Some(Err(error)) => Some(perf::why_refused(&error, false)),
            None => plan.why_no_perf.clone(),
        };

        if plan.may_stop {
            self.events.push(Event::Capture(record::Capture::Ptrace));
        }
        self.events.extend(
            why_not
                .map(|why| plan.without_perf(&why))
                .transpose()?
                .map(Event::Note),
        );
        Ok(())
    }

    fn run(mut self) -> Result<Ending> {
        let (shared, start) = (
            Arc::clone(&self.setup.shared),
            self.setup.options.start.instant,
        );
        let deadline = self.setup.options.duration.map(|duration| start + duration);
        let mut sent: Option<Instant> = None;

        let ending = loop {
            let now = Instant::now();
            let is_last = shared.should_end.load(Ordering::SeqCst)
                || deadline.is_some_and(|deadline| now >= deadline);
            let is_paused = shared.should_pause.load(Ordering::SeqCst);
            let is_due =
                now >= self.pace.next && shared.backlog.load(Ordering::Relaxed) < MAX_BACKLOG;

            if is_last || is_paused || is_due {
                match self.tick(now, is_last || is_paused) {
                    Ok(None) if is_last => break Ok(Ending::RunIsOver),
                    Ok(None) if is_paused => break Ok(Ending::Paused),
                    Ok(None) => {}
                    Ok(Some(ending)) => break Ok(ending),
                    Err(error) => break Err(error),
                }
            } else {
                self.listen_between_ticks();
            }

            if sent.is_none_or(|sent| now - sent >= BATCH) {
                self.send();
                sent = Some(now);
            }

            let next = if is_due || self.pace.next > now {
                self.pace.next
            } else {
                now + STOP_WAIT
            };
            let until = deadline.map_or(next, |deadline| deadline.min(next));
            self.capturer.wait(
                until
                    .saturating_duration_since(Instant::now())
                    .min(LISTEN_INTERVAL),
            );
        };

        self.send();
        ending
    }

    fn send(&mut self) {
        if !self.events.is_empty() {
            self.setup.shared.backlog.fetch_add(
                self.events.iter().map(Event::frames).sum(),
                Ordering::Relaxed,
            );
            let _ = self.setup.events.send(std::mem::take(&mut self.events));
        }
    }

    /// While the recorder is behind, the rings are left to fill, and the kernel counts what it
    /// drops.
    fn listen_between_ticks(&mut self) {
        let has_room = self.setup.shared.backlog.load(Ordering::Relaxed) < MAX_BACKLOG;
        if let Some((listener, _)) = self.perf.as_mut().filter(|_| has_room) {
            listener.listen(&mut self.roster);
            self.adopt_newborn();
            self.deliver();
        }
    }

    fn deliver(&mut self) {
        if let Some((listener, _)) = &mut self.perf {
            self.unwinding += listener.deliver(&mut self.roster, &mut self.capturer);
        }
    }

    /// `Some` if this was the ticker's last.
    fn tick(&mut self, began: Instant, is_last: bool) -> Result<Option<Ending>> {
        let (woke, shortage) = (sys::clock::now(), Shortage::watch());

        // What is read before the records and the looks is sure to be covered by them.
        let watched = self.read_watched_words();
        let used = self.is_usage_due(woke, is_last).then(|| self.usage.total());
        self.roster.has_lost_thread &= used.is_none();

        if let Some((listener, probing)) = &mut self.perf {
            listener.listen(&mut self.roster);
            probing.collect(&self.roster, listener);
        }
        self.adopt_newborn();
        self.find_children();
        self.deliver();

        let are_all_listed = self.list_threads(woke);
        self.attach_to_feed();
        let (tally, are_all_seen) = self.look(woke, is_last, used.is_some());
        self.probe(&tally, woke);
        self.usage.start();

        self.report(
            &tally,
            watched,
            used.filter(|_| are_all_listed && are_all_seen),
        );
        self.plan_next(began, &tally);
        self.check_descriptors(shortage)?;
        Ok(self.close_tick(woke, shortage))
    }

    fn spacing(&self) -> Spacing {
        let looks = self.pace.interval().as_nanos() as Nanos;
        let feed = self.perf.as_ref().map(|(listener, _)| &listener.feed);
        Spacing {
            looks,
            running: feed.map_or(looks, Feed::period),
            misses_brief_threads: feed.is_some_and(|feed| !feed.is_by_cpu()),
        }
    }

    fn read_watched_words(&mut self) -> Vec<(Tid, Words)> {
        if let Some(all) = crate::lock(&self.setup.shared.to_watch).take() {
            for (&pid, member) in &mut self.roster.members {
                member.watched = all
                    .iter()
                    .filter(|&&(of, _)| of == pid)
                    .map(|&(_, address)| address)
                    .collect();
                self.capturer.watch(pid, member.watched.clone());
            }
        }

        let watching = self
            .roster
            .members
            .iter()
            .filter(|(_, member)| !member.watched.is_empty());
        watching
            .map(|(&pid, member)| (pid, read_words(&member.process, &member.watched)))
            .collect()
    }

    /// The total is of use only in a tick that accounts for every thread.
    fn is_usage_due(&self, now: Nanos, is_last: bool) -> bool {
        let members = || self.roster.members.values();
        let may_be_unseen =
            self.roster.has_lost_thread || members().any(|member| !member.is_in_step);
        let is_whole =
            members().all(|member| member.is_in_step || member.dormancy.budget.allows(now));
        is_last || (may_be_unseen && is_whole && self.usage.budget.allows(now))
    }

    /// Looks at the threads that are due, and at those that may have run unnoticed. Returns also
    /// whether that covers all.
    fn look(&mut self, woke: Nanos, is_last: bool, is_exact: bool) -> (Tally, bool) {
        let listener = self.perf.as_ref().map(|(listener, _)| listener);
        let conditions = Conditions {
            woke,
            last_woke: self.last_tick.unwrap_or(woke),
            spacing: self.spacing(),
            cpu: sys::own::cpu(),
            is_exact,
            has_feed: listener.is_some(),
            switches_to: listener
                .filter(|listener| listener.has_switches)
                .map(|listener| listener.heard_to),
            lacks_kernel: listener.is_some_and(|listener| !listener.feed.access().with_kernel),
            may_stop: self.setup.options.plan.may_stop,
            has_schedules: self.has_schedules,
            samples_events: !self.setup.options.sampled.events.is_empty(),
        };
        let mut looks = Looks {
            roster: &mut self.roster,
            capturer: &mut self.capturer,
            conditions,
            tally: Tally::default(),
        };

        // A thread that is looked at late has been disturbed by us, so none is always the last. New
        // ones come first, since they may not last long.
        let mut due: Vec<Tid> = looks.roster.due.iter().copied().collect();
        if self.last_tick.is_some() {
            fastrand::shuffle(&mut due);
            due.sort_by_key(|tid| looks.roster.threads[tid].looks > 0);
        }
        for (index, tid) in due.into_iter().enumerate() {
            looks.look(tid);
            if let Some((listener, _)) = self
                .perf
                .as_mut()
                .filter(|_| (index + 1).is_multiple_of(LOOKS_BETWEEN_PULLS))
            {
                listener.pull(looks.roster);
            }
        }

        let are_all_seen = looks.sweep(is_last);
        looks.await_pending(STOP_WAIT.min(self.pace.interval() / 2));
        (looks.tally, are_all_seen)
    }

    fn probe(&mut self, tally: &Tally, woke: Nanos) {
        let runnable = Runnable {
            tids: &tally.fed,
            woke,
            interval: self.spacing().looks,
        };
        if let Some((listener, probing)) = &mut self.perf {
            probing.probe_holders(&runnable, &mut self.roster, listener);
            probing.probe_queued(
                &runnable,
                &mut self.roster,
                &self.capturer,
                &listener.preemptions,
            );
        }
        self.deliver();
    }

    fn report(&mut self, tally: &Tally, watched: Vec<(Tid, Words)>, used: Option<Nanos>) {
        for &(pid, tid) in &tally.activated {
            let _ = self.setup.hints.send(Hint::Active(pid, tid));
        }
        if tally.has_stopped_running && !std::mem::replace(&mut self.has_stopped_running, true) {
            self.events.push(Event::Capture(record::Capture::Ptrace));
        }
        for (pid, refusal) in self.capturer.take_new_refusals() {
            self.events.push(Event::Note(format!(
                "running threads of process {pid} cannot be stopped: {refusal}"
            )));
        }
        self.events
            .extend(cuts::take_new().into_iter().map(Event::Cut));

        self.events.push(Event::Tick(Tick {
            at: sys::clock::now(),
            spacing: self.spacing(),
            observations: std::mem::take(&mut self.roster.observations),
            watched,
            used,
            threads: self.roster.threads.len() as u32,
            pending: tally.pending.len() as u32,
            lost: self.perf.as_mut().map_or(0, |(listener, _)| {
                std::mem::take(&mut listener.lost_samples)
            }),
        }));
    }

    fn plan_next(&mut self, began: Instant, tally: &Tally) {
        let cost = Cost {
            exempt: Duration::from_nanos(std::mem::take(&mut self.unwinding)),
            stop: tally.stopped / tally.stops.max(1),
            runnable: tally.fed.len() + tally.pending.len() + tally.others_runnable as usize,
            runnable_on_machine: self.load.runnable_lately(began).saturating_sub(1) as usize,
        };
        if let Some(why) = self.pace.end_tick(began, &cost) {
            self.events.push(Event::Note(format!(
                "the sampling rate was lowered {why}; times are still measured"
            )));
        }
    }

    /// The files that are kept open for speed are given up first.
    fn check_descriptors(&mut self, shortage: Shortage) -> Result<()> {
        if !shortage.has_occurred() {
            self.short_ticks = 0;
            return Ok(());
        }

        self.capturer.close_files();
        self.roster
            .members
            .values_mut()
            .for_each(|member| member.listed = None);
        self.short_ticks += 1;
        if self.short_ticks < MAX_SHORT_TICKS {
            Ok(())
        } else {
            Err(Error::OutOfDescriptors)
        }
    }

    /// Drops the processes that have exited. `Some` if the ticker has to end.
    fn close_tick(&mut self, woke: Nanos, shortage: Shortage) -> Option<Ending> {
        let Roster {
            members,
            threads,
            due,
            newborn,
            forks,
            ..
        } = &mut self.roster;
        forks.retain(|_, (parent, born)| members.contains_key(parent) && woke < *born + FORK_YOUTH);
        newborn.retain(|&pid| due.iter().any(|tid| threads[tid].pid == pid));
        members.retain(|&pid, member| {
            if !member.tids.is_empty() {
                return true;
            }
            member.listed = None;
            let stays = member.process.find_live_thread() || shortage.has_occurred();
            if !stays {
                self.capturer.forget_process(pid);
                self.usage.remove(pid);
                self.events.push(Event::ProcessGone(pid));
            }
            stays
        });

        if members.is_empty()
            || (self.setup.options.is_ours && !members.contains_key(&self.setup.root.pid()))
        {
            // `/proc` rounds the time of collected children to hundredths of a second, and may not
            // have been read lately.
            let is_whole_family =
                self.setup.options.is_ours && self.setup.options.children && members.is_empty();
            let used = is_whole_family
                .then(|| sys::clock::of_exited_child(self.setup.root.pid()))
                .flatten();
            self.events
                .extend(used.map(|used| Event::Used(used.as_nanos() as Nanos)));

            self.setup
                .shared
                .has_target_exited
                .store(true, Ordering::SeqCst);
            return Some(Ending::RunIsOver);
        }

        // A new ticker opens its events for the target's new cgroup.
        let is_new_second = self
            .last_tick
            .replace(woke)
            .is_some_and(|last| last / SECOND != woke / SECOND);
        let feed = self.perf.as_ref().map(|(listener, _)| &listener.feed);
        (is_new_second && feed.is_some_and(Feed::has_lost_target)).then_some(Ending::Paused)
    }
}
