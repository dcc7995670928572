//! Following every path through a function, to find what holds of its frame at each instruction.

use rustc_hash::FxHashMap;

/// The most instructions that one analysis visits.
const MAX_STEPS: usize = 400_000;

/// What is known of a frame at one instruction.
pub trait Facts: Copy + PartialEq {
    /// Those that hold on both of two paths.
    fn common(self, other: Self) -> Self;
}

/// A fact holds only if two paths agree on it.
pub fn same<T: PartialEq>(one: Option<T>, other: Option<T>) -> Option<T> {
    if one == other { one } else { None }
}

/// The facts throughout one function.
#[derive(Default)]
pub struct Paths<F> {
    /// Those before each instruction runs, by its address.
    before: FxHashMap<u64, F>,
    /// Those during each call, by its return address. The next instruction's will not do: after a
    /// `noreturn` call it is unrelated code.
    in_call: FxHashMap<u64, F>,
    /// What the indirect jumps inside the frame have in common.
    at_switch: Option<F>,
    unvisited: Vec<(u64, F)>,
    steps: usize,
}

impl<F: Facts> Paths<F> {
    pub fn at(&self, address: u64, is_return_address: bool) -> Option<F> {
        if is_return_address {
            self.in_call.get(&address).copied()
        } else {
            self.before.get(&address).copied()
        }
    }

    /// Follows every path from `start`, until no fact changes any more. `visit` is given each instruction's
    /// address and the facts before it, and says where it leads. `None` means that the function is too large.
    pub(in crate::arch) fn follow(
        &mut self,
        start: u64,
        facts: F,
        mut visit: impl FnMut(&mut Self, u64, F),
    ) -> Option<()> {
        self.lead_to(start, facts);
        while let Some((address, arriving)) = self.unvisited.pop() {
            let known = self.at(address, false);
            let facts = known.map_or(arriving, |known| known.common(arriving));
            if known == Some(facts) {
                continue;
            }

            self.steps += 1;
            if self.steps > MAX_STEPS {
                return None;
            }
            self.before.insert(address, facts);
            visit(self, address, facts);
        }
        Some(())
    }

    pub(in crate::arch) fn lead_to(&mut self, address: u64, facts: F) {
        self.unvisited.push((address, facts));
    }

    pub(in crate::arch) fn note_call(&mut self, return_address: u64, facts: F) {
        self.in_call.insert(return_address, facts);
    }

    pub(in crate::arch) fn note_switch(&mut self, facts: F) {
        self.at_switch = Some(self.at_switch.map_or(facts, |other| other.common(facts)));
    }

    /// The facts during the call that comes first in this order.
    pub(in crate::arch) fn least_call<K: Ord>(&self, key: impl Fn(&F) -> K) -> Option<F> {
        self.in_call.values().copied().min_by_key(key)
    }

    /// No direct jump leads to the cases of a switch or to a landing pad. They are taken to run with the
    /// facts of the function's body: those at a switch, or else those of its shallowest call.
    pub(in crate::arch) fn of_body(&self, shallowest_call: Option<F>) -> Option<F> {
        self.at_switch.or(shallowest_call)
    }
}
