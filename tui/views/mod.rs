//! Drawing. It reads the state and changes only where lists are scrolled to.

mod counters;
mod functions;
mod header;
mod list;
mod locks;
mod threads;

use crate::keys::HELP;
use crate::state::{State, View};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Clear, Paragraph};
use rstack_tools::profile::Profile;

pub fn draw(frame: &mut Frame, state: &mut State, profile: &Profile) {
    let top = header::lines(state, profile, frame.area().width.into());
    let [top_area, body, bottom] =
        Layout::vertical([Constraint::Length(top.len() as u16), Constraint::Fill(1), Constraint::Length(1)])
            .areas(frame.area());
    frame.render_widget(Paragraph::new(top), top_area);
    frame.render_widget(header::footer(state), bottom);
    // A short list leaves its room to the pane below it.
    let split = |rows: usize| {
        Layout::vertical([Constraint::Length((rows + 2).min(usize::from(body.height) / 2) as u16), Constraint::Fill(1)])
            .areas(body)
    };
    match state.view {
        View::Overview => {
            let [upper, lower] = split(state.data.threads.len());
            functions::table(frame, lower, state, profile, false);
            threads::table(frame, upper, state, profile);
        }
        View::Threads => {
            let [upper, lower] = split(state.data.threads.len());
            threads::table(frame, upper, state, profile);
            threads::stack(frame, lower, state, profile);
        }
        View::Functions => {
            let [upper, lower] = Layout::vertical([Constraint::Fill(2), Constraint::Fill(1)]).areas(body);
            functions::table(frame, upper, state, profile, true);
            functions::relatives(frame, lower, state, profile);
        }
        View::Counters => counters::draw(frame, body, state, profile),
        View::Locks => {
            let [upper, lower] = split(state.data.locks.len().max(1));
            locks::table(frame, upper, state, profile);
            locks::stacks(frame, lower, state, profile);
        }
    }
    if state.shows_help {
        let lines: Vec<Line> = HELP
            .iter()
            .map(|(keys, meaning)| Line::from(vec![format!(" {keys:<15}").bold(), (*meaning).into()]))
            .collect();
        let area = frame.area().centered(Constraint::Length(62), Constraint::Length(lines.len() as u16 + 2));
        frame.render_widget(Clear, area);
        frame.render_widget(Paragraph::new(lines).block(Block::bordered().title(" Keys ")), area);
    }
    if !state.colour {
        frame.buffer_mut().content.iter_mut().for_each(|cell| (cell.fg, cell.bg) = (Color::Reset, Color::Reset));
    }
}

/// Draws a titled rule at the top of `area`, and returns the room below it.
fn pane(frame: &mut Frame, area: Rect, title: &str) -> Rect {
    let block = Block::new().borders(Borders::TOP).title(format!("─ {title} ").bold());
    let inner = block.inner(area);
    frame.render_widget(block, area);
    inner
}
