//! Putting Python's calls among the machine frames of a stack.
//!
//! Each run of calls goes into the frame of the interpreter's loop that runs it. From 3.10 on, that is
//! the frame which holds the run's anchor, so no symbol is needed. Before, the loop's frames are
//! counted.

use crate::model::script::ScriptCall;
use crate::module::Placed;
use crate::unwind::{Frame, Stack};
use std::ops::Range;

/// The interpreter's pointer to its next instruction is at most so many bytes past the current one.
const LONGEST_INSTRUCTION: u64 = 24;

/// The calls that one frame of the interpreter's loop runs, innermost first.
pub struct Calls {
    pub calls: Vec<ScriptCall>,
    pub anchor: Option<u64>,
}

/// The interpreter's module, and the code of its loop as that module states it.
pub struct Evaluator<'a> {
    pub placed: &'a Placed,
    pub code: &'a Range<u64>,
}

impl Evaluator<'_> {
    /// For a stack and calls of the same instant. `runs` are innermost first.
    pub fn weave(&self, stack: &mut Stack, mut runs: Vec<Calls>) {
        let frames = &mut stack.frames;
        let places: Vec<usize> = match runs.first().and_then(|run| run.anchor) {
            Some(_) => runs
                .iter()
                .map_while(|run| holder_of(frames, run))
                .collect(),
            None => self.counted_places(frames, runs.len()),
        };

        let unplaced = runs.split_off(places.len());
        for (place, run) in places.into_iter().zip(runs) {
            add_calls(&mut frames[place], run.calls);
        }
        add_outermost(frames, unplaced);
    }

    /// For calls that were read a moment before the stack was sampled. Returns whether all the
    /// stack's frames were kept.
    ///
    /// The calls are taken to be the truth. The machine frames inside the innermost call are kept only
    /// if they belong to it: that is, if its instruction, at this address, is among the `words` that
    /// the registers and these addresses of the stack had.
    pub fn weave_with_sample(
        &self,
        stack: &mut Stack,
        mut runs: Vec<Calls>,
        instruction: u64,
        words: impl Fn(Range<u64>) -> Vec<u64>,
    ) -> bool {
        let frames = &mut stack.frames;
        let outermost_first = self.agreeing_places(frames, &runs);
        let Some(&innermost) = outermost_first.last() else {
            *frames = Vec::new();
            add_outermost(frames, runs);
            return false;
        };

        let is_next = |word: u64| word.wrapping_sub(instruction) <= LONGEST_INSTRUCTION;
        let top = frames.get(innermost + 1).map_or(0, |caller| caller.sp);
        let is_simultaneous = outermost_first.len() == runs.len()
            && !(0..innermost).any(|index| self.is_like(frames, index, innermost))
            && words(0..top).into_iter().any(is_next);

        for &place in &outermost_first {
            add_calls(
                &mut frames[place],
                runs.pop().map_or(Vec::new(), |it| it.calls),
            );
        }
        let mut calls = Vec::from_iter(runs.into_iter().flat_map(|run| run.calls));
        calls.extend_from_slice(frames[innermost].script());
        frames[innermost].script = Some(calls.into());

        if !is_simultaneous {
            frames.drain(..innermost);
        }
        is_simultaneous
    }

    /// The frames of the outermost runs, as far as the stack has them. An anchor of another instant
    /// may lie in any frame, so each must be as far below the top of its frame as the outermost is.
    fn agreeing_places(&self, frames: &[Frame], runs: &[Calls]) -> Vec<usize> {
        if runs.iter().all(|run| run.anchor.is_none()) {
            let loops = self.loops(frames).into_iter().rev();
            return loops.take(runs.len()).collect();
        }

        let place_of = |run: &Calls| {
            let index = holder_of(frames, run)?;
            let depth = frames[index + 1].sp - run.anchor?;
            self.has_frame(&frames[index]).then_some((index, depth))
        };
        let mut places = runs.iter().rev().map_while(place_of).peekable();
        let Some(&(_, depth)) = places.peek() else {
            return Vec::new();
        };
        let alike = places.take_while(|it| it.1 == depth);
        alike.map(|(index, _)| index).collect()
    }

    /// Whether a frame is in the interpreter, and has the size of another that is.
    fn is_like(&self, frames: &[Frame], index: usize, model: usize) -> bool {
        self.has_frame(&frames[index]) && size_of(frames, index) == size_of(frames, model)
    }

    fn has_frame(&self, frame: &Frame) -> bool {
        frame.placed.as_ref() == Some(self.placed)
    }

    /// The frames of the interpreter's loop, innermost first. The compiler moves its rare paths out of
    /// its symbol, and those are told by the size of their frames.
    fn loops(&self, frames: &[Frame]) -> Vec<usize> {
        let indices = (0..frames.len()).filter(|&it| self.has_frame(&frames[it]));
        let is_in_symbol = |&index: &usize| {
            let address = frames[index].svma();
            address.is_some_and(|address| self.code.contains(&address.0))
        };
        let Some(model) = indices.clone().rfind(is_in_symbol) else {
            return Vec::new();
        };

        let is_rare_path = |index: usize| {
            let symbols = self.placed.module.symbols();
            let mut names = frames[index]
                .svma()
                .into_iter()
                .flat_map(|it| symbols.at(it));
            self.is_like(frames, index, model)
                && names.all(|symbol| symbol.name().starts_with(b"_PyEval_EvalFrame"))
        };
        indices
            .filter(|index| is_in_symbol(index) || is_rare_path(*index))
            .collect()
    }

    /// The places of the innermost runs. A loop that is only starting or ending has no frame of
    /// Python's, so those that are left over are the innermost. If the stack is cut, runs are left over.
    fn counted_places(&self, frames: &[Frame], runs: usize) -> Vec<usize> {
        let mut loops = self.loops(frames);
        loops.split_off(loops.len().saturating_sub(runs))
    }
}

/// The frame that has a run's anchor among its variables.
fn holder_of(frames: &[Frame], run: &Calls) -> Option<usize> {
    let anchor = run.anchor?;
    let holds = |pair: &[Frame]| pair[0].is_native() && (pair[0].sp..pair[1].sp).contains(&anchor);
    frames.windows(2).position(holds)
}

fn size_of(frames: &[Frame], index: usize) -> Option<u64> {
    frames.get(index + 1)?.sp.checked_sub(frames[index].sp)
}

/// Adds calls outside those that the frame has.
fn add_calls(frame: &mut Frame, calls: Vec<ScriptCall>) {
    frame.script = Some(frame.script().iter().cloned().chain(calls).collect());
}

/// For runs whose machine frames the stack lacks.
fn add_outermost(frames: &mut Vec<Frame>, runs: Vec<Calls>) {
    let calls = Vec::from_iter(runs.into_iter().flat_map(|run| run.calls));
    if !calls.is_empty() {
        let sp = frames.last().map_or(0, |frame| frame.sp);
        frames.push(Frame {
            sp,
            ..Frame::of_script(calls)
        });
    }
}
