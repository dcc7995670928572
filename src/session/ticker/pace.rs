//! When the next tick is due: at the rate that was asked for, unless that would cost the target too
//! much.

use crate::sys;
use std::time::{Duration, Instant};

/// The share of one CPU that sampling may use, and the same when threads are queueing for CPUs.
const CPU_BUDGET: f64 = 0.25;
const CPU_BUDGET_UNDER_LOAD: f64 = 0.05;
/// The share of a thread's time for which it may be held.
const STOP_BUDGET: f64 = 0.10;
/// Each interval is this much longer or shorter at random, so that no loop of the target stays in
/// step with us.
const JITTER: f64 = 0.25;

/// In seconds: the least time between ticks, and for how long the rate may be lowered without a
/// word.
const SHORTEST_INTERVAL: f64 = 50e-6;
const LOWERED_UNTOLD: f64 = 0.25;

/// A cost that ignores one-off spikes, such as loading a module.
#[derive(Default)]
struct Typical {
    recent: [f64; 3],
    average: f64,
}

impl Typical {
    fn add(&mut self, value: f64) -> f64 {
        self.recent = [value, self.recent[0], self.recent[1]];
        let [a, b, c] = self.recent;
        self.average += (a.min(b).max(a.max(b).min(c)) - self.average) / 8.0;
        self.average
    }
}

/// What one tick has found, and what it took.
pub struct Cost {
    /// The part of our CPU time since the last tick that a lower rate would not save.
    pub exempt: Duration,
    /// The mean time for which a stopped thread was held.
    pub stop: Duration,
    /// How many threads can run: of the target, and of the whole machine.
    pub runnable: usize,
    pub runnable_on_machine: usize,
}

pub struct Pace {
    period: f64,
    /// The period, or more if the rate is lowered.
    interval: f64,
    pub next: Instant,
    last: Instant,
    /// The CPUs of the machine, and those that we and probably the target may use.
    machine_cpus: usize,
    own_cpus: usize,
    cpu_used: Duration,
    cpu: Typical,
    stop: Typical,
    load: Typical,
    /// For how long the rate has been lowered.
    lowered_for: f64,
    random: fastrand::Rng,
}

impl Pace {
    pub fn new(rate_hz: f64) -> Pace {
        let now = Instant::now();
        Pace {
            period: 1.0 / rate_hz,
            interval: (1.0 / rate_hz).max(SHORTEST_INTERVAL),
            next: now,
            last: now,
            machine_cpus: sys::own::online_cpus(),
            own_cpus: std::thread::available_parallelism().map_or(1, usize::from),
            cpu_used: Duration::ZERO,
            cpu: Typical::default(),
            stop: Typical::default(),
            load: Typical::default(),
            lowered_for: 0.0,
            random: fastrand::Rng::new(),
        }
    }

    /// The mean time from one tick to the next, as planned.
    pub fn interval(&self) -> Duration {
        Duration::from_secs_f64(self.interval)
    }

    /// Plans the tick after the one that began at `began`. Returns why the rate is lowered, once
    /// that has gone on a while.
    pub fn end_tick(&mut self, began: Instant, cost: &Cost) -> Option<&'static str> {
        let cpu_now = sys::clock::own_thread();
        let cpu =
            (cpu_now - std::mem::replace(&mut self.cpu_used, cpu_now)).saturating_sub(cost.exempt);

        let of_machine = cost.runnable_on_machine as f64 / self.machine_cpus as f64;
        self.plan(
            began,
            cpu,
            cost.stop,
            of_machine.max(cost.runnable as f64 / self.own_cpus as f64),
        )
    }

    /// `load` is the number of runnable threads for each CPU.
    fn plan(
        &mut self,
        began: Instant,
        cpu: Duration,
        stop: Duration,
        load: f64,
    ) -> Option<&'static str> {
        let is_loaded = self.load.add(load) > 1.5;
        let for_cpu = self.cpu.add(cpu.as_secs_f64())
            / if is_loaded {
                CPU_BUDGET_UNDER_LOAD
            } else {
                CPU_BUDGET
            };
        let for_stops = self.stop.add(stop.as_secs_f64()) / STOP_BUDGET;
        self.interval = self
            .period
            .max(SHORTEST_INTERVAL)
            .max(for_cpu)
            .max(for_stops.min(1.0));

        // A tick that is a little late shortens the next interval. Those that are missed are
        // dropped, not made up for.
        let late = began.saturating_duration_since(self.next).as_secs_f64();
        let base = if late > self.interval / 2.0 {
            began
        } else {
            self.next
        };
        self.next = base
            + Duration::from_secs_f64(
                self.interval * (1.0 + JITTER * (2.0 * self.random.f64() - 1.0)),
            );

        let since_last = began - std::mem::replace(&mut self.last, began);
        let was_told = self.lowered_for > LOWERED_UNTOLD;
        if self.interval > 1.1 * self.period {
            self.lowered_for += since_last.as_secs_f64();
        }
        (self.lowered_for > LOWERED_UNTOLD && !was_told).then_some(match () {
            _ if for_stops > for_cpu => {
                "so that no thread is stopped for more than 10% of its time"
            }
            _ if is_loaded => "to 5% of a CPU, because threads are queueing for CPUs",
            _ => "so that sampling takes at most 25% of a CPU",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mean_interval_ms(cpu_us: impl Fn(u32) -> u64, load: f64) -> f64 {
        let mut pace = Pace::new(100.0);
        pace.random.seed(1);
        let start = pace.next;
        for tick in 0..1000 {
            pace.plan(
                pace.next,
                Duration::from_micros(cpu_us(tick)),
                Duration::ZERO,
                load,
            );
        }
        (pace.next - start).as_secs_f64()
    }

    #[test]
    fn the_rate_gives_way_to_the_budget_but_not_to_a_spike() {
        assert!(
            (mean_interval_ms(|tick| if tick % 100 == 0 { 500_000 } else { 1000 }, 0.5) - 10.0)
                .abs()
                < 0.3
        );
        assert!((mean_interval_ms(|_| 5000, 0.5) - 20.0).abs() < 0.6);
        assert!((mean_interval_ms(|_| 1000, 32.0) - 20.0).abs() < 0.6);
    }
}
