//! Where the boxes of the flame graph are, and moving among them.

use super::data::summary::Summary;
use super::state::{State, pane};
use rstack_tools::analysis::tree::ROOT;

/// Calls deeper than this are reached by zooming.
pub const MAX_DEPTH: usize = 1000;

#[derive(Clone, Copy)]
pub struct FlameBox {
    /// A node of the top-down tree.
    pub node: usize,
    /// How many rows it is below the top box.
    pub depth: usize,
    pub x: u16,
    pub width: u16,
    /// Its left edge in the metric's unit. Laying out its callees from `x` would add up the errors
    /// of rounding.
    start: u64,
}

pub struct Flame {
    /// The boxes that are at least a column wide, by depth and then from the left. The first is the
    /// top box, which the graph is zoomed to.
    pub boxes: Vec<FlameBox>,
    selected: usize,
}

impl Flame {
    pub fn selected_box(&self) -> FlameBox {
        self.boxes[self.selected]
    }

    pub fn is_top_selected(&self) -> bool {
        self.selected == 0
    }

    pub fn is_zoomed(&self) -> bool {
        self.boxes[0].node != ROOT
    }
}

/// Lays out the node `top` and its callees, breadth first, on a screen of so many columns.
fn lay_out(summary: &Summary, top: usize, columns: u16) -> Vec<FlameBox> {
    let paths = &summary.top_down;
    let whole = paths.total(top).max(1) as f64;
    let to_columns = |value: u64| (value as f64 * f64::from(columns) / whole).round() as u16;

    let mut boxes = vec![FlameBox {
        node: top,
        depth: 0,
        x: 0,
        width: columns,
        start: 0,
    }];
    let mut next = 0;
    while let Some(&parent) = boxes.get(next)
        && parent.depth < MAX_DEPTH
    {
        // The tree has the heaviest child first. The graph orders them by name, so that boxes stay
        // in their places as the figures change.
        let mut children: Vec<usize> = paths.tree.children[parent.node]
            .iter()
            .copied()
            .take_while(|&child| to_columns(paths.total(child)) > 0)
            .collect();
        children.sort_by_key(|&child| summary.names.of(paths.tree.nodes[child].label));

        let mut start = parent.start;
        for child in children {
            let end = start + paths.total(child);
            let left = to_columns(start);
            let right = to_columns(end);
            if right > left {
                boxes.push(FlameBox {
                    node: child,
                    depth: parent.depth + 1,
                    x: left,
                    width: right - left,
                    start,
                });
            }
            start = end;
        }
        next += 1;
    }
    boxes
}

impl State {
    pub fn flame(&self) -> Flame {
        let paths = &self.summary().top_down;
        let top = paths.find(self.position.zoom).unwrap_or(ROOT);
        let boxes = lay_out(self.summary(), top, self.geometry.screen_width.get());

        let chosen = self.cursor(pane::MAIN).chosen;
        let is_chosen = |drawn: &FlameBox| Some(paths.ids[drawn.node]) == chosen;
        let selected = boxes.iter().position(is_chosen).unwrap_or(0);
        Flame { boxes, selected }
    }

    fn choose_box(&mut self, node: usize) {
        self.choose(pane::MAIN, Some(self.summary().top_down.ids[node]));
    }

    /// Moves to the widest callee so many times, or to the caller if `steps` is negative. A single
    /// step up from the top box zooms out.
    pub fn move_in_depth(&mut self, steps: isize) {
        let flame = self.flame();
        let paths = &self.data.summary.top_down;
        let mut current = flame.selected_box();

        if steps == -1 && flame.is_top_selected() && flame.is_zoomed() {
            let parent = paths.tree.nodes[current.node].parent;
            self.position.zoom = paths.ids[parent];
            return self.choose_box(parent);
        }

        let calls = |caller: &FlameBox, callee: &FlameBox| {
            callee.depth == caller.depth + 1 && paths.tree.nodes[callee.node].parent == caller.node
        };
        for _ in 0..steps.unsigned_abs() {
            let neighbours = flame.boxes.iter().filter(|other| {
                if steps > 0 {
                    calls(&current, other)
                } else {
                    calls(other, &current)
                }
            });
            let Some(&widest) = neighbours.max_by_key(|other| other.width) else {
                break;
            };
            current = widest;
        }
        self.choose_box(current.node);
    }

    /// Moves to the next box on the right, or on the left if `step` is negative.
    pub fn move_in_row(&mut self, step: isize) {
        let flame = self.flame();
        if let Some(index) = flame.selected.checked_add_signed(step)
            && let Some(next) = flame.boxes.get(index)
            && next.depth == flame.selected_box().depth
        {
            self.choose_box(next.node);
        }
    }

    /// How much of the whole is in or below a function that matches the search.
    pub fn matched_total(&self) -> u64 {
        let paths = &self.summary().top_down;
        let mut sum = 0;
        let mut pending = paths.tree.children[ROOT].to_vec();
        while let Some(node) = pending.pop() {
            if self.search.matches_function(paths.tree.nodes[node].label) {
                sum += paths.total(node);
            } else {
                pending.extend(&paths.tree.children[node]);
            }
        }
        sum
    }
}
