//! The walk from frame to frame, and the checks that keep it honest.

#[cfg(target_arch = "aarch64")]
mod link;
mod search;

use super::cfi::Row;
use super::fast::{self, FastStep};
use super::guess::{self, Guess};
use super::plan::{BareCode, Method, Plans};
use super::{Caller, CodeMap, End, Frame, FrameKind, Memory, Stack, full};
use crate::arch::{FP, Registers, code, step};
use crate::module::Site;

/// More frames than fit on a stack of the usual 8 MiB.
pub const MAX_FRAMES: usize = 1 << 20;
/// Most stacks have no more frames than this.
const USUAL_FRAMES: usize = 32;
/// How often one walk may move down in memory, which only a change of stack does.
const MAX_STACK_SWITCHES: usize = 64;
/// A frame pointer that leads down by less than this has not led to another stack.
const MIN_STACK_DISTANCE: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Let framehop take the steps that it takes exactly. Without it, the full unwinder takes all.
    pub fast: bool,
    /// Where a needed frame pointer is unknown and cannot be worked out, search the stack for it.
    pub search: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            fast: true,
            search: false,
        }
    }
}

/// One walk up one stack.
pub struct Walk<'a, M, C> {
    plans: &'a mut Plans,
    cache: &'a mut fast::Cache,
    memory: &'a M,
    code: &'a mut C,
    options: Options,
    /// During a step, the last of these is the frame that is being left.
    frames: Vec<Frame>,
    /// How many candidates the searches have followed.
    trials: usize,
    /// The index of the first frame that rests on a frame pointer that was worked out, not read.
    first_inferred: Option<usize>,
}

impl<'a, M: Memory, C: CodeMap> Walk<'a, M, C> {
    pub fn new(
        plans: &'a mut Plans,
        cache: &'a mut fast::Cache,
        memory: &'a M,
        code: &'a mut C,
        options: Options,
    ) -> Self {
        Walk {
            plans,
            cache,
            memory,
            code,
            options,
            frames: Vec::with_capacity(USUAL_FRAMES),
            trials: 0,
            first_inferred: None,
        }
    }

    pub fn run(mut self, registers: Registers) -> Stack {
        let innermost = Caller::interrupted(registers);
        let mut end = self.add_frames(innermost);

        // The fast steps may have dropped a register that a rule further out turned out to need.
        if end == End::NeedsRegister && self.options.fast {
            self.options.fast = false;
            self.frames.clear();
            self.trials = 0;
            self.first_inferred = None;
            end = self.add_frames(innermost);
        }

        // A frame pointer that was worked out counts only if it leads to the root. Memory that is
        // missing says nothing against it yet: the caller may come back with more.
        let has_gone_astray = !matches!(end, End::Root | End::Unreadable(_) | End::DepthLimit);
        if has_gone_astray && let Some(inferred) = self.first_inferred {
            if !self.options.search {
                self.frames.truncate(inferred);
                end = End::NeedsRegister;
            } else if let Some(frame) = self.frames.get_mut(inferred) {
                frame.guessed = true;
            }
        }

        Stack {
            frames: self.frames,
            end,
        }
    }

    /// Adds `current` and its callers to the frames.
    fn add_frames(&mut self, mut current: Caller) -> End {
        let mut stack_switches = 0;
        loop {
            if self.frames.len() >= MAX_FRAMES {
                return End::DepthLimit;
            }
            #[cfg(target_arch = "aarch64")]
            self.settle_stack_pointer(&mut current);
            let caller = match self.add_frame(&current) {
                Ok(caller) => caller,
                Err(end) => return end,
            };

            // The stack pointer stays put only where the return address is in a register, as in
            // `vfork`. The program counter must then move.
            if caller.registers.sp() <= current.registers.sp() {
                stack_switches += 1;
                let is_same_frame = caller.registers.sp() == current.registers.sp()
                    && caller.registers.pc() == current.registers.pc();
                if stack_switches > MAX_STACK_SWITCHES || is_same_frame {
                    return End::NoProgress;
                }
            }
            current = caller;
        }
    }

    /// Adds the frame of `current`, and finds its caller.
    fn add_frame(&mut self, current: &Caller) -> Result<Caller, End> {
        let registers = &current.registers;
        let mut frame = Frame {
            kind: FrameKind::Native,
            address: registers.pc(),
            is_return_address: !current.interrupted,
            placed: None,
            sp: registers.sp(),
            fp: registers.get(FP),
            guessed: current.guessed,
            is_signal: false,
            script: None,
        };

        match self.code.site(frame.instruction()) {
            Site::Module(placed) => {
                let plan = self
                    .plans
                    .at(&placed, frame.address, frame.is_return_address);
                frame.placed = Some(placed);
                frame.guessed |= !plan.is_plausible;
                frame.is_signal = plan.is_signal();
                frame.is_return_address &= !plan.is_entry && !frame.is_signal;
                self.frames.push(frame);

                if plan.follows_clone && code::is_new_thread(registers) {
                    return Err(End::Root);
                }
                #[cfg(target_arch = "aarch64")]
                if let Some(stepped) = self.step_without_link(&plan.method, current) {
                    return stepped;
                }
                self.step(&plan.method, current)
            }
            Site::Generated => {
                self.frames.push(frame);
                self.step_out_of_generated_code(current)
            }
            // A call through a wild pointer faults before the callee has done anything.
            Site::NotCode if current.interrupted => {
                self.frames.push(frame);
                self.first_plausible([step::at_entry(registers, self.memory)])
            }
            Site::NotCode => Err(End::BadReturnAddress(frame.address)),
        }
    }

