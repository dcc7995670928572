//! What each record of the agent means for the ledger, the check for misuse and the reports.

use super::channel::{Calls, HookCall};
use super::ledger::{Ledger, Resizing, Unmapped};
use super::misuse::{Checker, Free, RecentFrees};
use super::plan::Plan;
use super::protocol::{STACK_RESERVE, event};
use super::sites::Sites;
use super::{HeapReport, Options, Site};
use crate::sys::{Tid, page_size};
use crate::target::Process;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

/// Beyond this many, the target's thread ids are looked up afresh.
const MAX_THREAD_IDS: usize = 100_000;

/// All that is known of one program's heap.
pub struct Accounting {
    options: Options,
    /// The times of reports are counted from here.
    start: Instant,
    pub sites: Sites,
    pub ledger: Ledger,
    pub recent_frees: RecentFrees,
    checker: Checker,
    checks_families: bool,
    /// Every way into the allocator that the program uses has a hook.
    sees_all_calls: bool,
    thread_ids: ThreadIds,
    /// What each thread's last `munmap` or `mremap` has cut out of the tracked mappings.
    unmapped: FxHashMap<Tid, Unmapped>,
    /// The calls that we have missed for any reason, as far as they have been reported.
    missed: Calls,
    /// The allocations for which the ledger had no room.
    refused: u64,
    /// The calls of threads whose stacks were nearly full.
    skipped: Calls,
    /// The process has called `exit`, and waits for us.
    pub is_exiting: bool,
    /// What has not been sent yet.
    pub reports: Vec<HeapReport>,
}

impl Accounting {
    pub fn new(
        process: &Arc<Process>,
        options: Options,
        plan: &Plan,
        sites: Sites,
        start: Instant,
    ) -> Accounting {
        let check = options.check && plan.unhooked.is_empty();
        let started = HeapReport::Started(Options { check, ..options }, plan.strays.checks);
        let mut reports = vec![started];
        reports.extend(plan.notes.iter().cloned().map(HeapReport::Note));

        Accounting {
            options,
            start,
            sites,
            ledger: Ledger::new(options.interval),
            recent_frees: RecentFrees::default(),
            checker: Checker::default(),
            checks_families: plan.has_plain_new,
            sees_all_calls: plan.unhooked.is_empty(),
            thread_ids: ThreadIds::new(process),
            unmapped: FxHashMap::default(),
            missed: Calls::default(),
            refused: 0,
            skipped: Calls::default(),
            is_exiting: false,
            reports,
        }
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.reports.push(HeapReport::Note(text.into()));
    }

    pub fn report_changes(&mut self) {
        if !self.options.heap {
            return;
        }
        let at = self.start.elapsed().as_micros() as u64;
        let changes = self.ledger.take_changes();
        self.reports.push(HeapReport::Changes(at, changes));
    }

    /// Takes in the agent's count of the calls that it skipped for lack of stack.
    pub fn update_skipped(&mut self, skipped: Calls) {
        if self.options.heap && self.skipped.is_zero() && !skipped.is_zero() {
            self.note(format!(
                "a thread had less than {} KiB of its stack left, so its calls were not tracked, \
                 and count as dropped",
                STACK_RESERVE >> 10
            ));
        }
        self.skipped = skipped;
    }

    /// Takes in the agent's count of the calls for which the ring had no room, and reports all that
    /// has been missed since the last time.
    pub fn update_dropped(&mut self, dropped: Calls) {
        let allocations = dropped.allocations.saturating_add(self.refused);
        let missed = Calls {
            allocations: allocations.saturating_add(self.skipped.allocations),
            frees: dropped.frees.saturating_add(self.skipped.frees),
        };
        if missed == self.missed || !self.options.heap {
            return;
        }

        self.reports.push(HeapReport::Dropped {
            allocations: missed.allocations.saturating_sub(self.missed.allocations),
            frees: missed.frees.saturating_sub(self.missed.frees),
        });
        if self.is_checking() {
            self.note("the check for misuse ended when records were dropped");
        }
        self.missed = missed;
    }

    /// Whether a scan for leaks can rely on the records. After a missed free, a freed block counts
    /// as live. After a missed allocation in exact tracking, live memory may count as freed.
    pub fn is_complete(&self) -> bool {
        self.missed.frees == 0 && (self.missed.allocations == 0 || !self.options.is_exact())
    }

    pub fn is_checking(&self) -> bool {
        self.options.check && self.sees_all_calls && self.missed.is_zero()
    }

    pub fn handle(&mut self, call: &HookCall) {
        match call.event {
            event::EXITING => self.is_exiting = true,
            _ if !self.options.heap => {}
            event::ALLOCATED => self.allocate(call),
            event::FREED | event::RESIZING => self.free(call),
            event::KEPT => self.keep(call),
            event::INTENT if self.is_checking() => self.checker.note_intent(call),
            event::MAPPED | event::REMAPPED => self.map(call),
            event::UNMAPPED => self.unmap(call),
            event::STILL_MAPPED => self.map_again(call),
            _ => {}
        }
    }

    pub fn site(&mut self, call: &HookCall) -> Site {
        let stack = self.sites.stack_of(call, &mut self.reports);
        let tid = self.thread_ids.ours(call.tid);
        Site { tid, stack }
    }

