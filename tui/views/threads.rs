//! The list of threads, and the stack of the selected one.

use super::list::{List, column};
use super::pane;
use crate::state::{State, ThreadRow};
use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use rstack_tools::profile::{CPU, LOCK_WAIT, Profile, RUN_QUEUE, WALL};
use rstack_tools::text::{self, percent, printable};

fn selected(state: &State) -> usize {
    state.threads.row(state.data.threads.iter().map(|row| row.id))
}

pub fn table(frame: &mut Frame, area: Rect, state: &mut State, profile: &Profile) {
    let area = pane(frame, area, "Threads, % of each one's time");
    let rest = usize::from(area.width).saturating_sub(43);
    let doing_width = if rest >= 60 { rest / 2 } else { rest };
    let heading = format!(
        "{:>7} {:<15} {:>5} {:>5} {:>5}  {} IN",
        "LWP",
        "NAME",
        "CPU",
        "QUEUE",
        "LOCKS",
        column("NOW", doing_width)
    );
    let list =
        List { heading, count: state.data.threads.len(), selected: Some(selected(state)), cursor: &mut state.threads };
    state.page = list.draw(frame, area, |index| {
        let ThreadRow { id, values, place } = &state.data.threads[index];
        let thread = &profile.threads[*id as usize];
        let shares = [CPU, RUN_QUEUE, LOCK_WAIT]
            .map(|metric| format!("{:>5.1}", percent(values[metric as usize], values[WALL as usize])));
        let doing = |text: &str| column(text, doing_width);
        let doing = match place
            .filter(|_| !thread.has_exited)
            .map(|cell| (profile.describe(cell.state), profile.object_of(cell.state)))
        {
            None => doing(if thread.has_exited { "exited" } else { "" }).dim(),
            Some((text, None)) => doing(&text).green(),
            Some((text, Some(object))) if object.kind.is_lock() => doing(&text).red(),
            Some((text, Some(_))) => doing(&text).into(),
        };
        let gist = place
            .filter(|_| doing_width < rest)
            .map(|cell| state.data.names.gist(profile, cell.stack, 1))
            .unwrap_or_default();
        Line::from(vec![
            format!("{:>7} {} {}  ", thread.tid, column(&thread.name, 15), shares.join(" ")).into(),
            doing,
            format!(" {gist}").into(),
        ])
    });
}

pub fn stack(frame: &mut Frame, area: Rect, state: &State, profile: &Profile) {
    let Some((row, cell)) = state.data.threads.get(selected(state)).and_then(|row| Some((row, row.place?))) else {
        return;
    };
    let thread = &profile.threads[row.id as usize];
    let title = format!(
        "LWP {} {}; stopped by us for {} in all",
        thread.tid,
        profile.describe(cell.state),
        text::time(thread.stopped_us as f64)
    );
    let area = pane(frame, area, &printable(&title));
    let frames = profile.lines_of(cell.stack).take(area.height.into()).enumerate();
    let lines: Vec<Line> = frames
        .map(|(number, line)| {
            column(&format!("#{number:<2} {}", state.data.names.line(profile, line)), area.width.into()).into()
        })
        .collect();
    frame.render_widget(Paragraph::new(lines), area);
}
