//! The lines above the views: the target and what it costs, findings, the tabs, and what is in
//! force.

use super::canvas::Canvas;
use super::parts;
use crate::ui::data::summary::Summary;
use crate::ui::data::window::Window;
use crate::ui::state::{ClickTarget, Connection, State, View};
use crossterm::event::KeyCode;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use rstack_tools::analysis::findings::{Finding, FindingKind};
use rstack_tools::model::ending::{Ending, signal_name};
use rstack_tools::model::metric::{CPU, WALL};
use rstack_tools::model::record::Capture;
use rstack_tools::text::{self, printable};

/// Findings and a note get one row for every so many that the screen has.
const SCREEN_ROWS_PER_NOTICE: usize = 6;
const MAX_FINDINGS: usize = 5;
/// The widths of the screen from which all tabs have their names, and a space after them.
const TAB_NAMES_FROM: u16 = 79;
const TAB_PADDING_FROM: u16 = 88;
const OPTIONAL_TAB_WIDTH: u16 = 9;
/// The columns of the load line that its two graphs leave for text.
const LOAD_TEXT_WIDTH: usize = 68;
const MAX_GRAPH_WIDTH: usize = 60;
/// How much of the thread filter is shown.
const MAX_PATTERN_WIDTH: usize = 16;

const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// A run counts as at least this long, so that nothing is divided by zero.
const MIN_SECONDS: f64 = 1e-3;

/// A piece of a line, and what a click on it does.
struct Segment {
    span: Span<'static>,
    target: Option<ClickTarget>,
}

impl Segment {
    fn plain(span: Span<'static>) -> Segment {
        Segment { span, target: None }
    }

    fn clickable(span: Span<'static>, target: ClickTarget) -> Segment {
        Segment {
            span,
            target: Some(target),
        }
    }
}

/// Returns the room that is left for the view.
pub fn draw(canvas: &mut Canvas, mut area: Rect) -> Rect {
    let state = canvas.state;
    let summary = state.summary();
    let notice_rows = usize::from(canvas.frame.area().height) / SCREEN_ROWS_PER_NOTICE;

    let mut lines = vec![title_line(state)];
    if notice_rows > 2 {
        lines.push(load_line(state, area.width.into()));
    }
    let findings = finding_lines(&summary.diagnosis.findings, area.width, notice_rows);
    let has_room_for_note = findings.len() < notice_rows;
    lines.extend(findings);

    let latest_note = summary.profile.quality.notes.last();
    if let Some(note) = state.download.as_ref().or(latest_note)
        && has_room_for_note
    {
        lines.push(vec![Segment::plain(format!(" note: {note}").italic())]);
    }
    lines.push(tab_line(state, area.width));
    lines.push(scope_line(state));

    for line in lines {
        draw_line(canvas, area, line);
        area = parts::below(area, 1);
    }
    area
}

/// Draws on the first row of `area`.
fn draw_line(canvas: &mut Canvas, area: Rect, segments: Vec<Segment>) {
    let mut x = area.x;
    for segment in &segments {
        let width = segment.span.width().min(area.width.into()) as u16;
        let wanted = Rect {
            x,
            width,
            height: 1,
            ..area
        };
        let visible = wanted.intersection(area);
        if let Some(target) = segment.target {
            canvas.on_click(visible, target);
        }
        x = visible.right();
    }

    let line: Line = segments.into_iter().map(|segment| segment.span).collect();
    canvas.lines(area, [line]);
}

fn title_line(state: &State) -> Vec<Segment> {
    let run = &state.summary().profile.run;
    let status = match state.connection {
        Connection::Attached => "attached".green(),
        Connection::Detaching => "detaching".bold(),
        Connection::Detached => "detached".bold(),
        Connection::Exited => format!(" EXITED{} ", how_it_ended(state)).reversed(),
        Connection::Recording => "recording".bold(),
    };
    let paused = if state.is_paused {
        " PAUSED ".reversed()
    } else {
        "".into()
    };

    let spans = [
        printable(&run.command).into_owned().bold(),
        match run.is_of_many {
            true => "  ".into(),
            false => format!(" (pid {})  ", run.pid).into(),
        },
        status,
        sampling_facts(state).into(),
        "  ".into(),
        paused,
    ];
    spans.map(Segment::plain).into()
}

/// " 1" or " SIGSEGV", if that is known.
fn how_it_ended(state: &State) -> String {
    let ending = state.summary().profile.ending().unwrap_or(Ending(None));
    match (ending.code(), ending.signal()) {
        (Some(code), _) => format!(" {code}"),
        (_, Some(signal)) => format!(" {}", signal_name(signal)),
        _ => String::new(),
    }
}

