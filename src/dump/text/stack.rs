//! The numbered lines of one stack.

use super::Printer;
use super::style::{BOLD, CYAN, DIM, GREEN, YELLOW};
use crate::dump::recursion::{self, Fold};
use crate::dump::stack::{Line, NamedStack};
use crate::module::debug_file::Search;
use crate::symbol::{Call, name, source};
use crate::text::{self, printable};
use crate::unwind::End;
use crate::value::Variable;
use std::io::Result;
use std::ops::Range;

/// How many lines are kept as text for other threads.
const MAX_RENDERED: usize = 1 << 16;
/// A name in the line for a run of library frames is cut to this many columns.
const MAX_FOLDED_NAME: usize = 44;

/// Whether each line starts with the address of its frame.
#[derive(Clone, Copy)]
pub enum Addresses {
    Shown,
    Hidden,
}

/// All that the text of a line without values depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct LineKey {
    address: u64,
    /// Only its identity counts. The dump keeps it alive.
    call: *const Call,
    number: usize,
    is_guessed: bool,
}

impl Printer<'_> {
    pub(in crate::dump) fn stack(
        &mut self,
        stack: &NamedStack,
        addresses: Addresses,
    ) -> Result<()> {
        for (number, function) in stack.kernel_functions().enumerate() {
            let function = self.paint(YELLOW, printable(function));
            writeln!(
                self.out,
                "#{number:<2} {:18} in {function} () from [kernel]",
                ""
            )?;
        }

        let first_number = stack.kernel_functions().len();
        let mut folds = self.folds_of(stack).into_iter().peekable();
        let mut runs = self.library_runs_of(stack).into_iter().peekable();
        let count = runs.peek().map(|_| stack.lines().count());
        let mut lines = stack.lines().enumerate();
        while let Some((index, line)) = lines.next() {
            let number = first_number + index;
            if let Some(run) = runs.next_if(|run| run.start == index) {
                let mut folded = vec![line];
                folded.extend(lines.by_ref().take(run.len() - 1).map(|(_, line)| line));
                self.library_run(number, &folded, Some(run.end) == count)?;
                continue;
            }

            let Some(fold) = folds.next_if(|fold| fold.hidden.start == index) else {
                self.numbered_line(number, &line, addresses)?;
                self.source_line(&line)?;
                continue;
            };

            let mut bytes = line.stack_bytes.unwrap_or(0);
            for (_, hidden) in lines.by_ref().take(fold.hidden.len() - 1) {
                bytes += hidden.stack_bytes.unwrap_or(0);
            }
            self.fold(&fold, number, bytes)?;
        }

        self.end_of_stack(stack)
    }

    /// Recursion is folded only under `--stack-usage`.
    fn folds_of(&self, stack: &NamedStack) -> Vec<Fold> {
        if !self.dump.has_usage {
            return Vec::new();
        }
        let calls = stack.lines().map(|line| (line.frame.address, line.call));
        recursion::folds(&calls.collect::<Vec<_>>())
    }

    /// Under `--stack-usage` every frame counts.
    fn library_runs_of(&self, stack: &NamedStack) -> Vec<Range<usize>> {
        if !self.look.is_brief || self.dump.has_usage {
            return Vec::new();
        }
        stack.library_runs(&self.dump.ownership)
    }

    /// Writes the one line for a run, of which `first` is the number. It names the innermost
    /// function, and the one that the user's code has called. A run that reaches the root has none,
    /// so its first function outside the C library and the standard libraries stands in.
    fn library_run(&mut self, first: usize, run: &[Line], is_at_root: bool) -> Result<()> {
        let outer = match is_at_root {
            true if first > 0 => None,
            true => run[1..].iter().find(|line| line.is_telling()),
            false => run[1..].iter().rfind(|line| !line.is_in_python()),
        };

        let short_name = |line: &Line| {
            let short = name::shorten(&line.function_name());
            text::fit_name(&printable(&short), MAX_FOLDED_NAME).into_owned()
        };
        let names: Vec<String> = run
            .first()
            .into_iter()
            .chain(outer)
            .map(short_name)
            .collect();
        let count = format!("[{} library frames]", run.len());
        let text = format!("{count:<21} {}", names.join(" < … < "));
        writeln!(self.out, "#{first:<2} {}", self.paint(DIM, text))
    }

    fn source_line(&mut self, line: &Line) -> Result<()> {
        let at = &line.call.at;
        let (Some(file), Some(number)) = (&at.file, at.line) else {
            return Ok(());
        };
        if self.look.sources.is_empty() || !line.is_own(&self.dump.ownership) {
            return Ok(());
        }

        let known = self.source_files.entry(file.path.clone());
        let lines = known.or_insert_with(|| match &line.frame.placed {
            Some(placed) if line.call.script.is_some() => placed.module.script_lines(&file.path),
            Some(placed) => source::lines_in(&placed.module, &file.path),
            None => Search::of_sources(&self.look.sources).source_lines(&file.path, None, None),
        });
        match lines.get((number as usize).wrapping_sub(1)) {
            Some(text) => writeln!(self.out, "    {number:>6}  {text}"),
            None => Ok(()),
        }
    }

    /// Writes a line, and the local variables under it.
    fn numbered_line(&mut self, number: usize, line: &Line, addresses: Addresses) -> Result<()> {
        let key = LineKey {
            address: line.frame.address,
            call: std::ptr::from_ref(line.call),
            number,
            is_guessed: line.frame.guessed,
        };
        let is_reusable = line.variables.is_none() && line.stack_bytes.is_none();
        if is_reusable && let Some(text) = self.rendered.get(&key) {
            return self.out.write_all(text.as_bytes());
        }

        let call = self.describe_line(line);
        let text = match addresses {
            Addresses::Shown if line.frame.is_only_script() => {
                format!("#{number:<2} {:18} in {call}\n", "")
            }
            Addresses::Shown => {
                let address = self.paint(DIM, format!("{:#018x}", key.address));
                format!("#{number:<2} {address} in {call}\n")
            }
            Addresses::Hidden => format!("#{number:<2} {call}\n"),
        };
        self.out.write_all(text.as_bytes())?;
        if is_reusable && self.rendered.len() < MAX_RENDERED {
            self.rendered.insert(key, text);
        }

        for local in line.variables.iter().flat_map(|all| &all.locals) {
            writeln!(self.out, "        {}", self.variable(local, " = "))?;
        }
        Ok(())
    }

    /// Writes the note that stands for the hidden lines of a fold, of which `first` is the number
    /// of the first. Together they take `bytes` of stack.
    fn fold(&mut self, fold: &Fold, first: usize, bytes: u64) -> Result<()> {
        let cycle = match fold.period {
            1 => "the frame above repeats".into(),
            period => format!("the {period} frames above repeat"),
        };
        let rounds = fold.rounds;
        let last = first + fold.hidden.len() - 1;
        let bytes = text::thousands(bytes);

        let note = format!(
            "... recursion: {cycle} {rounds} times in all; \
             #{first} to #{last} ({bytes} bytes) are left out"
        );
        writeln!(self.out, "    {}", self.paint(BOLD, note))
    }

    /// Says why a stack ends before its root, if it does.
    fn end_of_stack(&mut self, stack: &NamedStack) -> Result<()> {
        if stack.end == End::Root {
            return Ok(());
        }

        let why = stack.end.explanation();
        if stack.native_frames().is_empty() && stack.end != End::DepthLimit {
            writeln!(self.out, "    (no stack: {why})")
        } else {
            writeln!(self.out, "    (the stack ends early: {why})")
        }
    }

    /// `serve (port=80) at server.c:12 [inlined]`.
    pub(super) fn describe_line(&self, line: &Line) -> String {
        let mut parts = vec![
            self.paint(YELLOW, printable(&line.function_name()))
                .to_string(),
        ];
        if !line.frame.is_signal {
            parts.push(self.arguments_and_source(line));
        }

        if line.is_inlined && !line.frame.is_only_script() {
            parts.push(self.paint(DIM, "[inlined]").to_string());
        }
        if let Some(bytes) = line.stack_bytes {
            parts.push(format!("[{} bytes]", text::thousands(bytes)));
        }
        if line.frame.guessed {
            parts.push("[guessed]".into());
        }
        if !line.shared_with.is_empty() {
            let others = line.shared_with.join(", ");
            parts.push(format!(
                "[identical code shared with {}]",
                printable(&others)
            ));
        }
        parts.join(" ")
    }

    /// `(port=80) at server.c:12`, or without a line `() from /usr/bin/server`.
    fn arguments_and_source(&self, line: &Line) -> String {
        let arguments = line.variables.iter().flat_map(|all| &all.arguments);
        let arguments: Vec<String> = arguments.map(|one| self.variable(one, "=")).collect();
        let arguments = arguments.join(", ");

        let at = &line.call.at;
        if let (Some(file), Some(number)) = (&at.file, at.line) {
            let short = text::short_path(&file.path);
            let is_shortened = self.look.short_paths && short.len() < file.path.len();
            let path = if is_shortened {
                short
            } else {
                file.as_compiled()
            };
            let file = self.paint(GREEN, printable(path));
            format!("({arguments}) at {file}:{number}")
        } else if let Some(placed) = &line.frame.placed {
            format!("({arguments}) from {}", printable(&placed.module.name))
        } else {
            "()".into()
        }
    }

    fn variable(&self, variable: &Variable, equals_sign: &str) -> String {
        let name = self.paint(CYAN, printable(&variable.name));
        let remark = if variable.read_later {
            " [read later]"
        } else {
            ""
        };
        format!("{name}{equals_sign}{}{remark}", variable.value)
    }
}
