//! The call tree of part of a profile, with inlined calls as nodes of their own.
//!
//! Nothing here recurses, since a stack may be a million frames deep.

use super::names::Label;
use crate::model::{CellId, FileId, MetricId, StackId};
use crate::profile::{Cell, Code, Profile};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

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

/// The public lists are indexed by node.
pub struct Tree {
    /// A parent comes before its children.
    pub nodes: Vec<Node>,
    pub children: Vec<Vec<usize>>,
    /// Whether a guess of the unwinder led to the node.
    pub guessed: Vec<bool>,
    /// The number of metrics. `own` and `total` have this many values for each node.
    width: usize,
    own: Vec<u64>,
    total: Vec<u64>,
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
        for &cell in cells {
            if metrics
                .iter()
                .all(|&metric| profile.value(metric, cell) == 0)
            {
                continue;
            }

            let node = builder.add_cell(profile.cells[cell]);
            for (own, &metric) in builder.tree.own[node * width..].iter_mut().zip(metrics) {
                *own += profile.value(metric, cell);
            }
        }

        let mut tree = builder.tree;
        tree.sum_totals();
        tree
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
        for children in &mut self.children {
            children.sort_by_key(|&child| key(&self.nodes[child]));
        }
    }

    /// Puts the child with the highest total of the first metric first.
    pub fn sort_by_total(&mut self) {
        for children in &mut self.children {
            children.sort_by_key(|&child| Reverse(self.total[child * self.width]));
        }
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
    indices: FxHashMap<Node, usize>,
    /// The node of each stack that has been added, by the node that it hangs from.
    node_of_stack: FxHashMap<(usize, StackId), usize>,
    /// Scratch space for the callers that have no node yet.
    unplaced: Vec<StackId>,
}

impl<'a> Builder<'a> {
    fn new(code: &'a Code, shape: Shape, width: usize) -> Builder<'a> {
        let tree = Tree {
            nodes: vec![Node::default()],
            children: vec![Vec::new()],
            guessed: vec![false],
            width,
            own: vec![0; width],
            total: Vec::new(),
        };
        Builder {
            code,
            shape,
            tree,
            indices: FxHashMap::default(),
            node_of_stack: FxHashMap::default(),
            unplaced: Vec::new(),
        }
    }

    /// Returns the node that the cell's values belong to.
    fn add_cell(&mut self, cell: Cell) -> usize {
        let top = if self.shape.by_thread {
            self.child(ROOT, Label::Thread(cell.thread))
        } else {
            ROOT
        };

        if self.shape.bottom_up {
            self.add_bottom_up(top, cell.stack)
        } else {
            self.add_top_down(top, cell.stack)
        }
    }

    fn add_bottom_up(&mut self, top: usize, stack: StackId) -> usize {
        let mut node = top;
        for line in self.code.lines_of(stack).take(BOTTOM_UP_DEPTH) {
            node = self.child(node, line.function.into());
        }
        node
    }

    /// Goes outwards only as far as the first caller that has a node, so that each stack is
    /// visited once however many others share it.
    fn add_top_down(&mut self, top: usize, stack: StackId) -> usize {
        let mut node = top;
        for stack in self.code.stack_and_callers(stack) {
            if let Some(&known) = self.node_of_stack.get(&(top, stack)) {
                node = known;
                break;
            }
            self.unplaced.push(stack);
        }

        while let Some(stack) = self.unplaced.pop() {
            node = self.add_innermost_calls(node, stack);
            self.node_of_stack.insert((top, stack), node);
        }
        node
    }

    /// Adds the calls of a stack's innermost location below its caller's node.
    fn add_innermost_calls(&mut self, caller: usize, stack: StackId) -> usize {
        let location = self.code.innermost_location(stack);
        let mut parent = caller;
        for line in location.lines.iter().rev() {
            let mut node = Node {
                parent,
                label: line.function.into(),
                ..Node::default()
            };
            if self.shape.by_line {
                node.file = line.file;
                node.line = line.line;
            }
            parent = self.intern(node);
            self.tree.guessed[parent] |= location.guessed;
        }
        parent
    }

    fn child(&mut self, parent: usize, label: Label) -> usize {
        self.intern(Node {
            parent,
            label,
            ..Node::default()
        })
    }

    fn intern(&mut self, node: Node) -> usize {
        let tree = &mut self.tree;
        *self.indices.entry(node).or_insert_with(|| {
            let index = tree.nodes.len();
            tree.nodes.push(node);
            tree.children.push(Vec::new());
            tree.children[node.parent].push(index);
            tree.guessed.push(false);
            tree.own.resize(tree.nodes.len() * tree.width, 0);
            index
        })
    }
}
