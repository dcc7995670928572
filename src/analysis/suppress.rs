//! LeakSanitizer's suppression files: `leak:PATTERN` lines.

use crate::model::StackId;
use crate::profile::{Code, Profile};
use crate::{Error, Result, sys, text};
use regex::RegexSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

const MAX_FILE: u64 = 1 << 20;
/// The kinds of the other sanitizers, whose lines often share a file with these.
const OTHER_KINDS: [&str; 12] = [
    "race",
    "race_top",
    "thread",
    "mutex",
    "signal",
    "deadlock",
    "called_from_lib",
    "interceptor_name",
    "interceptor_via_fun",
    "interceptor_via_lib",
    "odr_violation",
    "vptr_check",
];

#[derive(Clone)]
pub struct Suppressions(RegexSet);

impl Suppressions {
    pub fn open(path: &Path) -> Result<Suppressions> {
        let failed =
            |why: String| Error::Other(format!("cannot use {}: {why}", text::from_path(path)));

        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| failed(sys::reason(&error)))?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(failed("it is larger than 1 MiB".into()));
        }

        // The decoder heeds a byte order mark, be it UTF-8's or UTF-16's.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        Suppressions::parse(&text).map_err(failed)
    }

    fn parse(text: &str) -> Result<Suppressions, String> {
        let mut patterns = Vec::new();
        for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
            match parse_line(line) {
                Ok(Some(pattern)) => patterns.push(as_regex(pattern)),
                Ok(None) => {}
                Err(why) => return Err(format!("line {number} {why}")),
            }
        }

        let set = RegexSet::new(patterns).map_err(|error| {
            log::debug!("the suppressions do not compile: {error}");
            "it has too many patterns"
        })?;
        Ok(Suppressions(set))
    }

    /// Drops the leaks whose stacks match, and the blocks that hang from those.
    pub fn apply(&self, profile: &mut Profile) {
        profile
            .suppress_leaks(|code, leak| leak.sites().any(|site| self.matches(code, site.stack)));
    }

    /// A pattern may match any function, source file or module of a stack.
    fn matches(&self, code: &Code, stack: StackId) -> bool {
        code.lines_of(stack).any(|line| {
            let function = &code.functions[line.function];
            let names = [
                Some(function.name.as_str()),
                Some(&function.short_name),
                code.file(line.file),
                code.module_path(function.module),
            ];
            names
                .into_iter()
                .flatten()
                .any(|name| self.0.is_match(name))
        })
    }
}

/// Returns the pattern of a `leak:` line, or `None` for a line that is to be skipped.
fn parse_line(line: &str) -> Result<Option<&str>, String> {
    let line = without_trailing_comment(line).trim();
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    if line == "{" {
        return Err("begins a Valgrind suppression; write leak:PATTERN".into());
    }

    if let Some((kind, pattern)) = line.split_once(':') {
        let kind = kind.trim().to_lowercase();
        let pattern = pattern.trim();
        if kind == "leak" && !pattern.is_empty() {
            return Ok(Some(pattern));
        }
        if OTHER_KINDS.contains(&kind.as_str()) {
            return Ok(None);
        }
    }
    Err(format!("is not leak:PATTERN: {}", text::fit(line, 60)))
}

/// A `#` begins a comment only after white space, since the name of a lambda has one too.
fn without_trailing_comment(line: &str) -> &str {
    let starts = [" #", "\t#"].into_iter().filter_map(|mark| line.find(mark));
    &line[..starts.min().unwrap_or(line.len())]
}

/// A pattern matches any part of a name. `*` stands for anything, and `^` and `$` for the name's
/// ends.
fn as_regex(pattern: &str) -> String {
    let (start, rest) = match pattern.strip_prefix('^') {
        Some(rest) => ("^", rest),
        None => ("", pattern),
    };
    let (middle, end) = match rest.strip_suffix('$') {
        Some(middle) => (middle, "$"),
        None => (rest, ""),
    };

    let literals: Vec<String> = middle.split('*').map(regex::escape).collect();
    format!("{start}{}{end}", literals.join(".*"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_leak_sanitizers() {
        let text = "# known\r\n\r\n  leak:^Cache::*(int)$  # ours\r\nrace:x\n\
                    leak: libfoo.so\rleak:{lambda#1}";
        let Suppressions(set) = Suppressions::parse(text).unwrap();
        let names = [
            "Cache::add(int)",
            "my::Cache::add(int)",
            "/lib/libfoo.so.1",
            "libfooXso",
            "f::{lambda#1}",
            "x",
        ];
        assert_eq!(
            names.map(|name| set.is_match(name)),
            [true, false, true, false, true, false]
        );
        for (text, why) in [
            ("leak:a\nleek:b", "line 2 is not"),
            ("leak:", "line 1 is not"),
            ("{\n", "Valgrind"),
        ] {
            assert!(Suppressions::parse(text).err().unwrap().contains(why));
        }
    }
}
