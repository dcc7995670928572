//! Finding the parts of a stack that repeat.

use std::ops::Range;

/// The longest cycle of calls that is recognised.
const MAX_PERIOD: usize = 64;
/// A cycle is folded from this many rounds on.
const MIN_ROUNDS: usize = 16;

/// A cycle of `period` items that comes `rounds` times in a row.
#[derive(Debug, PartialEq, Eq)]
pub struct Fold {
    /// The indices of the items in all rounds but the first and the last.
    pub hidden: Range<usize>,
    pub period: usize,
    pub rounds: usize,
}

/// The folds in the order of the items. They do not overlap, and the shortest period wins.
pub fn folds<T: PartialEq>(items: &[T]) -> Vec<Fold> {
    let mut folds = Vec::new();
    let mut start = 0;
    while start < items.len() {
        match (1..=MAX_PERIOD).find_map(|period| fold_at(items, start, period)) {
            Some(fold) => {
                start += fold.period * fold.rounds;
                folds.push(fold);
            }
            None => start += 1,
        }
    }
    folds
}

fn fold_at<T: PartialEq>(items: &[T], start: usize, period: usize) -> Option<Fold> {
    let pairs = items[start..].iter().zip(items.get(start + period..)?);
    let repeated = pairs.take_while(|(item, later)| item == later).count();

    let rounds = 1 + repeated / period;
    (rounds >= MIN_ROUNDS).then(|| Fold {
        hidden: start + period..start + (rounds - 1) * period,
        period,
        rounds,
    })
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
