//! `--lock-check`: the orders in which threads take pthread's locks, and the counts of each lock.

mod counts;
mod order;
mod search;
mod takings;

use super::accounting::Accounting;
use super::channel::HookCall;
use super::check_tables::mark::{DOUBTFUL, FOR_READING, INHERITED, RWLOCK};
use super::check_tables::{CHECKS, Checks, LOW_BITS, MAX_HOLDS};
use super::protocol::{STACK_RESERVE, event};
use super::words::Words;
use super::{HeapReport, Site};
use crate::model::lock::Counts;
use crate::module::Placed;
use crate::sys::Tid;
use crate::target::Process;
use counts::Counter;
use order::Orders;
use rustc_hash::FxHashMap;
use std::mem::offset_of;
use std::time::{Duration, Instant};
use takings::{Hold, LockId, Step, Taking};

/// The search for cycles and the reading of the counts take one part in so many of the time at most.
const REST_FACTOR: u32 = 20;
const LEAST_REST: Duration = Duration::from_millis(300);
/// So many threads can be in the middle of telling an order.
const MAX_TELLING: usize = 10_000;

/// What a lock is called by.
#[derive(Clone)]
pub struct LockName {
    pub address: u64,
    pub is_rwlock: bool,
    /// The module among whose variables it is. The process may be gone when it is named.
    pub placed: Option<Placed>,
}

/// A thread has taken a lock while it held another.
pub struct LockEdge {
    pub held: LockName,
    pub taken: LockName,
    /// The thread's id, even if it was gone before it could be looked up. It is 0 if not known.
    pub tid: Tid,
    pub site: Site,
}

pub enum LockReport {
    /// A cycle that can deadlock.
    Order(Vec<LockEdge>),
    /// What has happened since each lock's last report.
    Counts(Vec<(LockName, Counts)>),
    /// Why something may have been missed.
    Gap(String),
}

pub struct LockCheck {
    words: Words,
    /// `None` once something has gone unseen that could make a report wrong.
    orders: Option<Orders>,
    /// The holds that each thread has told of, ahead of the lock that it has taken, and whether each is
    /// [`INHERITED`].
    telling: FxHashMap<Tid, Vec<(Hold, bool)>>,
    /// There will be no later report.
    pub is_at_end: bool,
    counter: Counter,
    gaps: Vec<String>,
    next_report: Instant,
}

impl LockCheck {
    pub fn new(words: Words) -> LockCheck {
        LockCheck {
            counter: Counter::new(words.clone()),
            words,
            orders: Some(Orders::default()),
            telling: FxHashMap::default(),
            is_at_end: false,
            gaps: Vec::new(),
            next_report: Instant::now(),
        }
    }

    #[inline]
    pub fn handle(&mut self, call: &HookCall, accounting: &mut Accounting) {
        let Some(orders) = self
            .orders
            .as_mut()
            .filter(|_| call.event >= event::HOLDING)
        else {
            return;
        };
        let hold = Hold {
            lock: LockId {
                key: call.address & (LOW_BITS | RWLOCK),
                life: call.size & LOW_BITS,
            },
            is_shared: call.address & FOR_READING != 0,
            is_doubtful: call.address & DOUBTFUL != 0,
        };

        match call.event {
            event::HOLDING => {
                if self.telling.len() > MAX_TELLING {
                    self.telling.clear();
                }
                // The holds of an order that found no room for its end are still there.
                let holds = self.telling.entry(call.tid).or_default();
                holds.drain(..holds.len().saturating_sub(MAX_HOLDS));
                holds.push((hold, call.address & INHERITED != 0));
            }
            event::TAKEN => {
                let mut holds = self.telling.remove(&call.tid).unwrap_or_default();
                if let Some(first) = holds.len().checked_sub((call.size >> 48) as usize) {
                    let process = accounting.sites.space().process();
                    let proved = |(mut hold, is_inherited): (Hold, bool)| {
                        let is_sure =
                            || may_hold(process, call.tid, hold.lock.key) && call.is_held();
                        hold.is_doubtful |= is_inherited && !is_sure();
                        hold
                    };
                    orders.takings.add(Taking {
                        held: holds.drain(first..).map(proved).collect(),
                        taken: hold,
                        thread: call.tid,
                        site: accounting.site(call),
                    });
                }
            }
            event::RELEASING => orders.takings.add_unseen_hold(call.tid, hold.lock.key),
            _ => {}
        }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next_report
    }

