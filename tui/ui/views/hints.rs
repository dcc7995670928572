//! The keys that the last line offers.

use super::canvas::Canvas;
use super::parts;
use crate::ui::state::{ClickTarget, State, View, pane};
use crossterm::event::KeyCode;
use ratatui::layout::Rect;

/// The last hints, help and quit, are never left out.
const ALWAYS_SHOWN: usize = 2;
/// The spaces after the last hint need not fit.
const TRAILING_SPACES: usize = 2;

/// Draws as many hints as fit. Each can be clicked.
pub fn draw(canvas: &mut Canvas, area: Rect) {
    let mut hints = offered(canvas.state);
    let room = usize::from(area.width) + TRAILING_SPACES;
    while hints.len() > ALWAYS_SHOWN && parts::hints(&hints).width() > room {
        hints.remove(hints.len() - ALWAYS_SHOWN - 1);
    }

    let mut x = area.x;
    for &(key, meaning) in &hints {
        let width = parts::hints(&[(key, meaning)]).width() as u16;
        canvas.on_click(Rect { x, width, ..area }, ClickTarget::Key(key_code(key)));
        x += width;
    }
    canvas.frame.render_widget(parts::hints(&hints), area);
}

/// The key that a click on a hint presses.
fn key_code(name: &str) -> KeyCode {
    match name {
        "Enter" => KeyCode::Enter,
        "Esc" => KeyCode::Esc,
        "Space" => KeyCode::Char(' '),
        "←→" => KeyCode::Right,
        letter => letter.chars().next().map_or(KeyCode::Null, KeyCode::Char),
    }
}

/// The keys that matter here with their meanings, the most useful first.
fn offered(state: &State) -> Vec<(&'static str, &'static str)> {
    let view = state.position.view;
    let is_attached = state.is_attached();
    let mut hints = Vec::new();

    if !state.summary().diagnosis.findings.is_empty() && state.history.is_empty() {
        hints.push(("!", "finding"));
    }
    if let Some(meaning) = meaning_of_enter(state) {
        hints.push(("Enter", meaning));
    }
    if !state.history.is_empty() {
        hints.push(("Esc", "back"));
    }
    match view {
        View::Heap if is_attached && state.is_tracking_heap => hints.push(("H", "stop")),
        View::Heap if is_attached => hints.push(("H", "track")),
        View::Tree if state.scope.bottom_up => hints.push(("b", "top-down")),
        View::Tree => hints.push(("b", "bottom-up")),
        View::Calls | View::Functions if is_attached => hints.push(("x", "trace")),
        View::Time => hints.extend([("+", "zoom in"), ("-", "out")]),
        _ => {}
    }
    if view == View::Heap && is_attached {
        hints.push(("o", "old blocks"));
    }
    match view {
        View::Counters => {}
        View::Tree => hints.push(("←→", "fold")),
        View::Flame => hints.push(("←→", "move")),
        View::Time => hints.push(("←→", "pan")),
        _ => hints.push(("←→", "pane")),
    }
    if matches!(view, View::Tree | View::Flame) {
        hints.push((
            "z",
            if state.scope.is_brief {
                "all frames"
            } else {
                "brief"
            },
        ));
    }

    if !state.search.text.is_empty() {
        hints.push(("n", "next"));
    }
    hints.push(("/", "search"));
    if !state.sort_keys().is_empty() {
        hints.push(("s", "sort"));
    }

    if view == View::Threads && is_attached {
        hints.push(("a", "arguments"));
    }
    if is_attached {
        hints.push(("Space", if state.is_paused { "resume" } else { "pause" }));
    }
    hints.push(("e", "export"));
    if is_attached {
        hints.push(("d", "detach"));
    }
    hints.extend([("?", "help"), ("q", "quit")]);
    hints
}

/// This has to agree with [`State::drill`].
fn meaning_of_enter(state: &State) -> Option<&'static str> {
    match (state.position.view, state.position.pane) {
        (View::Source, _) => None,
        (View::Heap, _) if state.summary().sites.is_empty() => None,
        (View::Threads | View::Locks | View::Counters, pane::MAIN) => Some("stacks"),
        (View::Time, _) => state.selected_stall().map(|_| "stacks"),
        (View::Heap, pane::MAIN) | (View::Calls, _) => Some("stack"),
        (View::Functions, pane::CALLERS | pane::CALLEES) => Some("go to it"),
        (View::Flame, _) if !state.flame().is_top_selected() => Some("zoom"),
        (View::Stacks, pane::MAIN) => Some("frames"),
        _ => Some("source"),
    }
}
