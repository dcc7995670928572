//! The callgrind format, for KCachegrind, `callgrind_annotate` and gprof2dot.
//!
//! Readers take a function's inclusive cost from the calls to it, which would count recursion many
//! times over. So a function's calls to itself have no cost, and where it is entered again through
//! others it is `name'2`, as in callgrind's own files.

use super::Selection;
use crate::analysis::names::{Label, Names};
use crate::analysis::tree::{Node, ROOT, Shape, Step, Tree};
use crate::model::metric::{CPU, OFF_CPU, WALL};
use crate::model::probe::ProbeMetric;
use crate::model::{FileId, MetricId};
use crate::profile::Profile;
use crate::text::printable;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::io::{Result, Write};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Function {
    label: Label,
    /// The function is already further out on the stack, so this is `name'2`.
    is_reentered: bool,
}

/// Where in a function a cost arose.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    file: Option<FileId>,
    line: u32,
    /// The function that is called there, if the cost is that of a call.
    callee: Option<Function>,
}

impl Position {
    fn of(node: Node, callee: Option<Function>) -> Position {
        Position {
            file: node.file,
            line: node.line.unwrap_or(0),
            callee,
        }
    }
}

struct Cost {
    /// The value of each metric.
    values: Vec<u64>,
    /// The calls that a probe has counted.
    calls: u64,
}

/// The costs at each position of one function.
type Positions = BTreeMap<Position, Cost>;
type Costs = BTreeMap<Function, Positions>;

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.profile;
    let metrics = metrics(selection);
    let shape = Shape {
        by_line: true,
        ..selection.shape()
    };
    let tree = Tree::new(profile, &selection.cells, &metrics, shape);

    write_header(profile, &metrics, out)?;
    writeln!(out, "summary: {}", numbers(tree.total(ROOT)))?;

    let calls = profile.metrics.of_probes(ProbeMetric::Calls);
    let costs = costs(&tree, metrics.iter().position(|&it| Some(it) == calls));
    let mut writer = Writer {
        out,
        profile,
        costs: &costs,
        names: selection.whole_names(),
        introduced: FxHashSet::default(),
    };
    for (&function, positions) in &costs {
        writer.write_function(function, positions)?;
    }
    writeln!(out, "\ntotals: {}", numbers(tree.total(ROOT)))
}

/// The chosen metric comes first, since gprof2dot shows only that one.
fn metrics(selection: &Selection) -> Vec<MetricId> {
    let mut metrics = vec![selection.metric];
    for metric in selection.profile.metrics.ids() {
        let is_always_listed = [WALL, CPU, OFF_CPU].contains(&metric);
        if metric != selection.metric && (is_always_listed || selection.sum(metric) > 0) {
            metrics.push(metric);
        }
    }
    metrics
}

fn write_header(profile: &Profile, metrics: &[MetricId], out: &mut dyn Write) -> Result<()> {
    let event = |&metric: &MetricId| printable(&profile.metrics[metric].name).replace(' ', "_");
    let events: Vec<String> = metrics.iter().map(event).collect();
    let rate = profile.achieved_hz();

    writeln!(out, "# callgrind format")?;
    writeln!(out, "version: 1")?;
    writeln!(out, "creator: rtop {}", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "pid: {}", profile.run.pid)?;
    writeln!(out, "cmd: {}", printable(&profile.run.command_line))?;
    writeln!(
        out,
        "desc: Unit: times are microseconds, sampled on the wall clock at {rate:.0} Hz"
    )?;
    writeln!(
        out,
        "desc: Calls: samples give no call counts, so each is 1 unless its function was traced"
    )?;
    writeln!(out, "positions: line")?;
    writeln!(out, "events: {}", events.join(" "))
}

fn numbers(values: &[u64]) -> String {
    let numbers: Vec<String> = values.iter().map(u64::to_string).collect();
    numbers.join(" ")
}

/// The functions from the root down to the node that a walk has reached.
#[derive(Default)]
struct Path {
    functions: Vec<Function>,
    counts: FxHashMap<Function, u32>,
}

impl Path {
    fn contains(&self, function: Function) -> bool {
        self.counts.get(&function).is_some_and(|&count| count > 0)
    }

    /// The function that a call of `label` from the end of the path counts as.
    fn callee(&self, label: Label) -> Function {
        match self.functions.last() {
            Some(&caller) if caller.label == label => caller,
            _ => {
                let is_reentered = self.contains(Function {
                    label,
                    is_reentered: false,
                });
                Function {
                    label,
                    is_reentered,
                }
            }
        }
    }

    fn push(&mut self, function: Function) {
        *self.counts.entry(function).or_default() += 1;
        self.functions.push(function);
    }

    fn pop(&mut self) {
        if let Some(function) = self.functions.pop() {
            *self.counts.entry(function).or_default() -= 1;
        }
    }
}

