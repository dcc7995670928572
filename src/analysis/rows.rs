//! The chance that many samples in a row fall in one call, although the thread keeps leaving it.

use crate::perf::{JITTER, SAMPLES_FOR_A_PERIOD};

/// A longer row is judged as one of this length.
const MAX_ROW: u32 = 1000;

/// For samples at random times, in a call that has had `hits` of `tries` other samples. It is
/// Laplace's rule of succession, since the call's share may be well above what a few samples show.
pub fn chance_at_random(row: u32, hits: f64, tries: f64) -> f64 {
    let next_is_hit = |before: u32| {
        (hits.min(tries) + f64::from(before) + 1.0) / (tries + f64::from(before) + 2.0)
    };
    (0..row.min(MAX_ROW)).map(next_is_hit).product()
}

/// For the samples of a perf clock, in a call that takes a `share` of each turn of a steady loop.
///
/// The clock keeps a period for several samples, and each of them then comes later in the turn by
/// the same step. They all hit if the first one does and the step is small enough. A small step is
/// likeliest where a turn lasts about one period, since the jitter then covers the least of a turn.
pub fn chance_in_step(row: u32, share: f64) -> f64 {
    let with_one_period = |samples: u32| match samples {
        0 => 1.0,
        1 => share,
        _ => share * (share / (2.0 * JITTER * f64::from(samples - 1))).min(1.0),
    };

    let row = row.min(MAX_ROW);
    let (periods, rest) = (row / SAMPLES_FOR_A_PERIOD, row % SAMPLES_FOR_A_PERIOD);
    with_one_period(SAMPLES_FOR_A_PERIOD).powf(periods.into()) * with_one_period(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_of_samples_in_the_commonest_call_tells_only_after_many_others() {
        let tells = |row, hits, tries| tries * chance_at_random(row, hits, tries) < 1e-3;

        assert!(!tells(25, 35.0, 55.0));
        assert!(tells(50, 3500.0, 5500.0));
        assert!(tells(5, 0.0, 55.0));
    }

    /// How many rows of `row` samples or more a jittered clock gives in the first `share` of each
    /// `turn`, which is in periods.
    fn rows_in_loop(samples: u32, row: u32, share: f64, turn: f64) -> f64 {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut time, mut period, mut hits, mut rows) = (0.0, 1.0, 0, 0.0);
        for sample in 0..samples {
            if sample % SAMPLES_FOR_A_PERIOD == 0 {
                period = 1.0 + JITTER * (2.0 * random.f64() - 1.0);
                // The clock is started anew at the next tick.
                time += random.f64();
            }
            time += period;
            let is_hit = f64::fract(time / turn) < share;
            hits = if is_hit { hits + 1 } else { 0 };
            if hits == row {
                rows += 1.0;
            }
        }
        rows
    }

    #[test]
    fn a_steady_loop_has_more_rows_than_at_random_and_no_more_than_in_step() {
        const SAMPLES: u32 = 400_000;
        let samples = f64::from(SAMPLES);

        for turn in [0.013, 0.3, 1.0] {
            for (share, row) in [(0.1, 10), (0.3, 17), (0.5, 30), (0.7, 48)] {
                let rows = rows_in_loop(SAMPLES, row, share, turn);
                let at_random = samples * chance_at_random(row, share * samples, samples);
                let in_step = samples * chance_in_step(row, share);
                assert!(
                    at_random < rows && rows < in_step,
                    "{turn} {share} {row}: {at_random} {rows} {in_step}"
                );
            }
        }
    }

    #[test]
    fn a_call_that_is_in_no_other_sample_is_in_no_loop() {
        assert_eq!(chance_in_step(4, 0.0), 0.0);
    }
}
