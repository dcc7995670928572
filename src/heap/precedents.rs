//! Teaching the agent the stacks that come often, so that it sends their numbers in place of copies.
//!
//! No register is part of a precedent. The function that makes a record saves the frame pointer, so the
//! unwinder reads that from the stack like any other word.

use super::channel::HookCall;
use super::protocol::{IS_RELATIVE, PRECEDENT_WAYS, Precedent, precedent_key, precedents_of};
use super::stack_trie::StackTrie;
use super::words::Words;
use std::mem::offset_of;

/// One in so many copies of a known stack becomes a precedent, which favours the frequent ones.
const ONE_IN: u32 = 32;
const MAX_READS: usize = (size_of::<Precedent>() - offset_of!(Precedent, reads)) / 8;

pub struct Precedents {
    words: Words,
    turn: u64,
    random: fastrand::Rng,
}

impl Precedents {
    pub fn new(words: Words) -> Precedents {
        Precedents {
            words,
            turn: 0,
            random: fastrand::Rng::new(),
        }
    }

    /// The call's stack must be one that always unwinds as the trie has it.
    #[inline]
    pub fn offer(&mut self, call: &HookCall, trie: &StackTrie) {
        if self.random.u32(..ONE_IN) == 0 {
            self.add(call, trie);
        }
    }

    #[cold]
    fn add(&mut self, call: &HookCall, trie: &StackTrie) -> Option<()> {
        let depth = call.stack_size();
        let mut reads = Vec::new();
        let number = trie.find(call, |offset, is_return_address, value| {
            let fits = |&index: &u16| {
                (u64::from(index) << 48 | value) & IS_RELATIVE == 0 && value < 1 << 48
            };
            let index = u16::try_from(offset / 8).ok().filter(fits);
            let mark = if is_return_address { 0 } else { IS_RELATIVE };
            reads.push(index.map(|index| u64::from(index) << 48 | mark | value));
        })?;
        let reads: Vec<u64> = reads.into_iter().collect::<Option<_>>()?;
        if reads.len() > MAX_READS {
            return None;
        }

        let key = precedent_key(call.function as u64, depth);
        let place = self.place_for(key, number)?;
        let stack = self.turn << 40 | (reads.len() as u64) << 32 | u64::from(number);
        self.turn += 1;

        self.words.set(place + offset_of!(Precedent, key), 0);
        for (read, offset) in reads
            .into_iter()
            .zip((place + offset_of!(Precedent, reads)..).step_by(8))
        {
            self.words.set(offset, read);
        }
        self.words.set(place + offset_of!(Precedent, stack), stack);
        self.words.set(place + offset_of!(Precedent, key), key);
        Some(())
    }

    /// A free way, or else any. Copies go on coming for a while after a stack has got its precedent, so
    /// one that has any gets another only now and then: its saved registers may differ.
    fn place_for(&mut self, key: u64, number: u32) -> Option<usize> {
        let way = |index| precedents_of(key) + index * size_of::<Precedent>();
        let key_at = |place: &usize| self.words.get(place + offset_of!(Precedent, key));
        let number_at = |place: usize| self.words.get(place + offset_of!(Precedent, stack)) as u32;

        let mut ways = (0..PRECEDENT_WAYS).map(way);
        let is_known = ways
            .clone()
            .any(|it| key_at(&it) == key && number_at(it) == number);
        if is_known && self.random.u32(..ONE_IN) != 0 {
            return None;
        }
        let free = ways.find(|it| key_at(it) == 0);
        Some(free.unwrap_or_else(|| way(self.random.usize(..PRECEDENT_WAYS))))
    }
}
