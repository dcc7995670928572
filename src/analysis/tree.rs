//! The call tree of part of a profile, with inlined calls as nodes of their own.
//!
//! Nothing here recurses, since a stack may be a million frames deep.

use super::names::Label;
use crate::model::{CellId, FileId, Id, MetricId, StackId};
use crate::profile::{Cell, Code, Line, Profile};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::ops::Index;

/// The index of the root node.
pub const ROOT: usize = 0;
/// Stacks share few of their inner ends, so a tree that starts from those is cut at this depth.
const BOTTOM_UP_DEPTH: usize = 128;

#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// A function has a node for each of its source lines.
    pub by_line: bool,
    /// Each thread is a node below the root.
    pub by_thread: bool,
    /// The innermost functions are below the root, and their callers below them.
    pub bottom_up: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Node {
    pub parent: usize,
    pub label: Label,
    /// The file and the line are set only under [`Shape::by_line`].
    pub file: Option<FileId>,
    pub line: Option<u32>,
}

impl Node {
    fn below(parent: usize, label: Label) -> Node {
        Node {
            parent,
            label,
            ..Node::default()
        }
    }
}

/// The public lists are indexed by node.
pub struct Tree {
    /// A parent comes before its children.
    pub nodes: Vec<Node>,
    pub children: Children,
    /// Whether a guess of the unwinder led to the node.
    pub guessed: Vec<bool>,
    /// The number of metrics. `own` and `total` have this many values for each node.
    width: usize,
    own: Vec<u64>,
    total: Vec<u64>,
}

/// The children of each node. They are all in one list, since a tree may have millions of nodes.
#[derive(Default)]
pub struct Children {
    list: Vec<usize>,
    /// Where in the list those of each node begin, and then the end of the list.
    starts: Vec<u32>,
}

impl Children {
    fn of(nodes: &[Node]) -> Children {
        let mut starts = vec![0; nodes.len() + 1];
        for node in &nodes[1..] {
            starts[node.parent] += 1;
        }
        let mut end = 0;
        for start in &mut starts {
            end += *start;
            *start = end;
        }

        // Each range is filled from its end, which leaves its start.
        let mut list = vec![0; nodes.len() - 1];
        for (index, node) in nodes.iter().enumerate().skip(1).rev() {
            starts[node.parent] -= 1;
            list[starts[node.parent] as usize] = index;
        }
        Children { list, starts }
    }

    fn sort_by_key<K: Ord>(&mut self, key: impl Fn(usize) -> K) {
        for range in self.starts.windows(2) {
            self.list[range[0] as usize..range[1] as usize].sort_by_key(|&child| key(child));
        }
    }
}

impl Index<usize> for Children {
    type Output = [usize];

    fn index(&self, node: usize) -> &[usize] {
        &self.list[self.starts[node] as usize..self.starts[node + 1] as usize]
    }
}

/// A step of [`Tree::walk`], with its node.
pub enum Step {
    Enter(usize),
    Leave(usize),
}

impl Tree {
    /// Each node gets one value for each of `metrics`, in that order.
    pub fn new(profile: &Profile, cells: &[CellId], metrics: &[MetricId], shape: Shape) -> Tree {
        let width = metrics.len();
        let mut builder = Builder::new(&profile.code, shape, width);
        let has_value = |&&cell: &&CellId| metrics.iter().any(|&it| profile.value(it, cell) > 0);
        let ids: Vec<CellId> = cells.iter().filter(has_value).copied().collect();
        let nodes = builder.add_cells(&Vec::from_iter(ids.iter().map(|&id| profile.cells[id])));

        let mut tree = builder.tree;
        tree.own = vec![0; tree.nodes.len() * width];
        for (&cell, node) in ids.iter().zip(nodes) {
            for (own, &metric) in tree.own[node * width..].iter_mut().zip(metrics) {
                *own += profile.value(metric, cell);
            }
        }
        tree.children = Children::of(&tree.nodes);
        tree.sum_totals();
        tree
    }

    fn push(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.guessed.push(false);
        self.nodes.len() - 1
    }

    fn sum_totals(&mut self) {
        let width = self.width;
        self.total = self.own.clone();

        // Going backwards, a node's total is complete before it is added to its parent's.
        for node in (1..self.nodes.len()).rev() {
            let parent = self.nodes[node].parent;
            for column in 0..width {
                self.total[parent * width + column] += self.total[node * width + column];
            }
        }
    }

