//! The sampling loop. A stint lasts from attaching until a pause, and leaves nothing seized when it ends.

use super::dormant::{Dormancy, Wakefulness};
use super::family::{Births, LoadFile};
use super::pace::{Cost, Pace};
use super::queue::QueueShare;
use super::{Event, MAX_BACKLOG, Options, Shared};
use crate::Result;
use crate::capture::{Capturer, Outcome};
use crate::counter::Hint;
use crate::module::Catalog;
use crate::sys::{self, Tid};
use crate::target::Process;
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

/// Events are passed on this often, so that the other thread wakes seldom.
const BATCH: Duration = Duration::from_millis(50);
/// How long a tick waits for its stops. Those that come later go to a later tick.
const STOP_WAIT: Duration = Duration::from_millis(2);
/// A tick that is this late cannot speak for the time since the last one.
const MAX_LATENESS: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Setup {
    pub root: Arc<Process>,
    pub options: Options,
    pub catalog: Arc<Catalog>,
    pub shared: Arc<Shared>,
    pub events: Sender<Vec<Event>>,
    pub hints: Sender<Hint>,
    pub start: Instant,
}

/// Samples until the run is over.
pub fn sample(setup: &Setup) -> Result<()> {
    let shared = &setup.shared;
    let mut stints = 0;
    loop {
        shared.is_tracing.store(true, Ordering::SeqCst);
        let mut is_over = Ok(shared.should_end.load(Ordering::SeqCst) && stints > 0);
        if !shared.should_pause.load(Ordering::SeqCst) && matches!(is_over, Ok(false)) {
            let (theirs, is_first) = (setup.clone(), stints == 0);
            is_over = crate::stop::trace(setup.root.pid(), move |lifeline| {
                Stint::new(Capturer::new(theirs.options.capture, Arc::clone(&theirs.catalog), lifeline), theirs)
                    .run(is_first)
            });
            stints += 1;
        }
        shared.is_tracing.store(false, Ordering::SeqCst);
        match is_over {
            Ok(false) => std::thread::sleep(Duration::from_millis(5)),
            over => break over.map(drop),
        }
    }
}

struct Member {
    process: Arc<Process>,
    threads: Vec<Followed>,
    /// The number of threads when they were last listed. `None` once one has gone.
    listed: Option<usize>,
    watched: Vec<u64>,
    dormancy: Dormancy,
    /// It was there before we were.
    is_old: bool,
}

struct Followed {
    tid: Tid,
    share: QueueShare,
    wakefulness: Wakefulness,
    /// It has run since we came, and its counters have been asked for.
    is_counted: bool,
    is_pending: bool,
    /// The last tick that found it pending has been reported.
    was_pending: bool,
    is_gone: bool,
}

/// What one tick has seen so far.
#[derive(Default)]
struct Tally {
    pending: u32,
    runnable: u32,
    stops: u32,
    stopped: Duration,
}

struct Stint {
    setup: Setup,
    capturer: Capturer,
    members: Vec<Member>,
    events: Vec<Event>,
    pace: Pace,
    load: LoadFile,
    births: Births,
    /// The CPUs of the machine, and those that we and probably the target may use.
    cpus: (usize, usize),
    cpu_used: Duration,
    has_noted_rate: bool,
}

impl Stint {
    fn new(capturer: Capturer, setup: Setup) -> Stint {
        Stint {
            capturer,
            members: Vec::new(),
            events: Vec::new(),
            pace: Pace::new(setup.options.rate_hz),
            load: LoadFile::open(),
            births: Births::default(),
            cpus: (sys::own::online_cpus(), std::thread::available_parallelism().map_or(1, usize::from)),
            cpu_used: Duration::ZERO,
            has_noted_rate: false,
            setup,
        }
    }

