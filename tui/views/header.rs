//! The lines above and below the views: the target, what it costs, findings, tabs and keys.

use super::list::column;
use crate::state::{Connection, State, View};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use rstack_tools::profile::Profile;
use rstack_tools::text::{self, printable};

pub fn lines(state: &State, profile: &Profile, width: usize) -> Vec<Line<'static>> {
    let (run, data) = (&profile.run, &state.data);
    let status = match state.connection {
        _ if state.is_paused => " PAUSED ".reversed(),
        Connection::Attached => "attached".green(),
        Connection::Detached => "detached".bold(),
        Connection::Exited => " EXITED ".reversed(),
        Connection::Recording => "recording".bold(),
    };
    let threads = data
        .threads
        .iter()
        .filter(|row| state.connection != Connection::Attached || !profile.threads[row.id as usize].has_exited)
        .count();
    let facts = format!(
        "  {:.1} s  {}  {:.0}/{} Hz  {} lost",
        data.seconds,
        text::count(threads, "thread"),
        data.achieved_hz,
        run.rate_hz,
        profile.lost_by_metric.values().fold(profile.lost_samples, |sum, &lost| sum.saturating_add(lost))
    );
    let mut lines = vec![Line::from(vec![
        printable(&run.command).into_owned().bold(),
        format!(" (pid {})  ", run.pid).into(),
        status,
        facts.into(),
    ])];
    for cycle in profile.deadlocks.iter().take(2) {
        let names = cycle
            .iter()
            .map(|stuck| &profile.threads[stuck.thread as usize])
            .map(|thread| format!("LWP {} \"{}\"", thread.tid, thread.name));
        let banner = format!(" DEADLOCK: {} (see Locks)", names.collect::<Vec<_>>().join(", "));
        lines.push(column(&banner, width).red().bold().reversed().into());
    }
    if let Some(note) = state.download.as_ref().or(profile.notes.last()) {
        lines.push(column(&format!("note: {note}"), width).italic().into());
    }
    let tab = |(number, view): (usize, View)| {
        let title = format!(" {number} {view:?} ");
        if view == state.view { title.bold().reversed() } else { Span::from(title) }
    };
    let mut tabs: Vec<Span> = (1..).zip(View::ALL).map(tab).collect();
    tabs.push("  metric: ".into());
    tabs.push(printable(&profile.metrics[state.metric as usize].name).into_owned().bold());
    if let Some(thread) = state.only_thread {
        tabs.push(format!("  only LWP {}", profile.threads[thread as usize].tid).bold());
    }
    lines.push(tabs.into());
    lines
}

pub fn footer(state: &State) -> Line<'static> {
    let here = match state.view {
        _ if state.only_thread.is_some() => ("Esc", "all threads"),
        View::Overview | View::Threads => ("Enter", "this thread"),
        _ => ("w", "whole names"),
    };
    let quit = ("q", if state.connection == Connection::Attached { "detach" } else { "quit" });
    let keys = [quit, ("?", "help"), ("Tab", "view"), ("m", "metric"), ("s", "sort"), ("Space", "pause"), here];
    keys.into_iter().flat_map(|(key, meaning)| [key.bold(), format!(" {meaning}  ").into()]).collect()
}
