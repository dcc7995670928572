//! Catching a stray write in the act, with a watchpoint on a later block of the same place.
//!
//! The write may come right after the call that makes or frees the block. So the agent is asked to
//! hold the next such call until the watchpoint is set.

use crate::heap::Site;
use crate::heap::accounting::Accounting;
use crate::heap::channel::HookCall;
use crate::heap::check_tables::TAIL_LENGTH;
use crate::heap::protocol::{Control, event, hold_key};
use crate::heap::words::Words;
use crate::model::misuse::{Fault, Misuse};
use crate::perf::traps::{Breakpoints, Room, Trap, TrapKind, Traps};
use crate::sys::{self, Tid};
use crate::target::Process;
use std::collections::VecDeque;
use std::io;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// So long one block is watched, and so long we wait for a call of one place.
const PATIENCE: Duration = Duration::from_secs(1);
/// So long a hit waits to be borne out by damage.
const PROOF_PATIENCE: Duration = Duration::from_millis(100);
/// After a call has been held, none is for this long, and for so many times as long as it took us.
const LEAST_REST: Duration = Duration::from_millis(20);
const REST_FACTOR: u32 = 20;
/// A fault is given up after so many held calls.
const MAX_TRIES: u32 = 1000;
const MAX_DESCRIPTORS: usize = 256;

/// A fault whose writer is not known.
struct Quarry {
    fault: Fault<u32>,
    /// The record after which a block can be watched, and its stack.
    event: u8,
    stack: u32,
    /// Of the damaged byte: from the end of a block that is in use, or from the start of a freed one.
    offset: u64,
    tries: u32,
}

enum State {
    Resting {
        until: Instant,
    },
    /// The agent is to hold a call of the first quarry.
    Waiting {
        until: Instant,
    },
    Watching(Watch),
}

struct Watch {
    block: u64,
    until: Instant,
    /// When the next call may be held.
    rest_until: Instant,
    writer: Option<Site>,
    /// The block has been looked at since the hit.
    is_examined: bool,
}

pub struct Hunt {
    process: Arc<Process>,
    words: Words,
    /// The first is being hunted.
    quarries: VecDeque<Quarry>,
    state: State,
    /// They are opened for the first watch.
    traps: Option<Breakpoints>,
    is_over: bool,
}

impl Hunt {
    pub fn new(process: &Arc<Process>, words: Words) -> Hunt {
        Hunt {
            process: Arc::clone(process),
            words,
            quarries: VecDeque::new(),
            state: State::Resting {
                until: Instant::now(),
            },
            traps: None,
            is_over: false,
        }
    }

    pub fn add(&mut self, misuse: &Misuse<Site>, accounting: &Accounting) {
        let fault = misuse.fault(|site| site.stack);
        let offset = misuse.kind.change().map_or(0, |change| change.offset);
        let (event, stack, offset) = match (fault.free, fault.allocated) {
            (Some(stack), _) => (event::FREED, stack, offset),
            (None, Some(stack)) => (event::ALLOCATED, stack, offset - misuse.size.unwrap_or(0)),
            (None, None) => return,
        };

        if !self.is_over && accounting.sites.caller(stack).depth != 0 {
            self.quarries.push_back(Quarry {
                fault,
                event,
                stack,
                offset,
                tries: 0,
            });
        }
    }

    /// Ends the hunt for a fault. Returns whether there was one.
    pub fn finish(&mut self, fault: Fault<u32>) -> bool {
        let is_hunted = self.quarries.front().is_some_and(|it| it.fault == fault);
        if is_hunted {
            self.quarries.pop_front();
            self.rest();
        }
        is_hunted
    }

    pub fn end(&mut self) {
        if !self.is_over {
            self.rest();
            self.quarries.clear();
            (self.traps, self.is_over) = (None, true);
        }
    }

    /// Who has written to a block since it is watched.
    pub fn writer_of(&self, block: u64) -> Option<Site> {
        match &self.state {
            State::Watching(watch) if watch.block == block => watch.writer,
            _ => None,
        }
    }

    /// Takes in the record of an allocation or a free.
    #[inline]
    pub fn handle(&mut self, call: &HookCall, accounting: &mut Accounting) {
        match &self.state {
            State::Watching(watch) if watch.block == call.address => self.give_way(),
            State::Waiting { .. } if call.is_held() => self.try_to_watch(call, accounting),
            _ => {}
        }
    }