    /// Returns whether the run is over.
    fn run(mut self, is_first: bool) -> bool {
        let (shared, start) = (Arc::clone(&self.setup.shared), self.setup.start);
        let deadline = self.setup.options.duration.map(|duration| start + duration);
        if !is_first {
            self.events.push(Event::Gap { until: start.elapsed().as_micros() as u64 });
        }
        self.adopt(Arc::clone(&self.setup.root), !(is_first && self.setup.options.is_ours));
        let (mut sent, mut is_first_tick) = (start, true);
        let is_over = loop {
            let now = Instant::now();
            let is_last = shared.should_end.load(Ordering::SeqCst) || deadline.is_some_and(|deadline| now >= deadline);
            let is_paused = shared.should_pause.load(Ordering::SeqCst);
            if now > self.pace.next + MAX_LATENESS || (is_paused && !is_last) {
                break is_last;
            }
            if is_last || (now >= self.pace.next && shared.backlog.load(Ordering::Relaxed) < MAX_BACKLOG) {
                self.tick(now, std::mem::take(&mut is_first_tick));
                let is_root_gone =
                    self.members.first().is_none_or(|member| member.process.pid() != self.setup.root.pid());
                if self.members.is_empty() || (is_root_gone && self.setup.options.is_ours) {
                    shared.has_target_exited.store(true, Ordering::SeqCst);
                    break true;
                }
            }
            if is_last {
                break true;
            }
            if !self.events.is_empty() && (now - sent >= BATCH || sent == start) {
                self.send();
                sent = now;
            }
            let due = if self.pace.next > now { self.pace.next } else { now + STOP_WAIT };
            self.capturer
                .wait(deadline.map_or(due, |deadline| deadline.min(due)).saturating_duration_since(Instant::now()));
        };
        self.send();
        is_over
    }

    fn send(&mut self) {
        self.setup.shared.backlog.fetch_add(self.events.iter().map(Event::frames).sum(), Ordering::Relaxed);
        let _ = self.setup.events.send(std::mem::take(&mut self.events));
    }

    fn adopt(&mut self, process: Arc<Process>, is_old: bool) {
        self.events.push(Event::Process(Arc::clone(&process)));
        // Counters report on another thread, and the recorder must have heard of the process by then.
        self.send();
        let _ = self.setup.hints.send(Hint::Process(Arc::clone(&process), is_old));
        self.members.push(Member {
            process,
            threads: Vec::new(),
            listed: None,
            watched: Vec::new(),
            dormancy: Dormancy::default(),
            is_old,
        });
    }

    fn tick(&mut self, began: Instant, is_first: bool) {
        let load = self.load.read();
        if self.setup.options.children {
            for child in
                self.births.new_children(load, |pid| self.members.iter().any(|member| member.process.pid() == pid))
            {
                match child.check_access() {
                    Ok(()) => self.adopt(Arc::new(child), is_first),
                    Err(error) if child.find_live_thread() => self.events.push(Event::Note(error.to_string())),
                    Err(_) => {}
                }
            }
        }
        self.update_members();
        let mut tally = Tally::default();
        for Member { process, threads, dormancy, .. } in &mut self.members {
            let wakeful =
                threads.iter().filter(|thread| !thread.wakefulness.is_dormant(began)).map(|thread| thread.tid);
            dormancy.check(process.pid(), threads.len(), &wakeful.collect::<Vec<_>>(), &mut self.capturer);
        }
        self.look(began, &mut tally, |thread, dormancy| {
            !(dormancy.is_undisturbed && thread.wakefulness.is_dormant(began))
        });
        let limit = Instant::now() + STOP_WAIT.min(self.pace.period() / 2);
        while tally.pending > 0 && Instant::now() < limit {
            self.capturer.wait(Duration::from_micros(250));
            self.look(began, &mut tally, |thread, _| thread.is_pending);
        }
        let due = self.close_members();
        let cpu_now = sys::clock::own_thread();
        let on_machine = load.map_or(0.0, |load| f64::from(load.runnable.saturating_sub(1)) / self.cpus.0 as f64);
        let cost = Cost {
            cpu: cpu_now - std::mem::replace(&mut self.cpu_used, cpu_now),
            stop: tally.stopped / tally.stops.max(1),
            load: on_machine.max(f64::from(tally.runnable + tally.pending) / self.cpus.1 as f64),
        };
        if let Some(why) = self.pace.plan(began, &cost).filter(|_| !self.has_noted_rate) {
            self.events.push(Event::Note(format!("the sampling rate was lowered {why}; times are still measured")));
            self.has_noted_rate = true;
        }
        let lost = u64::from(tally.pending) + self.pace.take_skipped() * u64::from(due);
        self.events.push(Event::Tick {
            at: (began - self.setup.start).as_micros() as u64,
            taken: due - tally.pending,
            due,
            lost,
        });
    }

