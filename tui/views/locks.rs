//! The contended locks, with the waiters and holders of the selected one, and any deadlock.

use super::list::{List, column};
use super::pane;
use crate::state::State;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};
use rstack_tools::profile::{Profile, select};
use rstack_tools::text::{percent, printable, time};

/// How many of a lock's stacks are summed up.
const STACKS: usize = 500;

fn selected(state: &State) -> usize {
    state.locks.row(state.data.locks.iter().map(|lock| lock.object))
}

pub fn table(frame: &mut Frame, area: Rect, state: &mut State, profile: &Profile) {
    let area = pane(frame, area, "Locks by time waited");
    if state.data.locks.is_empty() {
        return frame.render_widget(Line::from("No thread has been seen waiting for a lock."), area);
    }
    let heading = format!("{:>10} {:>12} {:>5}  LOCK", "WAITED", "MEAN WAITERS", "PEAK");
    let list =
        List { heading, count: state.data.locks.len(), selected: Some(selected(state)), cursor: &mut state.locks };
    state.page = list.draw(frame, area, |index| {
        let lock = &state.data.locks[index];
        let title = profile.objects[lock.object as usize].title();
        column(
            &format!("{:>10} {:>12.2} {:>5}  {title}", time(lock.wait_us as f64), lock.mean_waiters, lock.peak_waiters),
            area.width.into(),
        )
        .into()
    });
}

pub fn stacks(frame: &mut Frame, area: Rect, state: &State, profile: &Profile) {
    let names = &state.data.names;
    let stuck = profile.deadlocks[..state.data.deadlocks].iter().flatten().take(area.height.into()).flat_map(|stuck| {
        let thread = &profile.threads[stuck.thread as usize];
        let what = format!("LWP {} \"{}\" is {}", thread.tid, thread.name, stuck.description);
        [
            Line::from(printable(&what).into_owned()),
            format!("    in {}", names.gist(profile, stuck.stack, 2)).bold().into(),
        ]
    });
    let stuck: Vec<Line> = stuck.collect();
    let wrapped: usize = stuck.iter().map(|line| line.width().div_ceil(usize::from(area.width).max(1))).sum();
    let height = if stuck.is_empty() { 0 } else { (wrapped + 1).min(area.height.into()) as u16 };
    let [deadlock_area, areas @ ..] =
        Layout::vertical([Constraint::Length(height), Constraint::Fill(1), Constraint::Fill(1)]).areas::<3>(area);
    let deadlock_area = pane(frame, deadlock_area, "Deadlock");
    frame.render_widget(Paragraph::new(stuck).wrap(Wrap { trim: false }), deadlock_area);
    let Some(lock) = state.data.locks.get(selected(state)) else { return };
    for ((title, stacks), area) in
        [("Held in (the code to fix), % of its wait", &lock.holders), ("Waiting in", &lock.waiters)]
            .into_iter()
            .zip(areas)
    {
        let (area, whole) = (pane(frame, area, title), stacks.iter().map(|(_, value)| value).sum());
        let gists =
            select::ranked(stacks.iter().take(STACKS).map(|&(stack, value)| (names.gist(profile, stack, 3), value)));
        let lines: Vec<Line> = gists
            .iter()
            .map(|(gist, value)| column(&format!("{:>6.1}  {gist}", percent(*value, whole)), area.width.into()).into())
            .collect();
        frame.render_widget(Paragraph::new(lines), area);
    }
}
