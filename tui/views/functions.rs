//! The table of functions, and the callers and callees of the selected one.

use super::list::{List, column};
use super::pane;
use crate::state::{Cursor, State};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use rstack_tools::profile::{Id, Profile};
use rstack_tools::text::{self, percent};

fn selected(state: &State) -> usize {
    state.functions.row(state.data.flat.rows.iter().map(|row| row.label))
}

pub fn table(frame: &mut Frame, area: Rect, state: &mut State, profile: &Profile, has_focus: bool) {
    let (flat, names) = (&state.data.flat, &state.data.names);
    let amount = |value: u64| profile.metrics[state.metric as usize].amount(value as f64);
    let (order, metric) =
        (if state.by_total { "total" } else { "self" }, text::printable(&profile.metrics[state.metric as usize].name));
    let area = pane(frame, area, &format!("Functions by {order}, % of all {} of {metric}", amount(flat.total)));
    let rest = usize::from(area.width).saturating_sub(35);
    let name_width = if rest >= 64 { rest - 22 } else { rest };
    let heading = format!(
        "{:>6} {:>9} {:>6} {:>9}  {} MODULE",
        "SELF%",
        "SELF",
        "TOTAL%",
        "TOTAL",
        column("FUNCTION", name_width + 1)
    );
    let (selected, mut from_top) = (has_focus.then(|| selected(state)), Cursor::default());
    let list = List {
        heading,
        count: flat.rows.len(),
        selected,
        cursor: if has_focus { &mut state.functions } else { &mut from_top },
    };
    state.page = list.draw(frame, area, |index| {
        let row = &flat.rows[index];
        let [own, total] =
            [row.own, row.total].map(|value| format!("{:>6.1} {:>9}", percent(value, flat.total), amount(value)));
        let name = format!("{}{}", names.of(row.label), if row.guessed { " [guessed]" } else { "" });
        let module = profile.module_path(profile.functions[row.label as usize].module).map_or("", text::file_name);
        Line::from(vec![format!("{own} {total}  {} ", column(&name, name_width + 1)).into(), column(module, 21).dim()])
    });
}

pub fn relatives(frame: &mut Frame, area: Rect, state: &State, profile: &Profile) {
    let (flat, names) = (&state.data.flat, &state.data.names);
    let Some(row) = flat.rows.get(selected(state)) else { return };
    let function = &profile.functions[row.label as usize];
    let place = profile
        .file(function.file)
        .zip(function.line)
        .map(|(file, line)| format!(", {}:{line}", text::printable(text::file_name(file))));
    let area = pane(
        frame,
        area,
        &format!(
            "{}{}, % of its total",
            text::fit(names.of(row.label), area.width as usize / 2),
            place.unwrap_or_default()
        ),
    );
    let sides: [(&str, Vec<(Id, u64)>); 2] =
        [("CALLERS", flat.callers(row.label).collect()), ("CALLEES", flat.callees(row.label).collect())];
    for ((title, relatives), area) in
        sides.into_iter().zip(Layout::horizontal([Constraint::Fill(1); 2]).areas::<2>(area))
    {
        let line = |&(label, value): &(Id, u64)| {
            column(&format!("{:>6.1}  {}", percent(value, row.total), names.of(label)), area.width.into()).into()
        };
        let lines: Vec<Line> = std::iter::once(format!("{:8}{title}", "").bold().into())
            .chain(relatives.iter().take(area.height.into()).map(line))
            .collect();
        frame.render_widget(Paragraph::new(lines), area);
    }
}
