//! What a dump tells only when asked: variables, registers, stack usage and the values of
//! expressions.
//!
//! Wherever a function here takes threads and raw stacks, they go together one for one.

use super::data::{Evaluation, Thread};
use super::stack::{NamedFrame, Register};
use super::usage::Usage;
use crate::capture::Snapshot;
use crate::model::script::{ScriptCall, ScriptVariable};
use crate::sys::Tid;
use crate::target::Process;
use crate::target::stack::ThreadStack;
use crate::target::thread::Position;
use crate::unwind::{self, End, Frame};
use crate::value::expression::Expression;
use crate::value::{ValueReader, Variable, Variables, WantedVariables};
use crate::{Error, arch};
use log::debug;
use std::sync::Arc;
use std::time::Duration;

/// How long in all we wait for the sleepers of a process that we stopped to go back to sleep, and
/// how often we look meanwhile.
const PATIENCE: Duration = Duration::from_millis(20);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// A thread's stack as it was unwound, which its details are made from.
pub struct RawStack {
    /// All its native frames, whatever `--depth` says.
    pub frames: Vec<Frame>,
    pub end: End,
    pub snapshot: Option<Snapshot>,
}

pub fn add_usage(process: &Process, threads: &mut [Thread], stacks: &[RawStack]) {
    let mappings = process.mappings().unwrap_or_else(|error| {
        let pid = process.pid();
        debug!("the stacks of process {pid} have no known sizes: cannot read its maps: {error}");
        Vec::new()
    });
    let limit = process.stack_limit();

    for (thread, stack) in threads.iter_mut().zip(stacks) {
        let signal = process.fatal_signal_of(thread.tid);
        let fault = signal.and_then(|signal| signal.address);
        let own_stack = |address| ThreadStack::holding(address, process, thread.tid, &mappings);
        thread.stack.details.usage =
            Usage::of(&stack.frames, stack.end, &mappings, own_stack, limit, fault);
    }
}

pub fn add_registers(threads: &mut [Thread], stacks: &[RawStack]) {
    for (thread, stack) in threads.iter_mut().zip(stacks) {
        let Some(snapshot) = &stack.snapshot else {
            continue;
        };
        let named = arch::named_registers(&snapshot.registers, snapshot.other_registers.as_deref());
        let registers = named
            .into_iter()
            .map(|(name, value)| Register { name, value });
        thread.stack.details.registers = Some(registers.collect());
    }
}

pub fn add_variables<'a>(
    reader: &mut ValueReader<'a>,
    wanted: WantedVariables,
    process: &Process,
    threads: &mut [Thread],
    stacks: &'a [RawStack],
) {
    let mut patience = PATIENCE;
    for (thread, stack) in threads.iter_mut().zip(stacks) {
        let Some(snapshot) = &stack.snapshot else {
            continue;
        };
        let named = thread.stack.native_frames();
        let mut of_machine_code = Vec::new();
        if unwind::begins_at(&stack.frames, &snapshot.registers) {
            let without_scripts = Vec::from_iter(named.iter().filter_map(without_script));
            of_machine_code = reader.variables(
                (thread.tid, snapshot),
                &stack.frames,
                &without_scripts,
                wanted,
            );
        }
        let mut calls = with_script_variables(of_machine_code, named, wanted);

        // If the thread has not moved, its pointers mean now what they meant when it was captured.
        let is_any_read_later = variables_of(&mut calls).any(|variable| variable.read_later);
        if is_any_read_later && is_unmoved(process, thread, snapshot, &stack.frames, &mut patience)
        {
            for variable in variables_of(&mut calls) {
                variable.read_later = false;
            }
        }
        thread.stack.details.variables = calls;
    }
}

/// `None` for a frame that has nothing but a script.
fn without_script((frame, resolved): &NamedFrame) -> Option<NamedFrame> {
    let mut resolved = Arc::clone(resolved);
    if frame.script.is_some() {
        Arc::make_mut(&mut resolved)
            .calls
            .retain(|call| call.script.is_none());
    }
    (!resolved.calls.is_empty()).then(|| (frame.clone(), resolved))
}

