//! Sharing the measured time of one state among the samples that were taken of it. All the time
//! that goes into a pool comes out of it again, if need be without a place.

use crate::model::{MILLISECOND, Nanos};

/// Without a limit, a sample goes on standing for so many times the share that it got, in case no
/// other follows.
const CREDIT_IN_SHARES: u64 = 8;
/// That credit is this much at least, since the sample is a better guess than one of another state.
const LEAST_CREDIT: Nanos = 500 * MILLISECOND;

/// A sample at a place `P`, which is a stack or has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample<P> {
    pub place: P,
    pub at: Nanos,
    pub weight: u64,
}

impl<P> Sample<P> {
    /// A sample of weight 1.
    pub fn single(place: P, at: Nanos) -> Sample<P> {
        Sample {
            place,
            at,
            weight: 1,
        }
    }

    pub fn map<Q>(self, convert: impl FnOnce(P) -> Q) -> Sample<Q> {
        Sample {
            place: convert(self.place),
            at: self.at,
            weight: self.weight,
        }
    }

    /// Takes in another sample at the same place. The moment becomes their weighted mean.
    fn merge(&mut self, at: Nanos, weight: u64) {
        let shift = scale(at.abs_diff(self.at), weight, self.weight + weight);
        if at > self.at {
            self.at += shift;
        } else {
            self.at -= shift;
        }
        self.weight += weight;
    }
}

/// A part of a pool's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share<P> {
    /// `None` for time that no sample speaks for.
    pub place: Option<P>,
    /// About when it was.
    pub at: Nanos,
    pub length: Nanos,
}

/// How much time the samples may be stretched over.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The most that a sample of weight 1 stands for. `None` where samples are known to be scarce.
    pub per_sample: Option<Nanos>,
    /// This much time without a sample may wait for the next one.
    pub carried: Nanos,
}

/// The latest sample that has had its share.
#[derive(Clone, Copy)]
struct LastSample<P> {
    place: P,
    /// How much more time it may stand for.
    credit: Nanos,
}

/// Measured time, and the samples that will share it.
pub struct Pool<P> {
    time: Nanos,
    /// When time was last added.
    at: Nanos,
    samples: Vec<Sample<P>>,
    last: Option<LastSample<P>>,
}

impl<P> Default for Pool<P> {
    fn default() -> Pool<P> {
        Pool {
            time: 0,
            at: 0,
            samples: Vec::new(),
            last: None,
        }
    }
}

impl<P: Copy + PartialEq> Pool<P> {
    pub fn time(&self) -> Nanos {
        self.time
    }

    /// The weight of the samples that wait for their share.
    pub fn weight(&self) -> u64 {
        self.samples.iter().map(|sample| sample.weight).sum()
    }

    pub fn has_samples(&self) -> bool {
        !self.samples.is_empty()
    }

    pub fn add_time(&mut self, length: Nanos, at: Nanos) {
        if length > 0 {
            self.time += length;
            self.at = self.at.max(at);
        }
    }

    /// Takes out up to `length`, and returns how much that was.
    pub fn take_time(&mut self, length: Nanos) -> Nanos {
        let taken = length.min(self.time);
        self.time -= taken;
        taken
    }

    pub fn add_sample(&mut self, place: P, at: Nanos, weight: u64) {
        if weight == 0 {
            return;
        }
        match self.samples.last_mut() {
            Some(last) if last.place == place => last.merge(at, weight),
            _ => self.samples.push(Sample { place, at, weight }),
        }
    }

    /// Adds time whose place is known, as a sample that weighs its own length. If all of the pool's
    /// time is added in this way, settling gives each place exactly its own time.
    pub fn add_exact(&mut self, place: P, at: Nanos, length: Nanos) {
        self.add_time(length, at);
        self.add_sample(place, at, length.max(1));
    }

