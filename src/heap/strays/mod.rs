//! Writes after a free and past the end of a block.
//!
//! The agent compares a tail when its block is freed, and a freed block when it leaves the quarantine.
//! A `sweep` compares both from outside while they wait. Once a fault is known, a `hunt` sets
//! watchpoints on later blocks of the same place to catch the write itself.

mod hunt;
mod late_modules;
mod sweep;

use super::accounting::Accounting;
use super::channel::HookCall;
use super::check_tables::{CHECKS, Checks, Damage, quarantine};
use super::ledger::Block;
use super::misuse::MAX_REPORTS;
use super::plan::Plan;
use super::protocol::event;
use super::words::Words;
use super::{HeapReport, Site};
use crate::model::misuse::{Change, Fault, Misuse, MisuseKind};
use crate::target::Process;
use crate::text;
use hunt::Hunt;
use late_modules::LateModules;
use rustc_hash::{FxHashMap, FxHashSet};
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;
use sweep::{Found, Sweep};

/// An allocator keeps its links in so many of the first bytes of a free block.
const LINK_BYTES: u64 = 32;

/// Damage that a sweep has seen. It counts unless a record before `head` shows that the block had
/// changed hands by then.
struct Suspect {
    misuse: Misuse<Site>,
    head: u64,
}

pub struct Strays {
    words: Words,
    sweep: Sweep,
    hunt: Hunt,
    late_modules: LateModules,
    is_glibc: bool,
    /// By the address of the block.
    suspects: FxHashMap<u64, Suspect>,
    reported: FxHashSet<Fault<u32>>,
    /// The faults that a sweep cannot tell from a block that was freed by a call without a hook.
    dismissed: FxHashSet<Fault<u32>>,
}

impl Strays {
    pub fn new(process: &Arc<Process>, plan: &Plan, words: Words) -> Strays {
        Strays {
            late_modules: LateModules::new(plan),
            is_glibc: plan.allocator_library.is_none(),
            sweep: Sweep::new(process, words.clone()),
            hunt: Hunt::new(process, words.clone()),
            words,
            suspects: FxHashMap::default(),
            reported: FxHashSet::default(),
            dismissed: FxHashSet::default(),
        }
    }

    /// Takes in a record before `accounting` does.
    #[inline]
    pub fn handle(&mut self, call: &HookCall, accounting: &mut Accounting) {
        match call.event {
            _ if !accounting.is_checking() => {}
            event::OVERFLOWED | event::WRITTEN => self.handle_damage(call, accounting),
            event::ALLOCATED | event::FREED | event::RESIZING => {
                if !self.suspects.is_empty() {
                    self.suspects.remove(&call.address);
                }
                self.hunt.handle(call, accounting);
            }
            _ => {}
        }
    }

    #[cold]
    fn handle_damage(&mut self, call: &HookCall, accounting: &mut Accounting) {
        let found = Found {
            is_tail: call.event == event::OVERFLOWED,
            damage: Damage {
                place: call.address,
                bytes: call.size,
            },
        };
        let Some(mut misuse) = misuse_of(&found, accounting) else {
            return;
        };
        if found.is_tail {
            misuse.free = Some(accounting.site(call));
        }

        // Once the hook has gone on, a hit may be of the block's next owner.
        self.hunt.collect(accounting);
        misuse.writer = self
            .hunt
            .writer_of(misuse.address)
            .filter(|_| call.is_held());
        self.report(misuse, accounting);
    }

    fn report(&mut self, misuse: Misuse<Site>, accounting: &mut Accounting) {
        let fault = misuse.fault(|site| site.stack);
        if self.reported.len() >= MAX_REPORTS && misuse.writer.is_none() {
            return;
        }
        if matches!(misuse.kind, MisuseKind::Overflow(_)) {
            if self.late_modules.checks.overflow && !self.reported.contains(&fault) {
                self.look_for_late_modules(accounting);
            }
            if !self.late_modules.checks.overflow {
                return;
            }
        }

        let is_news = if misuse.writer.is_some() {
            self.hunt.finish(fault)
        } else {
            let is_new = self.reported.insert(fault);
            if is_new {
                self.hunt.add(&misuse, accounting);
            }
            is_new
        };

        if is_news {
            accounting.reports.push(HeapReport::Misuse(misuse));
        }
    }

    fn look_for_late_modules(&mut self, accounting: &mut Accounting) {
        let had_quarantine = self.late_modules.checks.after_free;
        self.late_modules.look(accounting);
        if had_quarantine && !self.late_modules.checks.after_free {
            self.words.set_quarantine(quarantine::DRAINING);
        }
    }

    /// Goes on with what waits for the records before the position `tail`, and with the hunt.
    pub fn catch_up(&mut self, tail: u64, accounting: &mut Accounting) {
        if !accounting.is_checking() {
            self.suspects.clear();
            return self.hunt.end();
        }

        let ripe = self.suspects.extract_if(|_, suspect| suspect.head <= tail);
        for (_, Suspect { misuse, .. }) in Vec::from_iter(ripe) {
            if self.may_be_freed_unseen(&misuse, accounting) {
                self.dismissed.insert(misuse.fault(|site| site.stack));
            } else {
                self.report(misuse, accounting);
            }
        }

        if let Some(block) = self.hunt.advance(accounting) {
            for found in self.sweep.look_at(block) {
                self.suspect(&found, accounting);
            }
        }
    }