/// `calls` is the position of that metric in the tree.
fn costs(tree: &Tree, calls: Option<usize>) -> Costs {
    let zeros = vec![0; tree.total(ROOT).len()];
    let mut costs = Costs::new();
    let mut add = |function, position, values: &[u64], calls: u64| {
        let none = || Cost {
            values: zeros.clone(),
            calls: 0,
        };
        let cost = costs
            .entry(function)
            .or_default()
            .entry(position)
            .or_insert_with(none);
        cost.calls += calls;
        for (sum, value) in cost.values.iter_mut().zip(values) {
            *sum += value;
        }
    };

    let mut path = Path::default();
    for step in tree.walk() {
        let Step::Enter(index) = step else {
            path.pop();
            continue;
        };
        let node = tree.nodes[index];
        let function = path.callee(node.label);

        let calls = calls.map_or(0, |column| tree.own(index)[column]);
        let is_recursive = path.contains(function);
        if let Some(&caller) = path.functions.last()
            && (calls > 0 || !is_recursive)
        {
            let call_site = tree.nodes[node.parent];
            let values = if is_recursive {
                &zeros
            } else {
                tree.total(index)
            };
            add(
                caller,
                Position::of(call_site, Some(function)),
                values,
                calls,
            );
            // `callgrind_annotate` shows a call only on a line that has a cost of its own, be it 0.
            add(caller, Position::of(call_site, None), &zeros, 0);
        }
        if tree.own(index) != zeros {
            add(function, Position::of(node, None), tree.own(index), 0);
        }
        path.push(function);
    }
    costs
}

/// The format numbers each of these kinds of names apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum NameKind {
    Object,
    File,
    Function,
}

/// The keys of the lines that name a function: the one whose costs follow, or one that it calls.
struct Keys {
    object: &'static str,
    file: &'static str,
    function: &'static str,
}

const OWN_KEYS: Keys = Keys {
    object: "ob",
    file: "fl",
    function: "fn",
};
const CALLEE_KEYS: Keys = Keys {
    object: "cob",
    file: "cfi",
    function: "cfn",
};

/// The number of a file or an object. 1 stands for an unknown one.
fn name_number(id: Option<impl Into<u64>>) -> u64 {
    id.map_or(1, |id| id.into() + 2)
}

/// Each name is spelled out once, and is a number from then on.
type Introduced = FxHashSet<(NameKind, u64)>;

struct Writer<'a> {
    out: &'a mut dyn Write,
    profile: &'a Profile,
    costs: &'a Costs,
    names: Names,
    introduced: Introduced,
}

impl Writer<'_> {
    fn write_function(&mut self, function: Function, positions: &Positions) -> Result<()> {
        writeln!(self.out)?;
        self.write_names(OWN_KEYS, function)?;

        let home = self.home_file(function);
        let mut current_file = home;
        for (&Position { file, line, callee }, cost) in positions {
            // `fi` switches to the file of inlined code, and `fe` back.
            if file.is_some() && file != current_file {
                self.write_file(if file == home { "fe" } else { "fi" }, file)?;
                current_file = file;
            }
            if let Some(callee) = callee {
                self.write_names(CALLEE_KEYS, callee)?;
                let declared = callee
                    .label
                    .function(self.profile)
                    .and_then(|callee| callee.line);
                writeln!(
                    self.out,
                    "calls={} {}",
                    cost.calls.max(1),
                    declared.unwrap_or(0)
                )?;
            }
            writeln!(self.out, "{line} {}", numbers(&cost.values))?;
        }
        Ok(())
    }

    /// A function with no declaration, as Go's, is listed under the file of its first line.
    fn home_file(&self, function: Function) -> Option<FileId> {
        if let Some(declared) = function.label.function(self.profile)
            && declared.file.is_some()
            && declared.line.is_some()
        {
            return declared.file;
        }
        self.costs
            .get(&function)?
            .keys()
            .find_map(|position| position.file)
    }

    /// Writes the object, the file and the name of a function.
    fn write_names(&mut self, keys: Keys, function: Function) -> Result<()> {
        let profile = self.profile;
        let module = function
            .label
            .function(profile)
            .and_then(|function| function.module);
        let path = profile.code.module_path(module).unwrap_or_default();
        self.write_name(keys.object, NameKind::Object, name_number(module), path)?;
        self.write_file(keys.file, self.home_file(function))?;

        let suffix = if function.is_reentered { "'2" } else { "" };
        let name = format!("{}{suffix}", self.names.of(function.label));
        self.write_name(
            keys.function,
            NameKind::Function,
            self.number_of(function),
            &name,
        )
    }

    /// Each label has two numbers, counted from 1. Those of threads follow those of functions.
    fn number_of(&self, function: Function) -> u64 {
        let index = match function.label {
            Label::All => 0,
            Label::Function(function) => function.into(),
            Label::Thread(thread) => self.profile.code.functions.len() as u64 + u64::from(thread),
        };
        2 * index + u64::from(function.is_reentered) + 1
    }

    fn write_file(&mut self, key: &str, file: Option<FileId>) -> Result<()> {
        let path = self.profile.code.file(file).unwrap_or_default();
        self.write_name(key, NameKind::File, name_number(file), path)
    }

    fn write_name(&mut self, key: &str, kind: NameKind, number: u64, name: &str) -> Result<()> {
        if !self.introduced.insert((kind, number)) {
            return writeln!(self.out, "{key}=({number})");
        }

        let name = if name.trim().is_empty() { "???" } else { name };
        writeln!(self.out, "{key}=({number}) {}", printable(name))
    }
}
