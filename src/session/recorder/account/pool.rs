//! Sharing the measured time of one state among the samples that were taken of it.

use crate::model::{MILLISECOND, Nanos};

/// Without a limit, a sample goes on standing for so many times the share that it got, in case no
/// other follows.
const AFTERMATH: u64 = 8;
/// It stands for this much at least, since it is a better guess than a sample of another state.
const LEAST_AFTERMATH: Nanos = 500 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample<P> {
    pub place: P,
    pub at: Nanos,
    pub weight: u64,
}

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

pub struct Pool<P> {
    time: Nanos,
    /// When time was last added.
    at: Nanos,
    samples: Vec<Sample<P>>,
    /// The latest sample that has had its share, and how much more it may stand for.
    last: Option<(P, Nanos)>,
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

    /// That of the samples which wait for their share.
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
        match self.samples.last_mut() {
            _ if weight == 0 => {}
            // The sample for both lies between the two.
            Some(last) if last.place == place => {
                let moved =
                    at.abs_diff(last.at) as u128 * weight as u128 / (last.weight + weight) as u128;
                last.at = if at > last.at {
                    last.at + moved as u64
                } else {
                    last.at - moved as u64
                };
                last.weight += weight;
            }
            _ => self.samples.push(Sample { place, at, weight }),
        }
    }

    /// Adds time whose place is known. It comes out as it went in if the pool holds no other kind.
    pub fn add_exact(&mut self, place: P, at: Nanos, length: Nanos) {
        self.add_time(length, at);
        self.add_sample(place, at, length.max(1));
    }

    /// Moves the time and the samples into another pool.
    pub fn pour_into(&mut self, other: &mut Pool<P>) {
        other.add_time(std::mem::take(&mut self.time), self.at);
        other.samples.append(&mut self.samples);
    }

    /// The samples that wait for their share, or else the last that has had one.
    pub fn places(&self) -> Vec<Sample<P>> {
        let last = self.last.filter(|_| self.samples.is_empty());
        self.samples
            .iter()
            .copied()
            .chain(last.map(|(place, _)| Sample {
                place,
                at: self.at,
                weight: 1,
            }))
            .collect()
    }

    /// Shares out the time. `stand_ins` get what the pool's own samples cannot stand for.
    pub fn settle(&mut self, limits: Limits, stand_ins: &[Sample<P>]) -> Vec<Share<P>> {
        let mut shares = Vec::new();
        let weight = self.weight();
        let samples = std::mem::take(&mut self.samples);

        if let Some(latest) = samples.iter().max_by_key(|sample| sample.at) {
            let shared = self.take_time(
                limits
                    .per_sample
                    .map_or(Nanos::MAX, |most| most.saturating_mul(weight)),
            );
            divide(shared, &samples, &mut shares);

            let usual = shared / samples.len() as u64;
            let credit = limits
                .per_sample
                .map_or(LEAST_AFTERMATH.max(usual * AFTERMATH), |most| {
                    most - shared / weight
                });
            self.last = Some((latest.place, credit));
        } else if let Some((place, credit)) = self.last {
            let length = self.take_time(credit);
            self.last = Some((place, credit - length));
            shares.push(Share {
                place: Some(place),
                at: self.at,
                length,
            });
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
}

fn divide<P: Copy>(mut time: Nanos, samples: &[Sample<P>], shares: &mut Vec<Share<P>>) {
    let mut weight: u64 = samples.iter().map(|sample| sample.weight).sum();
    for sample in samples {
        let length = (time as u128 * sample.weight as u128 / weight as u128) as Nanos;
        time -= length;
        weight -= sample.weight;
        shares.push(Share {
            place: Some(sample.place),
            at: sample.at,
            length,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(pool: &mut Pool<char>, time: Nanos) -> Vec<(Option<char>, Nanos)> {
        pool.add_time(time, 0);
        let shares = pool.settle(
            Limits {
                per_sample: Some(60),
                carried: 60,
            },
            &[],
        );
        shares
            .into_iter()
            .map(|share| (share.place, share.length))
            .collect()
    }

    #[test]
    fn samples_share_the_time_but_are_not_stretched_over_more() {
        let mut pool = Pool::default();
        assert_eq!(settled(&mut pool, 20), []);

        [('a', 1), ('b', 2), ('b', 3)]
            .into_iter()
            .for_each(|(place, at)| pool.add_sample(place, at, 1));
        assert_eq!(settled(&mut pool, 10), [(Some('a'), 10), (Some('b'), 20)]);
        assert_eq!(settled(&mut pool, 1000), [(Some('b'), 50), (None, 950)]);
    }
}
