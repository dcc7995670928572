//! Drawing the overview.

use super::Overview;
use super::rows::{Figures, Row};
use crate::ui::terminal;
use crate::ui::views::table::{AMOUNT_WIDTH, Column, PERCENT_WIDTH, Table, TableRow};
use crate::ui::views::{overlay, parts};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::programs::Group;
use rstack_tools::cli;
use rstack_tools::text::{percent, time};

/// The pane of the hottest functions has this height, on a screen of at least the other.
const DETAIL_HEIGHT: u16 = 6;
const DETAIL_FROM: u16 = 18;

pub fn overview(frame: &mut Frame, overview: &Overview) {
    let area = frame.area();
    let rows = overview.rows();
    let selected = overview.selected_index(&rows);

    let mut header = vec![title_line(&overview.figures)];
    let notice = overview.message.as_ref().or(overview.figures.note.as_ref());
    header.extend(
        notice
            .into_iter()
            .flat_map(|it| parts::wrapped(it, area.width)),
    );

    let heights = [
        Constraint::Length(header.len() as u16),
        Constraint::Fill(1),
        Constraint::Length(if area.height >= DETAIL_FROM {
            DETAIL_HEIGHT
        } else {
            0
        }),
        Constraint::Length(1),
    ];
    let [header_area, table_area, detail_area, footer_area] = Layout::vertical(heights).areas(area);
    parts::lines(frame, header_area, header);
    draw_table(frame, table_area, overview, &rows, selected);
    if let Some(row) = rows.get(selected).filter(|_| !detail_area.is_empty()) {
        draw_functions(frame, detail_area, row);
    }
    frame.render_widget(
        footer(overview, rows.get(selected).copied(), area.width),
        footer_area,
    );

    if !cli::colour_is_allowed() {
        terminal::strip_colour(frame);
    }
}

fn title_line(figures: &Figures) -> Line<'static> {
    let cpus = figures.cpu as f64 / 1e6 / figures.seconds.max(1e-3);
    let facts = format!(
        "  {:.1} s  {cpus:.2} CPUs on average  {} lost",
        figures.seconds, figures.lost_samples
    );
    Line::from_iter([figures.title.clone().bold(), facts.into()])
}

fn draw_table(frame: &mut Frame, area: Rect, overview: &Overview, rows: &[&Row], selected: usize) {
    let area = parts::pane(frame, area, "Containers and their processes", true);
    if overview.figures.rows.is_empty() {
        parts::lines(
            frame,
            area,
            ["No process has been seen on a CPU".dim().into()],
        );
        return;
    }

    let has_attached = !overview.waiting.is_empty();
    let columns = [
        Column::number("PID", 7),
        Column::number("CPU%", PERCENT_WIDTH).only_if(overview.is_live),
        Column::number("TIME", AMOUNT_WIDTH),
        Column::number("SHARE", PERCENT_WIDTH),
        Column::number("KERNEL", PERCENT_WIDTH),
        Column::number("BLOCKED", 7).only_if(has_attached),
        Column::number("LOCKS", PERCENT_WIDTH).only_if(has_attached),
        Column::rest("NAME", 1),
    ];
    let table = Table {
        columns: &columns,
        sorted: "TIME",
        count: rows.len(),
        selected,
        has_focus: true,
        top: &overview.top,
    };
    let drawn = table.draw(frame, area, |index, _| {
        TableRow::new(cells(rows[index], overview))
    });
    overview.drawn_rows.replace(drawn.rows);
}

fn cells(Row { share, recent, .. }: &Row, overview: &Overview) -> [Line<'static>; 8] {
    let waiting = share.pid().and_then(|pid| overview.waiting.get(&pid));
    let or_blank = |value: Option<f64>| value.map(|it| format!("{it:.1}")).unwrap_or_default();
    let is_container = matches!(share.group, Group::Container(_));
    let indent = if is_container { "" } else { "  " };

    let texts = [
        share.pid().map(|pid| pid.to_string()).unwrap_or_default(),
        format!("{:.1}", 100.0 * recent),
        time(share.cpu as f64),
        format!("{:.1}", percent(share.cpu, overview.figures.cpu)),
        format!("{:.0}", percent(share.in_kernel, share.cpu)),
        or_blank(waiting.map(|it| it.blocked)),
        or_blank(waiting.map(|it| it.on_locks)),
        format!("{indent}{}", share.name()),
    ];
    texts.map(|text| {
        if is_container {
            text.bold().into()
        } else {
            text.into()
        }
    })
}

fn draw_functions(frame: &mut Frame, area: Rect, row: &Row) {
    let title = format!("The hottest functions of {}", row.share.name());
    let area = parts::pane(frame, area, &title, false);
    let line_of = |(name, time): &(String, u64)| {
        Line::from(format!("{:>6.1}%  {name}", percent(*time, row.share.cpu)))
    };
    parts::lines(frame, area, row.functions.iter().map(line_of));
}

fn footer(overview: &Overview, selected: Option<&Row>, width: u16) -> Line<'static> {
    if overview.is_typing {
        return overlay::prompt("Search", &overview.search, "Enter keep  Esc clear", width);
    }

    let can_attach = selected.is_some_and(|row| overview.can_attach_to(row).is_some());
    let first: &[_] = match can_attach {
        true => &[("Enter", "attach, for blocked time"), ("c", "its CPU time")],
        false => &[("Enter", "its CPU time")],
    };
    parts::hints(&[first, &[("a", "all"), ("/", "search"), ("q", "quit")]].concat())
}
