//! Finding the parts of a stack that repeat.

use std::ops::Range;

/// The longest cycle of calls that is recognised.
const MAX_PERIOD: usize = 64;
/// A cycle is folded from this many rounds on.
const MIN_ROUNDS: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub struct Fold {
    /// All rounds but the first and the last.
    pub hidden: Range<usize>,
    pub period: usize,
    pub rounds: usize,
}

/// In the order of the items.
pub fn folds<T: PartialEq>(items: &[T]) -> Vec<Fold> {
    let (mut folds, mut start) = (Vec::new(), 0);
    while start < items.len() {
        let rest = &items[start..];
        let with_period = |period: usize| {
            let rounds = 1 + rest
                .iter()
                .zip(rest.get(period..)?)
                .take_while(|(a, b)| a == b)
                .count()
                / period;
            (rounds >= MIN_ROUNDS).then(|| Fold {
                hidden: start + period..start + (rounds - 1) * period,
                period,
                rounds,
            })
        };
        let fold = (1..=MAX_PERIOD).find_map(with_period);
        start += fold.as_ref().map_or(1, |fold| fold.period * fold.rounds);
        folds.extend(fold);
    }
    folds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_cycles_are_folded_and_short_ones_are_not() {
        let items = [
            "x",
            &"ab".repeat(20),
            "ay",
            &"c".repeat(15),
            &"d".repeat(16),
        ]
        .concat();
        assert_eq!(
            folds(items.as_bytes()),
            [
                Fold {
                    hidden: 3..39,
                    period: 2,
                    rounds: 20
                },
                Fold {
                    hidden: 59..73,
                    period: 1,
                    rounds: 16
                }
            ]
        );
    }
}