    /// Does what is due. Returns the watched block once it has had a hit.
    pub fn advance(&mut self, accounting: &mut Accounting) -> Option<u64> {
        let quarry = self.quarries.front()?;
        let now = Instant::now();

        match &self.state {
            State::Resting { until } if now >= *until => {
                let key = hold_key(quarry.event, accounting.sites.caller(quarry.stack).depth);
                self.words.set(offset_of!(Control, hold), key);
                self.state = State::Waiting {
                    until: now + PATIENCE,
                };
            }
            State::Waiting { until } | State::Watching(Watch { until, .. }) if now >= *until => {
                self.give_way()
            }
            _ => self.collect(accounting),
        }

        let State::Watching(watch) = &mut self.state else {
            return None;
        };
        let is_due = watch.writer.is_some() && !watch.is_examined;
        watch.is_examined |= is_due;
        is_due.then_some(watch.block)
    }

    /// Takes the watchpoint's first hit, and then takes the watchpoint out.
    pub fn collect(&mut self, accounting: &mut Accounting) {
        let (State::Watching(watch), Some(traps)) = (&mut self.state, &mut self.traps) else {
            return;
        };
        if watch.writer.is_some() {
            return;
        }

        let mut hits = traps.take(Duration::ZERO).hits.into_iter();
        watch.writer = hits.find_map(|hit| {
            let sample = Some(&hit.sample).filter(|_| hit.pid == self.process.pid())?;
            let stack = (accounting.sites).stack_of_write(sample, &mut accounting.reports)?;
            Some(Site {
                tid: hit.tid,
                stack,
            })
        });
        if watch.writer.is_some() {
            let _ = traps.set_armed(false);
            watch.until = Instant::now() + PROOF_PATIENCE;
        }
    }

    /// Lets the next quarry have its turn.
    fn give_way(&mut self) {
        let quarry = self.quarries.pop_front();
        self.quarries
            .extend(quarry.filter(|it| it.tries < MAX_TRIES));
        self.rest();
    }

    fn rest(&mut self) {
        let until = match &self.state {
            State::Watching(watch) => watch.rest_until,
            _ => Instant::now() + LEAST_REST,
        };
        self.state = State::Resting { until };
        self.words.set(offset_of!(Control, hold), 0);
        self.words.set(offset_of!(Control, watched), 0);
        self.traps.iter_mut().for_each(Breakpoints::clear);
    }

    #[cold]
    fn try_to_watch(&mut self, call: &HookCall, accounting: &mut Accounting) {
        let (began, site) = (Instant::now(), accounting.site(call));
        let Some(quarry) = self.quarries.front_mut() else {
            return;
        };
        quarry.tries += 1;
        let Some(address) = quarry.byte_to_watch(call, site, accounting) else {
            return self.give_way();
        };

        if let Err(error) = self.set_watchpoint(address, site.tid) {
            let why = sys::reason(&error);
            accounting.note(format!(
                "could not tell who makes the stray writes, since no watchpoint can be set: {why}"
            ));
            return self.end();
        }
        self.words.set(offset_of!(Control, watched), call.address);
        self.state = State::Watching(Watch {
            block: call.address,
            until: Instant::now() + PATIENCE,
            rest_until: Instant::now() + LEAST_REST + REST_FACTOR * began.elapsed(),
            writer: None,
            is_examined: false,
        });
    }

    /// If not all threads can have it, the one that has made the call comes first.
    fn set_watchpoint(&mut self, address: u64, caller: Tid) -> io::Result<()> {
        let traps = match &mut self.traps {
            Some(traps) => traps,
            none => none.insert(Breakpoints::open(&self.process, Room::Few)?),
        };
        // These are hits of an earlier watchpoint.
        traps.take(Duration::ZERO);

        let mut threads = self.process.threads();
        fastrand::shuffle(&mut threads);
        threads.sort_by_key(|&tid| tid != caller);
        let kind = TrapKind::Write(1);
        traps.add_to_some(Trap { address, kind }, &threads, MAX_DESCRIPTORS)
    }
}

impl Quarry {
    /// `None` unless the call is of this quarry's place.
    fn byte_to_watch(&self, call: &HookCall, site: Site, accounting: &Accounting) -> Option<u64> {
        if (call.event, site.stack) != (self.event, self.stack) {
            return None;
        }
        if call.event == event::ALLOCATED {
            return call
                .address
                .checked_add(call.size)?
                .checked_add(self.offset);
        }

        let block = accounting.ledger.blocks.get(call.address);
        let allocated = block.map(|block| accounting.ledger.site(block.site).stack);
        let has_byte = block.is_none_or(|block| self.offset < block.size + TAIL_LENGTH);
        (allocated == self.fault.allocated && has_byte)
            .then(|| call.address.wrapping_add(self.offset))
    }
}
