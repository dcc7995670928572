//! Adding up the records of one thread's context switches between two looks.

use crate::model::Nanos;
use crate::session::observation::{Activity, BRIEF_WAIT, Switched};

#[derive(Default)]
pub struct Switches {
    /// `None` while it is not known what the thread is doing.
    sums: Option<Switched>,
    counted_to: Nanos,
    /// The sums reach back to the last look.
    is_whole: bool,
    /// When the thread was first given a CPU since [`Switches::await_cpu`].
    got_cpu: Option<Nanos>,
    /// The thread is new, and has had no CPU yet.
    is_unstarted: bool,
}

impl Switches {
    /// For a thread that is known to be doing this, with all its switches recorded from then on.
    pub fn starting(activity: Activity, since: Nanos) -> Switches {
        let sums = Switched {
            activity,
            since,
            ..Switched::default()
        };
        Switches {
            sums: Some(sums),
            counted_to: since,
            is_whole: true,
            ..Switches::default()
        }
    }

    pub fn born(at: Nanos) -> Switches {
        Switches {
            is_unstarted: true,
            ..Switches::starting(Activity::Preempted, at)
        }
    }

    pub fn is_unstarted(&self) -> bool {
        self.is_unstarted
    }

    /// What the thread is doing, and since when.
    pub fn activity(&self) -> Option<(Activity, Nanos)> {
        self.sums.map(|sums| (sums.activity, sums.since))
    }

    pub fn switch(&mut self, activity: Activity, at: Nanos) {
        self.count_to(at);
        let sums = self.sums.get_or_insert_default();

        if sums.activity == Activity::Asleep && activity == Activity::OnCpu {
            sums.wakes += 1;
            sums.woke.get_or_insert(at);
        }
        let length = at.saturating_sub(sums.since);
        if sums.activity == Activity::Preempted && length < BRIEF_WAIT && !self.is_unstarted {
            sums.briefly_preempted += length;
        }
        if activity == Activity::OnCpu {
            self.got_cpu.get_or_insert(at);
        }

        sums.activity = activity;
        sums.since = at;
        self.is_unstarted = false;
    }

    /// Begins to watch for the end of the thread's present wait.
    pub fn await_cpu(&mut self) {
        self.got_cpu = None;
    }

    /// Whether the wait that [`Switches::await_cpu`] watched had ended by this time.
    pub fn had_got_cpu(&self, by: Nanos) -> bool {
        self.got_cpu.is_some_and(|at| at < by)
    }

    /// The sums since the last call, if they are whole.
    pub fn take(&mut self, until: Nanos) -> Option<Switched> {
        self.count_to(until);
        let sums = self.sums?;

        self.sums = Some(Switched {
            activity: sums.activity,
            since: sums.since,
            ..Switched::default()
        });
        std::mem::replace(&mut self.is_whole, true).then_some(sums)
    }

    fn count_to(&mut self, at: Nanos) {
        let elapsed = at.saturating_sub(self.counted_to);
        self.counted_to += elapsed;

        let Some(sums) = &mut self.sums else { return };
        *match sums.activity {
            Activity::OnCpu => &mut sums.running,
            Activity::Preempted => &mut sums.preempted,
            Activity::Asleep => &mut sums.asleep,
        } += elapsed;
        sums.unstarted += if self.is_unstarted { elapsed } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_given_only_for_a_whole_interval() {
        let mut switches = Switches::default();
        switches.switch(Activity::Asleep, 10);
        assert_eq!(switches.take(20), None);

        for (activity, at) in [
            (Activity::OnCpu, 25),
            (Activity::Preempted, 28),
            (Activity::OnCpu, 29),
        ] {
            switches.switch(activity, at);
        }
        let sums = switches.take(40).unwrap();
        assert_eq!(
            (sums.running, sums.preempted, sums.asleep, sums.woke),
            (14, 1, 5, Some(25))
        );
        assert_eq!(sums.briefly_preempted, 1);
    }
}
