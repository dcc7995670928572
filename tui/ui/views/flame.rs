//! The flame graph, with callers above their callees. A bar starts each box, so that none rests on
//! colour.

use super::super::state::Target;
use super::{Canvas, no_samples, parts, whole};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use rstack_tools::analysis::own_code::is_own_function;
use rstack_tools::analysis::tree::ROOT;
use rstack_tools::text::{self, percent};

/// Backgrounds that black text can be read on: for the program's own code, and for the runtime's.
const OWN: [Color; 3] = [Color::LightYellow, Color::Yellow, Color::LightRed];
const RUNTIME: [Color; 2] = [Color::Cyan, Color::LightCyan];
/// A change since the base that is smaller than this share of the box is not marked.
const UNCHANGED: f64 = 0.05;

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let state = canvas.state;
    let (summary, paths, flame) = (state.summary(), &state.summary().top_down, state.flame());
    let name = |node: usize| {
        if node == ROOT {
            "all"
        } else {
            summary.names.of(paths.tree.nodes[node].label)
        }
    };
    let matched = state.matcher.as_ref().map(|_| {
        format!(
            "; {:.1}% matches",
            percent(state.matched_total(), summary.flat.total)
        )
    });
    let title = format!(
        "Flame graph{}, {}{}",
        if flame.boxes[0].node == ROOT {
            ""
        } else {
            " (zoomed)"
        },
        whole(state),
        matched.unwrap_or_default()
    );
    canvas.target(area, Target::Pane(0));
    let area = parts::pane(canvas.frame, area, &title, true);
    if summary.flat.total == 0 {
        return canvas.say(area, &no_samples(state));
    }
    let [graph, status] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(area);
    let (selected, room, top) = (
        flame.boxes[flame.selected],
        usize::from(graph.height).max(1),
        &state.cursor(0).top,
    );
    top.set(top.get().clamp(
        (selected.depth + 1 + room / 3).saturating_sub(room),
        selected.depth,
    ));
    state.page.set(room);
    for at in flame
        .boxes
        .iter()
        .filter(|at| (top.get()..top.get() + usize::from(graph.height)).contains(&at.depth))
    {
        let (label, rates) = (
            paths.tree.nodes[at.node].label,
            paths.rates.as_ref().map(|rates| rates[at.node]),
        );
        let is_match = at.node != ROOT && state.matches(label);
        let pick = |colours: &[Color]| {
            colours[crc32fast::hash(name(at.node).as_bytes()) as usize % colours.len()]
        };
        let (mark, colour) = match rates {
            _ if is_match => ("*", Color::LightMagenta),
            Some(rates) if rates.growth() > UNCHANGED * rates.now => ("+", Color::LightRed),
            Some(rates) if -rates.growth() > UNCHANGED * rates.now => ("-", Color::LightCyan),
            _ if at.node == ROOT || rates.is_some() => ("", Color::Gray),
            _ => (
                "",
                pick(
                    if label
                        .function_id()
                        .is_some_and(|function| is_own_function(&summary.profile, function))
                    {
                        &OWN
                    } else {
                        &RUNTIME
                    },
                ),
            ),
        };
        let style = match at.node == selected.node {
            true => Style::new().reversed().bold(),
            false if state.colour => Style::new().black().bg(colour),
            false => Style::new().underlined(),
        };
        let place = Rect {
            x: graph.x + at.x,
            y: graph.y + (at.depth - top.get()) as u16,
            width: at.width,
            height: 1,
        }
        .intersection(graph);
        let text = if at.width == 1 && !mark.is_empty() {
            mark.into()
        } else {
            format!(
                "▏{}",
                text::fit(
                    &format!("{mark}{}", name(at.node)),
                    usize::from(at.width) - 1
                )
            )
        };
        canvas.frame.render_widget(Line::styled(text, style), place);
        canvas.target(place, Target::Row(0, paths.ids[at.node]));
    }
    let (total, own) = (paths.total(selected.node), paths.tree.own(selected.node)[0]);
    let change = paths.rates.as_ref().map(|rates| {
        format!(
            ", {}/s against the base",
            summary.change(rates[selected.node])
        )
    });
    let facts = format!(
        "{:.1}% ({}), self {:.1}%{}  ",
        percent(total, summary.flat.total),
        summary.amount(total),
        percent(own, summary.flat.total),
        change.unwrap_or_default()
    );
    canvas.lines(
        status,
        [Line::from(vec![
            facts.into(),
            name(selected.node).to_owned().bold(),
        ])],
    );
}
