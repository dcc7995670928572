//! What a dump tells only when asked: variables, registers, stack usage and the values of
//! expressions.

use super::usage::Usage;
use super::{Dumper, Options, Thread};
use crate::capture::Snapshot;
use crate::target::Process;
use crate::target::stack::ThreadStack;
use crate::target::thread::Position;
use crate::unwind::Stack;
use crate::value::expression::Expression;
use crate::value::{Failure, ValueReader, Variable, Variables};
use crate::{Error, arch};
use std::sync::Arc;
use std::time::Duration;

/// How long, for a whole dump, we wait for sleepers that we stopped to go back to sleep.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Details {
    /// One entry for each line of the stack, or none at all.
    pub variables: Vec<Variables>,
    pub registers: Option<Vec<(&'static str, Option<u64>)>>,
    pub usage: Option<Usage>,
}

/// What a thread's details are made from.
pub struct Material {
    pub stack: Stack,
    pub snapshot: Option<Snapshot>,
}

pub struct Printed {
    pub expression: String,
    pub value: Result<String, Failure>,
}

impl Options {
    pub(super) fn wants_variables(&self) -> bool {
        self.variables.arguments || self.variables.locals
    }

    /// Whether a running thread has to be stopped, though a perf sample could give its stack.
    pub(super) fn needs_stops(&self) -> bool {
        self.consistent || self.wants_registers()
    }

    pub(super) fn wants_registers(&self) -> bool {
        self.wants_variables() || self.registers
    }
}

impl Dumper {
    /// `materials` go with `threads`, one each. It may return a warning.
    pub(super) fn add_details(
        &mut self,
        process: &Arc<Process>,
        threads: &mut [Thread],
        materials: &[Material],
    ) -> Option<String> {
        if self.options.stack_usage {
            let (mappings, limit) = (
                process.mappings().unwrap_or_default(),
                process.stack_limit(),
            );
            for (thread, Material { stack, .. }) in threads.iter_mut().zip(materials) {
                let fault = process
                    .fatal_signal_of(thread.tid)
                    .and_then(|signal| signal.address);
                let own_stack =
                    |address| ThreadStack::holding(address, process, thread.tid, &mappings);
                thread.details.usage =
                    Usage::of(&stack.frames, stack.end, &mappings, own_stack, limit, fault);
            }
        }
        let (wanted, mut patience) = (self.options.variables, PATIENCE);
        let mut inspector = self.options.wants_variables().then(|| {
            ValueReader::new(
                process,
                &self.catalog,
                &mut self.knowledge,
                &mut self.symbols,
            )
        });
        for (thread, Material { stack, snapshot }) in threads.iter_mut().zip(materials) {
            let Some(snapshot) = snapshot else { continue };
            let registers =
                || arch::named_registers(&snapshot.registers, snapshot.other_registers.as_deref());
            thread.details.registers = self.options.registers.then(registers);
            if let Some(inspector) = &mut inspector {
                let mut variables =
                    inspector.variables(snapshot, &stack.frames, thread.split_frames().1, wanted);
                if all_of(&mut variables).any(|it| it.read_later)
                    && is_still_there(process, thread, snapshot, stack, &mut patience)
                {
                    all_of(&mut variables).for_each(|variable| variable.read_later = false);
                }
                thread.details.variables = variables;
            }
        }
        inspector?.warning(materials.iter().flat_map(|material| &material.stack.frames))
    }

    pub(super) fn print_expressions(
        &mut self,
        process: &Arc<Process>,
        errors: &mut Vec<Error>,
    ) -> Vec<Printed> {
        if self.options.expressions.is_empty() {
            return Vec::new();
        }
        let mut inspector = ValueReader::new(
            process,
            &self.catalog,
            &mut self.knowledge,
            &mut self.symbols,
        );
        let print = |expression: &Expression| {
            let printed = Printed {
                expression: expression.text.clone(),
                value: inspector.evaluate(expression),
            };
            if let Err(failure) = &printed.value {
                errors.push(Error::Unprintable {
                    expression: expression.text.clone(),
                    why: failure.to_string(),
                });
            }
            printed
        };
        self.options.expressions.iter().map(print).collect()
    }
}

fn all_of(calls: &mut [Variables]) -> impl Iterator<Item = &mut Variable> {
    calls
        .iter_mut()
        .flat_map(|call| call.arguments.iter_mut().chain(&mut call.locals))
}

/// Whether the thread is blocked where it was, with the same stack. Its pointers then mean now what
/// they meant then.
fn is_still_there(
    process: &Process,
    thread: &Thread,
    snapshot: &Snapshot,
    stack: &Stack,
    patience: &mut Duration,
) -> bool {
    if !process.can_run() {
        return true;
    }
    let (pc, sp) = (snapshot.registers.pc(), snapshot.registers.sp());
    let look = || {
        process
            .read_thread_file(thread.tid, "syscall")
            .ok()
            .and_then(|text| Position::parse(&text))
    };
    let mut position = look();
    while position == Some(Position::Runnable)
        && thread.wait.is_some()
        && !thread.stopped.is_zero()
        && !patience.is_zero()
    {
        std::thread::sleep(PATIENCE / 100);
        (position, *patience) = (look(), patience.saturating_sub(PATIENCE / 100));
    }
    let then = snapshot.bytes_from(sp).unwrap_or_default();
    let used = stack
        .frames
        .last()
        .map_or(0, |root| root.sp.wrapping_sub(sp));
    let mut now = vec![0; then.len().min(used as usize)];
    matches!(position, Some(Position::Blocked { pc: its_pc, sp: its_sp, .. }) if (its_pc, its_sp) == (pc, sp))
        && process.read(sp, &mut now) == now.len()
        && then.starts_with(&now)
}
