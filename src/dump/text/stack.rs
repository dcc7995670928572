//! The numbered lines of one stack.

use super::Printer;
use super::style::{BOLD, CYAN, DIM, GREEN, YELLOW};
use crate::dump::data::{Line, Thread};
use crate::dump::recursion::{self, Fold};
use crate::symbol::Call;
use crate::text::{self, printable};
use crate::unwind::End;
use crate::value::Variable;
use std::borrow::Cow;
use std::io::Result;

/// How many lines are kept as text for other threads.
const MAX_RENDERED: usize = 1 << 16;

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
    pub(in crate::dump) fn stack(&mut self, thread: &Thread, addresses: Addresses) -> Result<()> {
        for (number, function) in thread.kernel_functions().enumerate() {
            let function = self.paint(YELLOW, printable(function));
            writeln!(
                self.out,
                "#{number:<2} {:18} in {function} () from [kernel]",
                ""
            )?;
        }

        let first_number = thread.kernel_functions().len();
        let mut folds = self.folds_of(thread).into_iter().peekable();
        let mut lines = thread.lines().enumerate();
        while let Some((index, line)) = lines.next() {
            let number = first_number + index;
            let Some(fold) = folds.next_if(|fold| fold.hidden.start == index) else {
                self.numbered_line(number, &line, addresses)?;
                continue;
            };

            let mut bytes = line.stack_bytes.unwrap_or(0);
            for (_, hidden) in lines.by_ref().take(fold.hidden.len() - 1) {
                bytes += hidden.stack_bytes.unwrap_or(0);
            }
            self.fold(&fold, number, bytes)?;
        }

        self.end_of_stack(thread)
    }

    /// Recursion is folded only under `--stack-usage`.
    fn folds_of(&self, thread: &Thread) -> Vec<Fold> {
        if !self.dump.has_usage {
            return Vec::new();
        }
        let calls = thread.lines().map(|line| (line.frame.address, line.call));
        recursion::folds(&calls.collect::<Vec<_>>())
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
    fn end_of_stack(&mut self, thread: &Thread) -> Result<()> {
        if thread.end == End::Root {
            return Ok(());
        }

        let why = thread.end.explanation();
        if thread.native_frames().is_empty() && thread.end != End::DepthLimit {
            writeln!(self.out, "    (no stack: {why})")
        } else {
            writeln!(self.out, "    (the stack ends early: {why})")
        }
    }

    /// `serve (port=80) at server.c:12 [inlined]`.
    pub(super) fn describe_line(&self, line: &Line) -> String {
        let mut parts = vec![self.paint(YELLOW, function_name(line)).to_string()];
        if !line.frame.is_signal {
            parts.push(self.arguments_and_source(line));
        }

        if line.is_inlined {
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
            let file = self.paint(GREEN, printable(file.as_compiled()));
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

/// A function without a name is shown by its place in its module, as in `libc.so.6+0x27249`.
fn function_name<'a>(line: &Line<'a>) -> Cow<'a, str> {
    if let Some(function) = &line.call.function {
        return printable(function);
    }
    let Some(placed) = &line.frame.placed else {
        return "??".into();
    };

    let module = printable(text::file_name(&placed.module.name));
    format!("{module}+{:#x}", placed.svma(line.frame.address).0).into()
}