    /// Compares the next blocks for about this long. Returns whether that has ended a whole round.
    pub fn sweep(&mut self, time: Duration, accounting: &mut Accounting) -> bool {
        if self.late_modules.is_due() {
            self.look_for_late_modules(accounting);
        }
        if !accounting.is_checking() {
            return true;
        }

        let (all_found, has_ended) = self.sweep.go_on(time);
        for found in all_found {
            self.suspect(&found, accounting);
        }
        has_ended
    }

    /// Ends the hunt, and starts the round that is to be the last.
    pub fn begin_last_round(&mut self) {
        self.hunt.end();
        self.sweep.restart();
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// The bytes that are in the quarantine.
    pub fn held_bytes(&self) -> u64 {
        self.sweep.held_bytes()
    }

    /// Which overflows may have been missed.
    pub fn notes(&self) -> Vec<String> {
        let displaced = self.words.get(CHECKS + offset_of!(Checks, displaced_tails));
        let crowded = format!(
            "{} blocks, since too many were live",
            text::thousands(displaced)
        );
        let has_measured = self.words.get(CHECKS + offset_of!(Checks, has_measured)) != 0;

        let blocks = [
            (displaced > 0, crowded.as_str()),
            (
                has_measured,
                "blocks whose size the program has asked for with malloc_usable_size",
            ),
            (
                !self.is_glibc,
                "blocks that fill their size class, with this allocator",
            ),
            (
                self.dismissed.iter().any(|it| !self.reported.contains(it)),
                "some blocks in use whose tails have changed, since a free without a hook looks the same",
            ),
        ];
        let missed = blocks
            .into_iter()
            .filter(|&(is_so, _)| is_so && self.late_modules.checks.overflow);
        missed
            .map(|(_, which)| format!("could not tell of overflows in {which}"))
            .collect()
    }

    /// No record may have been taken since the damage was seen.
    fn suspect(&mut self, found: &Found, accounting: &Accounting) {
        let Some(mut misuse) = misuse_of(found, accounting) else {
            return;
        };
        misuse.writer = self.hunt.writer_of(misuse.address);

        let fault = misuse.fault(|site| site.stack);
        let is_known = self.reported.contains(&fault) || self.dismissed.contains(&fault);
        if !is_known || misuse.writer.is_some() {
            let head = self.words.head();
            self.suspects
                .insert(misuse.address, Suspect { misuse, head });
        }
    }

    /// A block that is freed through a copy of the pointer to `free` keeps its place in the tables,
    /// and its tail is then overwritten by the allocator or by the next owner.
    fn may_be_freed_unseen(&self, misuse: &Misuse<Site>, accounting: &Accounting) -> bool {
        let (MisuseKind::Overflow(change), Some(site)) = (&misuse.kind, misuse.allocated) else {
            return false;
        };
        let fault = misuse.fault(|site| site.stack);
        if self.reported.contains(&fault) {
            return false;
        }

        let end = change.offset + change.bytes.len() as u64;
        let is_like_link = change.offset < LINK_BYTES && !is_like_text(change);
        // glibc keeps a free block's size in its last word.
        let is_late = change.offset - misuse.size.unwrap_or(0) >= 8;
        let overlaps = |(start, block): (u64, &Block)| {
            let touched = misuse.address..misuse.address + end;
            start != touched.start && start < touched.end && touched.start < start + block.size
        };

        self.dismissed.contains(&fault)
            || is_like_link
            || is_late
            || accounting.ledger.freed_unseen.contains(&site.stack)
            || accounting.ledger.blocks.iter().any(overlaps)
    }
}

/// Whether a change is the end of a string, or a whole word of text. No pointer or random key is.
fn is_like_text(change: &Change) -> bool {
    let is_text = |bytes: &[u8]| bytes.iter().all(|byte| matches!(byte, b' '..=b'~' | b'\n'));
    let end = change.offset + change.bytes.len() as u64;
    match change.bytes.split_last() {
        Some((0, text)) => is_text(text) && !end.is_multiple_of(8),
        _ => is_text(&change.bytes) && change.bytes.len() == Change::MAX_BYTES,
    }
}

/// `None` if the block is not known as one that can have this damage.
fn misuse_of(found: &Found, accounting: &Accounting) -> Option<Misuse<Site>> {
    let Damage { place, bytes } = found.damage;
    let address = Damage::block(place);
    let change = |start: u64| Change {
        offset: start + (place >> 48),
        bytes: bytes.to_le_bytes()[..=place as usize % 8].to_vec(),
    };

    let (kind, block, free) = if found.is_tail {
        let block = *accounting.ledger.blocks.get(address)?;
        (MisuseKind::Overflow(change(block.size)), Some(block), None)
    } else {
        let freed = accounting.recent_frees.get(address)?;
        (
            MisuseKind::WriteAfterFree(change(0)),
            freed.block,
            freed.site,
        )
    };
    Some(Misuse {
        kind,
        address,
        size: block.map(|block| block.size),
        allocated: block.map(|block| accounting.ledger.site(block.site)),
        first_free: None,
        free,
        writer: None,
    })
}
