//! What functions and threads are called in views and exports. Two different ones never get the
//! same name.

use super::{Id, Line, Profile};
use crate::symbol::name;
use crate::text;
use rustc_hash::FxHashMap;

/// Indexed by label: a function's id, or [`thread_label`].
pub struct Names(Vec<String>);

/// The label of a thread, where threads are kept apart.
pub fn thread_label(profile: &Profile, thread: Id) -> Id {
    profile.functions.len() as Id + thread
}

impl Names {
    /// Without `whole`, parameters and template arguments are left out where that merges nothing.
    pub fn new(profile: &Profile, whole: bool) -> Names {
        let functions = &profile.functions;
        let first = functions.iter().map(|function| {
            if whole {
                &function.name
            } else {
                &function.short_name
            }
            .clone()
        });
        let threads = profile
            .threads
            .iter()
            .map(|thread| format!("{} (LWP {})", thread.name, thread.tid));
        let mut names: Vec<String> = first.chain(threads).collect();
        let module = |index: usize| {
            profile
                .module_path(functions[index].module)
                .map(|path| text::file_name(path).trim_matches(['[', ']']))
        };
        let file = |index: usize| profile.file(functions[index].file);
        let refinements: [&dyn Fn(usize) -> Option<String>; 5] = [
            &|index| Some(functions[index].name.clone()),
            &|index| {
                Some(format!(
                    "{} [{}]",
                    functions[index].name,
                    file(index).map(text::file_name).or(module(index))?
                ))
            },
            &|index| Some(format!("{} [{}]", functions[index].name, module(index)?)),
            &|index| {
                Some(format!(
                    "{} [{}:{}]",
                    functions[index].name,
                    file(index)?,
                    functions[index].line?
                ))
            },
            &|index| {
                Some(format!(
                    "{} [{}]",
                    functions[index].name,
                    profile.module_path(functions[index].module)?
                ))
            },
        ];
        let mut clashing = clashes(&names, 0..names.len());
        for refine in refinements {
            for &index in clashing.iter().filter(|&&index| index < functions.len()) {
                names[index] = refine(index).unwrap_or_else(|| functions[index].name.clone());
            }
            clashing = clashes(&names, clashing.iter().copied());
        }
        for (number, index) in (1..).zip(clashing) {
            names[index] += &format!(" #{number}");
        }
        Names(
            names
                .iter()
                .map(|name| text::printable(name).into_owned())
                .collect(),
        )
    }

    /// Safe to print.
    pub fn of(&self, label: Id) -> &str {
        &self.0[label as usize]
    }

    /// "transfer at bank.c:41".
    pub fn line(&self, profile: &Profile, line: &Line) -> String {
        match profile.file(line.file).zip(line.line) {
            Some((file, number)) => {
                format!(
                    "{} at {}:{number}",
                    self.of(line.function),
                    text::printable(text::file_name(file))
                )
            }
            None => self.of(line.function).to_owned(),
        }
    }

    /// The few innermost calls that are the program's own: "transfer at bank.c:41 < worker at
    /// bank.c:60".
    pub fn gist(&self, profile: &Profile, stack: Id, calls: usize) -> String {
        let is_own = |line: &&Line| profile.is_own(line);
        let own: Vec<&Line> = profile
            .lines_of(stack)
            .take(256)
            .filter(is_own)
            .take(calls)
            .collect();
        let shown = if own.is_empty() {
            profile.lines_of(stack).take(calls).collect()
        } else {
            own
        };
        shown
            .iter()
            .map(|line| self.line(profile, line))
            .collect::<Vec<_>>()
            .join(" < ")
    }
}

impl Profile {
    /// Whether a call is in the program's own code, as against a language's runtime or its locks.
    pub fn is_own(&self, line: &Line) -> bool {
        let function = &self.functions[line.function as usize];
        let module = self.module_path(function.module).unwrap_or_default();
        // An offset in a stripped library says less than the program's call into it.
        let says_something = function.is_named || !module.contains(".so");
        says_something
            && !name::is_runtime(
                &function.name,
                self.file(line.file).unwrap_or_default(),
                module,
            )
    }

    pub fn is_own_function(&self, function: Id) -> bool {
        self.is_own(&Line {
            function,
            file: self.functions[function as usize].file,
            line: None,
        })
    }
}

/// Those of `among` whose name another of them has too.
fn clashes(names: &[String], among: impl Iterator<Item = usize> + Clone) -> Vec<usize> {
    let mut uses: FxHashMap<&str, u32> = FxHashMap::default();
    among
        .clone()
        .for_each(|index| *uses.entry(&names[index]).or_default() += 1);
    among
        .filter(|&index| uses[names[index].as_str()] > 1)
        .collect()
}
