//! Adding up the records of one thread's context switches between two looks.

use crate::model::{MICROSECOND, Nanos};
use crate::session::observation::{Activity, BRIEF_WAIT, Switched};

/// A thread that lost its CPU no longer than this before we woke has probably lost it to us.
pub const WAKE_UP_DELAY: Nanos = 50 * MICROSECOND;

/// What the records of one thread's switches have told. The default knows nothing.
#[derive(Default)]
pub struct Switches {
    /// `None` while it is not known what the thread is doing.
    sums: Option<Switched>,
    /// The sums include the time up to here.
    counted_to: Nanos,
    /// The sums reach back to the last look.
    is_whole: bool,
    /// When the thread was first given a CPU since [`Switches::watch_for_cpu`].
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

    /// For a new thread, which starts by waiting for a CPU.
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

    /// Whether the thread is known to be doing this.
    pub fn is(&self, activity: Activity) -> bool {
        self.sums.is_some_and(|sums| sums.activity == activity)
    }

    /// For how long the thread had been waiting for a CPU when we `woke`. It is 0 for one that is
    /// running or that we have preempted, and `None` if unknown, as for one that has been woken.
    pub fn queued_for(&self, woke: Nanos) -> Option<Nanos> {
        match self.activity()? {
            (Activity::OnCpu, _) => Some(0),
            (Activity::Preempted, since) => Some(woke.saturating_sub(since + WAKE_UP_DELAY)),
            (Activity::Asleep, _) => None,
        }
    }

    /// Takes in a record that the thread began this activity.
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
    pub fn watch_for_cpu(&mut self) {
        self.got_cpu = None;
    }

    /// Whether the wait that [`Switches::watch_for_cpu`] watched had ended by this time.
    pub fn got_cpu_before(&self, time: Nanos) -> bool {
        self.got_cpu.is_some_and(|at| at < time)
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
        let was_whole = std::mem::replace(&mut self.is_whole, true);
        was_whole.then_some(sums)
    }

    fn count_to(&mut self, at: Nanos) {
        let elapsed = at.saturating_sub(self.counted_to);
        self.counted_to += elapsed;

        let Some(sums) = &mut self.sums else { return };
        match sums.activity {
            Activity::OnCpu => sums.running += elapsed,
            Activity::Preempted => sums.preempted += elapsed,
            Activity::Asleep => sums.asleep += elapsed,
        }
        if self.is_unstarted {
            sums.unstarted += elapsed;
        }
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
