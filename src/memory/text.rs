//! A report on memory as lines for people, in rstack and in rtop's UI alike.

use super::report::{Amount, Change, Growth, Heap, Report, marked};
use crate::text::{self, printable, thousands};

/// How many rows of each list are shown.
const MAX_ROWS: usize = 8;

/// A heading, and the lines below it. All of it is safe to print.
pub struct Section {
    pub heading: String,
    pub lines: Vec<String>,
}

pub(super) fn size(bytes: u64) -> String {
    text::size(bytes as f64)
}

pub(super) fn blocks(count: u64) -> String {
    format!(
        "{} block{}",
        thousands(count),
        if count == 1 { "" } else { "s" }
    )
}

/// The findings are not among them.
pub fn sections(report: &Report) -> Vec<Section> {
    let mut sections = Vec::new();
    let mut add = |heading: String, lines: Vec<String>| {
        let lines: Vec<String> = lines
            .iter()
            .map(|it| format!("  {}", printable(it)))
            .collect();
        if !lines.is_empty() {
            sections.push(Section { heading, lines });
        }
    };

    if let Some(growth) = &report.growth {
        let heading = format!(
            "Change in {:.1} s: RSS {}",
            growth.seconds,
            signed(growth.rss_bytes)
        );
        add(heading, changes(growth));
    }
    add(total(report), areas(report));

    match &report.heap {
        Some(heap) if heap.arenas.is_some() => {
            add(heap_heading(heap, report), states(heap));
            add("Who holds it".into(), holders(heap));
            add("What nothing points to".into(), lost(heap));
            add("What it is (? marks a guess)".into(), types(heap));
            add("Sizes".into(), sizes(heap));
        }
        Some(heap) => {
            let figures = heap.statistics.iter();
            let figures = figures.map(|it| format!("{:>10}  {}", size(it.bytes), it.name));
            add(
                format!("Heap: {}, by its own count", heap.allocator),
                figures.collect(),
            );
            add(
                "Objects by their vtables, with those that were freed and not overwritten".into(),
                types(heap),
            );
        }
        None => {}
    }
    sections
}

fn total(report: &Report) -> String {
    let total = report.total;
    match (total.swap_bytes, total.huge_bytes) {
        (Some(swap), Some(huge)) => format!(
            "Memory: {} resident, {} of it in huge pages; {} in swap",
            size(total.bytes()),
            size(huge),
            size(swap)
        ),
        _ => format!(
            "Memory: {} in the core, which does not say what was resident",
            size(total.bytes())
        ),
    }
}

fn areas(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    for area in &report.mappings {
        let (bytes, swap) = (
            area.footprint.bytes(),
            area.footprint.swap_bytes.unwrap_or(0),
        );
        let percent = text::percent(bytes, report.total.bytes());
        let line = format!("{:>10} {percent:>4.0}%  {}", size(bytes), area.name);
        match (bytes, swap) {
            (0, 0) => {}
            (_, 0) => lines.push(line),
            _ => lines.push(format!("{line}, and {} in swap", size(swap))),
        }
    }
    lines
}

fn heap_heading(heap: &Heap, report: &Report) -> String {
    let arenas = text::count(heap.arenas.unwrap_or(0), "arena");
    let heading = format!("Heap: {}, {arenas}", heap.allocator);
    match report.paused_us {
        0 => heading,
        paused => format!(
            "{heading}, read in a pause of {}",
            text::time(paused as f64)
        ),
    }
}

/// What is resident is said where that is far less.
fn row(amount: Amount, what: &str) -> String {
    let line = format!(
        "{:>10} {:>18}  {what}",
        size(amount.bytes),
        blocks(amount.blocks)
    );
    if amount.resident_bytes < amount.bytes - amount.bytes / 10 {
        format!("{line} ({} resident)", size(amount.resident_bytes))
    } else {
        line
    }
}

fn states(heap: &Heap) -> Vec<String> {
    let mut used = Amount::default();
    heap.sizes.iter().for_each(|it| used += it.amount);

    let states = [
        (Some(used), "in use"),
        (heap.stranded, "free, stranded between blocks"),
        (heap.cached, "free, in fast bins and threads' caches"),
        (heap.top, "free, at the ends of the arenas"),
    ];
    let known = states
        .into_iter()
        .filter_map(|(amount, what)| Some(row(amount?, what)));
    let mut lines: Vec<String> = known.collect();
    if let Some(bytes @ 1..) = heap.inconsistent_bytes {
        lines.push(format!(
            "{:>10} {:>18}  inconsistent, as it changed while it was read",
            size(bytes),
            ""
        ));
    }
    lines
}

fn first_rows<T>(rows: &[T], line: impl Fn(&T) -> String) -> Vec<String> {
    let mut lines: Vec<String> = rows.iter().take(MAX_ROWS).map(line).collect();
    if rows.len() > MAX_ROWS {
        lines.push(format!(
            "{:>29}  and {} more",
            "",
            thousands((rows.len() - MAX_ROWS) as u64)
        ));
    }
    lines
}

fn holders(heap: &Heap) -> Vec<String> {
    first_rows(
        &heap.holders,
        |holder| match &holder.also_reached_from[..] {
            [] => row(holder.amount, &holder.path),
            others => {
                let others = text::some_of(others.to_vec(), 2);
                row(
                    holder.amount,
                    &format!("{}, also reached from {others}", holder.path),
                )
            }
        },
    )
}

fn lost(heap: &Heap) -> Vec<String> {
    first_rows(&heap.unreachable, |lost| {
        let doubt = lost
            .doubt
            .map_or(String::new(), |why| format!(" [in doubt: {why}]"));
        row(lost.amount, &format!("{}{doubt}", lost.path))
    })
}

fn types(heap: &Heap) -> Vec<String> {
    first_rows(&heap.types, |it| {
        let name = marked(&it.name, it.guessed);
        match it.bytes.zip(it.resident_bytes) {
            Some((bytes, resident_bytes)) => row(
                Amount {
                    blocks: it.blocks,
                    bytes,
                    resident_bytes,
                },
                &name,
            ),
            None => format!("{:>10} {:>18}  {name}", "?", blocks(it.blocks)),
        }
    })
}

fn sizes(heap: &Heap) -> Vec<String> {
    first_rows(&heap.sizes, |it| {
        row(it.amount, &format!("of {} bytes", thousands(it.size)))
    })
}

fn signed(bytes: i64) -> String {
    format!(
        "{}{}",
        if bytes < 0 { '-' } else { '+' },
        size(bytes.unsigned_abs())
    )
}

/// The largest rises of each list.
fn changes(growth: &Growth) -> Vec<String> {
    let lists = [
        ("in", &growth.mappings),
        ("held by", &growth.holders),
        ("as", &growth.types),
    ];
    let mut lines = Vec::new();
    for (word, list) in lists {
        let has_risen = |it: &&Change| it.bytes > 0 || it.blocks > Some(0);
        for change in list.iter().filter(has_risen).take(MAX_ROWS / 2) {
            let blocks = change.blocks.map_or(String::new(), |count| {
                format!(
                    "{}{}",
                    if count < 0 { '-' } else { '+' },
                    blocks(count.unsigned_abs())
                )
            });
            lines.push(format!(
                "{:>10} {blocks:>18}  {word} {}",
                signed(change.bytes),
                change.name
            ));
        }
    }
    if lines.is_empty() {
        lines.push("nothing has grown".into());
    }
    lines
}
