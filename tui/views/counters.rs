//! The counters: totals with their history, and each thread's.

use super::list::{List, column};
use super::pane;
use crate::state::State;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use rstack_tools::profile::Profile;
use rstack_tools::profile::counters::Counter;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// A column for each of the last seconds, against the highest of them.
fn history(counter: &Counter, width: usize) -> String {
    let seconds: Vec<u64> = counter.history().rev().take(width).rev().collect();
    let highest = seconds.iter().copied().max().unwrap_or(0).max(1) as f64;
    seconds.iter().map(|&count| BARS[(8.0 * count as f64 / highest).ceil() as usize]).collect()
}

pub fn draw(frame: &mut Frame, area: Rect, state: &mut State, profile: &Profile) {
    let rows = &state.data.counters;
    let [upper, lower] = Layout::vertical([Constraint::Length(rows.len() as u16 + 1), Constraint::Fill(1)]).areas(area);
    let upper = pane(frame, upper, "Counters, with a bar for each second");
    let lines = rows.iter().zip(&profile.counters).map(|((value, name, meaning), counter)| {
        let bars = history(counter, usize::from(upper.width).saturating_sub(62));
        Line::from(vec![format!("{value:>15}  {name:<17} {meaning:<26} ").into(), bars.cyan()])
    });
    frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()), upper);
    let lower = pane(frame, lower, "By thread");
    let counted: Vec<&Counter> = profile.counters.iter().filter(|counter| counter.missing.is_none()).collect();
    let cells = |text: &dyn Fn(&Counter) -> String| {
        counted.iter().map(|counter| format!(" {:>1$}", text(counter), counter.name.len().max(11))).collect::<String>()
    };
    let heading = format!(
        "{:>7} {:<12}{}",
        "LWP",
        "NAME",
        cells(&|counter| rstack_tools::text::printable(&counter.name).to_uppercase())
    );
    let selected = Some(state.threads.row(state.data.threads.iter().map(|row| row.id)));
    let list = List { heading, count: state.data.threads.len(), selected, cursor: &mut state.threads };
    state.page = list.draw(frame, lower, |index| {
        let id = state.data.threads[index].id;
        let thread = &profile.threads[id as usize];
        format!(
            "{:>7} {}{}",
            thread.tid,
            column(&thread.name, 12),
            cells(&|counter| counter.amount(counter.of_thread(id)))
        )
        .into()
    });
}
