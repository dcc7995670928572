//! `--lock-check`: the orders in which threads take pthread's locks, and the counts of each lock.

mod counts;
mod order;

use super::accounting::Accounting;
use super::channel::HookCall;
use super::check_tables::mark::{DOUBTFUL, FOR_READING, RWLOCK};
use super::check_tables::{CHECKS, Checks, LOW_BITS, MAX_HOLDS};
use super::protocol::{STACK_RESERVE, event};
use super::words::Words;
use super::{HeapReport, Site};
use crate::model::lock::Counts;
use crate::module::Placed;
use crate::sys::Tid;
use counts::Counter;
use order::{Hold, LockId, Orders, Taking};
use rustc_hash::FxHashMap;
use std::mem::offset_of;
use std::time::{Duration, Instant};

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
    /// The holds that each thread has told of, ahead of the lock that it has taken.
    telling: FxHashMap<Tid, Vec<Hold>>,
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
                holds.push(hold);
            }
            event::TAKEN => {
                let mut holds = self.telling.remove(&call.tid).unwrap_or_default();
                if let Some(first) = holds.len().checked_sub((call.size >> 48) as usize) {
                    orders.add(Taking {
                        held: holds.split_off(first),
                        taken: hold,
                        thread: call.tid,
                        site: accounting.site(call),
                    });
                }
            }
            event::RELEASING => orders.add_unseen_hold(call.tid, hold.lock.key),
            _ => {}
        }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next_report
    }

    /// Reports what is new. `has_skipped` says that a hook has lacked the stack to see a call.
    pub fn report(&mut self, has_skipped: bool, accounting: &mut Accounting) {
        let began = Instant::now();
        self.report_gaps(has_skipped, accounting);

        let sites = &mut accounting.sites;
        let is_in_namespace = sites.space().process().in_pid_namespace();
        let mut name = |key: u64| LockName {
            address: key & LOW_BITS,
            is_rwlock: key & RWLOCK != 0,
            placed: sites.module_of_variable(key & LOW_BITS),
        };

        let mut reports = Vec::new();
        for cycle in self.orders.iter_mut().flat_map(Orders::new_cycles) {
            let edges = cycle.into_iter().map(|step| LockEdge {
                held: name(step.held.key),
                taken: name(step.taken.key),
                tid: if is_in_namespace {
                    step.site.tid
                } else {
                    step.thread
                },
                site: step.site,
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
                orders.is_some_and(|it| it.is_full),
                "some orders were not checked, since there were too many",
            ),
            (
                orders.is_some_and(|it| it.has_given_up),
                "some cycles of three or more were not searched for, since there were too many ways",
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

        if has_skipped || has_lost_release {
            self.orders = None;
        }
    }
}
