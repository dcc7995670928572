//! Writes after a free and past the end of a block.
//!
//! The agent compares a tail when its block is freed, and a freed block when it leaves the quarantine.
//! A `sweep` compares both from outside while they wait. Once a fault is known, a `hunt` sets
//! watchpoints on later blocks of the same place to catch the write itself.

mod hunt;
mod sweep;

use super::accounting::Accounting;
use super::channel::HookCall;
use super::check_tables::{CHECKS, Checks, Damage};
use super::ledger::Block;
use super::misuse::MAX_REPORTS;
use super::protocol::event;
use super::words::Words;
use super::{HeapReport, Site};
use crate::model::misuse::{Change, Fault, Misuse, MisuseKind};
use crate::target::Process;
use crate::text;
use hunt::Hunt;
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
    /// By the address of the block.
    suspects: FxHashMap<u64, Suspect>,
    reported: FxHashSet<Fault<u32>>,
    /// The faults that a sweep cannot tell from a block that was freed by a call without a hook.
    dismissed: FxHashSet<Fault<u32>>,
}

impl Strays {
    pub fn new(process: &Arc<Process>, words: Words) -> Strays {
        Strays {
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
        let is_news = if misuse.writer.is_some() {
            self.hunt.finish(fault)
        } else {
            let is_new = self.reported.len() < MAX_REPORTS && self.reported.insert(fault);
            if is_new {
                self.hunt.add(&misuse, accounting);
            }
            is_new
        };

        if is_news {
            accounting.reports.push(HeapReport::Misuse(misuse));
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
    pub fn sweep(&mut self, time: Duration, accounting: &Accounting) -> bool {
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

    /// What the user should know at the end.
    pub fn note(&self) -> Option<String> {
        let count = self.words.get(CHECKS + offset_of!(Checks, displaced_tails));
        (count > 0).then(|| {
            let count = text::thousands(count);
            format!("{count} blocks were not checked for overflows, since too many were live")
        })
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
        let is_terminator = change.bytes == [0] && !end.is_multiple_of(8);
        let is_like_link = change.offset < LINK_BYTES && !is_terminator;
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
