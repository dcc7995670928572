//! What the probes have counted: the traced functions, the watched variables and the system calls. Below
//! them are the histogram and the slowest calls of the selected one, or its stacks.

use super::canvas::{Canvas, ListPane};
use super::table::{AMOUNT_WIDTH, Column, TableRow};
use super::{layout, parts};
use crate::ui::state::pane;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use rstack_tools::analysis::probes::{self, ProbeRow, describe_site};
use rstack_tools::model::probe::ProbeKind;
use rstack_tools::profile::Profile;
use rstack_tools::symbol::name::shorten;
use rstack_tools::text::{fine_time, thousands};

const TIME_WIDTH: usize = 8;
/// Each bar of the histogram has room for the time at which it begins.
const BAR_WIDTH: usize = 8;
const NOTHING_YET: &str = "Nothing has been counted. Select a function in any view and press x to count and \
    time its calls, or start rtop with --trace, --syscalls or --watch.";

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let summary = state.summary();
    let profile = &*summary.profile;
    let most_rows = usize::from(area.height) / 4;
    let [upper, lower] = layout::list_and_rest(area, summary.probes.len().min(most_rows));

    let look = ListPane {
        pane: pane::MAIN,
        title: "Probes, over the whole run",
        if_empty: NOTHING_YET,
        columns: &[
            Column::number("COUNT", AMOUNT_WIDTH + 1),
            Column::number("/s", TIME_WIDTH).from(100),
            Column::number("MEDIAN", TIME_WIDTH),
            Column::number("P99", TIME_WIDTH),
            Column::number("LONGEST", TIME_WIDTH),
            Column::number("IN ALL", TIME_WIDTH),
            Column::rest("OF", 1),
        ],
    };
    canvas.list(upper, look, |row, _| {
        cells(profile, &summary.probes[row.index])
    });

    if let Some(row) = state.selected_probe() {
        let rest = draw_notes(canvas, lower, row);
        match row.slowest.is_empty() {
            true => draw_sites(canvas, rest, row),
            false => {
                let rest = draw_histogram(canvas, rest, row);
                draw_slowest(canvas, rest, row);
            }
        }
    }
}

fn cells(profile: &Profile, row: &ProbeRow) -> TableRow {
    let (probe, total) = (&profile.probes.all[row.probe], &row.total);
    let mark = if probe.coverage.is_exact() { "" } else { "~" };
    let quantile = |share| total.quantile(share).map_or(String::new(), fine_time);
    let if_timed = |length| {
        if total.longest > 0 {
            fine_time(length)
        } else {
            String::new()
        }
    };
    let name = match row.kind {
        ProbeKind::Function if probe.has_ended => format!("{} (ended)", shorten(&row.name)),
        ProbeKind::Function => shorten(&row.name),
        ProbeKind::Syscalls => format!("system call {}  {}", row.name, row.errors_in_words()),
        ProbeKind::Writes => format!("writes to {}", row.name),
    };

    TableRow::new([
        format!("{mark}{}", thousands(total.count)),
        format!("{:.0}", row.per_second(profile)),
        quantile(0.5),
        quantile(0.99),
        if_timed(total.longest),
        if_timed(total.time),
        name,
    ])
}

/// Draws at the foot of the area, and returns the room above.
fn draw_notes(canvas: &mut Canvas, area: Rect, row: &ProbeRow) -> Rect {
    let probe = &canvas.state.summary().profile.probes.all[row.probe];
    let mut lines = parts::wrapped(&probes::caveats(probe, &[row]).join(". "), area.width);
    lines.truncate(usize::from(area.height) / 4);

    let height = area.height - lines.len() as u16;
    canvas.lines(
        parts::below(area, height.into()),
        lines.into_iter().map(Stylize::dim),
    );
    Rect { height, ..area }
}

/// Returns the room that is left. Neighbouring bars are joined until all fit.
fn draw_histogram(canvas: &mut Canvas, area: Rect, row: &ProbeRow) -> Rect {
    let doublings = row.histogram();
    let joined = doublings
        .len()
        .div_ceil((usize::from(area.width) / BAR_WIDTH).max(1));
    let bars = Vec::from_iter(doublings.chunks(joined.max(1)).map(|part| {
        let counts = part.iter().map(|(_, count)| *count);
        (part[0].0.start, counts.fold(0, u64::saturating_add))
    }));
    let highest = bars
        .iter()
        .map(|&(_, count)| count)
        .max()
        .unwrap_or(0)
        .max(1);

    let line = |cell: &dyn Fn(u64, u64) -> String| {
        let cells = bars
            .iter()
            .map(|&(start, count)| format!("{:<BAR_WIDTH$}", cell(start, count)));
        Line::from(cells.collect::<String>())
    };
    let height = usize::from(area.height / 5).max(1);
    let bar_line = |level: usize| {
        let share = |count| height as f64 * count as f64 / highest as f64 - level as f64;
        line(&|_, count| parts::bar(share(count)).to_string().repeat(BAR_WIDTH - 1)).cyan()
    };
    let mut lines = Vec::from_iter((0..height).rev().map(bar_line));
    lines.push(line(&|_, count| thousands(count)));
    lines.push(line(&|start, _| fine_time(start)).dim());

    let inner = canvas.titled(area, "Calls that took from this long");
    let rest = parts::below(inner, lines.len());
    canvas.lines(inner, lines);
    rest
}

fn draw_slowest(canvas: &mut Canvas, area: Rect, row: &ProbeRow) {
    let profile = &*canvas.state.summary().profile;
    let look = ListPane {
        pane: pane::HITS,
        title: "The slowest calls",
        if_empty: "",
        columns: &[
            Column::number("TOOK", TIME_WIDTH),
            Column::number("AT", TIME_WIDTH),
            Column::rest("FROM", 1),
            Column::rest("MEANWHILE, MOSTLY", 2),
        ],
    };
    canvas.list(area, look, |it, _| {
        let call = &row.slowest[it.index];
        let doing = call.meanwhile.first();
        TableRow::new([
            fine_time(call.length),
            format!("{:.2} s", call.start as f64 / 1e6),
            describe_site(profile, row.kind, call.stack),
            doing.map_or("could not tell".into(), |it| {
                probes::describe_doing(profile, it)
            }),
        ])
    });
}

fn draw_sites(canvas: &mut Canvas, area: Rect, row: &ProbeRow) {
    let profile = &*canvas.state.summary().profile;
    let look = ListPane {
        pane: pane::HITS,
        title: "By stack",
        if_empty: "There has been no hit.",
        columns: &[
            Column::number("COUNT", AMOUNT_WIDTH + 1),
            Column::number("TIME", TIME_WIDTH).only_if(row.kind == ProbeKind::Syscalls),
            Column::rest("BY", 1).only_if(row.kind == ProbeKind::Writes),
            Column::rest("IN", 2),
        ],
    };
    canvas.list(area, look, |it, _| {
        let site = &row.sites[it.index];
        let thread = site.thread.map(|it| &profile.threads[it]);
        TableRow::new([
            thousands(site.tally.count),
            fine_time(site.tally.time),
            thread.map_or(String::new(), |it| {
                format!("{} {} {}", site.label, it.tid, it.name)
            }),
            describe_site(profile, row.kind, site.stack),
        ])
    });
}
