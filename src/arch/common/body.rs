//! The ways out of a function. Each back end says where its instructions lead, and adds the way to read them.

use super::flow::TailCalls;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// How the flow of control goes on from an instruction, apart from its [`Control::jump_target`].
pub enum Onward {
    /// To the next instruction, which is at this address.
    Next(u64),
    /// To this address, if the call comes back.
    AfterCall(u64),
    Return,
    /// To an address that it works out, as a `switch` does.
    Computed,
    /// Through a pointer at a fixed address, and so to another function.
    ThroughSlot,
    Nowhere,
}

/// What a [`Body`] has to know of an instruction.
pub trait Control: Copy {
    /// That of a direct jump, with or without a condition.
    fn jump_target(&self) -> Option<u64>;

    fn onward(&self) -> Onward;

    /// Whether it is a call of the kind that compilers make, and not a system call or a far one.
    fn is_plain_call(&self) -> bool;

    /// Whether it is the return from such a call.
    fn is_plain_return(&self) -> bool;

    /// Whether some of what reads as the instructions of a function with these entries may be data.
    fn may_have_data(body: &Body<Self>, entries: &[u64]) -> bool;
}

/// The instructions of a function, in all its parts.
pub struct Body<I>(pub(in crate::arch) BTreeMap<u64, I>);

impl<I: Control> Body<I> {
    pub(in crate::arch) fn jump_targets(&self) -> impl Iterator<Item = u64> {
        self.0.values().filter_map(I::jump_target)
    }

    pub fn jumps_to(&self, addresses: RangeInclusive<u64>) -> bool {
        self.jump_targets().any(|it| addresses.contains(&it))
    }

    pub fn tail_calls(&self) -> TailCalls {
        let of_one = |instruction: &I| match (instruction.jump_target(), instruction.onward()) {
            (Some(target), _) if !self.0.contains_key(&target) => TailCalls::Certain,
            (_, Onward::ThroughSlot) => TailCalls::Certain,
            (_, Onward::Computed) => TailCalls::Possible,
            _ => TailCalls::None,
        };
        self.0.values().map(of_one).max().unwrap_or(TailCalls::None)
    }

    /// Whether a call of it can end without passing one of its returns, by a tail call or an exception.
    pub fn can_end_unseen(&self) -> bool {
        self.tail_calls() != TailCalls::None || self.0.values().any(I::is_plain_call)
    }

    /// All that reads as a return instruction. In hand-written code, some of it may be data.
    pub fn all_returns(&self) -> Vec<u64> {
        let returns = self.0.iter().filter(|(_, it)| it.is_plain_return());
        returns.map(|(&address, _)| address).collect()
    }

    /// The returns that can be reached from these entries. Unless the function may have data, every call is
    /// taken to come back, and a computed jump to lead anywhere.
    pub fn sure_returns(&self, entries: &[u64]) -> Vec<u64> {
        let is_all_code = !I::may_have_data(self, entries);
        let mut unvisited = self.0.clone();
        let mut queue = entries.to_vec();
        let mut returns = Vec::new();

        while let Some(address) = queue.pop() {
            let Some(instruction) = unvisited.remove(&address) else {
                continue;
            };

            queue.extend(instruction.jump_target());
            match instruction.onward() {
                Onward::Next(next) => queue.push(next),
                Onward::AfterCall(next) if is_all_code => queue.push(next),
                Onward::Return => returns.push(address),
                Onward::Computed if is_all_code => return self.all_returns(),
                _ => {}
            }
        }
        returns
    }
}