    /// What was spent in the node itself, for each metric.
    pub fn own(&self, node: usize) -> &[u64] {
        &self.own[node * self.width..][..self.width]
    }

    /// What was spent in the node and below it, for each metric.
    pub fn total(&self, node: usize) -> &[u64] {
        &self.total[node * self.width..][..self.width]
    }

    /// Orders each node's children.
    pub fn sort_by_key<K: Ord>(&mut self, key: impl Fn(&Node) -> K) {
        self.children.sort_by_key(|child| key(&self.nodes[child]));
    }

    /// Puts the child with the highest total of the first metric first.
    pub fn sort_by_total(&mut self) {
        self.children
            .sort_by_key(|child| Reverse(self.total[child * self.width]));
    }

    /// Visits every node but the root, depth first.
    pub fn walk(&self) -> impl Iterator<Item = Step> {
        let mut path = vec![(ROOT, self.children[ROOT].iter())];
        std::iter::from_fn(move || {
            let (_, unvisited) = path.last_mut()?;
            if let Some(&child) = unvisited.next() {
                path.push((child, self.children[child].iter()));
                return Some(Step::Enter(child));
            }

            let (node, _) = path.pop()?;
            (node != ROOT).then_some(Step::Leave(node))
        })
    }
}

struct Builder<'a> {
    code: &'a Code,
    shape: Shape,
    tree: Tree,
    /// A node that comes right after its parent is not in here. Most are such, since the calls of a new
    /// stack are added one after the other.
    indices: FxHashMap<Node, usize>,
    /// By stack: the node from which it was last hung, and its own node there. No stack's is the root.
    node_of_stack: Vec<[u32; 2]>,
    /// Scratch space for the callers that have no node yet.
    unplaced: Vec<StackId>,
}