    fn allocate(&mut self, call: &HookCall) {
        let site = self.site(call);
        self.recent_frees.forget(call.address);
        if self.sites.caller(site.stack).is_nested {
            return;
        }

        let family = if self.is_checking() && self.checks_families {
            let caller = self.sites.caller(site.stack);
            self.checker.family_of_allocation(call, caller)
        } else {
            None
        };

        if !self.ledger.resizing.is_empty() {
            self.ledger.resizing.remove(&call.tid);
        }

        let site = self.ledger.site_id(site);
        if !self.ledger.allocate(call.address, call.size, site, family) {
            self.refused += 1;
        }
    }

    fn free(&mut self, call: &HookCall) {
        let site = self.is_checking().then(|| self.site(call));
        if let Some(site) = site {
            // A built-in allocator that frees a block again, on its way or from a cache, is not at fault.
            let caller = self.sites.caller(site.stack);
            if !caller.is_nested && !caller.is_allocator {
                self.check_free(call, site);
            } else if self.ledger.blocks.get(call.address).is_none() {
                return;
            }
        }
        if self.ledger.is_at_peak() {
            self.report_changes();
        }

        let address = call.address;
        let block = self.ledger.free(address);
        if let Some(block) = block
            && call.event == event::RESIZING
        {
            let resizing = Resizing { address, block };
            self.ledger.resizing.insert(call.tid, resizing);
        }

        // With sampling we would not see an address being used again.
        let is_wanted = self.options.check || (self.options.leaks && block.is_some());
        if self.options.is_exact() && is_wanted {
            self.recent_frees.add(address, block, site);
        }
    }

    fn check_free(&mut self, call: &HookCall, site: Site) {
        let caller = self.sites.caller(site.stack);
        let free = Free {
            address: call.address,
            site,
            family: self
                .checker
                .family_of_free(call, caller)
                .filter(|_| self.checks_families),
        };
        if let Some(misuse) = self.checker.check(free, &self.ledger, &self.recent_frees) {
            self.reports.push(HeapReport::Misuse(misuse));
        }
    }

    /// Brings back the block that a failed `realloc` has left as it was.
    fn keep(&mut self, call: &HookCall) {
        self.recent_frees.forget(call.address);
        if let Some(Resizing { address, block }) = self.ledger.resizing.remove(&call.tid)
            && address == call.address
        {
            self.ledger.enter(address, block);
        }
    }

    /// The result of `mremap` is tracked only if the mapping was before. It may be a file's.
    fn map(&mut self, call: &HookCall) {
        if call.event == event::REMAPPED && !self.unmapped.contains_key(&call.tid) {
            return;
        }

        let site = self.site(call);
        if !self.sites.caller(site.stack).is_allocator {
            let site = self.ledger.site_id(site);
            self.ledger.map(pages_of(call), site);
        }
    }

    fn unmap(&mut self, call: &HookCall) {
        let unmapped = self.ledger.unmap(pages_of(call));
        if self.unmapped.len() >= MAX_THREAD_IDS {
            self.unmapped.clear();
        }
        if unmapped.is_empty() {
            self.unmapped.remove(&call.tid);
        } else {
            self.unmapped.insert(call.tid, unmapped);
        }
    }

    fn map_again(&mut self, call: &HookCall) {
        for (pages, site) in self.unmapped.get(&call.tid).into_iter().flatten() {
            self.ledger.map(pages.clone(), *site);
        }
    }
}

/// The kernel rounds the length of a mapping up to whole pages.
fn pages_of(call: &HookCall) -> Range<u64> {
    let mask = page_size() - 1;
    let end = call.address.saturating_add(call.size);
    call.address..end.saturating_add(mask) & !mask
}

/// From the ids that the target has for its threads to ours, which differ across pid namespaces.
struct ThreadIds {
    process: Arc<Process>,
    known: FxHashMap<Tid, Tid>,
}

impl ThreadIds {
    fn new(process: &Arc<Process>) -> ThreadIds {
        let mut known = FxHashMap::default();
        if let Some(theirs) = process.own_tid(process.pid()) {
            known.insert(theirs, process.pid());
        }
        ThreadIds {
            process: Arc::clone(process),
            known,
        }
    }

    /// 0 for a thread that is gone.
    fn ours(&mut self, theirs: Tid) -> Tid {
        match self.known.get(&theirs) {
            Some(&tid) => tid,
            None => self.look_up(theirs),
        }
    }

    #[cold]
    fn look_up(&mut self, theirs: Tid) -> Tid {
        if self.known.len() >= MAX_THREAD_IDS {
            self.known.clear();
        }

        if self.process.in_pid_namespace() {
            self.add_new_threads();
        } else if self.process.stat(theirs).is_some() {
            self.known.insert(theirs, theirs);
        }
        *self.known.entry(theirs).or_insert(0)
    }

    fn add_new_threads(&mut self) {
        let met: FxHashSet<Tid> = self.known.values().copied().collect();
        for tid in self.process.threads() {
            if !met.contains(&tid)
                && let Some(theirs) = self.process.own_tid(tid)
            {
                self.known.insert(theirs, tid);
            }
        }
    }
}