    /// Finds new threads, and reads the words that are watched.
    fn update_members(&mut self) {
        let to_watch = crate::lock(&self.setup.shared.to_watch).take();
        for Member { process, threads, listed, watched, is_old, .. } in &mut self.members {
            let (pid, count) = (process.pid(), process.thread_count());
            if listed.replace(count) != Some(count) {
                let known: FxHashSet<Tid> = threads.iter().map(|thread| thread.tid).collect();
                for tid in process.live_threads().into_iter().filter(|tid| !known.contains(tid)) {
                    self.capturer.follow(process, tid, *is_old);
                    if !*is_old {
                        let _ = self.setup.hints.send(Hint::Active(pid, tid));
                    }
                    threads.push(Followed {
                        tid,
                        share: QueueShare::default(),
                        wakefulness: Wakefulness::Unseen,
                        is_counted: !*is_old,
                        is_pending: false,
                        was_pending: false,
                        is_gone: false,
                    });
                }
                *is_old = false;
            }
            if let Some(all) = &to_watch {
                *watched = all.iter().filter(|&&(of, _)| of == pid).map(|&(_, address)| address).collect();
                self.capturer.watch(pid, watched.clone());
            }
            let read = |&address: &u64| {
                Some(Event::Watched { pid, address, value: u32::from_le_bytes(process.read_array(address)?) })
            };
            self.events.extend(watched.iter().filter_map(read));
        }
    }

    fn look(&mut self, now: Instant, tally: &mut Tally, is_wanted: impl Fn(&Followed, &Dormancy) -> bool) {
        tally.pending = 0;
        for member in &mut self.members {
            for thread in member.threads.iter_mut().filter(|thread| is_wanted(thread, &member.dormancy)) {
                let outcome = self.capturer.look(thread.tid);
                thread.wakefulness.observe(&outcome, now);
                if !thread.wakefulness.is_dormant(now) && !std::mem::replace(&mut thread.is_counted, true) {
                    let _ = self.setup.hints.send(Hint::Active(member.process.pid(), thread.tid));
                }
                thread.is_pending = matches!(outcome, Outcome::Pending);
                match outcome {
                    Outcome::Unchanged => {}
                    Outcome::Pending => tally.pending += 1,
                    Outcome::Gone => {
                        (thread.is_gone, member.listed) = (true, None);
                        self.events.push(Event::Gone(thread.tid));
                    }
                    Outcome::Captured(capture) => {
                        thread.share.observe(capture.schedule);
                        tally.runnable += u32::from(capture.blocked.is_none());
                        (tally.stops, tally.stopped) =
                            (tally.stops + u32::from(!capture.stopped.is_zero()), tally.stopped + capture.stopped);
                        let is_queued = capture.blocked.is_none() && thread.share.is_queued(capture.is_waking);
                        self.events.push(Event::Captured { pid: member.process.pid(), capture, is_queued });
                    }
                }
            }
        }
    }

    /// Drops what has gone, reports what is pending, and returns how many threads there are.
    fn close_members(&mut self) -> u32 {
        self.members.retain_mut(|Member { process, threads, listed, .. }| {
            let pid = process.pid();
            threads.retain_mut(|thread| {
                if !std::mem::replace(&mut thread.was_pending, thread.is_pending) && thread.is_pending {
                    self.events.push(Event::Pending { pid, tid: thread.tid });
                }
                !thread.is_gone
            });
            if threads.is_empty() {
                *listed = None;
                if !process.find_live_thread() {
                    self.capturer.forget_process(pid);
                    self.events.push(Event::ProcessGone(pid));
                    return false;
                }
            }
            true
        });
        let refusals = self.capturer.take_new_refusals().into_iter();
        self.events.extend(refusals.map(|(pid, refusal)| {
            Event::Note(format!("running threads of process {pid} cannot be stopped: {refusal}"))
        }));
        self.members.iter().map(|member| member.threads.len() as u32).sum()
    }
}
