//! Drawing. It reads the state, and changes only where lists are scrolled to and what can be
//! clicked.
//!
//! Each view has a file with a `draw` function. `canvas`, `layout`, `parts`, `table`, `timeline`
//! and `wording` have what the views share.

mod calls;
mod canvas;
mod counters;
mod flame;
mod frames;
mod functions;
mod header;
mod heap;
mod hints;
mod layout;
mod locks;
pub mod overlay;
pub mod parts;
mod source;
mod stacks;
pub mod table;
mod tasks;
mod threads;
mod time;
mod timeline;
mod tree;
mod wording;

use super::state::{State, View};
use canvas::Canvas;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};

pub fn draw(frame: &mut Frame, state: &State) {
    state.geometry.click_areas.borrow_mut().clear();
    state.geometry.screen_width.set(frame.area().width);

    let [screen, footer] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
    let draw_view = match state.position.view {
        View::Threads => threads::draw,
        View::Functions => functions::draw,
        View::Tree => tree::draw,
        View::Flame => flame::draw,
        View::Locks => locks::draw,
        View::Heap => heap::draw,
        View::Counters => counters::draw,
        View::Source => source::draw,
        View::Time => time::draw,
        View::Tasks => tasks::draw,
        View::Calls => calls::draw,
        View::Stacks => stacks::draw,
    };

    let mut canvas = Canvas { frame, state };
    let body = header::draw(&mut canvas, screen);
    draw_view(&mut canvas, body);
    overlay::draw(&mut canvas, footer);

    if !state.colour {
        super::terminal::strip_colour(frame);
    }
}