    /// Reports what is new. `has_skipped` says that a hook has lacked the stack to see a call, and
    /// `tail` is the position up to which the records have been taken.
    pub fn report(&mut self, has_skipped: bool, tail: u64, accounting: &mut Accounting) {
        let began = Instant::now();
        if has_skipped || self.words.get(CHECKS + offset_of!(Checks, lost_releases)) != 0 {
            self.orders = None;
        }

        let sites = &mut accounting.sites;
        let process = sites.space().process();
        let is_in_namespace = process.in_pid_namespace();
        let (may_hold, head) = (|tid, key| may_hold(process, tid, key), || self.words.head());
        let cycles = self
            .orders
            .as_mut()
            .map(|it| it.new_cycles(tail, may_hold, head));

        let mut name = |key: u64| LockName {
            address: key & LOW_BITS,
            is_rwlock: key & RWLOCK != 0,
            placed: sites.module_of_variable(key & LOW_BITS),
        };

        let mut reports = Vec::new();
        for cycle in cycles.unwrap_or_default() {
            let edges = cycle.into_iter().map(|Step { held, taking, .. }| LockEdge {
                held: name(held.lock.key),
                taken: name(taking.taken.lock.key),
                tid: if is_in_namespace {
                    taking.site.tid
                } else {
                    taking.thread
                },
                site: taking.site,
            });
            reports.push(LockReport::Order(edges.collect()));
        }
        let counts = self.counter.take().into_iter();
        let counts = Vec::from_iter(counts.map(|(key, counts)| (name(key), counts)));
        reports.extend((!counts.is_empty()).then_some(LockReport::Counts(counts)));

        accounting
            .reports
            .extend(reports.into_iter().map(HeapReport::Locks));
        self.report_gaps(has_skipped, accounting);
        self.next_report = Instant::now() + LEAST_REST.max(REST_FACTOR * began.elapsed());
    }

    fn report_gaps(&mut self, has_skipped: bool, accounting: &mut Accounting) {
        let has = |field: usize| self.words.get(CHECKS + field) != 0;
        let has_lost_release = has(offset_of!(Checks, lost_releases));
        let orders = self.orders.as_ref();
        let stack = format!(
            "the check of their order ended when a thread had less than {} KiB of its stack left",
            STACK_RESERVE >> 10
        );

        let gaps = [
            (has_skipped, stack.as_str()),
            (
                has_lost_release,
                "the check of their order ended when records were dropped",
            ),
            (
                has(offset_of!(Checks, unordered)),
                "some orders were not checked, since records were dropped, or there were too many \
                 threads or holds",
            ),
            (
                orders.is_some_and(|it| it.takings.is_full),
                "some orders were not checked, since there were too many",
            ),
            (
                orders.is_some_and(|it| it.has_given_up),
                "some cycles of three or more were not searched for, since there were too many ways",
            ),
            (
                has(offset_of!(Checks, has_lifeless)),
                "those that are robust or shared between processes are not checked for their order",
            ),
            (
                self.is_at_end && orders.is_some_and(Orders::has_pending),
                "a cycle is left out, since a thread may have held an outer lock from before the attach",
            ),
            (
                has(offset_of!(Checks, uncounted)) || self.counter.has_left_out,
                "some are not counted, since there were too many",
            ),
        ];
        for (_, gap) in gaps.into_iter().filter(|&(is_there, _)| is_there) {
            if !self.gaps.iter().any(|known| known == gap) {
                self.gaps.push(gap.into());
                let gap = LockReport::Gap(gap.into());
                accounting.reports.push(HeapReport::Locks(gap));
            }
        }
    }
}

/// Whether the lock with this key names the thread as its holder, or has readers, who are not named.
fn may_hold(process: &Process, tid: Tid, key: u64) -> bool {
    /// The offsets of a mutex's `__owner`, and of an rwlock's writer.
    const OWNER: u64 = 8;
    const WRITER: u64 = 24;

    let field = |offset| {
        process
            .read_array((key & LOW_BITS) + offset)
            .map_or(0, Tid::from_ne_bytes)
    };
    if key & RWLOCK == 0 {
        return field(OWNER) == tid;
    }

    // glibc counts readers above three bits of the first field, and before 2.25 in the second.
    field(WRITER) == tid || (field(WRITER) == 0 && (field(0) >> 3 != 0 || field(4) != 0))
}
