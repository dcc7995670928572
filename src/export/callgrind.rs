//! The callgrind format, for KCachegrind, `callgrind_annotate` and gprof2dot.
//!
//! Readers take a function's inclusive cost from the calls to it, which would count recursion many
//! times over. So a function's calls to itself are left out, and where it is entered again through
//! others it is `name'2`, as in callgrind's own files.

use super::Report;
use crate::profile::names::Names;
use crate::profile::tree::{ROOT, Step, Tree};
use crate::profile::{CPU, Id, OFF_CPU, Profile, WALL};
use crate::text::printable;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::io::{Result, Write};

/// A label, and whether the function is already further out on the stack.
type Function = (Id, bool);
/// A file and line, and the function called there, if the cost is that of a call.
type Position = (Option<Id>, u32, Option<Function>);

pub fn write(report: &Report, out: &mut dyn Write) -> Result<()> {
    let profile = report.profile;
    let is_kept = |&metric: &Id| {
        metric != report.metric
            && ([WALL, CPU, OFF_CPU].contains(&metric) || profile.sum(metric, &report.cells) > 0)
    };
    // gprof2dot shows the first event only.
    let metrics: Vec<Id> = [report.metric]
        .into_iter()
        .chain((0..profile.metrics.len() as Id).filter(is_kept))
        .collect();
    let tree = report.tree(&metrics, true);
    let events: Vec<String> = metrics
        .iter()
        .map(|&id| printable(&profile.metrics[id as usize].name).replace(' ', "_"))
        .collect();
    writeln!(
        out,
        "# callgrind format\nversion: 1\ncreator: rtop {}",
        env!("CARGO_PKG_VERSION")
    )?;
    writeln!(
        out,
        "pid: {}\ncmd: {}",
        profile.run.pid,
        printable(&profile.run.command_line)
    )?;
    writeln!(
        out,
        "desc: Unit: times are microseconds, sampled on the wall clock at {:.0} Hz",
        profile.achieved_hz()
    )?;
    writeln!(
        out,
        "desc: Calls: a sampled profile knows no call counts, so every call is given as 1"
    )?;
    writeln!(
        out,
        "positions: line\nevents: {}\nsummary: {}",
        events.join(" "),
        numbers(tree.total(ROOT))
    )?;
    let costs = costs(&tree);
    // A function with no place of its own, as Go's, is listed under the file of its first line.
    let home = |function: &Function| {
        let declared = profile
            .functions
            .get(function.0 as usize)
            .filter(|function| function.line.is_some())
            .and_then(|function| function.file);
        declared.or_else(|| costs.get(function)?.keys().find_map(|position| position.0))
    };
    let mut writer = Writer {
        out,
        profile,
        names: report.whole_names(),
        introduced: FxHashSet::default(),
    };
    for (function, positions) in &costs {
        writeln!(writer.out)?;
        let mut current = home(function);
        writer.function(["ob", "fl", "fn"], *function, current)?;
        for (&(file, line, callee), values) in positions {
            if file.is_some() && file != current {
                writer.file(if file == home(function) { "fe" } else { "fi" }, file)?;
                current = file;
            }
            if let Some(callee) = callee {
                writer.function(["cob", "cfi", "cfn"], callee, home(&callee))?;
                writeln!(
                    writer.out,
                    "calls=1 {}",
                    profile
                        .functions
                        .get(callee.0 as usize)
                        .and_then(|callee| callee.line)
                        .unwrap_or(0)
                )?;
            }
            writeln!(writer.out, "{line} {}", numbers(values))?;
        }
    }
    writeln!(writer.out, "\ntotals: {}", numbers(tree.total(ROOT)))
}

fn numbers(values: &[u64]) -> String {
    values
        .iter()
        .map(u64::to_string)
        .collect::<Vec<_>>()
        .join(" ")
}

fn costs(tree: &Tree) -> BTreeMap<Function, BTreeMap<Position, Vec<u64>>> {
    let mut costs: BTreeMap<Function, BTreeMap<Position, Vec<u64>>> = BTreeMap::new();
    let mut add = |function, position, values: &[u64]| {
        let sums = costs
            .entry(function)
            .or_default()
            .entry(position)
            .or_insert_with(|| vec![0; values.len()]);
        sums.iter_mut()
            .zip(values)
            .for_each(|(sum, value)| *sum += value);
    };
    let mut path: Vec<Function> = Vec::new();
    let mut open: FxHashMap<Function, u32> = FxHashMap::default();
    for step in tree.walk() {
        let Step::Enter(index) = step else {
            path.pop()
                .into_iter()
                .for_each(|function| *open.entry(function).or_default() -= 1);
            continue;
        };
        let (node, caller) = (tree.nodes[index], path.last().copied());
        let is_open = |function| open.get(&function).is_some_and(|&count| count > 0);
        let function = caller
            .filter(|caller| caller.0 == node.label)
            .unwrap_or((node.label, is_open((node.label, false))));
        if let Some(caller) = caller.filter(|_| !is_open(function)) {
            let at = tree.nodes[node.parent];
            add(
                caller,
                (at.file, at.line.unwrap_or(0), Some(function)),
                tree.total(index),
            );
            // `callgrind_annotate` shows a call only on a line that has a cost of its own, be it 0.
            add(
                caller,
                (at.file, at.line.unwrap_or(0), None),
                &vec![0; tree.total(index).len()],
            );
        }
        if tree.own(index).iter().any(|&value| value > 0) {
            add(
                function,
                (node.file, node.line.unwrap_or(0), None),
                tree.own(index),
            );
        }
        *open.entry(function).or_default() += 1;
        path.push(function);
    }
    costs
}

struct Writer<'a> {
    out: &'a mut dyn Write,
    profile: &'a Profile,
    names: Names,
    /// Each name is spelled out once, and is a number from then on.
    introduced: FxHashSet<(char, u64)>,
}

impl Writer<'_> {
    fn name(&mut self, key: &str, kind: char, number: u64, name: &str) -> Result<()> {
        match self.introduced.insert((kind, number)) {
            true => writeln!(
                self.out,
                "{key}=({number}) {}",
                if name.trim().is_empty() {
                    "???".into()
                } else {
                    printable(name)
                }
            ),
            false => writeln!(self.out, "{key}=({number})"),
        }
    }

    fn file(&mut self, key: &str, file: Option<Id>) -> Result<()> {
        self.name(
            key,
            'f',
            file.map_or(1, |id| u64::from(id) + 2),
            self.profile.file(file).unwrap_or_default(),
        )
    }

    fn function(
        &mut self,
        keys: [&str; 3],
        (label, is_again): Function,
        file: Option<Id>,
    ) -> Result<()> {
        let module = self
            .profile
            .functions
            .get(label as usize)
            .and_then(|function| function.module);
        self.name(
            keys[0],
            'o',
            module.map_or(1, |id| u64::from(id) + 2),
            self.profile.module_path(module).unwrap_or_default(),
        )?;
        self.file(keys[1], file)?;
        let name = format!(
            "{}{}",
            self.names.of(label),
            if is_again { "'2" } else { "" }
        );
        self.name(
            keys[2],
            'n',
            2 * u64::from(label) + u64::from(is_again) + 1,
            &name,
        )
    }
}
