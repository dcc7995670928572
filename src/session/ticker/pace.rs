//! When the next tick is due: at the rate that was asked for, unless that would cost the target too
//! much.

use crate::sys;
use log::trace;
use std::time::{Duration, Instant};

/// The share of one CPU that sampling may use, and the same when threads are queueing for CPUs.
const CPU_BUDGET: f64 = 0.25;
const CPU_BUDGET_UNDER_LOAD: f64 = 0.05;
/// The share of a thread's time for which it may be held.
const STOP_BUDGET: f64 = 0.10;
/// Each interval is longer or shorter at random by up to this fraction, so that no loop of the
/// target stays in step with us.
const JITTER: f64 = 0.25;
/// The same while stops take at least so many seconds on average. A stop delays its thread, which can
/// pull a loop of about our own period into step. With a whole interval to choose from, the place of
/// one tick in such a loop says nothing of the next.
const JITTER_WITH_STOPS: f64 = 0.5;
const USUAL_STOP: f64 = 1e-6;

/// A tick that begins later than this has waited for a CPU.
const PUNCTUAL: Duration = Duration::from_micros(80);
const LEAST_PUNCTUAL_SHARE: f64 = 0.2;

/// With more runnable threads than this for each CPU, threads are queueing.
const HEAVY_LOAD: f64 = 1.5;

/// In seconds: the least time between ticks, and the most that slow stops can make it.
const SHORTEST_INTERVAL: f64 = 50e-6;
const LONGEST_INTERVAL_FOR_STOPS: f64 = 1.0;
/// The rate counts as lowered while the interval is more than this multiple of what was asked for.
const LOWERED_FACTOR: f64 = 1.1;
/// In seconds: for how long the rate may be lowered before the user is told.
const LOWERED_UNTOLD: f64 = 0.25;

/// A moving average of the median of the last three values. The median ignores one-off spikes, such
/// as loading a module.
#[derive(Default)]
struct Smoothed {
    recent: [f64; 3],
    average: f64,
}

impl Smoothed {
    /// Returns the new average.
    fn add(&mut self, value: f64) -> f64 {
        /// Each value moves the average by one part in this many of its distance.
        const INERTIA: f64 = 8.0;

        self.recent = [value, self.recent[0], self.recent[1]];
        let [first, second, third] = self.recent;
        let median = first.min(second).max(first.max(second).min(third));

        self.average += (median - self.average) / INERTIA;
        self.average
    }
}

/// What one tick has found, and what it took.
pub struct TickCost {
    /// The part of our CPU time since the last tick that a lower rate would not save.
    pub exempt_cpu: Duration,
    /// The mean time for which a stopped thread was held.
    pub mean_stop: Duration,
    /// How many threads can run.
    pub runnable_in_target: usize,
    pub runnable_on_machine: usize,
}

/// The schedule of the ticks. Times that are `f64` are in seconds.
pub struct Pace {
    requested_interval: f64,
    /// The requested interval, or more if the rate is lowered.
    interval: f64,
    pub next_tick: Instant,
    last_tick: Instant,
    /// The CPUs of the machine, and those that we and probably the target may use.
    machine_cpus: usize,
    own_cpus: usize,
    /// Our thread's CPU clock at the end of the last tick.
    cpu_clock: Duration,
    cpu_per_tick: Smoothed,
    stop_length: Smoothed,
    load: Smoothed,
    /// The share of the latest ticks that began in time.
    punctual_share: f64,
    /// For how long in all the rate has been lowered.
    lowered_for: f64,
    random: fastrand::Rng,
}

impl Pace {
    pub fn new(rate_hz: f64) -> Pace {
        let now = Instant::now();
        Pace {
            requested_interval: 1.0 / rate_hz,
            interval: (1.0 / rate_hz).max(SHORTEST_INTERVAL),
            next_tick: now,
            last_tick: now,
            machine_cpus: sys::own::online_cpus(),
            own_cpus: std::thread::available_parallelism().map_or(1, usize::from),
            cpu_clock: Duration::ZERO,
            cpu_per_tick: Smoothed::default(),
            stop_length: Smoothed::default(),
            load: Smoothed::default(),
            punctual_share: 0.5,
            lowered_for: 0.0,
            random: fastrand::Rng::new(),
        }
    }

    /// The mean time from one tick to the next, as planned.
    pub fn interval(&self) -> Duration {
        Duration::from_secs_f64(self.interval)
    }

