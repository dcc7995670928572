//! A flame graph as one SVG file, with zoom and search.
//!
//! Warm frames are time on a CPU and blue ones time off it. Against a base, red has grown and blue
//! has shrunk.

use super::Selection;
use crate::analysis::diff::{self, Rates};
use crate::analysis::names::Names;
use crate::analysis::tree::{ROOT, Tree};
use crate::model::metric::{CPU, MetricKind, OFF_CPU, WALL};
use crate::text::{self, percent};
use std::io::{Result, Write};

/// The layout, in pixels.
const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const ROW: usize = 16;
const HEADER: usize = 70;
const FOOTER: usize = 34;
/// The room between a frame's edge and its name.
const PADDING: f64 = 3.0;
/// The width of a character of the 12-pixel fixed font.
const CHARACTER: f64 = 7.3;
/// A frame with room for fewer characters than this shows no name.
const MIN_CHARACTERS: usize = 3;
/// Frames narrower than this share of the whole, or deeper than this, are left out.
const MIN_SHARE: f64 = 1e-4;
const MAX_DEPTH: usize = 1000;

/// Red, green and blue, from 0 to 255.
type Colour = [f64; 3];

const UNCHANGED: Colour = [235.0; 3];
const GROWN: Colour = [240.0, 70.0, 60.0];
const SHRUNK: Colour = [70.0, 130.0, 240.0];

const STYLE: &str = concat!(
    "<style>.frame, .button { cursor: pointer } .frame:hover rect { stroke: black } ",
    ".frame text { pointer-events: none }\n",
    ".match rect { fill: #e040e0 } .above { opacity: 0.5 } .hidden { display: none } ",
    ".button { text-decoration: underline }</style>",
);

pub fn write(selection: &Selection, base: Option<&Selection>, out: &mut dyn Write) -> Result<()> {
    let whole_names = selection.whole_names();
    let mut tree = selection.tree_of(&[selection.metric, OFF_CPU, WALL]);
    tree.sort_by_key(|node| whole_names.of(node.label));

    let frames = lay_out(&tree);
    let rows = frames.last().map_or(0, |deepest| deepest.depth) + 1;
    let graph = Graph {
        selection,
        names: Names::new(selection.profile, selection.name_style()),
        whole_names,
        rates: base.map(|base| diff::by_path(&base.side(&base.tree()), &selection.side(&tree))),
        total: tree.total(ROOT)[0],
        height: HEADER + ROW * rows + FOOTER,
        tree,
    };

    graph.write_opening(out)?;
    graph.write_captions(base, out)?;
    graph.write_controls(out)?;
    if graph.total > 0 {
        for frame in frames {
            graph.write_frame(frame, out)?;
        }
    }
    write_script(out)?;
    writeln!(out, "</svg>")
}

/// A node of the tree that is drawn.
#[derive(Clone, Copy)]
struct Frame {
    node: usize,
    depth: usize,
    /// The sum of the values to its left.
    start: u64,
}

/// Returns the frames row by row, from the root up.
fn lay_out(tree: &Tree) -> Vec<Frame> {
    let smallest = (tree.total(ROOT)[0] as f64 * MIN_SHARE).max(1.0);
    let mut frames = vec![Frame {
        node: ROOT,
        depth: 0,
        start: 0,
    }];

    let mut next = 0;
    while let Some(&parent) = frames.get(next) {
        let mut start = parent.start;
        for &node in &tree.children[parent.node] {
            let value = tree.total(node)[0];
            if value as f64 >= smallest && parent.depth < MAX_DEPTH {
                frames.push(Frame {
                    node,
                    depth: parent.depth + 1,
                    start,
                });
            }
            start += value;
        }
        next += 1;
    }
    frames
}

struct Graph<'a> {
    selection: &'a Selection<'a>,
    /// Each node has the chosen metric, the time off a CPU, and the wall time.
    tree: Tree,
    names: Names,
    whole_names: Names,
    /// With a base, the rates of each node.
    rates: Option<Vec<Rates>>,
    total: u64,
    height: usize,
}

/// How a frame is filled, and the words that explain that.
struct Fill {
    colour: String,
    remark: Option<String>,
}

