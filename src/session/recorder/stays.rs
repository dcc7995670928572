//! Finding the *stays* of a thread: the long times in which all its samples fell within one call.
//!
//! Each frame of its latest stack is a level, which ends with the first stack that lacks that frame.
//! Whether a stay was a stall is for the analysis to say.

use crate::model::{MICROSECOND, Nanos, StackId};
use crate::profile::LEAST_PAUSE;

/// Calls deeper than this count as part of their caller.
pub const MAX_LEVELS: usize = 128;
const LEAST_SAMPLES: u32 = 4;
/// On a busy machine, two samples of a running thread can be so many periods apart.
const MAX_GAP: u64 = 10;

#[derive(Debug, PartialEq, Eq)]
pub struct EndedStay {
    pub since: Nanos,
    pub until: Nanos,
    pub samples: u32,
    pub call: StackId,
    pub stack: StackId,
}

/// A stack in which a thread was seen.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub stack: StackId,
    pub at: Nanos,
    pub is_running: bool,
}

struct Level {
    call: StackId,
    /// `None` if the thread was in this call when we first saw it.
    since: Option<Nanos>,
    /// How many times the thread had been seen running before that.
    samples_before: u32,
}

#[derive(Default)]
pub struct Stays {
    /// The outermost comes first. There are none until the thread has been seen running.
    levels: Vec<Level>,
    latest: Option<Sighting>,
    samples: u32,
}

impl Stays {
    /// `period` is the time between two samples of a running thread. `calls_of` gives a stack and
    /// its callers, the outermost first.
    pub fn add(
        &mut self,
        seen: Sighting,
        period: Nanos,
        calls_of: impl Fn(StackId) -> Vec<StackId>,
    ) -> Vec<EndedStay> {
        let previous = self.latest;
        if previous.is_some_and(|previous| seen.at < previous.at) {
            return Vec::new();
        }
        if self.levels.is_empty() {
            if !seen.is_running {
                self.latest = Some(seen);
                return Vec::new();
            }
            self.begin(&calls_of(previous.unwrap_or(seen).stack), None);
        }

        // The change came at some time between the two sightings. If one was of a sleep, most of
        // that time was the sleep's.
        let gap = previous.map_or(0, |previous| seen.at - previous.at);
        let has_run_on = seen.is_running && previous.is_some_and(|previous| previous.is_running);
        let margin = gap.min(if has_run_on { MAX_GAP * period } else { period }) / 2;

        let calls = calls_of(seen.stack);
        let pairs = self.levels.iter().zip(&calls);
        let kept = pairs
            .take_while(|&(level, &call)| level.call == call)
            .count();
        let ended = self.end(kept, seen.at - gap + margin);
        self.begin(&calls[kept..], Some(seen.at - margin));

        self.latest = Some(seen);
        if seen.is_running {
            self.samples = self.samples.wrapping_add(1);
        }
        ended
    }

    /// Ends all levels, when the thread exits or is no longer watched.
    pub fn close(&mut self) -> Vec<EndedStay> {
        let until = self.latest.take().map_or(0, |latest| latest.at);
        self.end(0, until)
    }

    fn begin(&mut self, calls: &[StackId], since: Option<Nanos>) {
        self.levels.extend(calls.iter().map(|&call| Level {
            call,
            since,
            samples_before: self.samples,
        }));
    }

    /// Ends the levels after the first `kept`. Of those that began together, the innermost counts.
    fn end(&mut self, kept: usize, until: Nanos) -> Vec<EndedStay> {
        let mut stays = Vec::new();
        for (index, level) in self.levels.iter().enumerate().skip(kept) {
            let callee = self.levels.get(index + 1);
            let samples = self.samples.wrapping_sub(level.samples_before);
            if let Some(since) = level.since
                && callee.is_none_or(|callee| callee.since != level.since)
                && until >= since + LEAST_PAUSE * MICROSECOND
                && samples >= LEAST_SAMPLES
            {
                stays.push(EndedStay {
                    since,
                    until,
                    samples,
                    call: level.call,
                    stack: callee.unwrap_or(level).call,
                });
            }
        }

        self.levels.truncate(kept);
        stays
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MILLISECOND;

    const PERIOD: Nanos = 10 * MILLISECOND;

    /// The digits of a stack's id are its calls, the outermost first. Those that end in 0 sleep.
    fn stays_of(stacks: &[u32]) -> Vec<EndedStay> {
        let calls_of = |StackId(id)| {
            let calls = [id / 100, id / 10, id].into_iter();
            calls.filter(|&call| call > 0).map(StackId).collect()
        };

        let mut stays = Stays::default();
        let mut ended = Vec::new();
        for (index, &stack) in (0..).zip(stacks) {
            let seen = Sighting {
                stack: StackId(stack),
                at: index * PERIOD,
                is_running: stack % 10 != 0,
            };
            ended.extend(stays.add(seen, PERIOD, calls_of));
        }
        ended.extend(stays.close());
        ended
    }

    #[test]
    fn a_stay_is_in_the_innermost_call_that_its_samples_share() {
        let stay = EndedStay {
            since: 15 * MILLISECOND,
            until: 75 * MILLISECOND,
            samples: 6,
            call: StackId(12),
            stack: StackId(123),
        };
        assert_eq!(
            stays_of(&[10, 111, 121, 122, 121, 122, 121, 123, 10]),
            [stay]
        );
    }

    #[test]
    fn neither_a_brief_call_nor_one_that_began_before_us_is_a_stay() {
        assert_eq!(stays_of(&[10, 121, 121, 121, 10, 121, 121, 121]), []);
        assert_eq!(stays_of(&[121, 121, 121, 121, 121, 121, 121, 10]), []);
    }
}
