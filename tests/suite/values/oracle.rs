//! Comparing every variable of every frame with what gdb reads.

use crate::harness::*;
use serde_json::Value;

/// Prints a line of JSON for each variable: its place, and the scalars in it in order. A missing
/// one is `null`.
///
/// The types of the standard libraries have no scalars here, since we show their meaning and not
/// their members. Nor has a variable in a register that a call destroys: gdb prints whatever the
/// callee has left there. Nor has one with an entry value in an inlined call, for which gdb 13 can
/// print garbage.
const SCRIPT: &str = r#"python
import json, re
def scalars(value):
    kind = value.type.strip_typedefs()
    name = kind.name or ''
    if kind.code in (gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF):
        return scalars(value.referenced_value())
    if kind.code == gdb.TYPE_CODE_ARRAY:
        if kind.target().strip_typedefs().sizeof == 1: return []
        return [leaf for index in range(min(kind.range()[1] + 1, 9)) for leaf in scalars(value[index])]
    if kind.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION):
        if re.match(r'(std|core|alloc)::|&', name) and not re.match('core::(option|result)::', name): return []
        fields = [field for field in kind.fields() if hasattr(field, 'bitpos') and not field.artificial]
        return [leaf for field in fields for leaf in scalars(value[field])]
    if kind.sizeof == 0: return []
    if value.is_optimized_out: return [None]
    if kind.code == gdb.TYPE_CODE_PTR:
        return [None if 'synthetic' in str(value) else hex(int(value))]
    if kind.code == gdb.TYPE_CODE_FLT: return [str(value)]
    if kind.code == gdb.TYPE_CODE_ENUM: return [part.split('::')[-1] for part in str(value).strip('()').split(' | ') if 'unknown' not in part]
    if kind.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_CHAR, gdb.TYPE_CODE_BOOL):
        if name == 'char' and kind.sizeof == 4: return [chr(int(value))]
        return [value.format_string(format='d' if kind.is_signed else 'u') if kind.code != gdb.TYPE_CODE_BOOL else str(value)]
    return []
def is_misread(name, frame):
    inner = frame.newer()
    while inner and inner.type() == gdb.INLINE_FRAME: inner = inner.newer()
    if not inner or inner.type() == gdb.SIGTRAMP_FRAME: return False
    head, *ranges = gdb.execute('info address ' + name, to_string=True).split('Range ')
    covers = lambda text: int(text.split('-')[0], 16) < frame.pc() <= int(re.split('[-:]', text)[1], 16)
    place = ''.join(text for text in ranges if covers(text)) if ranges else head
    if frame.type() == gdb.INLINE_FRAME and 'entry_value' in place: return True
    return bool(re.search(r'[$](r(ax|dx|cx|si|di|8|9|10|11)\b|xmm)', re.sub(r'entry_value\s.*', '', place)))
for thread in gdb.selected_inferior().threads():
    thread.switch()
    frame, level = gdb.newest_frame(), 0
    while frame:
        if frame.type() != gdb.TAILCALL_FRAME:
            frame.select()
            try: block = frame.block()
            except RuntimeError: block = None
            while block:
                for symbol in block:
                    if symbol.is_argument or symbol.is_variable:
                        try: leaves = [None] if is_misread(symbol.name, frame) else scalars(symbol.value(frame))
                        except (gdb.error, ValueError): leaves = [None]
                        print('@' + json.dumps([thread.ptid[1], level, hex(frame.pc()), symbol.name, leaves]))
                block = None if block.function else block.superblock
            level += 1
        frame = frame.older()"#;

#[derive(Debug, Default)]
pub struct Comparison {
    /// How many scalars gdb has, and how many of those we print.
    pub theirs: usize,
    pub ours: usize,
    pub lacking: Vec<String>,
    pub wrong: Vec<String>,
}

/// The words of a value, without the names of members and symbols, and with runs written out.
fn words(value: &str) -> Vec<String> {
    static PARTS: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        regex::Regex::new(r#""(?:\\.|[^"\\])*"|<repeats (\d+) times>|\w+(?: =|: )|([\w.+-]+)"#)
            .unwrap()
    });
    let mut words: Vec<String> = Vec::new();
    for part in PARTS.captures_iter(value) {
        let repeats = part
            .get(1)
            .map_or(0, |count| count.as_str().parse().unwrap());
        words.extend(std::iter::repeat_n(
            words.last().cloned().unwrap_or_default(),
            repeats,
        ));
        words.extend(part.get(2).map(|word| word.as_str().to_owned()));
    }
    words
}

