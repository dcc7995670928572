//! Where the boxes of the flame graph are, and moving among them.

use super::state::State;
use rstack_tools::analysis::tree::ROOT;

/// Deeper calls are reached by zooming.
const MAX_DEPTH: usize = 1000;

#[derive(Clone, Copy)]
pub struct FlameBox {
    pub node: usize,
    pub depth: usize,
    pub x: u16,
    pub width: u16,
}

pub struct Flame {
    /// Those that are at least a column wide, by depth and then from the left. The first is the one
    /// zoomed to.
    pub boxes: Vec<FlameBox>,
    pub selected: usize,
}

impl State {
    pub fn flame(&self) -> Flame {
        let (summary, columns) = (self.summary(), self.width.get());
        let paths = &summary.top_down;
        let top = paths.find(self.place.zoom).unwrap_or(ROOT);
        let column = |value: u64| {
            (value as f64 * f64::from(columns) / paths.total(top).max(1) as f64).round() as u16
        };
        let (mut boxes, mut starts) = (
            vec![FlameBox {
                node: top,
                depth: 0,
                x: 0,
                width: columns,
            }],
            vec![0],
        );
        let mut next = 0;
        while let Some(&FlameBox { node, depth, .. }) =
            boxes.get(next).filter(|parent| parent.depth < MAX_DEPTH)
        {
            // By name, so that boxes stay in their places as the figures change.
            let mut children: Vec<usize> = paths.tree.children[node]
                .iter()
                .copied()
                .take_while(|&child| column(paths.total(child)) > 0)
                .collect();
            children.sort_by_key(|&child| summary.names.of(paths.tree.nodes[child].label));
            let mut start = starts[next];
            for child in children {
                let (x, end) = (column(start), column(start + paths.total(child)));
                if end > x {
                    boxes.push(FlameBox {
                        node: child,
                        depth: depth + 1,
                        x,
                        width: end - x,
                    });
                    starts.push(start);
                }
                start += paths.total(child);
            }
            next += 1;
        }
        let chosen = self.cursor(0).chosen;
        Flame {
            selected: boxes
                .iter()
                .position(|at| Some(paths.ids[at.node]) == chosen)
                .unwrap_or(0),
            boxes,
        }
    }

    pub fn choose_node(&mut self, node: usize) {
        self.choose(0, Some(self.summary().top_down.ids[node]));
    }

    /// To the widest callee, or to the caller, so many times. Above the top it zooms out.
    pub fn climb(&mut self, steps: isize) {
        let (Flame { boxes, selected }, summary) =
            (self.flame(), std::sync::Arc::clone(&self.data.summary));
        let (paths, mut at) = (&summary.top_down, boxes[selected]);
        if steps == -1 && selected == 0 && at.node != ROOT {
            self.place.zoom = paths.ids[paths.tree.nodes[at.node].parent];
            return self.choose_node(paths.tree.nodes[at.node].parent);
        }
        for _ in 0..steps.unsigned_abs() {
            let is_next = |other: &&FlameBox| match steps > 0 {
                true => {
                    other.depth == at.depth + 1 && paths.tree.nodes[other.node].parent == at.node
                }
                false => {
                    other.depth + 1 == at.depth && paths.tree.nodes[at.node].parent == other.node
                }
            };
            let Some(&next) = boxes.iter().filter(is_next).max_by_key(|other| other.width) else {
                break;
            };
            at = next;
        }
        self.choose_node(at.node);
    }

    /// To the next box of the same row.
    pub fn sidestep(&mut self, step: isize) {
        let Flame { boxes, selected } = self.flame();
        let next = selected
            .checked_add_signed(step)
            .and_then(|index| boxes.get(index));
        if let Some(next) = next.filter(|next| next.depth == boxes[selected].depth) {
            self.choose_node(next.node);
        }
    }

    /// How much of the whole is in or below a function that matches the search.
    pub fn matched_total(&self) -> u64 {
        let paths = &self.summary().top_down;
        let (mut sum, mut due) = (0, paths.tree.children[ROOT].clone());
        while let Some(node) = due.pop() {
            match self.matches(paths.tree.nodes[node].label) {
                true => sum += paths.total(node),
                false => due.extend(&paths.tree.children[node]),
            }
        }
        sum
    }
}