impl<'a> Builder<'a> {
    fn new(code: &'a Code, shape: Shape, width: usize) -> Builder<'a> {
        let tree = Tree {
            nodes: vec![Node::default()],
            children: Children::default(),
            guessed: vec![false],
            width,
            own: Vec::new(),
            total: Vec::new(),
        };
        Builder {
            code,
            shape,
            tree,
            indices: FxHashMap::default(),
            node_of_stack: Vec::new(),
            unplaced: Vec::new(),
        }
    }

    /// Returns the node that each cell's values belong to.
    fn add_cells(&mut self, cells: &[Cell]) -> Vec<usize> {
        let top_of = |cell: &Cell| match self.shape.by_thread {
            true => self.intern(Node::below(ROOT, Label::Thread(cell.thread))),
            false => ROOT,
        };
        let mut nodes: Vec<usize> = cells.iter().map(top_of).collect();

        if self.shape.bottom_up {
            self.add_bottom_up(cells, &mut nodes);
        } else {
            self.node_of_stack = vec![[ROOT as u32; 2]; self.code.stacks.len()];
            let mut by_top = Vec::from_iter(nodes.iter_mut().zip(cells));
            by_top.sort_by_key(|(top, _)| **top);
            for (node, cell) in by_top {
                *node = self.add_top_down(*node, cell.stack);
            }
        }
        nodes
    }

    /// Moves each cell's node from its top down to the end of its stack.
    ///
    /// After a few calls most stacks are alone on their way, and need no lookup from there on. So all
    /// take a step together for as long as they share a node.
    fn add_bottom_up(&mut self, cells: &[Cell], nodes: &mut [usize]) {
        let code = self.code;
        let calls_of = |cell: &Cell| code.lines_of(cell.stack).take(BOTTOM_UP_DEPTH);
        let mut sharing: Vec<_> = cells.iter().map(calls_of).enumerate().collect();

        while !sharing.is_empty() {
            self.indices.clear();
            let first = self.tree.nodes.len();
            sharing.retain_mut(|(cell, calls)| {
                let Some(call) = calls.next() else {
                    return false;
                };
                nodes[*cell] = self.intern(Node::below(nodes[*cell], call.function.into()));
                true
            });

            let mut arrivals = vec![0_u32; self.tree.nodes.len() - first];
            for (cell, _) in &sharing {
                arrivals[nodes[*cell] - first] += 1;
            }
            sharing.retain_mut(|(cell, calls)| {
                let is_alone = arrivals[nodes[*cell] - first] == 1;
                if is_alone {
                    let add = |parent, call: &Line| {
                        self.tree.push(Node::below(parent, call.function.into()))
                    };
                    nodes[*cell] = calls.fold(nodes[*cell], add);
                }
                !is_alone
            });
        }
    }

    /// Goes outwards only as far as the first caller that has a node, so that each stack is
    /// visited once however many others share it.
    fn add_top_down(&mut self, top: usize, stack: StackId) -> usize {
        let mut node = top;
        for stack in self.code.stack_and_callers(stack) {
            let [its_top, known] = self.node_of_stack[stack.index()].map(|it| it as usize);
            if its_top == top && known != ROOT {
                node = known;
                break;
            }
            self.unplaced.push(stack);
        }

        while let Some(stack) = self.unplaced.pop() {
            node = self.add_innermost_calls(node, stack);
            self.node_of_stack[stack.index()] = [top as u32, node as u32];
        }
        node
    }

    /// Adds the calls of a stack's innermost location below its caller's node.
    fn add_innermost_calls(&mut self, caller: usize, stack: StackId) -> usize {
        let location = self.code.innermost_location(stack);
        let mut parent = caller;
        for line in location.lines.iter().rev() {
            let mut node = Node::below(parent, line.function.into());
            if self.shape.by_line {
                node.file = line.file;
                node.line = line.line;
            }
            parent = self.intern(node);
            self.tree.guessed[parent] |= location.guessed;
        }
        parent
    }

    fn intern(&mut self, node: Node) -> usize {
        let follower = node.parent + 1;
        match self.tree.nodes.get(follower) {
            None => self.tree.push(node),
            Some(&known) if known == node => follower,
            Some(_) => *(self.indices.entry(node)).or_insert_with(|| self.tree.push(node)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::metric::WALL;
    use crate::model::record::{LocationRecord, Record, State};
    use crate::model::{LocationId, ThreadId};
    use std::collections::BTreeMap;

    fn random_profile(seed: u64) -> Profile {
        let mut random = fastrand::Rng::with_seed(seed);
        let (thread, name) = (ThreadId(0), String::new());
        let mut records = vec![
            Record::Thread {
                pid: 1,
                tid: 1,
                name,
            },
            Record::Tick {
                elapsed: 100,
                taken: 1,
                due: 1,
                lost: 0,
            },
        ];
        records.extend((0..4).map(|it| Record::Location(LocationRecord::remark(format!("f{it}")))));

        for stack in 0..random.u32(1..200) {
            records.push(Record::Stack {
                caller: stack.checked_sub(random.u32(1..10)).map(StackId),
                location: LocationId(random.u32(..4)),
            });
            let (stack, length) = (StackId(stack), random.u64(..3));
            records.push(Record::Spent {
                thread,
                ago: 0,
                length,
                stack,
                state: State::RUNNING,
            });
        }

        let mut profile = Profile::default();
        records
            .into_iter()
            .for_each(|it| profile.apply(it).unwrap());
        profile
    }

    #[test]
    fn each_path_has_one_node_with_the_sum_of_the_stacks_that_begin_with_it() {
        for (seed, bottom_up) in (0..100).zip([false, true].into_iter().cycle()) {
            let profile = random_profile(seed);
            let mut expected: BTreeMap<Vec<Label>, u64> = BTreeMap::new();
            for (id, cell) in profile.cells.entries() {
                let calls = profile.code.lines_of(cell.stack);
                let mut path = Vec::from_iter(calls.map(|it| Label::from(it.function)));
                if !bottom_up {
                    path.reverse();
                }
                for length in 1..=path.len() {
                    *expected.entry(path[..length].into()).or_default() += profile.value(WALL, id);
                }
            }
            expected.retain(|_, total| *total > 0);

            let shape = Shape {
                bottom_up,
                ..Shape::default()
            };
            let tree = Tree::new(
                &profile,
                &Vec::from_iter(profile.cells.ids()),
                &[WALL],
                shape,
            );
            let (mut found, mut path) = (BTreeMap::new(), Vec::new());
            for step in tree.walk() {
                let Step::Enter(node) = step else {
                    path.pop();
                    continue;
                };
                path.push(tree.nodes[node].label);
                assert_eq!(found.insert(path.clone(), tree.total(node)[0]), None);
            }
            assert_eq!(found, expected, "seed {seed}");
        }
    }
}
