//! The CPU time that the followed processes have used, by their own clocks.
//!
//! Those clocks include threads and children that came and went unseen, so whatever the threads'
//! accounts lack of this total is theirs.

use super::budget::{Budget, Expense};
use crate::model::Nanos;
use crate::sys::{self, Tid};
use crate::target::Process;
use std::sync::Arc;

/// Reading the clocks may take one part in this many of a CPU.
const SHARE: u64 = 400;

struct Clock {
    process: Arc<Process>,
    /// Its value when the run began. `None` until that has been read.
    first: Option<Nanos>,
    latest: Nanos,
}

pub struct Usage {
    /// Parents come before their children, so that a child that is collected between two reads is
    /// not in both.
    clocks: Vec<Clock>,
    /// What is to be added for the processes that have exited.
    departed: i64,
    with_children: bool,
    pub budget: Budget,
}

impl Usage {
    pub fn new(with_children: bool) -> Usage {
        Usage {
            clocks: Vec::new(),
            departed: 0,
            with_children,
            budget: Budget::default(),
        }
    }

    pub fn add(&mut self, process: Arc<Process>, is_old: bool) {
        self.clocks.push(Clock {
            process,
            first: (!is_old).then_some(0),
            latest: 0,
        });
    }

    pub fn remove(&mut self, pid: Tid) {
        let Some(index) = self
            .clocks
            .iter()
            .position(|clock| clock.process.pid() == pid)
        else {
            return;
        };
        let Clock {
            process,
            first,
            latest,
        } = self.clocks.remove(index);

        // A parent's clock takes over the whole life of a child that it collects.
        let is_inherited = self
            .clocks
            .iter()
            .any(|clock| clock.process.pid() == process.parent());
        self.departed +=
            if is_inherited { 0 } else { latest as i64 } - first.unwrap_or(latest) as i64;
    }

    /// Reads where the clocks of old processes start. Doing so after their threads' first looks
    /// errs on the low side.
    pub fn start(&mut self) {
        for clock in self.clocks.iter_mut().filter(|clock| clock.first.is_none()) {
            clock.read(self.with_children);
            clock.first = Some(clock.latest);
        }
    }

    pub fn total(&mut self) -> Nanos {
        let expense = Expense::begin();
        let mut total = self.departed;
        for clock in &mut self.clocks {
            clock.read(self.with_children);
            total += (clock.latest - clock.first.unwrap_or(clock.latest)) as i64;
        }

        self.budget.charge(expense, SHARE);
        total.max(0) as Nanos
    }
}

impl Clock {
    fn read(&mut self, with_children: bool) {
        let own = sys::clock::of_process(self.process.pid())
            .unwrap_or_default()
            .as_nanos() as Nanos;
        let stat = with_children
            .then(|| self.process.stat(self.process.pid()))
            .flatten();
        self.latest = self
            .latest
            .max(own + stat.map_or(0, |stat| stat.children_ns));
    }
}
