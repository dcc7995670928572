//! The frames of a stack. They are most of a dump, so each is made only as it is written.

use super::{Optional, hex};
use crate::dump::data::Dump;
use crate::dump::stack::{Line, NamedStack};
use crate::dump::text::Look;
use crate::model::script::Language;
use crate::value::Variable;
use serde::{Serialize, Serializer};

/// A list of frames, innermost first.
#[derive(Clone, Copy)]
pub struct FramesJson<'a> {
    /// Without a stack, the list is empty.
    stack: Option<&'a NamedStack>,
    dump: &'a Dump,
    is_brief: bool,
    has_kernel_frames: bool,
}

impl<'a> FramesJson<'a> {
    pub fn native(stack: Option<&'a NamedStack>, dump: &'a Dump, look: &Look) -> FramesJson<'a> {
        FramesJson {
            stack,
            dump,
            is_brief: look.is_brief,
            has_kernel_frames: false,
        }
    }

    pub fn all(stack: &'a NamedStack, dump: &'a Dump, look: &Look) -> FramesJson<'a> {
        FramesJson {
            has_kernel_frames: true,
            ..FramesJson::native(Some(stack), dump, look)
        }
    }

    /// A frame of the kernel has the same fields as the others, with nothing in them.
    fn kernel_frames(self, stack: &'a NamedStack) -> impl Iterator<Item = FrameJson<'a>> {
        let no_variables = (!stack.details.variables.is_empty()).then_some(&[][..]);
        stack.kernel_functions().map(move |function| FrameJson {
            function: Some(function),
            module: Some("[kernel]"),
            args: no_variables,
            locals: no_variables,
            stack_bytes: Optional::present_if(self.dump.has_usage, None),
            ..FrameJson::default()
        })
    }

    /// Of a run of library frames that is folded, the outermost is kept.
    fn native_frames(self, stack: &'a NamedStack) -> impl Iterator<Item = FrameJson<'a>> {
        let runs = if self.is_brief {
            stack.library_runs(&self.dump.ownership)
        } else {
            Vec::new()
        };
        let has_own_code = runs
            .first()
            .is_none_or(|run| *run != (0..stack.lines().count()));
        let is_hidden = move |index: usize| {
            let run = runs.get(runs.partition_point(|run| run.end <= index));
            run.is_some_and(|run| (run.start..run.end - 1).contains(&index))
        };

        let lines = stack.lines().enumerate();
        lines
            .filter(move |&(index, _)| !is_hidden(index) || (index == 0 && !has_own_code))
            .map(move |(_, line)| FrameJson::new(line, self.dump.has_usage))
    }
}

impl Serialize for FramesJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let with_kernel = self.stack.filter(|_| self.has_kernel_frames);
        let kernel = with_kernel.iter().flat_map(|it| self.kernel_frames(it));
        let native = self.stack.iter().flat_map(|it| self.native_frames(it));
        serializer.collect_seq(kernel.chain(native))
    }
}

#[derive(Serialize, Default)]
pub struct FrameJson<'a> {
    address: Option<String>,
    function: Option<&'a str>,
    module: Option<&'a str>,
    offset: Option<String>,
    file: Option<&'a str>,
    line: Option<u32>,
    language: Option<Language>,
    inlined: bool,
    guessed: bool,
    signal: bool,
    shared_with: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<&'a [Variable]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    locals: Option<&'a [Variable]>,
    #[serde(skip_serializing_if = "Optional::is_absent")]
    stack_bytes: Optional<u64>,
}

impl<'a> FrameJson<'a> {
    pub fn new(line: Line<'a>, has_usage: bool) -> FrameJson<'a> {
        let Line { frame, call, .. } = line;
        let placed = frame.placed.as_ref();
        FrameJson {
            address: (!frame.is_only_script()).then(|| hex(frame.address)),
            function: call.function.as_deref(),
            module: placed.map(|placed| placed.module.name.as_str()),
            offset: placed.map(|placed| hex(placed.svma(frame.address).0)),
            file: call.at.file.as_ref().map(|file| file.path.as_str()),
            line: call.at.line,
            language: call.language(),
            inlined: line.is_inlined && !frame.is_only_script(),
            guessed: frame.guessed,
            signal: frame.is_signal,
            shared_with: line.shared_with,
            args: line.variables.map(|variables| &variables.arguments[..]),
            locals: line.variables.map(|variables| &variables.locals[..]),
            stack_bytes: Optional::present_if(has_usage, line.stack_bytes),
        }
    }
}