impl Graph<'_> {
    fn write_opening(&self, out: &mut dyn Write) -> Result<()> {
        let Graph { height, total, .. } = self;
        writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
        write!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%" "#
        )?;
        write!(
            out,
            r#"viewBox="0 0 {WIDTH} {height}" font-family="monospace" "#
        )?;
        writeln!(out, r#"font-size="12" data-total="{total}">"#)?;
        writeln!(out, "{STYLE}")?;
        writeln!(
            out,
            r##"<rect width="{WIDTH}" height="{height}" fill="#fbfbf8"/>"##
        )
    }

    fn write_captions(&self, base: Option<&Selection>, out: &mut dyn Write) -> Result<()> {
        let selection = self.selection;
        let title = escape(&format!(
            "{}: {}, {} in {:.1} s",
            selection.title(),
            selection.metric_name(),
            selection.amount(self.total as f64),
            selection.profile.seconds()
        ));
        let legend = match base {
            _ if self.total == 0 => "No samples".to_owned(),
            None if selection.profile.metrics[selection.metric].is_of_heap() => {
                "Click to zoom.".to_owned()
            }
            None => {
                "Orange: on a CPU. Blue: off it (blocked, or waiting for a CPU). Click to zoom."
                    .to_owned()
            }
            Some(base) => format!(
                "Per second, against {}. Red: grew. Blue: shrank. What has vanished is not drawn.",
                escape(&base.title())
            ),
        };

        let x = WIDTH / 2.0;
        writeln!(
            out,
            r#"<text x="{x}" y="24" font-size="16" text-anchor="middle">{title}</text>"#
        )?;
        writeln!(
            out,
            r#"<text x="{x}" y="46" text-anchor="middle">{legend}</text>"#
        )
    }

    /// Writes the elements that the script finds by their ids.
    fn write_controls(&self, out: &mut dyn Write) -> Result<()> {
        let right = WIDTH - MARGIN;
        let bottom = self.height - 12;
        write!(
            out,
            r#"<text id="reset" class="button hidden" x="{MARGIN}" y="24">"#
        )?;
        writeln!(out, "Reset zoom (Esc)</text>")?;
        write!(
            out,
            r#"<text id="search" class="button" x="{right}" y="24" text-anchor="end">"#
        )?;
        writeln!(out, "Search (/)</text>")?;
        writeln!(out, r#"<text id="details" x="{MARGIN}" y="{bottom}"/>"#)?;
        writeln!(
            out,
            r#"<text id="matched" x="{right}" y="62" text-anchor="end"/>"#
        )
    }

    fn write_frame(&self, Frame { node, depth, start }: Frame, out: &mut dyn Write) -> Result<()> {
        let value = self.tree.total(node)[0];
        let name = self.names.of(self.tree.nodes[node].label);
        let Fill { colour, remark } = match &self.rates {
            Some(rates) => self.fill_by_change(rates[node]),
            None => self.fill_by_cpu(node),
        };

        let scale = (WIDTH - 2.0 * MARGIN) / self.total as f64;
        let x = MARGIN + start as f64 * scale;
        let y = self.height - FOOTER - ROW * (depth + 1);
        let width = value as f64 * scale;
        let height = ROW - 1;
        let characters = ((width - 2.0 * PADDING) / CHARACTER) as usize;
        let shown = if characters >= MIN_CHARACTERS {
            escape(&text::fit(name, characters))
        } else {
            String::new()
        };

        write!(
            out,
            r#"<g class="frame" data-start="{start}" data-value="{value}" "#
        )?;
        write!(out, r#"data-depth="{depth}" data-name="{}">"#, escape(name))?;
        write!(
            out,
            "<title>{}</title>",
            escape(&self.tooltip(node, remark))
        )?;
        write!(
            out,
            r#"<rect x="{x:.2}" y="{y}" width="{width:.2}" height="{height}" "#
        )?;
        write!(out, r#"rx="2" fill="{colour}"/>"#)?;
        writeln!(
            out,
            r#"<text x="{:.2}" y="{}">{shown}</text></g>"#,
            x + PADDING,
            y + 11
        )
    }

    fn tooltip(&self, node: usize, remark: Option<String>) -> String {
        let remark = remark.map_or(String::new(), |remark| format!("; {remark}"));
        let name = self.whole_names.of(self.tree.nodes[node].label);
        let value = self.tree.total(node)[0];
        let amount = self.selection.amount(value as f64);
        let share = percent(value, self.total);
        let metric = self.selection.metric_name();
        let guess = if self.tree.guessed[node] {
            "; found by guessing"
        } else {
            ""
        };
        format!("{name} ({amount}, {share:.2}% of all {metric}{remark}{guess})")
    }

    fn fill_by_change(&self, Rates { base, now }: Rates) -> Fill {
        let extreme = if now > base { GROWN } else { SHRUNK };
        let change = (now - base).abs() / now.max(base);
        let [base, now] = [base, now].map(|rate| self.selection.amount(rate));
        Fill {
            colour: mix(UNCHANGED, extreme, change),
            remark: Some(format!("per second {base} before, {now} now")),
        }
    }

    fn fill_by_cpu(&self, node: usize) -> Fill {
        // Under any metric but wall time, all of a frame is of one kind.
        let metric = self.selection.metric;
        let is_of_heap = self.selection.profile.metrics[metric].is_of_heap();
        let kind = self.selection.profile.metrics[metric].kind;
        let off_cpu = match self.tree.total(node) {
            &[_, off_cpu, wall] if metric == WALL => percent(off_cpu, wall) / 100.0,
            _ if metric == CPU || matches!(kind, MetricKind::Event | MetricKind::Probe(_)) => 0.0,
            _ => 1.0,
        };

        // A tint that depends on the name sets neighbours apart, and is the same in every graph.
        let name = self.whole_names.of(self.tree.nodes[node].label);
        let tint = f64::from(crc32fast::hash(name.as_bytes()) % 40);
        let orange = [250.0, 140.0 + tint, 60.0];
        let blue = [110.0, 160.0 + tint, 240.0];
        Fill {
            colour: mix(orange, blue, off_cpu),
            remark: (!is_of_heap).then(|| format!("{:.0}% off CPU", 100.0 * off_cpu)),
        }
    }
}

fn write_script(out: &mut dyn Write) -> Result<()> {
    writeln!(out, "<script><![CDATA[")?;
    writeln!(
        out,
        "const LAYOUT = {{ width: {WIDTH}, margin: {MARGIN}, character: {CHARACTER} }};"
    )?;
    writeln!(out, "{}]]></script>", include_str!("flamegraph.js"))
}

/// Besides the markup, this replaces the two printable characters that XML forbids.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

/// The colour that lies `share` of the way from one to the other, as `#rrggbb`.
fn mix(from: Colour, to: Colour, share: f64) -> String {
    let share = share.clamp(0.0, 1.0);
    let channel = |index: usize| (from[index] + (to[index] - from[index]) * share) as u8;
    format!("#{:02x}{:02x}{:02x}", channel(0), channel(1), channel(2))
}
