//! A stack with its names, and its lines.

use super::usage::Usage;
use crate::inspect::Inspector;
use crate::inspect::wait::{Guard, Sign};
use crate::symbol::ownership::{Ownership, Provenance, is_commonplace, is_python, telling_file};
use crate::symbol::{Call, Resolved, name};
use crate::target::Process;
use crate::text;
use crate::unwind::{End, Frame, Stack};
use crate::value::Variables;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

pub type NamedFrame = (Frame, Arc<Resolved>);

/// The stack of a thread or of a task.
#[derive(Clone)]
pub struct NamedStack {
    /// Innermost first, so with the kernel's first if they were asked for.
    pub frames: Vec<NamedFrame>,
    /// How many of the calls in `frames` are shown.
    depth: usize,
    pub end: End,
    pub(super) details: Details,
}

/// What a dump tells of a thread only when asked.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Details {
    /// One entry for each line of the stack, or none at all.
    pub variables: Vec<Variables>,
    pub registers: Option<Vec<Register>>,
    pub usage: Option<Usage>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Register {
    pub name: &'static str,
    pub value: Option<u64>,
}

/// One line of a stack: a frame's own function, or a call that was inlined into it.
pub struct Line<'a> {
    pub frame: &'a Frame,
    pub call: &'a Call,
    pub is_inlined: bool,
    /// Other functions that the linker folded into the same code.
    pub shared_with: &'a [String],
    pub variables: Option<&'a Variables>,
    /// How much stack the frame takes. An inlined call has no frame of its own.
    pub stack_bytes: Option<u64>,
}

impl<'a> Line<'a> {
    pub(super) fn module(&self) -> Option<&'a str> {
        Some(&self.frame.placed.as_ref()?.module.name)
    }

    /// Whether it is the machine code of [Python's interpreter](is_python).
    pub(super) fn is_in_python(&self) -> bool {
        self.call.script.is_none() && self.module().is_some_and(is_python)
    }

    /// Whether it has a name, and is not of a standard library.
    pub(super) fn is_telling(&self) -> bool {
        let known = self.call.function.as_deref().zip(self.module());
        known.is_some_and(|(function, module)| !is_commonplace(function, module))
    }

    pub(super) fn is_own(&self, ownership: &Ownership) -> bool {
        let call = self.call;
        let [declared, current] =
            [&call.declared, &call.at].map(|it| Some(&*it.file.as_ref()?.path));
        ownership.is_own(Provenance {
            function: call.function.as_deref(),
            file: telling_file(declared, current),
            module: self.module(),
            script: call.script,
        })
    }

    /// "transfer at bank.c:41". It is not yet safe to print.
    pub(super) fn place(&self) -> String {
        let function = name::shorten(&self.function_name());
        match (&self.call.at.file, self.call.at.line) {
            (Some(file), Some(number)) => {
                format!("{function} at {}:{number}", text::file_name(&file.path))
            }
            _ => function,
        }
    }

    /// A function without a name is shown by its place in its module, as in `libc.so.6+0x27249`. It
    /// is not yet safe to print.
    pub(super) fn function_name(&self) -> Cow<'a, str> {
        if let Some(function) = &self.call.function {
            return function.into();
        }
        let Some(placed) = &self.frame.placed else {
            return "??".into();
        };

        let module = text::file_name(&placed.module.name);
        format!("{module}+{:#x}", placed.svma(self.frame.address).0).into()
    }
}

impl NamedStack {
    /// Names the innermost `depth` of a stack's calls.
    pub(super) fn new(
        stack: &Stack,
        depth: Option<usize>,
        process: &Process,
        inspector: &mut Inspector,
    ) -> NamedStack {
        let depth = depth.unwrap_or(usize::MAX);
        let name = |(index, frame): (usize, &Frame)| {
            let resolved = inspector.name_frame(process, &stack.frames[index..]);
            (frame.clone(), resolved.with_script_of(frame))
        };
        let frames: Vec<NamedFrame> = stack
            .frames
            .iter()
            .take(depth)
            .enumerate()
            .map(name)
            .collect();

        let calls: usize = frames.iter().map(|(_, named)| named.calls.len()).sum();
        let is_cut = stack.frames.len() > depth || calls > depth;
        NamedStack {
            frames,
            depth,
            end: if is_cut { End::DepthLimit } else { stack.end },
            details: Details::default(),
        }
    }

