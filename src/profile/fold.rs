//! Folding each run of library frames into its outermost frame, which is the call that the user's
//! code made.

use super::{Code, Location, Profile, SharedTable};
use crate::model::{LocationId, StackId, StackNode, Table};
use rustc_hash::FxHashMap;

impl Profile {
    /// A copy, for reading only, in which every id means what it does here and every stack is
    /// folded. A stack without any of the user's code keeps its innermost frame too. If the whole
    /// profile has none, nothing is folded.
    pub fn folded(&self) -> Profile {
        let mut copy = self.clone();
        if self.code.has_own_code {
            let mut folder = Folder {
                code: &self.code,
                folded: &mut copy.code,
                ends: Table::default(),
                cut_locations: FxHashMap::default(),
            };
            folder.fold_all();
        }
        copy
    }
}

/// What the callees of a stack have to know of it.
#[derive(Clone, Copy)]
struct End {
    /// The folded stack from which they hang.
    anchor: StackId,
    is_in_library: bool,
    has_own_code: bool,
    /// It ends in the user's own script, but for the interpreter's frames.
    is_in_own_script: bool,
}

/// Which of a location's lines are kept.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Cut {
    CalledByOwnCode,
    CalledByLibrary,
    InnermostAlone,
}

struct Folder<'a> {
    code: &'a Code,
    folded: &'a mut Code,
    ends: Table<StackId, End>,
    /// `None` for a location of which no line is kept.
    cut_locations: FxHashMap<(LocationId, Cut), Option<LocationId>>,
}

impl Folder<'_> {
    fn fold_all(&mut self) {
        self.folded.stacks = SharedTable::default();
        for (id, &stack) in self.code.stacks.entries() {
            let (folded, end) = self.fold(id, stack);
            self.folded.stacks.push(folded);
            self.ends.push(end);
        }
    }

    /// A caller comes before its callees, so it has been folded already.
    fn fold(&mut self, id: StackId, stack: StackNode) -> (StackNode, End) {
        let outer = stack.caller().map(|caller| self.ends[caller]);
        let lines = &self.code.locations[stack.location].lines;
        if let Some(outer) = outer.filter(|outer| outer.is_in_own_script)
            && self.code.is_in_python(&lines[0])
        {
            return (self.folded.stacks[outer.anchor], outer);
        }

        let mut end = End {
            is_in_own_script: lines[0].is_own && self.code.is_script(&lines[0]),
            anchor: id,
            is_in_library: !lines[0].is_own,
            has_own_code: lines.iter().any(|line| line.is_own)
                || outer.is_some_and(|outer| outer.has_own_code),
        };
        let hung = |location| StackNode::new(outer.map(|outer| outer.anchor), location);

        let Some(outer) = outer.filter(|outer| outer.is_in_library) else {
            let location = self.cut(stack.location, Cut::CalledByOwnCode);
            return (hung(location.unwrap_or(stack.location)), end);
        };
        if let Some(location) = self.cut(stack.location, Cut::CalledByLibrary) {
            return (hung(location), end);
        }

        end.anchor = outer.anchor;
        if end.has_own_code {
            return (self.folded.stacks[outer.anchor], end);
        }
        let innermost = self.cut(stack.location, Cut::InnermostAlone);
        (hung(innermost.unwrap_or(stack.location)), end)
    }

    fn cut(&mut self, id: LocationId, cut: Cut) -> Option<LocationId> {
        *self.cut_locations.entry((id, cut)).or_insert_with(|| {
            let location = &self.code.locations[id];
            let is_kept = |index: usize| match (cut, location.lines.get(index + 1)) {
                (Cut::InnermostAlone, _) => index == 0,
                _ if location.lines[index].is_own => true,
                (_, Some(caller)) => caller.is_own,
                (_, None) => cut == Cut::CalledByOwnCode,
            };
            let kept = (0..location.lines.len()).filter(|&index| is_kept(index));
            let lines: Vec<_> = kept.map(|index| location.lines[index]).collect();

            match lines.len() {
                0 => None,
                count if count == location.lines.len() => Some(id),
                _ => Some(self.folded.locations.push(Location {
                    lines,
                    ..location.clone()
                })),
            }
        })
    }
}