/// The length of the run, its threads, the achieved and the wanted rate, and the lost samples.
fn sampling_facts(state: &State) -> String {
    let summary = state.summary();
    let profile = &*summary.profile;
    let threads = profile
        .real_threads()
        .filter(|thread| !state.is_attached() || !thread.has_exited)
        .count();

    let mut lost = profile.quality.lost_samples;
    for &lost_of_metric in profile.quality.lost_by_metric.values() {
        lost = lost.saturating_add(lost_of_metric);
    }

    format!(
        "  {:.1} s  {}  {:.0}/{} Hz  {lost} lost",
        summary.seconds,
        text::count(threads, "thread"),
        summary.achieved_hz,
        profile.run.rate_hz
    )
}

/// The target's CPU and resident memory over time, its descriptors, and what rtop costs.
fn load_line(state: &State, width: usize) -> Vec<Segment> {
    let summary = state.summary();
    let profile = &*summary.profile;
    let graph_width = (width.saturating_sub(LOAD_TEXT_WIDTH) / 2).min(MAX_GRAPH_WIDTH);
    let graph = |values: &[u64], min_scale: u64| {
        let bars = parts::sparkline(values, parts::largest(values).max(min_scale), graph_width);
        format!("{bars:graph_width$}")
    };

    // The first counter is the task clock: the nanoseconds of CPU used in each second.
    let cpu: Vec<u64> = match profile.counters.iter().next() {
        Some(clock) => clock
            .history()
            .rev()
            .take(graph_width.max(1))
            .rev()
            .collect(),
        None => Vec::new(),
    };
    let cpu_now = match cpu.last() {
        Some(&used) => used as f64 / NANOS_PER_SECOND as f64,
        None => sampled_cpu(summary),
    };

    let points = &profile.resident.points;
    let resident: Vec<u64> = points.iter().map(|point| point.value).collect();
    let resident_now = match profile.resident.latest() {
        Some(bytes) => text::size(bytes as f64),
        None => "?".into(),
    };

    let descriptors = profile.processes.descriptor_counts.latest();
    let descriptors = descriptors.map_or("?".into(), |count| count.to_string());

    let spans = [
        "CPU".bold(),
        format!(" {:>3.0}% ", 100.0 * cpu_now).into(),
        graph(&cpu, NANOS_PER_SECOND).green(),
        "  RSS".bold(),
        format!(" {resident_now} ").into(),
        graph(&resident, parts::ceiling(resident.iter().copied())).cyan(),
        "  fds".bold(),
        format!(" {descriptors}").into(),
        "  rtop".bold(),
        overhead(state).into(),
    ];
    spans.map(Segment::plain).into()
}

/// The CPUs in use according to the samples, for as long as no whole second has been counted.
fn sampled_cpu(summary: &Summary) -> f64 {
    let threads = summary.threads.iter();
    let micros: u64 = threads.map(|thread| thread.totals.values[CPU]).sum();
    micros as f64 / 1e6 / summary.profile.seconds().max(MIN_SECONDS)
}

/// Says what rtop's stops cost the target, and how much CPU rtop takes.
fn overhead(state: &State) -> String {
    let summary = state.summary();
    let quality = &summary.profile.quality;
    let threads = summary.profile.threads.iter();
    let most_stopped_us = threads.map(|thread| thread.stopped_us).max().unwrap_or(0);
    // One percent of a second is 1e4 microseconds.
    let stopped_percent = most_stopped_us as f64 / 1e4 / summary.seconds.max(MIN_SECONDS);

    let stops = match (quality.capture, quality.cut_calls.unwrap_or(0)) {
        (Some(Capture::Perf), 0) if stopped_percent == 0.0 => "no stops".to_owned(),
        (_, 0) => format!("stops ≤{stopped_percent:.2}%"),
        (_, cut) => format!("cut {}", text::count(cut as usize, "call")),
    };
    match state.own_cpu {
        Some(share) if state.is_attached() => format!(" {stops}, {:.0}% CPU", 100.0 * share),
        _ => format!(" {stops}"),
    }
}

