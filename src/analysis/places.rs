//! The few calls by which a stack is named in one line.

use super::names::MAX_SEARCHED_CALLS;
use crate::model::{FunctionId, StackId};
use crate::profile::{Code, Line, Profile};
use crate::symbol::ownership::is_commonplace;
use crate::text::{self, printable};

/// A function's name is cut to this many columns.
const MAX_NAME_WIDTH: usize = 60;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    /// The innermost call of the user's own code. In a stack without any, it is the innermost of a
    /// script, or else the innermost that has a name and is not of a standard library.
    pub call: Line,
    /// The next call of the user's own code. After one without a name, it is the next with one.
    pub caller: Option<Line>,
    /// The library's function that `call` has called.
    pub entry: Option<FunctionId>,
}

/// What places have in common that differ only in their lines and their entries.
pub type PlaceKey = (FunctionId, Option<FunctionId>);

impl Place {
    pub fn of(code: &Code, stack: StackId) -> Place {
        Place::without_innermost(0, code, stack)
    }

    /// Leaves out what is inlined in the innermost function.
    pub fn of_function(code: &Code, stack: StackId) -> Place {
        let inlined = code.innermost_location(stack).lines.len() - 1;
        Place::without_innermost(inlined, code, stack)
    }

    fn without_innermost(count: usize, code: &Code, stack: StackId) -> Place {
        let lines = || {
            code.lines_of(stack)
                .skip(count)
                .take(MAX_SEARCHED_CALLS)
                .copied()
        };
        let is_named = |line: &Line| code.functions[line.function].is_named;

        let Some((index, call)) = lines().enumerate().find(|(_, line)| line.is_own) else {
            let tells = |line: &Line| {
                let function = &code.functions[line.function];
                let module = code.module_path(function.module);
                function.is_named && module.is_some_and(|it| !is_commonplace(&function.name, it))
            };
            let of_script = lines().find(|line| code.is_script(line));
            let innermost = code.innermost_location(stack).lines[count];
            return Place {
                call: of_script
                    .or_else(|| lines().find(tells))
                    .unwrap_or(innermost),
                caller: None,
                entry: None,
            };
        };

        let callers = || {
            lines()
                .skip(index + 1)
                .filter(|it| it.is_own && it.function != call.function)
        };
        let named_caller = callers().find(|line| is_named(&call) || is_named(line));
        let is_passed_over = |line: &Line| code.is_script(&call) && code.is_in_python(line);
        let entry = lines()
            .take(index)
            .filter(|line| !is_passed_over(line))
            .last();
        Place {
            call,
            caller: named_caller.or_else(|| callers().next()),
            entry: entry.map(|line| line.function),
        }
    }

    pub fn key(self) -> PlaceKey {
        (self.call.function, self.caller.map(|line| line.function))
    }

    pub fn without_entry(self) -> Place {
        Place {
            entry: None,
            ..self
        }
    }

    /// "deflate < compress at gzip.c:41 < serve at main.c:60", safe to print.
    pub fn describe(self, profile: &Profile) -> String {
        let name = |function: FunctionId| {
            let name = printable(&profile.code.functions[function].short_name);
            text::fit_name(&name, MAX_NAME_WIDTH).into_owned()
        };
        let with_line = |line: Line| match profile.code.file_and_line(&line) {
            Some(place) => format!("{} at {}", name(line.function), printable(&place)),
            None => name(line.function),
        };

        let calls = [
            self.entry.map(name),
            Some(with_line(self.call)),
            self.caller.map(with_line),
        ];
        Vec::from_iter(calls.into_iter().flatten()).join(" < ")
    }
}
