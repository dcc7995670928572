//! The arguments and locals of each call in a thread's stack.

use super::data::{Place, Value};
use super::location::Context;
use super::print::Limits;
use super::scope::{Declared, Function};
use super::{Missing, ValueReader};
use crate::capture::Snapshot;
use crate::symbol::{Call, Resolved};
use crate::unwind::Frame;
use gimli::{Operation, constants as dw};
use serde::Serialize;
use std::rc::Rc;
use std::sync::Arc;

#[derive(Clone, Copy, Default)]
pub struct Wanted {
    pub arguments: bool,
    pub locals: bool,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Variable {
    pub name: String,
    pub value: String,
    /// Part of it is from memory that was read after the stack was copied.
    pub read_later: bool,
}

/// Those of one call. A list that was not wanted is empty.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Variables {
    pub arguments: Vec<Variable>,
    pub locals: Vec<Variable>,
}

impl<'a> ValueReader<'a> {
    /// One entry for each call in `named`, which are the first of the `frames` that were unwound
    /// from `snapshot`.
    pub fn variables(
        &mut self,
        snapshot: &'a Snapshot,
        frames: &[Frame],
        named: &[(Frame, Arc<Resolved>)],
        wanted: Wanted,
    ) -> Vec<Variables> {
        self.memory.start_over(Some(snapshot));
        let recovered = self
            .known
            .unwinder
            .recover(frames, snapshot.registers, snapshot);
        let mut all = Vec::new();
        for (index, (frame, resolved)) in named.iter().enumerate() {
            let context = Context::of_frame(frames, &recovered, index).filter(|_| !frame.is_signal);
            let found = context
                .and_then(|context| Some((context, self.function_as_named(context, resolved)?)));
            for (level, call) in resolved.calls.iter().enumerate() {
                let variables = found.as_ref().map(|(context, function)| {
                    let mut list = |is_wanted: bool, list: &[Declared], limits| {
                        list.iter()
                            .filter(|_| is_wanted)
                            .map(|declared| self.show(declared, function, call, *context, limits))
                            .collect()
                    };
                    let scope = &function.scopes[level];
                    Variables {
                        arguments: list(wanted.arguments, &scope.arguments, Limits::ARGUMENT),
                        locals: list(wanted.locals, &scope.locals, Limits::LOCAL),
                    }
                });
                all.push(variables.unwrap_or_default());
            }
        }
        all
    }

    /// Says so if the program has frames among these, and none of them can have variables.
    pub fn warning<'f>(&mut self, frames: impl Iterator<Item = &'f Frame>) -> Option<String> {
        let program = self.program()?;
        let mut addresses = frames
            .filter(|frame| frame.placed.as_ref() == Some(&program))
            .filter_map(Frame::svma)
            .peekable();
        addresses.peek()?;
        // Debug information that is only for lines names functions too, but gives them no frame
        // base.
        let functions = addresses.filter_map(|address| {
            self.known
                .functions
                .at(self.symbols, &program.module, address)
        });
        let has_base = functions
            .map(|function| function.die.attribute(dw::DW_AT_frame_base).is_some())
            .max();
        let is_described = has_base.unwrap_or_else(|| self.symbols.has_debug_info(&program.module));
        let why = match program.module.go() {
            Some(_) => "Go's cannot be read",
            None => "that takes full debug information (-g, or `debug = true` in Cargo)",
        };
        (!is_described)
            .then(|| format!("no variables are shown for {}: {why}", program.module.name))
    }

    pub(super) fn function(&mut self, context: Context) -> Option<Rc<Function>> {
        self.known.functions.at(
            self.symbols,
            &context.placed.module,
            context.frames.first()?.svma()?,
        )
    }

    /// Where the linker has folded functions into one, the debug information may be that of
    /// another.
    fn function_as_named(&mut self, context: Context, named: &Resolved) -> Option<Rc<Function>> {
        let described = self
            .symbols
            .at(&context.placed.module, context.frames[0].svma()?);
        self.function(context).filter(|function| {
            function.scopes.len() == named.calls.len() && described.calls == named.calls
        })
    }

    fn show(
        &mut self,
        declared: &Declared,
        function: &Function,
        call: &Call,
        context: Context,
        limits: Limits,
    ) -> Variable {
        self.memory.went_beyond_snapshot = false;
        let mut value = self.variable(&declared.die, context);
        if is_yet_to_be_stored(declared, function, call, context) {
            value = Value {
                place: Place::Nowhere(Missing::Unavailable),
                ..value
            };
        }
        let value = self.print(&value, function.die.is_rust(), limits);
        Variable {
            name: declared.name.clone(),
            value,
            read_later: self.memory.went_beyond_snapshot,
        }
    }
}

/// A variable with one slot in the frame for all of its function has only leftovers there at first:
/// an argument until the prologue has stored it, and a local until its declaration is reached.
fn is_yet_to_be_stored(
    declared: &Declared,
    function: &Function,
    call: &Call,
    context: Context,
) -> bool {
    let Declared { die, place, .. } = declared;
    let first = die
        .expression(dw::DW_AT_location, None)
        .and_then(|slot| slot.operations(die.unit().encoding()).next().ok()?);
    if !matches!(
        first,
        Some(Operation::FrameOffset { .. } | Operation::RegisterOffset { .. })
    ) {
        return false;
    }
    let is_in_prologue = || {
        let (start, end) = (
            function.die.ranges()?.first()?.start,
            function.die.prologue_end()?,
        );
        Some((start..end).contains(&context.instruction()?))
    };
    let is_ahead = place.file == call.at.file
        && place
            .line
            .zip(call.at.line)
            .is_some_and(|(its, ours)| its > ours);
    (is_ahead && die.tag() == dw::DW_TAG_variable)
        || (!context.frames[0].is_return_address && is_in_prologue() == Some(true))
}
