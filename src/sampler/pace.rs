//! When the next tick is due: at the rate that was asked for, unless that would cost the target too much.

use std::time::{Duration, Instant};

/// The share of one CPU that sampling may use, and the same when threads are queueing for CPUs.
const CPU_BUDGET: f64 = 0.25;
const CPU_BUDGET_UNDER_LOAD: f64 = 0.05;
/// The share of a thread's time for which it may be held.
const STOP_BUDGET: f64 = 0.10;
/// Each interval is this much longer or shorter at random, so that no loop of the target stays in step with us.
const JITTER: f64 = 0.25;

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

/// What one tick took.
pub struct Cost {
    pub cpu: Duration,
    /// The mean time for which a stopped thread was held.
    pub stop: Duration,
    /// Runnable threads for each CPU.
    pub load: f64,
}

pub struct Pace {
    period: f64,
    pub next: Instant,
    last: Instant,
    cpu: Typical,
    stop: Typical,
    load: Typical,
    /// Ticks that were due at the rate asked for and not taken, as far as they have not been reported.
    skipped: f64,
    /// For how long the rate has been lowered.
    lowered_for: f64,
    random: fastrand::Rng,
}

impl Pace {
    pub fn new(rate_hz: f64) -> Pace {
        let (now, random) = (Instant::now(), fastrand::Rng::new());
        let (cpu, stop, load) = Default::default();
        Pace { period: 1.0 / rate_hz, next: now, last: now, cpu, stop, load, skipped: 0.0, lowered_for: 0.0, random }
    }

    pub fn period(&self) -> Duration {
        Duration::from_secs_f64(self.period)
    }

    /// Plans the tick after the one that began at `began`. Returns why the rate is lowered, once it has been for a while.
    pub fn plan(&mut self, began: Instant, cost: &Cost) -> Option<&'static str> {
        let is_loaded = self.load.add(cost.load) > 1.5;
        let for_cpu = self.cpu.add(cost.cpu.as_secs_f64()) / if is_loaded { CPU_BUDGET_UNDER_LOAD } else { CPU_BUDGET };
        let for_stops = self.stop.add(cost.stop.as_secs_f64()) / STOP_BUDGET;
        let interval = self.period.max(for_cpu).max(for_stops.min(1.0));
        // A tick that is a little late shortens the next interval. Those that are missed are dropped, not made up for.
        let late = began.saturating_duration_since(self.next).as_secs_f64();
        let base = if late > interval / 2.0 { began } else { self.next };
        self.skipped += ((base - self.next).as_secs_f64() + interval - self.period) / self.period;
        self.next = base + Duration::from_secs_f64(interval * (1.0 + JITTER * (2.0 * self.random.f64() - 1.0)));
        if interval > 1.1 * self.period {
            self.lowered_for += (began - self.last).as_secs_f64();
        }
        self.last = began;
        (self.lowered_for > 0.25 && interval > 1.1 * self.period).then_some(match () {
            _ if for_stops > for_cpu => "so that no thread is stopped for more than 10% of its time",
            _ if is_loaded => "to 5% of a CPU, because threads are queueing for CPUs",
            _ => "so that sampling takes at most 25% of a CPU",
        })
    }

    /// How many whole ticks have been skipped since the last call.
    pub fn take_skipped(&mut self) -> u64 {
        let whole = self.skipped.floor();
        self.skipped -= whole;
        whole as u64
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
            pace.plan(pace.next, &Cost { cpu: Duration::from_micros(cpu_us(tick)), stop: Duration::ZERO, load });
        }
        (pace.next - start).as_secs_f64()
    }

    #[test]
    fn the_rate_gives_way_to_the_budget_but_not_to_a_spike() {
        assert!((mean_interval_ms(|tick| if tick % 100 == 0 { 500_000 } else { 1000 }, 0.5) - 10.0).abs() < 0.3);
        assert!((mean_interval_ms(|_| 5000, 0.5) - 20.0).abs() < 0.6);
        assert!((mean_interval_ms(|_| 1000, 32.0) - 20.0).abs() < 0.6);
    }
}
