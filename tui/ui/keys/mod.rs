//! What each key and each click does. Most only change the state; the rest return an [`Action`].
//!
//! This file decides who gets a key: the open overlay, or else the view.

mod common;
mod in_overlay;
mod in_view;

pub use common::{Action, distance, edit, global};
pub use in_overlay::EXPORTS;
pub use in_view::HELP;

use super::state::{ClickTarget, State};
use crossterm::event::{KeyCode, KeyEvent, MouseButton, MouseEvent, MouseEventKind};

/// How many rows one notch of the mouse wheel moves.
const WHEEL_ROWS: isize = 3;

pub fn press(key: KeyEvent, state: &mut State) -> Option<Action> {
    state.message = None;

    if let Some(action) = global(key) {
        return Some(action);
    }
    match state.overlay.take() {
        Some(overlay) => in_overlay::press(key, overlay, state),
        None => in_view::press(key, state),
    }
}

pub fn click(mouse: MouseEvent, state: &mut State) -> Option<Action> {
    if state.overlay.is_some() {
        let key = match mouse.kind {
            MouseEventKind::ScrollDown => KeyCode::Down,
            MouseEventKind::ScrollUp => KeyCode::Up,
            MouseEventKind::Down(_) => KeyCode::Esc,
            _ => return None,
        };
        return press(key.into(), state);
    }

    let target = target_under(mouse, state);
    match mouse.kind {
        MouseEventKind::ScrollDown => scroll(target, WHEEL_ROWS, state),
        MouseEventKind::ScrollUp => scroll(target, -WHEEL_ROWS, state),
        MouseEventKind::Down(MouseButton::Right) => state.back(),
        MouseEventKind::Down(MouseButton::Left) => return left_click(target?, state),
        _ => {}
    }
    None
}

fn target_under(mouse: MouseEvent, state: &State) -> Option<ClickTarget> {
    let pointer = (mouse.column, mouse.row).into();
    let areas = state.geometry.click_areas.borrow();
    let topmost = areas.iter().rfind(|click| click.area.contains(pointer))?;
    Some(topmost.target)
}

/// The wheel moves in the pane under the pointer, or else in the one in focus.
fn scroll(target: Option<ClickTarget>, rows: isize, state: &mut State) {
    let pane = match target {
        Some(ClickTarget::Pane(pane) | ClickTarget::Row { pane, .. }) => pane,
        _ => state.position.pane,
    };
    state.move_by(pane, rows);
}

fn left_click(target: ClickTarget, state: &mut State) -> Option<Action> {
    match target {
        ClickTarget::Tab(view) => state.switch_to(view),
        ClickTarget::Pane(pane) => state.position.pane = pane,
        ClickTarget::Row { pane, id } => {
            let is_selected = state.position.pane == pane && state.cursor(pane).chosen == Some(id);
            if is_selected {
                state.drill();
            } else {
                state.position.pane = pane;
                state.choose(pane, Some(id));
            }
        }
        ClickTarget::Sort(index) => in_view::sort_by(state, index),
        ClickTarget::Finding(index) => in_view::go_to_finding(state, index),
        ClickTarget::Moment(moment) => state.zoom_in(Some(moment)),
        ClickTarget::Key(code) => return press(code.into(), state),
    }
    None
}
