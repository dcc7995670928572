//! Holding what a probe costs each thread to a share of that thread's time.
//!
//! Each hit adds to its thread's debt, and time pays the debt off. The process has a debt too, for a share
//! of all CPUs, since every new thread starts without any.

use crate::model::{Nanos, SECOND};
use crate::sys::{self, Tid};
use rustc_hash::FxHashMap;

/// A debt may reach what is paid off in this time. A pause lasts until this part of it is left.
const CREDIT_TIME: Nanos = SECOND;
const LEFT_AFTER_PAUSE: f64 = 0.6;
const WHOLE_PROCESS: Tid = 0;

pub struct Throttle {
    share: f64,
    cpus: Nanos,
    debts: FxHashMap<Tid, Debt>,
    paid_until: Nanos,
}

#[derive(Default)]
struct Debt {
    left: Nanos,
    /// All that has been charged since there was none.
    charged: Nanos,
}

impl Throttle {
    pub fn new(share: f64, now: Nanos) -> Throttle {
        Throttle {
            share,
            cpus: sys::own::online_cpus() as Nanos,
            debts: FxHashMap::default(),
            paid_until: now,
        }
    }

    pub fn charge(&mut self, tid: Tid, cost: Nanos) {
        for (debtor, cost) in [(tid, cost), (WHOLE_PROCESS, cost / self.cpus)] {
            let debt = self.debts.entry(debtor).or_default();
            debt.left += cost;
            debt.charged += cost;
        }
    }

    /// The threads with the largest debts, each with all that it has been charged.
    pub fn debtors(&self, most: usize) -> Vec<(Tid, Nanos)> {
        let mut debts = Vec::from_iter(self.debts.iter().filter(|&(&tid, _)| tid != WHOLE_PROCESS));
        debts.sort_by_key(|(_, debt)| std::cmp::Reverse(debt.left));
        debts
            .iter()
            .take(most)
            .map(|&(&tid, debt)| (tid, debt.charged))
            .collect()
    }

    /// For hits whose thread is not known.
    pub fn charge_busiest(&mut self, cost: Nanos) {
        let busiest = self.debtors(1).pop();
        self.charge(busiest.map_or(WHOLE_PROCESS, |(tid, _)| tid), cost);
    }

    pub fn pay(&mut self, now: Nanos) {
        let elapsed = now - std::mem::replace(&mut self.paid_until, now);
        let payment = (elapsed as f64 * self.share) as Nanos;
        self.debts.retain(|_, debt| {
            debt.left = debt.left.saturating_sub(payment);
            debt.left > 0
        });
    }

    pub fn largest_debt(&self) -> Nanos {
        self.debts.values().map(|it| it.left).max().unwrap_or(0)
    }

    fn used_credit(&self) -> f64 {
        self.largest_debt() as f64 / (self.share * CREDIT_TIME as f64)
    }

    pub fn needs_pause(&self) -> bool {
        self.share < 1.0 && self.used_credit() > 1.0
    }

    pub fn allows_burst(&self) -> bool {
        self.used_credit() < LEFT_AFTER_PAUSE
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MILLISECOND;

    #[test]
    fn a_thread_that_would_spend_all_its_time_in_traps_spends_its_share() {
        let mut throttle = Throttle::new(0.05, 0);
        let (mut is_armed, mut spent) = (true, 0);
        for now in (0..100 * SECOND).step_by(MILLISECOND as usize) {
            if is_armed {
                throttle.charge(7, MILLISECOND);
                spent += MILLISECOND;
            }
            throttle.pay(now);
            is_armed = match is_armed {
                true => !throttle.needs_pause(),
                false => throttle.allows_burst(),
            };
        }
        assert!(spent.abs_diff(5 * SECOND) < SECOND / 10, "{spent}");
    }
}