/// Each finding gets a row. The gravest gets a second one before the others get any, and they get
/// theirs from what is left.
fn finding_lines(findings: &[Finding], width: u16, rows: usize) -> Vec<Vec<Segment>> {
    let findings = &findings[..findings.len().min(MAX_FINDINGS)];
    let mut lines = Vec::new();
    for (index, finding) in findings.iter().enumerate() {
        let reserved = if index == 0 {
            0
        } else {
            findings.len() - index - 1
        };
        let may_wrap = lines.len() + reserved + 2 <= rows;

        let label = match finding.kind {
            kind if kind.is_grave() => format!(" {} ", kind.label()).red().reversed(),
            FindingKind::Unknown => format!(" {}", finding.kind.label()).into(),
            kind => format!(" {}", kind.label()).red(),
        };
        let room = width.saturating_sub(label.width() as u16 + 1);
        let text = printable(&finding.text);
        let first_row = parts::wrapped(&text, room).swap_remove(0).to_string();
        let (start, rest) = text.split_at(if may_wrap {
            first_row.len()
        } else {
            text.len()
        });

        let segment = |span| Segment::clickable(span, ClickTarget::Finding(index));
        lines.push(vec![
            segment(label.bold()),
            segment(format!(" {start}").into()),
        ]);
        if !rest.is_empty() {
            lines.push(vec![segment(format!("  {rest}").into())]);
        }
    }
    lines.truncate(rows);
    lines
}

fn tab_line(state: &State, width: u16) -> Vec<Segment> {
    let views = state.tabs();
    let is_optional = |view: &&View| matches!(view, View::Tasks | View::Calls);
    let extra = OPTIONAL_TAB_WIDTH * views.iter().filter(is_optional).count() as u16;
    let padding = if width >= TAB_PADDING_FROM + extra {
        " "
    } else {
        ""
    };

    let mut tabs = Vec::new();
    for (key, view) in "1234567890c".chars().zip(View::TABS) {
        // Where room is short, the names of the optional views take those of two others.
        let named_from = match view {
            View::Counters => TAB_NAMES_FROM + extra,
            View::Functions if extra > OPTIONAL_TAB_WIDTH => TAB_NAMES_FROM + OPTIONAL_TAB_WIDTH,
            _ => TAB_NAMES_FROM,
        };
        let span = if view == state.position.view {
            format!(" {key} {view:?}{padding}").bold().reversed()
        } else if !views.contains(&view) {
            continue;
        } else if width >= named_from {
            format!(" {key} {view:?}{padding}").into()
        } else {
            format!(" {key}{padding}").into()
        };
        tabs.push(Segment::clickable(span, ClickTarget::Tab(view)));
    }
    tabs
}

/// One of the choices that hold across the views.
struct Setting {
    /// The key that changes it.
    key: char,
    value: String,
    is_highlighted: bool,
}

fn scope_line(state: &State) -> Vec<Segment> {
    let mut segments = Vec::new();
    for setting in settings(state) {
        let target = ClickTarget::Key(KeyCode::Char(setting.key));
        let key = format!(" {}:", setting.key).dim();
        let mut value = Span::from(format!("{} ", setting.value));
        if setting.is_highlighted {
            value = value.bold().cyan();
        }
        segments.push(Segment::clickable(key, target));
        segments.push(Segment::clickable(value, target));
    }

    if state.is_waiting() {
        segments.push(Segment::plain(" updating…".italic()));
    }
    segments
}

fn settings(state: &State) -> Vec<Setting> {
    let scope = &state.scope;
    let summary = state.summary();
    let metrics = &summary.profile.metrics;

    // The chosen metric may not exist yet: the heap's are there only once it is tracked.
    let metric = metrics.named(&scope.metric).unwrap_or(WALL);
    let threads = match scope.thread {
        Some(thread) => format!("only LWP {}", summary.profile.threads[thread].tid),
        None if scope.pattern.is_empty() => "all threads".into(),
        None => format!("threads ~ {}", text::fit(&scope.pattern, MAX_PATTERN_WIDTH)),
    };
    let visibility = if scope.hides_idle { "hidden" } else { "shown" };
    let idle = format!("{} idle {visibility}", summary.idle_threads);
    let filters_threads = scope.thread.is_some() || !scope.pattern.is_empty();

    let setting = |key, value, is_highlighted| Setting {
        key,
        value,
        is_highlighted,
    };
    let mut settings = vec![
        setting('m', metrics[metric].name.clone(), true),
        setting('t', scope.window.title(), scope.window != Window::Whole),
        setting('f', threads, filters_threads),
        setting('i', idle, scope.hides_idle),
    ];
    if !state.search.text.is_empty() {
        settings.push(setting('/', state.search.text.clone(), true));
    }
    settings
}