    fn step(&mut self, method: &Method, current: &Caller) -> Result<Caller, End> {
        let registers = &current.registers;
        let memory = self.memory;

        match method {
            Method::Root => Err(End::Root),
            Method::Signal => {
                let read = |address| memory.read(address);
                Registers::of_signal_frame(registers.sp(), read).map(Caller::interrupted)
            }
            Method::Cfi { row, fast } => self.step_by_cfi(row, fast.as_ref(), registers),
            Method::Go(step) => {
                let is_return_address = |address| self.is_return_address(address);
                step.take(registers, current.interrupted, memory, is_return_address)
            }
            Method::Plt { depth } => step::out_of_plt(*depth, registers, memory).map(Caller::exact),
            Method::Bare(bare) => self.step_out_of_bare_code(bare, registers),
        }
    }

    fn step_by_cfi(
        &mut self,
        row: &Row,
        fast: Option<&FastStep>,
        registers: &Registers,
    ) -> Result<Caller, End> {
        let by_framehop = match fast {
            Some(fast) if self.options.fast => fast.take(registers, self.memory, self.cache),
            _ => None,
        };
        let caller = match by_framehop {
            Some(caller) => caller,
            None => match full::step(row, registers, self.memory) {
                Err(End::NeedsRegister) if registers.get(FP).is_none() => {
                    return self.step_without_fp(row, registers);
                }
                stepped => stepped?,
            },
        };

        // A chain of frame pointers that leads down the stack is corrupt, and often circular.
        if caller.sp() <= registers.sp()
            && registers.sp() - caller.sp() < MIN_STACK_DISTANCE
            && row.cfa_offset_from_fp().is_some()
        {
            return Err(End::NoProgress);
        }

        Ok(Caller {
            interrupted: row.is_signal,
            ..Caller::exact(caller)
        })
    }

    /// Steps by a rule that rests on the frame pointer, which `/proc` does not tell of a blocked
    /// thread.
    fn step_without_fp(&mut self, row: &Row, registers: &Registers) -> Result<Caller, End> {
        let frame = self.frames.last().ok_or(End::NeedsRegister)?;
        if let Some(fp) = self.plans.frame_pointer_from_code(frame) {
            let caller = full::step(row, &registers.with_fp(Some(fp)), self.memory)?;
            if self.is_return_address(caller.pc()) {
                self.first_inferred.get_or_insert(self.frames.len());
                return Ok(Caller::exact(caller));
            }
        }

        // A walk with fast steps is repeated without them, and may then know the register.
        if !self.options.search || self.options.fast {
            return Err(End::NeedsRegister);
        }
        Err(self.search_for_frame_pointer(row, registers))
    }

    fn step_out_of_bare_code(
        &mut self,
        bare: &BareCode,
        registers: &Registers,
    ) -> Result<Caller, End> {
        // The first two are iterators, so that each is tried only when it is needed.
        let memory = self.memory;
        let by_prologue = bare
            .layout
            .iter()
            .map(|layout| step::by_prologue(layout, registers, memory));
        let by_epilogue = bare
            .exit
            .iter()
            .map(|exit| step::by_epilogue(exit, registers, memory));
        let by_pointer = guess::by_nearby_frame_pointer(registers, memory);

        self.first_plausible(by_prologue.chain(by_epilogue).chain([by_pointer]))
            .map_err(|failure| self.search_for_return_address(registers.sp(), failure))
    }

    /// Generated code is crossed by frame pointers. Its return addresses need not follow a call.
    fn step_out_of_generated_code(&mut self, current: &Caller) -> Result<Caller, End> {
        let by_pointer = guess::by_nearby_frame_pointer(&current.registers, self.memory);
        if let Ok(caller) = by_pointer
            && self.code.site(caller.pc()) != Site::NotCode
        {
            return Ok(Caller::guessed(caller));
        }

        if current.interrupted {
            let at_entry = step::at_entry(&current.registers, self.memory);
            self.first_plausible([by_pointer, at_entry])
        } else {
            self.first_plausible([by_pointer])
        }
    }

    fn first_plausible(&mut self, guesses: impl IntoIterator<Item = Guess>) -> Result<Caller, End> {
        guess::first_plausible(guesses, |address| self.is_return_address(address))
    }

    /// Whether a call can return to `address`.
    fn is_return_address(&mut self, address: u64) -> bool {
        match self.code.site(address.wrapping_sub(1)) {
            Site::Module(placed) => {
                let plan = self.plans.at(&placed, address, true);
                plan.is_plausible && !plan.is_entry
            }
            Site::Generated => true,
            Site::NotCode => false,
        }
    }
}
