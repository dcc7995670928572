//! The lines above the views: the target and what it costs, findings, the tabs, and what is in
//! force.

use super::super::state::{Connection, State, Target, View};
use super::{Canvas, parts};
use crossterm::event::KeyCode;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use rstack_tools::analysis::findings::FindingKind;
use rstack_tools::model::metric::{CPU, WALL};
use rstack_tools::model::record::Capture;
use rstack_tools::text::{self, printable};

/// Returns the room that is left for the view.
pub fn draw(canvas: &mut Canvas, mut area: Rect) -> Rect {
    let state = canvas.state;
    let (summary, width) = (state.summary(), usize::from(area.width));
    let mut row = |canvas: &mut Canvas, parts: Vec<(Span<'static>, Option<Target>)>| {
        let mut x = area.x;
        for (span, target) in &parts {
            let place = Rect {
                x,
                width: span.width().min(width) as u16,
                height: 1,
                ..area
            }
            .intersection(area);
            target
                .iter()
                .for_each(|&target| canvas.target(place, target));
            x = place.right();
        }
        canvas.lines(
            area,
            [parts.into_iter().map(|(span, _)| span).collect::<Line>()],
        );
        area = parts::below(area, 1);
    };
    let plain = |spans: Vec<Span<'static>>| spans.into_iter().map(|span| (span, None)).collect();
    let room = usize::from(canvas.frame.area().height) / 8;
    row(canvas, plain(title(state)));
    if room > 1 {
        row(canvas, plain(load(state, width)));
    }
    for (index, finding) in summary.findings.iter().enumerate().take(room.min(5)) {
        let label = if finding.kind.is_grave() {
            format!(" {} ", finding.kind.label()).red().reversed()
        } else {
            format!(" {}", finding.kind.label()).red()
        };
        let hint = match finding.kind {
            FindingKind::GrowingResident => "; H tracks the heap, to find where",
            _ => "",
        };
        let target = Some(Target::Finding(index));
        row(
            canvas,
            vec![
                (label.bold(), target),
                (format!(" {}{hint}", finding.text).into(), target),
            ],
        );
    }
    let note = state
        .download
        .as_ref()
        .or(summary.profile.quality.notes.last())
        .filter(|_| summary.findings.len() < room);
    note.into_iter()
        .for_each(|note| row(canvas, plain(vec![format!(" note: {note}").italic()])));
    let tab = |(number, view): (usize, View)| {
        let title = if width >= 72 || view == state.place.view {
            format!(" {number} {view:?}")
        } else {
            format!(" {number}")
        };
        let title = title + if width >= 80 { " " } else { "" };
        (
            if view == state.place.view {
                title.bold().reversed()
            } else {
                title.into()
            },
            Some(Target::Tab(view)),
        )
    };
    row(canvas, (1..).zip(View::TABS).map(tab).collect());
    row(canvas, scope(state));
    area
}

fn title(state: &State) -> Vec<Span<'static>> {
    let (summary, profile) = (state.summary(), &*state.summary().profile);
    let status = match state.connection {
        Connection::Attached => "attached".green(),
        Connection::Detaching => "detaching".bold(),
        Connection::Detached => "detached".bold(),
        Connection::Exited => " EXITED ".reversed(),
        Connection::Recording => "recording".bold(),
    };
    let threads = profile
        .threads
        .iter()
        .filter(|thread| state.connection != Connection::Attached || !thread.has_exited)
        .count();
    let lost = profile
        .quality
        .lost_by_metric
        .values()
        .fold(profile.quality.lost_samples, |sum, &lost| {
            sum.saturating_add(lost)
        });
    let facts = format!(
        "  {:.1} s  {}  {:.0}/{} Hz  {lost} lost",
        summary.seconds,
        text::count(threads, "thread"),
        summary.achieved_hz,
        profile.run.rate_hz
    );
    let paused = if state.is_paused {
        " PAUSED ".reversed()
    } else {
        "".into()
    };
    vec![
        printable(&profile.run.command).into_owned().bold(),
        format!(" (pid {})  ", profile.run.pid).into(),
        status,
        facts.into(),
        "  ".into(),
        paused,
    ]
}