    /// "flush at log.c:41", for [`NamedStack::innermost_own_line`]. It is not yet safe to print.
    pub(super) fn place(&self, ownership: &Ownership) -> String {
        let line = self.innermost_own_line(ownership);
        line.map_or("an unknown place".into(), |line| line.place())
    }

    /// The innermost call that is the user's own. If there is none, it is the innermost of a script,
    /// or the innermost outside the standard libraries, or else the innermost of all.
    pub(super) fn innermost_own_line(&self, ownership: &Ownership) -> Option<Line<'_>> {
        let own = self.lines().find(|line| line.is_own(ownership));
        own.or_else(|| self.lines().find(|line| line.call.script.is_some()))
            .or_else(|| self.lines().find(Line::is_telling))
            .or_else(|| self.lines().next())
    }

    /// The call that has a guard. Of machine code only the frame is known, so it is the innermost call
    /// there that is the user's own, or else the frame's function.
    pub(super) fn line_of_guard(&self, guard: Guard, ownership: &Ownership) -> Option<Line<'_>> {
        let mut lines = self.lines_of_frame(guard.frame, self.native_frames().get(guard.frame)?);
        match guard.sign {
            Sign::With { call } => lines.filter(|it| it.call.script.is_some()).nth(call),
            _ => lines.find(|line| line.is_own(ownership) || !line.is_inlined),
        }
    }

    /// The runs of two or more lines that are not the user's own. The frame of a signal is in none.
    pub(super) fn library_runs(&self, ownership: &Ownership) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (index, line) in self.lines().enumerate() {
            if line.frame.is_signal || line.is_own(ownership) {
                continue;
            }
            match runs.last_mut() {
                Some(run) if run.end == index => run.end += 1,
                _ => runs.push(index..index + 1),
            }
        }
        runs.retain(|run| run.len() > 1);
        runs
    }

    fn kernel_frame_count(&self) -> usize {
        self.frames.partition_point(|(frame, _)| !frame.is_native())
    }

    /// The frames in the process, without those in the kernel.
    pub(super) fn native_frames(&self) -> &[NamedFrame] {
        &self.frames[self.kernel_frame_count()..]
    }

    /// The calls in the kernel, innermost first.
    pub fn kernel_functions(&self) -> impl ExactSizeIterator<Item = &str> {
        self.frames[..self.kernel_frame_count()]
            .iter()
            .map(|(_, resolved)| resolved.calls[0].function.as_deref().unwrap_or_default())
    }

    /// Those of its calls that an interpreter runs, innermost first.
    pub(super) fn script_calls(&self) -> impl Iterator<Item = &Call> {
        let calls = self.lines().map(|line| line.call);
        calls.filter(|call| call.script.is_some())
    }

    /// The calls in the process, innermost first.
    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        let frames = self.native_frames().iter().enumerate();
        frames
            .flat_map(|(index, named)| self.lines_of_frame(index, named))
            .take(self.depth - self.kernel_frame_count())
            .enumerate()
            .map(|(index, line)| Line {
                variables: self.details.variables.get(index),
                ..line
            })
    }

    /// The lines of the native frame that has this index, still without their variables.
    fn lines_of_frame<'a>(
        &'a self,
        frame_index: usize,
        (frame, resolved): &'a NamedFrame,
    ) -> impl Iterator<Item = Line<'a>> {
        let usage = self.details.usage.as_ref();
        resolved.calls.iter().enumerate().map(move |(index, call)| {
            let mut line = Line {
                frame,
                call,
                is_inlined: index + 1 < resolved.calls.len(),
                shared_with: &[],
                variables: None,
                stack_bytes: None,
            };
            if !line.is_inlined {
                line.shared_with = &resolved.shared_with;
                line.stack_bytes = usage.and_then(|usage| usage.frames[frame_index]);
            }
            line
        })
    }
}
