//! Pairing the entries of a function with its exits.
//!
//! A call is known by the slot of its return address, which no other live call has, in whichever thread
//! or coroutine. Go moves its stacks, so there a call is known by its goroutine and its return address.
//! A call that an exception leaves is counted, and not timed.

use super::ledger::{Key, Ledger, Reader, Report, Slow};
use super::sites::{MAX_LANDINGS, Sites, call_before};
use crate::arch::exits::{GOROUTINE, TailCalls};
use crate::arch::{self, Registers};
use crate::elf::Svma;
use crate::model::Nanos;
use crate::perf::traps::{Trap, TrapKind, Traps};
use crate::perf::{Hit, RawSample};
use crate::sys::clock;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::io;

/// With more calls than this under way, or abandoned, all are forgotten.
const MAX_OPEN: usize = 1 << 18;
/// So many of the slowest calls of the run are reported, and the slowest since each report.
const SLOWEST: usize = 10;
const DOUBTFUL_PASS: &str = "a call that follows an exception or a tail call cannot be told from a pass of \
    that loop, so calls with such a pass are not timed";

/// What passing one instruction means.
#[derive(Clone, Copy, Default)]
struct Roles {
    is_entry: bool,
    is_return: bool,
    /// Since when it has been watched as a place that calls return to.
    landing_since: Option<Nanos>,
    /// It is the computed call before a landing. Whatever it has called before is over.
    is_call: bool,
}

struct Call {
    key: Key,
    start: Nanos,
    registers: Registers,
    return_address: u64,
    /// The top of its stack, if the rest is inferred. A slow call shows only what is certain.
    top: Option<RawSample>,
    /// A later call may have been taken for a pass of its loop.
    is_doubtful: bool,
}

pub struct Calls {
    roles: FxHashMap<u64, Roles>,
    is_go: bool,
    /// Go may preempt a goroutine as it meets a hardware breakpoint, which it then meets again.
    pub may_repeat_entries: bool,
    tail_calls: TailCalls,
    loops_to_entry: bool,
    can_end_unseen: bool,
    /// The landings that have been tried, and those of them that have yet to get their trap.
    landings: FxHashSet<u64>,
    new_landings: Vec<u64>,
    /// By slot or by goroutine, the innermost last.
    open: FxHashMap<u64, Vec<Call>>,
    open_count: usize,
    /// The slowest calls since the last report, and the lengths of the slowest before. Longest first.
    slowest: Vec<(Nanos, Call)>,
    record_lengths: Vec<Nanos>,
}

impl Calls {
    /// Sets as many of the traps as there is room for.
    pub fn arm(sites: &Sites, is_go: bool, traps: &mut dyn Traps) -> io::Result<Calls> {
        let mut calls = Calls {
            roles: FxHashMap::default(),
            is_go,
            may_repeat_entries: false,
            tail_calls: sites.tail_calls,
            loops_to_entry: sites.loops_to_entry,
            can_end_unseen: sites.can_end_unseen,
            landings: FxHashSet::default(),
            new_landings: Vec::new(),
            open: FxHashMap::default(),
            open_count: 0,
            slowest: Vec::new(),
            record_lengths: Vec::new(),
        };

        let returns = sites.returns.as_deref().unwrap_or_default();
        let landings = &sites.landings[..];
        let needed_landings = if calls.needs_landings() {
            landings
        } else {
            &[]
        };
        let mut choices = vec![(returns, needed_landings), (returns, &[])];
        // Without its returns, a pass of a loop could not be told from a call.
        if !sites.loops_to_entry {
            choices.extend([(&[][..], landings), (&[], &[])]);
        }
        choices.dedup();

        let mut result = Ok(());
        for (returns, landings) in choices {
            calls.roles = roles_of(&sites.entries, returns, landings);
            calls.landings = landings.iter().copied().collect();
            result = traps.add(&Vec::from_iter(calls.roles.iter().map(trap_for)));
            match &result {
                Ok(()) => break,
                Err(error) => log::debug!("cannot set {} traps: {error}", calls.roles.len()),
            }
        }

        if returns.iter().any(|it| !calls.roles.contains_key(it)) {
            calls.tail_calls = TailCalls::Certain;
        }
        result.map(|()| calls)
    }

    /// Whether some calls are seen to end only where they return to.
    pub fn needs_landings(&self) -> bool {
        self.tail_calls == TailCalls::Certain
    }

    fn identity(&self, registers: &Registers, slot: u64) -> u64 {
        let goroutine = registers.get(GOROUTINE).filter(|_| self.is_go);
        goroutine.unwrap_or(slot)
    }

    fn want_landing(&mut self, address: u64) {
        if self.landings.len() < MAX_LANDINGS && self.landings.insert(address) {
            self.new_landings.push(address);
        }
    }

    fn enter(&mut self, hit: Hit, registers: Registers, return_address: u64, ledger: &mut Ledger) {
        if self.open_count >= MAX_OPEN {
            self.note_hole();
        }
        let identity = self.identity(&registers, registers.sp());
        let open = self.open.entry(identity).or_default();
        if let Some(last) = open
            .last_mut()
            .filter(|it| it.return_address == return_address)
        {
            if self.may_repeat_entries && last.registers == registers {
                return;
            }
            if self.loops_to_entry && last.registers.sp() == registers.sp() {
                if self.can_end_unseen && !std::mem::replace(&mut last.is_doubtful, true) {
                    ledger.may_have_missed(DOUBTFUL_PASS);
                }
                return;
            }
        }

        let abandoned = open.pop_if(|_| !self.is_go);
        self.open_count += usize::from(abandoned.is_none());
        let (key, is_inferred) = ledger.count(&hit, "");
        open.push(Call {
            key,
            start: hit.sample.at,
            registers,
            return_address,
            is_doubtful: false,
            top: is_inferred.then_some(hit.sample),
        });

        match (self.tail_calls, abandoned) {
            (TailCalls::Certain, _) => self.want_landing(return_address),
            (TailCalls::Possible, Some(call)) => self.want_landing(call.return_address),
            _ => {}
        }
    }

