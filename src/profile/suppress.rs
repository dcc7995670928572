//! LeakSanitizer's suppression files: `leak:PATTERN` lines.

use super::heap::{Leak, Place};
use super::{Id, Profile};
use crate::{Error, Result, text};
use regex::RegexSet;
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
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| failed(crate::sys::reason(&error)))?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(failed("it is larger than 1 MiB".into()));
        }
        // It heeds a byte order mark, be it UTF-8's or UTF-16's.
        Suppressions::parse(&encoding_rs::UTF_8.decode(&bytes).0).map_err(failed)
    }

    fn parse(text: &str) -> Result<Suppressions, String> {
        let mut patterns = Vec::new();
        for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
            // No name has a `#` after a space, though a lambda's has one.
            let line = line
                .split(" #")
                .next()
                .and_then(|line| line.split("\t#").next())
                .unwrap_or_default()
                .trim();
            match line
                .split_once(':')
                .map(|(kind, pattern)| (kind.trim().to_lowercase(), pattern.trim()))
            {
                _ if line.is_empty() || line.starts_with('#') => {}
                Some((kind, pattern)) if kind == "leak" && !pattern.is_empty() => {
                    patterns.push(as_regex(pattern))
                }
                Some((kind, _)) if OTHER_KINDS.contains(&kind.as_str()) => {}
                _ if line == "{" => {
                    return Err(format!(
                        "line {number} begins a Valgrind suppression; write leak:PATTERN"
                    ));
                }
                _ => {
                    return Err(format!(
                        "line {number} is not leak:PATTERN: {}",
                        text::fit(line, 60)
                    ));
                }
            }
        }
        RegexSet::new(patterns)
            .map(Suppressions)
            .map_err(|_| "it has too many patterns".into())
    }

    /// A pattern may match any function, source file or module of a stack. What hangs from such a
    /// block goes with it.
    pub fn apply(&self, profile: &mut Profile) {
        let matches = |profile: &Profile, stack: Id| {
            profile.lines_of(stack).any(|line| {
                let function = &profile.functions[line.function as usize];
                let names = [
                    Some(function.name.as_str()),
                    Some(&function.short_name),
                    profile.file(line.file),
                    profile.module_path(function.module),
                ];
                names
                    .into_iter()
                    .flatten()
                    .any(|name| self.0.is_match(name))
            })
        };
        profile.keep_leaks(|profile, leak: &Leak| {
            ![leak.place]
                .into_iter()
                .chain(leak.head)
                .any(|(_, stack): Place| matches(profile, stack))
        });
    }
}

/// A pattern matches any part of a name. `*` stands for anything, and `^` and `$` for the name's
/// ends.
fn as_regex(pattern: &str) -> String {
    let (start, rest) = pattern
        .strip_prefix('^')
        .map_or(("", pattern), |rest| ("^", rest));
    let (end, rest) = rest
        .strip_suffix('$')
        .map_or(("", rest), |rest| ("$", rest));
    format!(
        "{start}{}{end}",
        rest.split('*')
            .map(regex::escape)
            .collect::<Vec<_>>()
            .join(".*")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_leak_sanitizers() {
        let text = "# known\r\n\r\n  leak:^Cache::*(int)$  # ours\r\nrace:x\nleak: libfoo.so\rleak:{lambda#1}";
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