    /// Takes in that a tick has begun, and returns whether a thread that it has taken the CPU from was
    /// found at a random moment. After waiting for the CPU, we get it where that thread's time slice
    /// ends, which is far from random. Those ticks still have to serve if there are hardly any others.
    pub fn preempts_at_random(&mut self, began: Instant) -> bool {
        let is_punctual = began.saturating_duration_since(self.next_tick) < PUNCTUAL;
        self.punctual_share += (f64::from(u8::from(is_punctual)) - self.punctual_share) / 32.0;
        is_punctual || self.punctual_share < LEAST_PUNCTUAL_SHARE
    }

    /// Plans the tick after the one that began at `began`. Once the rate has been lowered for a
    /// while it returns why, but only that one time.
    pub fn end_tick(&mut self, began: Instant, cost: &TickCost) -> Option<&'static str> {
        let cpu_clock = sys::clock::own_thread();
        let cpu = (cpu_clock - self.cpu_clock).saturating_sub(cost.exempt_cpu);
        self.cpu_clock = cpu_clock;

        let machine_load = cost.runnable_on_machine as f64 / self.machine_cpus as f64;
        let target_load = cost.runnable_in_target as f64 / self.own_cpus as f64;
        self.plan(began, cpu, cost.mean_stop, machine_load.max(target_load))
    }

    /// `load` is the number of runnable threads for each CPU.
    fn plan(
        &mut self,
        began: Instant,
        cpu: Duration,
        stop: Duration,
        load: f64,
    ) -> Option<&'static str> {
        let is_loaded = self.load.add(load) > HEAVY_LOAD;
        let cpu_budget = if is_loaded {
            CPU_BUDGET_UNDER_LOAD
        } else {
            CPU_BUDGET
        };

        // Each budget asks for a least interval.
        let for_cpu = self.cpu_per_tick.add(cpu.as_secs_f64()) / cpu_budget;
        let for_stops = self.stop_length.add(stop.as_secs_f64()) / STOP_BUDGET;
        self.interval = self
            .requested_interval
            .max(SHORTEST_INTERVAL)
            .max(for_cpu)
            .max(for_stops.min(LONGEST_INTERVAL_FOR_STOPS));
        self.schedule_next_tick(began);

        if !self.is_time_to_tell(began) {
            None
        } else if for_stops > for_cpu {
            Some("so that no thread is stopped for more than 10% of its time")
        } else if is_loaded {
            Some(
                "so that sampling takes at most 5% of a CPU, because threads are queueing for CPUs",
            )
        } else {
            Some("so that sampling takes at most 25% of a CPU")
        }
    }

    /// A tick that is a little late shortens the next interval. Those that are missed are dropped,
    /// not made up for.
    fn schedule_next_tick(&mut self, began: Instant) {
        let lateness = began.saturating_duration_since(self.next_tick);
        if lateness.as_secs_f64() > self.interval / 2.0 {
            self.next_tick = began;
        }

        let most = if self.stop_length.average >= USUAL_STOP {
            JITTER_WITH_STOPS
        } else {
            JITTER
        };
        let jitter = most * (2.0 * self.random.f64() - 1.0);
        self.next_tick += Duration::from_secs_f64(self.interval * (1.0 + jitter));
    }

    /// Adds up for how long the rate has been lowered. Returns true for the one tick with which
    /// that passes [`LOWERED_UNTOLD`].
    fn is_time_to_tell(&mut self, began: Instant) -> bool {
        let since_last = began - self.last_tick;
        self.last_tick = began;

        let was_told = self.lowered_for > LOWERED_UNTOLD;
        if self.interval > LOWERED_FACTOR * self.requested_interval {
            trace!("the rate is lowered to a tick every {:?}", self.interval());
            self.lowered_for += since_last.as_secs_f64();
        }
        self.lowered_for > LOWERED_UNTOLD && !was_told
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mean_interval_ms(cpu_us: impl Fn(u32) -> u64, load: f64) -> f64 {
        let mut pace = Pace::new(100.0);
        pace.random.seed(1);
        let start = pace.next_tick;
        for tick in 0..1000 {
            pace.plan(
                pace.next_tick,
                Duration::from_micros(cpu_us(tick)),
                Duration::ZERO,
                load,
            );
        }
        (pace.next_tick - start).as_secs_f64()
    }

    #[test]
    fn the_rate_gives_way_to_the_budget_but_not_to_a_spike() {
        let with_spikes = |tick| if tick % 100 == 0 { 500_000 } else { 1000 };
        assert!((mean_interval_ms(with_spikes, 0.5) - 10.0).abs() < 0.3);
        assert!((mean_interval_ms(|_| 5000, 0.5) - 20.0).abs() < 0.6);
        assert!((mean_interval_ms(|_| 1000, 32.0) - 20.0).abs() < 0.6);
    }
}