/// gdb prints a float with all its digits, and we with the fewest that tell it.
fn is_same(ours: &str, theirs: &str) -> bool {
    let as_floats = || match (ours.parse::<f64>(), theirs.parse::<f64>()) {
        (Ok(a), Ok(b)) => a == b || (theirs.len() <= 16 && a as f32 == b as f32),
        _ => false,
    };
    ours == theirs || (theirs.contains(['.', 'e']) && as_floats())
}

impl Comparison {
    fn add(&mut self, what: String, ours: &str, theirs: &[Option<&str>]) {
        let (words, known) = (words(ours), theirs.iter().flatten().count());
        let mut rest = words.iter();
        let mut find = |scalar: &str| {
            rest.clone()
                .position(|word| is_same(word, scalar))
                .map(|at| rest.nth(at))
                .is_some()
        };
        let found = theirs
            .iter()
            .flatten()
            .filter(|scalar| find(scalar))
            .count();
        (self.theirs, self.ours) = (self.theirs + known, self.ours + found);
        let is_partial = ["<unavailable>", "<optimized out>", "...", " <repeats "]
            .iter()
            .any(|mark| ours.contains(mark));
        let list = if is_partial || ours.is_empty() {
            &mut self.lacking
        } else {
            &mut self.wrong
        };
        list.extend((found < known).then(|| format!("{what}: ours {ours}, gdb's {theirs:?}")));
    }

    /// `process` is our dump with arguments and locals, and `target` what gdb needs to open the
    /// same.
    pub fn of(process: &Value, target: &[&str]) -> Comparison {
        let output = run(gdb().args(["-ex", SCRIPT]).args(target)).ok();
        let rows = output
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix('@'));
        let (mut comparison, mut taken) = (Comparison::default(), std::collections::HashSet::new());
        for row in rows.map(|row| serde_json::from_str::<Value>(row).unwrap()) {
            // These are the registers of glibc's system calls on aarch64. They end at the `svc`, where
            // gdb shows the thread, and we show it after that.
            if system::IS_AARCH64 && row[3].as_str().is_some_and(|it| it.starts_with("_x")) {
                continue;
            }
            let thread = list(&process["threads"])
                .iter()
                .find(|thread| thread["tid"] == row[0])
                .unwrap();
            let mut native = list(&thread["frames"])
                .iter()
                .filter(|it| it["language"] != "python");
            let frame = native
                .nth(row[1].as_u64().unwrap() as usize)
                .unwrap_or(&Value::Null);
            let [ours, peers] = [&frame["address"], &row[2]].map(|it| it.as_str().map_or(0, hex));
            let is_in_first_frame = frame["address"] == thread["frames"][0]["address"];
            assert!(
                ours == peers || (is_in_first_frame && system::is_same_pc(ours, peers)),
                "{row} is not in {:?}, which has {ours:#x} there",
                functions(thread)
            );
            let theirs: Vec<Option<&str>> = list(&row[4]).iter().map(Value::as_str).collect();
            // Both list a name's innermost variable first.
            let mut variables = list(&frame["locals"]).iter().chain(list(&frame["args"]));
            let ours = variables.find(|variable| {
                variable["name"] == row[3] && taken.insert(std::ptr::from_ref(*variable))
            });
            let ours = ours.map_or("", |variable| variable["value"].as_str().unwrap());
            comparison.add(
                format!("{} in {}", row[3], frame["function"]),
                ours,
                &theirs,
            );
        }
        comparison
    }
}

#[test]
fn a_value_that_differs_is_caught() {
    let mut comparison = Comparison::default();
    comparison.add(
        "same".into(),
        "{x = 1, y = 0.1}",
        &[Some("1"), Some("0.100000001")],
    );
    comparison.add(
        "lacking".into(),
        "{x = 1, y = <unavailable>}",
        &[Some("1"), Some("2")],
    );
    comparison.add("swapped".into(), "{x = 2, y = 1}", &[Some("1"), Some("2")]);
    assert_eq!(
        (
            comparison.theirs,
            comparison.ours,
            comparison.lacking.len(),
            comparison.wrong.len()
        ),
        (6, 4, 1, 1)
    );
}
