//! A flame graph as one SVG file, with zoom and search.
//!
//! Warm frames are time on a CPU and blue ones time off it. Against a base, red has grown and blue
//! has shrunk.

use super::Report;
use crate::profile::OFF_CPU;
use crate::profile::diff::{self, Side};
use crate::profile::names::Names;
use crate::profile::tree::{ROOT, Tree};
use crate::text;
use std::io::{Result, Write};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const ROW: usize = 16;
const HEADER: usize = 70;
const FOOTER: usize = 34;
/// Frames narrower than this share of the whole, or deeper than this, are left out.
const MIN_SHARE: f64 = 1e-4;
const MAX_DEPTH: usize = 1000;
/// The width of a character of the 12-pixel fixed font.
const CHARACTER: f64 = 7.3;

struct Placed {
    node: usize,
    depth: usize,
    start: u64,
}

fn escape(text: &str) -> String {
    let text = text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;");
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn lay_out(tree: &Tree) -> Vec<Placed> {
    let smallest = (tree.total(ROOT)[0] as f64 * MIN_SHARE).max(1.0);
    let mut placed = vec![Placed {
        node: ROOT,
        depth: 0,
        start: 0,
    }];
    let mut next = 0;
    while let Some(&Placed {
        node,
        depth,
        mut start,
    }) = placed.get(next)
    {
        for &child in &tree.children[node] {
            if tree.total(child)[0] as f64 >= smallest && depth < MAX_DEPTH {
                placed.push(Placed {
                    node: child,
                    depth: depth + 1,
                    start,
                });
            }
            start += tree.total(child)[0];
        }
        next += 1;
    }
    placed
}

fn mix(from: [f64; 3], to: [f64; 3], share: f64) -> String {
    let [red, green, blue] =
        [0, 1, 2].map(|part| (from[part] + (to[part] - from[part]) * share.clamp(0.0, 1.0)) as u8);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

pub fn write(report: &Report, base: Option<&Report>, out: &mut dyn Write) -> Result<()> {
    let (profile, whole_names, names) = (
        report.profile,
        report.whole_names(),
        Names::new(report.profile, report.choices.full_names),
    );
    let mut tree = report.tree(&[report.metric, OFF_CPU, crate::profile::WALL], false);
    tree.sort_by_key(|node| whole_names.of(node.label));
    let changes = base.map(|base| {
        diff::by_path(
            &Side {
                profile: base.profile,
                tree: &base.tree(&[base.metric], false),
            },
            &Side {
                profile,
                tree: &tree,
            },
        )
    });
    let (placed, total, metric) = (lay_out(&tree), tree.total(ROOT)[0], report.metric_name());
    let height = HEADER + ROW * (placed.last().map_or(0, |deepest| deepest.depth) + 1) + FOOTER;
    let legend = match (base, total) {
        (_, 0) => "No samples".to_owned(),
        (None, _) => {
            "Orange: on a CPU. Blue: off it (blocked, or waiting for a CPU). Click to zoom."
                .to_owned()
        }
        (Some(base), _) => {
            format!(
                "Per second, against {}. Red: grew. Blue: shrank. What has vanished is not drawn.",
                base.title()
            )
        }
    };
    writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%" viewBox="0 0 {WIDTH} {height}" font-family="monospace" font-size="12" data-total="{total}">"#
    )?;
    writeln!(
        out,
        "<style>.frame, .button {{ cursor: pointer }} .frame:hover rect {{ stroke: black }} .frame text {{ pointer-events: none }}"
    )?;
    writeln!(
        out,
        ".match rect {{ fill: #e040e0 }} .above {{ opacity: 0.5 }} .hidden {{ display: none }} .button {{ text-decoration: underline }}</style>"
    )?;
    writeln!(
        out,
        r##"<rect width="{WIDTH}" height="{height}" fill="#fbfbf8"/>"##
    )?;
    let title = format!(
        "{}: {metric}, {} in {:.1} s",
        report.title(),
        report.amount(total as f64),
        profile.seconds()
    );
    writeln!(
        out,
        r#"<text x="{}" y="24" font-size="16" text-anchor="middle">{}</text>"#,
        WIDTH / 2.0,
        escape(&title)
    )?;
    writeln!(
        out,
        r#"<text x="{}" y="46" text-anchor="middle">{}</text>"#,
        WIDTH / 2.0,
        escape(&legend)
    )?;
    writeln!(
        out,
        r#"<text id="reset" class="button hidden" x="{MARGIN}" y="24">Reset zoom (Esc)</text>"#
    )?;
    writeln!(
        out,
        r#"<text id="search" class="button" x="{}" y="24" text-anchor="end">Search (/)</text>"#,
        WIDTH - MARGIN
    )?;
    writeln!(
        out,
        r#"<text id="details" x="{MARGIN}" y="{}"/>"#,
        height - 12
    )?;
    writeln!(
        out,
        r#"<text id="matched" x="{}" y="62" text-anchor="end"/>"#,
        WIDTH - MARGIN
    )?;
    for Placed { node, depth, start } in placed.into_iter().filter(|_| total > 0) {
        let &[value, off_cpu, wall] = tree.total(node) else {
            continue;
        };
        let label = tree.nodes[node].label;
        let (name, whole) = if node == ROOT {
            ("all", "all")
        } else {
            (names.of(label), whole_names.of(label))
        };
        let mut details = format!(
            "{}, {:.2}% of all {metric}",
            report.amount(value as f64),
            text::percent(value, total)
        );
        let fill = if let Some([before, now]) = changes.as_ref().map(|changes| changes[node]) {
            details += &format!(
                "; per second {} before, {} now",
                report.amount(before),
                report.amount(now)
            );
            mix(
                [235.0; 3],
                if now > before {
                    [240.0, 70.0, 60.0]
                } else {
                    [70.0, 130.0, 240.0]
                },
                (now - before).abs() / now.max(before),
            )
        } else {
            // Under any metric but wall time, all of a frame is of one kind.
            let off_share = match report.metric {
                crate::profile::WALL => text::percent(off_cpu, wall) / 100.0,
                metric => f64::from(u8::from(
                    metric != crate::profile::CPU && !profile.events().contains(&metric),
                )),
            };
            details += &format!("; {:.0}% off CPU", 100.0 * off_share);
            let tint = f64::from(crc32fast::hash(whole.as_bytes()) % 40);
            mix(
                [250.0, 140.0 + tint, 60.0],
                [110.0, 160.0 + tint, 240.0],
                off_share,
            )
        };
        let guess = if tree.guessed[node] {
            "; found by guessing"
        } else {
            ""
        };
        let scale = (WIDTH - 2.0 * MARGIN) / total as f64;
        let (x, width, y) = (
            MARGIN + start as f64 * scale,
            value as f64 * scale,
            height - FOOTER - ROW * (depth + 1),
        );
        let shown = Some(((width - 6.0) / CHARACTER) as usize)
            .filter(|&columns| columns >= 3)
            .map(|columns| text::fit(name, columns));
        write!(
            out,
            r#"<g class="frame" data-start="{start}" data-value="{value}" data-depth="{depth}" data-name="{}">"#,
            escape(name)
        )?;
        write!(
            out,
            "<title>{} ({}{guess})</title>",
            escape(whole),
            escape(&details)
        )?;
        write!(
            out,
            r#"<rect x="{x:.2}" y="{y}" width="{width:.2}" height="{}" rx="2" fill="{fill}"/>"#,
            ROW - 1
        )?;
        writeln!(
            out,
            r#"<text x="{:.2}" y="{}">{}</text></g>"#,
            x + 3.0,
            y + 11,
            escape(&shown.unwrap_or_default())
        )?;
    }
    writeln!(
        out,
        "<script><![CDATA[\nconst LAYOUT = {{ width: {WIDTH}, margin: {MARGIN}, character: {CHARACTER} }};"
    )?;
    writeln!(out, "{}]]></script>\n</svg>", include_str!("flamegraph.js"))
}
