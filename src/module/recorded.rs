//! The code of a process, as the kernel's records of its mappings tell it. Unlike an
//! [`super::AddressSpace`], it is right for each moment in turn, and also after the process has gone.

use super::Site;
use super::shelf::{Held, Owner, Shelf, Unusable};
use crate::model::Nanos;
use crate::target::maps::Mapping;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

/// A mapping as it was made, and its module once that has been asked for.
struct Code {
    mapping: Mapping,
    at: Nanos,
    held: OnceCell<Result<Held, Unusable>>,
}

/// What is left of a mapping, after later ones have covered parts of it.
#[derive(Clone)]
struct Piece {
    end: u64,
    code: Rc<Code>,
}

/// A copy is cheap, and is what a forked child has.
#[derive(Clone, Default)]
pub struct RecordedSpace {
    /// By their first address.
    pieces: Rc<BTreeMap<u64, Piece>>,
}

impl RecordedSpace {
    /// Adds a mapping of code that was made, or found, at the time `at`.
    pub fn add(&mut self, mapping: Mapping, at: Nanos) {
        let Range { start, end } = mapping.range;
        self.remove(start..end);

        let held = OnceCell::new();
        let code = Rc::new(Code { mapping, at, held });
        Rc::make_mut(&mut self.pieces).insert(start, Piece { end, code });
    }

    pub fn remove(&mut self, range: Range<u64>) {
        let pieces = Rc::make_mut(&mut self.pieces);
        while let Some((&start, piece)) = pieces.range(..range.end).next_back()
            && piece.end > range.start
        {
            let piece = piece.clone();
            pieces.remove(&start);
            if piece.end > range.end {
                pieces.insert(range.end, piece.clone());
            }
            if start < range.start {
                let end = range.start;
                pieces.insert(start, Piece { end, ..piece });
            }
        }
    }

    pub fn piece_count(&self) -> usize {
        self.pieces.len()
    }
}

/// Answers for the addresses of one stack.
pub struct Lookup<'a> {
    pub space: &'a RecordedSpace,
    pub shelf: &'a mut Shelf,
    pub owner: Owner<'a>,
    /// Why the last address that was asked for in a file without a module has none.
    pub obstacle: Option<Unusable>,
}

impl Lookup<'_> {
    pub fn site(&mut self, address: u64) -> Site {
        let before = self.space.pieces.range(..=address).next_back();
        let Some((_, Piece { code, .. })) = before.filter(|(_, piece)| address < piece.end) else {
            return Site::NotCode;
        };

        let find = || self.shelf.find(&code.mapping, code.at, &self.owner);
        match code.held.get_or_init(find) {
            Ok(held) => Site::Module(held.placed.clone()),
            Err(Unusable::Generated) => Site::Generated,
            Err(why) => {
                self.obstacle = Some(*why);
                Site::NotCode
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_address_has_the_last_mapping_that_covered_it() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut space = RecordedSpace::default();
        let mut plain = [None; 64];

        for at in 0..500 {
            let start = random.u64(0..63);
            let range = start..random.u64(start + 1..=(start + 20).min(64));
            let is_added = random.u8(..4) > 0;
            plain[start as usize..range.end as usize].fill(is_added.then_some(at));

            let line = format!("{start:x}-{:x} r-xp 0 00:00 0 ", range.end);
            match is_added {
                true => space.add(crate::target::maps::parse(line.as_bytes()).remove(0), at),
                false => space.remove(range),
            }

            let mut found = [None; 64];
            for (&start, piece) in space.pieces.iter() {
                found[start as usize..piece.end as usize].fill(Some(piece.code.at));
            }
            assert_eq!(found, plain);
        }
    }
}