fn load(state: &State, width: usize) -> Vec<Span<'static>> {
    const SECOND: u64 = 1_000_000_000;
    let (summary, profile) = (state.summary(), &*state.summary().profile);
    let graph = (width.saturating_sub(62) / 2).min(60);
    let cpu: Vec<u64> = profile
        .counters
        .iter()
        .next()
        .map(|clock| clock.history().rev().take(graph.max(1)).rev().collect())
        .unwrap_or_default();
    // Until a whole second has been counted, the samples tell.
    let sampled = || {
        summary
            .threads
            .iter()
            .map(|row| row.totals.values[CPU])
            .sum::<u64>() as f64
            / 1e6
            / profile.seconds().max(1e-3)
    };
    let now = cpu
        .last()
        .map_or_else(sampled, |&used| used as f64 / SECOND as f64);
    let resident: Vec<u64> = profile
        .resident
        .points
        .iter()
        .map(|point| point.value)
        .collect();
    let line = |values: &[u64], least: u64| {
        format!(
            "{:graph$}",
            parts::sparkline(values, values.iter().copied().fold(least, u64::max), graph)
        )
    };
    let busiest = profile
        .threads
        .iter()
        .map(|thread| thread.stopped_us)
        .max()
        .unwrap_or(0) as f64
        / 1e4
        / summary.seconds.max(1e-3);
    let own = state
        .own_cpu
        .filter(|_| state.connection == Connection::Attached)
        .map(|share| format!(", {:.0}% CPU", 100.0 * share));
    let stops = match (
        profile.quality.capture,
        profile.quality.cut_calls.unwrap_or(0),
    ) {
        (Some(Capture::Perf), 0) if busiest == 0.0 => "no stops".to_owned(),
        (_, 0) => format!("stops ≤{busiest:.2}%"),
        (_, cut) => format!("cut {}", text::count(cut as usize, "call")),
    };
    vec![
        "CPU".bold(),
        format!(" {:>3.0}% ", 100.0 * now).into(),
        line(&cpu, SECOND).green(),
        "  RSS".bold(),
        format!(
            " {} ",
            profile
                .resident
                .latest()
                .map_or("?".into(), |bytes| text::size(bytes as f64))
        )
        .into(),
        line(&resident, parts::ceiling(resident.iter().copied())).cyan(),
        "  rtop".bold(),
        format!(" {stops}{}", own.unwrap_or_default()).into(),
    ]
}

fn scope(state: &State) -> Vec<(Span<'static>, Option<Target>)> {
    let (scope, summary) = (&state.scope, state.summary());
    let threads = match scope.thread.map(|id| &summary.profile.threads[id]) {
        Some(thread) => format!("only LWP {}", thread.tid),
        None if scope.pattern.is_empty() => "all threads".into(),
        None => format!("threads ~ {}", text::fit(&scope.pattern, 16)),
    };
    // The heap's metrics are there only once it is tracked.
    let metric =
        &summary.profile.metrics[summary.profile.metrics.named(&scope.metric).unwrap_or(WALL)].name;
    let mut choices = vec![
        ('m', metric.clone(), true),
        (
            't',
            scope
                .window
                .map_or("whole run".into(), |seconds| format!("last {seconds} s")),
            scope.window.is_some(),
        ),
        (
            'f',
            threads,
            scope.thread.is_some() || !scope.pattern.is_empty(),
        ),
        (
            'i',
            format!(
                "{} idle {}",
                summary.idle_threads,
                if scope.hides_idle { "hidden" } else { "shown" }
            ),
            scope.hides_idle,
        ),
    ];
    choices.extend((!state.search.is_empty()).then(|| ('/', state.search.clone(), true)));
    let mut spans: Vec<_> = choices
        .into_iter()
        .flat_map(|(key, text, is_chosen)| {
            let target = Some(Target::Key(KeyCode::Char(key)));
            [
                (format!(" {key}:").dim(), target),
                (
                    if is_chosen {
                        format!("{text} ").bold().cyan()
                    } else {
                        format!("{text} ").into()
                    },
                    target,
                ),
            ]
        })
        .collect();
    spans.extend(state.is_waiting().then(|| (" updating…".italic(), None)));
    spans
}