    /// Takes out the innermost call that returns there, with those that it has left unfinished.
    fn take_call(&mut self, identity: u64, return_address: u64) -> Option<Call> {
        let open = self.open.get_mut(&identity)?;
        let index = open
            .iter()
            .rposition(|it| it.return_address == return_address)?;
        self.open_count -= open.len() - index;
        let call = open.drain(index..).next();
        if open.is_empty() {
            self.open.remove(&identity);
        }
        call
    }

    fn finish(&mut self, call: Call, at: Nanos, ledger: &mut Ledger) {
        if call.is_doubtful {
            return;
        }
        let length = at.saturating_sub(call.start);
        let tally = ledger.tally(call.key);
        tally.add_time(length);
        tally.latencies.add(length);

        let rank = self.slowest.partition_point(|(it, _)| *it >= length);
        if rank < SLOWEST {
            self.slowest.insert(rank, (length, call));
            self.slowest.truncate(SLOWEST);
        }
    }
}

fn roles_of(entries: &[u64], returns: &[u64], landings: &[u64]) -> FxHashMap<u64, Roles> {
    let mut roles = FxHashMap::<u64, Roles>::default();
    for &address in entries {
        roles.entry(address).or_default().is_entry = true;
    }
    for &address in returns {
        roles.entry(address).or_default().is_return = true;
    }
    for &address in landings {
        roles.entry(address).or_default().landing_since = Some(0);
    }
    roles
}

fn trap_for((&address, roles): (&u64, &Roles)) -> Trap {
    let kind = match roles.is_entry {
        true => TrapKind::Entry,
        false => TrapKind::Exit,
    };
    Trap { address, kind }
}

impl Reader for Calls {
    fn read(&mut self, hit: Hit, ledger: &mut Ledger) {
        let Some(registers) = hit.sample.registers else {
            return;
        };
        let (pc, sp, at) = (registers.pc(), registers.sp(), hit.sample.at);
        let roles = self.roles.get(&pc).copied().unwrap_or_default();
        let return_address = arch::return_address_at_edge(&registers, &hit.sample).unwrap_or(0);

        // An older call may have ended before the trap was there, and the thread have come another way.
        if let Some(since) = roles.landing_since
            && let identity = self.identity(&registers, arch::return_address_slot(sp))
            && let Some(call) = self.take_call(identity, pc).filter(|it| it.start >= since)
        {
            self.finish(call, at, ledger);
        }
        if roles.is_call
            && let Some(abandoned) = self.open.remove(&arch::return_address_slot(sp))
        {
            self.open_count -= abandoned.len();
        }
        if roles.is_entry {
            self.enter(hit, registers, return_address, ledger);
        }
        if roles.is_return
            && let Some(call) = self.take_call(self.identity(&registers, sp), return_address)
        {
            self.finish(call, at, ledger);
        }
    }

    fn note_hole(&mut self) {
        self.open.clear();
        self.open_count = 0;
    }

    fn end_batch(&mut self, traps: &mut dyn Traps, ledger: &mut Ledger) {
        for address in std::mem::take(&mut self.new_landings) {
            // The address is from the target's stack, and a trap must not go just anywhere.
            let call = ledger.space.module_at(address).and_then(|placed| {
                let call = call_before(&placed.module, placed.svma(address).0)?;
                Some(call.is_computed.then(|| placed.address(Svma(call.address))))
            });
            let Some(computed_call) = call else {
                continue;
            };

            let kind = TrapKind::Exit;
            let needed = computed_call
                .into_iter()
                .chain([address])
                .filter(|it| !self.roles.contains_key(it));
            let needed = Vec::from_iter(needed.map(|address| Trap { address, kind }));
            if let Err(error) = traps.add(&needed) {
                log::debug!("calls that return to {address:#x} are not timed: {error}");
                continue;
            }
            self.roles.entry(address).or_default().landing_since = Some(clock::now());
            if let Some(call) = computed_call {
                self.roles.entry(call).or_default().is_call = true;
            }
        }
    }

    fn report(&mut self, ledger: &mut Ledger, _: bool) {
        for (rank, (length, mut call)) in self.slowest.drain(..).enumerate() {
            let is_record = self
                .record_lengths
                .get(SLOWEST - 1)
                .is_none_or(|&it| length > it);
            if rank > 0 && !is_record {
                break;
            }
            self.record_lengths.push(length);
            self.record_lengths.sort_unstable_by_key(|&it| Reverse(it));
            self.record_lengths.truncate(SLOWEST);

            if let Some(top) = &call.top {
                let certain = ledger.stacks.unwind(top, &mut ledger.space);
                call.key.stack = ledger.stacks.key_of(certain);
            }
            ledger.reports.push(Report::Slow(Slow {
                key: call.key,
                start: call.start,
                length,
                has_thread_to_itself: !self.is_go,
            }));
        }
    }
}