    /// Moves the time and the samples into another pool.
    pub fn move_into(&mut self, other: &mut Pool<P>) {
        other.add_time(std::mem::take(&mut self.time), self.at);
        other.samples.append(&mut self.samples);
    }

    /// The samples that wait for their share, or else the last that has had one.
    pub fn places(&self) -> Vec<Sample<P>> {
        match self.last {
            Some(last) if self.samples.is_empty() => vec![Sample::single(last.place, self.at)],
            _ => self.samples.clone(),
        }
    }

    /// Shares out the time. `stand_ins` get what the pool's own samples cannot stand for.
    pub fn settle(&mut self, limits: Limits, stand_ins: &[Sample<P>]) -> Vec<Share<P>> {
        let mut shares = Vec::new();
        if self.has_samples() {
            self.share_among_samples(limits.per_sample, &mut shares);
        } else {
            self.share_with_last_sample(&mut shares);
        }

        if !stand_ins.is_empty() {
            divide(std::mem::take(&mut self.time), stand_ins, &mut shares);
        }
        if self.time > limits.carried {
            shares.push(Share {
                place: None,
                at: self.at,
                length: std::mem::take(&mut self.time),
            });
        }
        shares.retain(|share| share.length > 0);
        shares
    }

    fn share_among_samples(&mut self, per_sample: Option<Nanos>, shares: &mut Vec<Share<P>>) {
        let weight = self.weight();
        let samples = std::mem::take(&mut self.samples);
        let Some(latest) = samples.iter().max_by_key(|sample| sample.at) else {
            return;
        };

        let limit = per_sample.map_or(Nanos::MAX, |most| most.saturating_mul(weight));
        let shared = self.take_time(limit);
        divide(shared, &samples, shares);

        let mean_share = shared / samples.len() as u64;
        let credit = match per_sample {
            Some(most) => most - shared / weight,
            None => LEAST_CREDIT.max(mean_share * CREDIT_IN_SHARES),
        };
        let place = latest.place;
        self.last = Some(LastSample { place, credit });
    }

    fn share_with_last_sample(&mut self, shares: &mut Vec<Share<P>>) {
        let Some(mut last) = self.last else {
            return;
        };
        let length = self.take_time(last.credit);
        last.credit -= length;
        self.last = Some(last);

        shares.push(Share {
            place: Some(last.place),
            at: self.at,
            length,
        });
    }
}

/// Divides time by weight. Each share is a part of what is left, so rounding loses nothing.
pub fn divide<P: Copy>(mut time: Nanos, samples: &[Sample<P>], shares: &mut Vec<Share<P>>) {
    let mut weight: u64 = samples.iter().map(|sample| sample.weight).sum();
    for sample in samples {
        let length = scale(time, sample.weight, weight);
        time -= length;
        weight -= sample.weight;
        shares.push(Share {
            place: Some(sample.place),
            at: sample.at,
            length,
        });
    }
}

/// `time * part / whole`, whose product need not fit in 64 bits.
fn scale(time: Nanos, part: u64, whole: u64) -> Nanos {
    (time as u128 * part as u128 / whole as u128) as Nanos
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(pool: &mut Pool<char>, time: Nanos) -> Vec<(Option<char>, Nanos)> {
        pool.add_time(time, 0);
        let limits = Limits {
            per_sample: Some(60),
            carried: 60,
        };
        let shares = pool.settle(limits, &[]);
        shares
            .into_iter()
            .map(|share| (share.place, share.length))
            .collect()
    }

    #[test]
    fn samples_share_the_time_but_are_not_stretched_over_more() {
        let mut pool = Pool::default();
        assert_eq!(settled(&mut pool, 20), []);

        for (place, at) in [('a', 1), ('b', 2), ('b', 3)] {
            pool.add_sample(place, at, 1);
        }
        assert_eq!(settled(&mut pool, 10), [(Some('a'), 10), (Some('b'), 20)]);
        assert_eq!(settled(&mut pool, 1000), [(Some('b'), 50), (None, 950)]);
    }
}
