//! The arguments and locals of each call in a thread's stack.

use super::ValueReader;
use super::data::Storage;
use super::error::Missing;
use super::locate::Context;
use super::print::{Limits, Shown, Syntax};
use super::scope::{Declared, Function};
use crate::capture::Snapshot;
use crate::symbol::{Resolved, SourcePosition};
use crate::sys::Tid;
use crate::unwind::Frame;
use gimli::{Operation, constants as dw};
use serde::Serialize;
use std::rc::Rc;
use std::sync::Arc;

/// Which variables are to be shown.
#[derive(Clone, Copy, Default)]
pub struct WantedVariables {
    pub arguments: bool,
    pub locals: bool,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Variable {
    pub name: String,
    pub value: String,
    /// Whether part of the value is from memory that was read after the stack was copied.
    pub read_later: bool,
}

/// The variables of one call. A list that was not wanted is empty.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Variables {
    pub arguments: Vec<Variable>,
    pub locals: Vec<Variable>,
}

/// One call in a frame: the frame's own, or an inlined one.
struct CallInFrame<'c> {
    context: Context<'c>,
    /// The function that the frame belongs to.
    function: &'c Function,
    /// What the call is executing.
    at: &'c SourcePosition,
}

impl<'a> ValueReader<'a> {
    /// One entry for each call in `named`, which are the first of the `frames` that were unwound
    /// from `snapshot`.
    pub fn variables(
        &mut self,
        (tid, snapshot): (Tid, &'a Snapshot),
        frames: &[Frame],
        named: &[(Frame, Arc<Resolved>)],
        wanted: WantedVariables,
    ) -> Vec<Variables> {
        self.memory.start_over(Some(snapshot));
        self.thread = Some(tid);
        let unwinder = &mut self.cache.unwinder;
        let recovered = unwinder.recover(frames, snapshot.registers, snapshot);

        let mut all = Vec::new();
        for (index, (frame, resolved)) in named.iter().enumerate() {
            if !frame.is_signal
                && let Some(context) = Context::of_frame(frames, &recovered, index)
                && let Some(function) = self.function_as_named(context, resolved)
            {
                all.extend(self.variables_of_frame(context, &function, resolved, wanted));
            } else {
                all.resize(all.len() + resolved.calls.len(), Variables::default());
            }
        }
        all
    }

    /// The frame's function, if its entry is the one that the frame was named by. Where the linker
    /// has folded functions into one, the debug information may be that of another.
    fn function_as_named(&mut self, context: Context, named: &Resolved) -> Option<Rc<Function>> {
        let address = context.frames[0].svma()?;
        let described = self.symbols.at(&context.placed.module, address);
        let function = self.function(context)?;

        let is_same = function.scopes.len() == named.calls.len() && described.calls == named.calls;
        is_same.then_some(function)
    }

    fn variables_of_frame(
        &mut self,
        context: Context,
        function: &Function,
        resolved: &Resolved,
        wanted: WantedVariables,
    ) -> Vec<Variables> {
        let mut all = Vec::new();
        for (scope, call) in function.scopes.iter().zip(&resolved.calls) {
            let call = CallInFrame {
                context,
                function,
                at: &call.at,
            };

            let mut variables = Variables::default();
            if wanted.arguments {
                variables.arguments = self.show_all(&scope.arguments, &call, Limits::ARGUMENT);
            }
            if wanted.locals {
                variables.locals = self.show_all(&scope.locals, &call, Limits::LOCAL);
            }
            all.push(variables);
        }
        all
    }

    fn show_all(&mut self, list: &[Declared], call: &CallInFrame, limits: Limits) -> Vec<Variable> {
        list.iter()
            .map(|variable| self.show(variable, call, limits))
            .collect()
    }

    fn show(&mut self, variable: &Declared, call: &CallInFrame, limits: Limits) -> Variable {
        self.memory.went_beyond_snapshot = false;

        let mut value = self.variable(&variable.die, call.context);
        if is_yet_to_be_stored(variable, call) {
            value.storage = Storage::Nowhere(Missing::Unavailable);
        }
        let text = self.print(Shown::Value(value), Syntax::of(&call.function.die), limits);

        Variable {
            name: variable.name.clone(),
            value: text,
            read_later: self.memory.went_beyond_snapshot,
        }
    }

    /// A warning if the program has frames among these, and none of them can have variables.
    pub fn warning<'f>(&mut self, frames: impl Iterator<Item = &'f Frame>) -> Option<String> {
        let program = self.program()?;
        let module = &program.module;
        let addresses: Vec<_> = frames
            .filter(|frame| frame.placed.as_ref() == Some(&program))
            .filter_map(Frame::svma)
            .collect();
        if addresses.is_empty() {
            return None;
        }

        let functions: Vec<_> = addresses
            .into_iter()
            .filter_map(|address| self.cache.functions.at(self.symbols, module, address))
            .collect();
        let describes_variables = if functions.is_empty() {
            self.symbols.has_debug_info(module)
        } else {
            // Debug information that is only for lines names functions too, but gives them no frame
            // base.
            functions
                .iter()
                .any(|function| function.die.has(dw::DW_AT_frame_base))
        };
        if describes_variables {
            return None;
        }

        let why = match module.go() {
            Some(_) => "Go's cannot be read",
            None => "that takes full debug information (-g, or `debug = true` in Cargo)",
        };
        Some(format!("no variables are shown for {}: {why}", module.name))
    }
}

/// A variable with one slot in the frame for all of its function has only leftovers there at first:
/// an argument until the prologue has stored it, and a local until its declaration is reached.
fn is_yet_to_be_stored(variable: &Declared, call: &CallInFrame) -> bool {
    let has_one_slot = matches!(
        variable.die.location_operations().next(),
        Some(Operation::FrameOffset { .. } | Operation::RegisterOffset { .. })
    );
    if !has_one_slot {
        return false;
    }

    let is_local = variable.die.tag() == dw::DW_TAG_variable;
    (is_local && comes_after(&variable.position, call.at)) || is_in_prologue(call)
}

fn comes_after(one: &SourcePosition, other: &SourcePosition) -> bool {
    match (one.line, other.line) {
        (Some(line), Some(other_line)) => one.file == other.file && line > other_line,
        _ => false,
    }
}

fn is_in_prologue(call: &CallInFrame) -> bool {
    // A function that has made a call is taken to be past its prologue.
    if call.context.frames[0].is_return_address {
        return false;
    }

    let function = &call.function.die;
    if let Some(start) = function.entry_address()
        && let Some(end) = function.prologue_end()
        && let Some(instruction) = call.context.instruction()
    {
        return (start..end).contains(&instruction);
    }
    false
}