/// An entry for each call of the frames, from those for the calls of their machine code.
fn with_script_variables(
    of_machine_code: Vec<Variables>,
    frames: &[NamedFrame],
    wanted: WantedVariables,
) -> Vec<Variables> {
    let mut of_machine_code = of_machine_code.into_iter();
    let scripts = frames.iter().flat_map(|(frame, _)| frame.script());
    let mut of_scripts = scripts.map(|call| Variables {
        arguments: variables_in(call, |it| it.is_argument && wanted.arguments),
        locals: variables_in(call, |it| !it.is_argument && wanted.locals),
    });

    let calls = frames.iter().flat_map(|(_, resolved)| &resolved.calls);
    let entries = calls.map(|call| match call.script {
        Some(_) => of_scripts.next(),
        None => of_machine_code.next(),
    });
    entries.map(Option::unwrap_or_default).collect()
}

/// The objects of a script are read after its frames.
fn variables_in(call: &ScriptCall, is_wanted: impl Fn(&&ScriptVariable) -> bool) -> Vec<Variable> {
    let variables = call.variables.iter().filter(is_wanted).map(|it| Variable {
        name: it.name.clone(),
        value: it.value.clone(),
        read_later: true,
    });
    variables.collect()
}

/// Evaluates each expression, and adds an error for each that has no value in any of the `threads`.
pub fn evaluate(
    reader: &mut ValueReader,
    expressions: &[Expression],
    threads: impl Fn() -> Vec<Tid>,
    errors: &mut Vec<Error>,
) -> Vec<Evaluation> {
    let mut evaluations = Vec::new();
    for expression in expressions {
        let outcomes = reader.evaluate(expression, &threads);
        if outcomes.iter().all(|(_, value)| value.is_err())
            && let Some((_, Err(failure))) = outcomes.first()
        {
            errors.push(Error::Unprintable {
                expression: expression.text.clone(),
                why: failure.to_string(),
            });
        }

        evaluations.extend(outcomes.into_iter().map(|(tid, value)| Evaluation {
            expression: expression.text.clone(),
            tid,
            value,
        }));
    }
    evaluations
}

fn variables_of(calls: &mut [Variables]) -> impl Iterator<Item = &mut Variable> {
    calls
        .iter_mut()
        .flat_map(|call| call.arguments.iter_mut().chain(&mut call.locals))
}

/// Whether the thread is blocked where it was captured, with the same bytes on its stack.
fn is_unmoved(
    process: &Process,
    thread: &Thread,
    snapshot: &Snapshot,
    frames: &[Frame],
    patience: &mut Duration,
) -> bool {
    if !process.can_run() {
        return true;
    }

    let Some(Position::Blocked { pc, sp, .. }) = settled_position(process, thread, patience) else {
        return false;
    };
    if pc != snapshot.registers.pc() || sp != snapshot.registers.sp() {
        return false;
    }

    let then = snapshot.bytes_from(sp).unwrap_or_default();
    let used = frames.last().map_or(0, |root| root.sp.wrapping_sub(sp));
    let mut now = vec![0; then.len().min(used as usize)];
    process.read(sp, &mut now) == now.len() && then.starts_with(&now)
}

/// Where the thread is now. A sleeper that we stopped runs for a moment to restart its call, so we
/// wait for it while `patience` lasts.
fn settled_position(
    process: &Process,
    thread: &Thread,
    patience: &mut Duration,
) -> Option<Position> {
    let tid = thread.tid;
    let was_woken_by_us = thread.wait.is_some() && !thread.stopped.is_zero();
    loop {
        let text = process
            .read_thread_file(tid, "syscall")
            .inspect_err(|error| debug!("cannot tell whether thread {tid} has moved: {error}"))
            .ok()?;
        let position = Position::parse(&text)?;
        if position != Position::Runnable || !was_woken_by_us || patience.is_zero() {
            return Some(position);
        }

        std::thread::sleep(POLL_INTERVAL);
        *patience = patience.saturating_sub(POLL_INTERVAL);
    }
}
