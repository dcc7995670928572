//! The call tree of part of a profile, with inlined calls as nodes of their own.

use super::names::thread_label;
use super::{Id, Line, Profile};
use rustc_hash::FxHashMap;

pub const ROOT: usize = 0;
/// Stacks share few of their inner ends, so a tree that starts from those is cut at this depth.
const BOTTOM_UP_DEPTH: usize = 128;

#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// A node for each source line of a function, not one for the function.
    pub by_line: bool,
    /// Each thread is a node below the root.
    pub by_thread: bool,
    /// The innermost functions are below the root, and their callers below them.
    pub bottom_up: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Node {
    pub parent: usize,
    /// See [`super::names::Names`]. The root's means nothing.
    pub label: Id,
    pub file: Option<Id>,
    pub line: Option<u32>,
}

pub struct Tree {
    /// A parent comes before its children.
    pub nodes: Vec<Node>,
    pub children: Vec<Vec<usize>>,
    /// Whether a guess of the unwinder led to the node.
    pub guessed: Vec<bool>,
    width: usize,
    own: Vec<u64>,
    total: Vec<u64>,
}

pub enum Step {
    Enter(usize),
    Leave(usize),
}

impl Tree {
    /// Each node gets one value for each of `metrics`, in that order.
    pub fn new(profile: &Profile, cells: &[usize], metrics: &[Id], shape: Shape) -> Tree {
        let width = metrics.len();
        let mut tree = Tree {
            nodes: vec![Node::default()],
            children: vec![Vec::new()],
            guessed: vec![false],
            width,
            own: vec![0; width],
            total: Vec::new(),
        };
        let mut ids = FxHashMap::default();
        let mut node_of_stack: FxHashMap<(usize, Id), usize> = FxHashMap::default();
        let mut unplaced = Vec::new();
        for &index in cells.iter().filter(|&&cell| {
            metrics
                .iter()
                .any(|&metric| profile.value(metric, cell) > 0)
        }) {
            let cell = profile.cells[index];
            let base = match shape.by_thread {
                true => tree.node(
                    &mut ids,
                    Node {
                        label: thread_label(profile, cell.thread),
                        ..Node::default()
                    },
                ),
                false => ROOT,
            };
            let mut node = base;
            for line in
                profile
                    .lines_of(cell.stack)
                    .take(if shape.bottom_up { BOTTOM_UP_DEPTH } else { 0 })
            {
                node = tree.node(
                    &mut ids,
                    Node {
                        parent: node,
                        label: line.function,
                        ..Node::default()
                    },
                );
            }
            let innermost = Some(cell.stack).filter(|_| !shape.bottom_up);
            for stack in std::iter::successors(innermost, |&id| profile.stacks[id as usize].caller)
            {
                if let Some(&known) = node_of_stack.get(&(base, stack)) {
                    node = known;
                    break;
                }
                unplaced.push(stack);
            }
            while let Some(stack) = unplaced.pop() {
                let location = &profile.locations[profile.stacks[stack as usize].location as usize];
                for &Line {
                    function,
                    file,
                    line,
                } in location.lines.iter().rev()
                {
                    let (file, line) = if shape.by_line {
                        (file, line)
                    } else {
                        (None, None)
                    };
                    node = tree.node(
                        &mut ids,
                        Node {
                            parent: node,
                            label: function,
                            file,
                            line,
                        },
                    );
                    tree.guessed[node] |= location.guessed;
                }
                node_of_stack.insert((base, stack), node);
            }
            for (own, &metric) in tree.own[node * width..].iter_mut().zip(metrics) {
                *own += profile.value(metric, index);
            }
        }
        tree.total = tree.own.clone();
        for (node, column) in (1..tree.nodes.len())
            .rev()
            .flat_map(|node| (0..width).map(move |column| (node, column)))
        {
            tree.total[tree.nodes[node].parent * width + column] +=
                tree.total[node * width + column];
        }
        tree
    }

    fn node(&mut self, ids: &mut FxHashMap<Node, usize>, node: Node) -> usize {
        *ids.entry(node).or_insert_with(|| {
            self.children[node.parent].push(self.nodes.len());
            self.nodes.push(node);
            self.children.push(Vec::new());
            self.guessed.push(false);
            self.own.resize(self.nodes.len() * self.width, 0);
            self.nodes.len() - 1
        })
    }

    /// What was spent in the node itself.
    pub fn own(&self, node: usize) -> &[u64] {
        &self.own[node * self.width..][..self.width]
    }

    /// What was spent in it and below it.
    pub fn total(&self, node: usize) -> &[u64] {
        &self.total[node * self.width..][..self.width]
    }

    /// Orders each node's children.
    pub fn sort_by_key<K: Ord>(&mut self, key: impl Fn(&Node) -> K) {
        self.children
            .iter_mut()
            .for_each(|children| children.sort_by_key(|&child| key(&self.nodes[child])));
    }

    /// Puts the child with the highest total of the first metric first.
    pub fn sort_by_total(&mut self) {
        let (total, width) = (&self.total, self.width);
        self.children.iter_mut().for_each(|children| {
            children.sort_by_key(|&child| std::cmp::Reverse(total[child * width]))
        });
    }

    /// Every node but the root, depth first. It does not recurse, since a stack may be a million
    /// frames deep.
    pub fn walk(&self) -> impl Iterator<Item = Step> {
        let mut open = vec![(ROOT, self.children[ROOT].iter())];
        std::iter::from_fn(move || match open.last_mut()?.1.next() {
            Some(&child) => {
                open.push((child, self.children[child].iter()));
                Some(Step::Enter(child))
            }
            None => open
                .pop()
                .filter(|&(node, _)| node != ROOT)
                .map(|(node, _)| Step::Leave(node)),
        })
    }
}
