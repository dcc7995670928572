//! The walk from frame to frame, and the checks that keep it honest.

use super::cfi::Row;
use super::plan::{Method, ModulePlans, Plan};
use super::{Caller, CodeMap, End, Frame, FrameKind, Memory, Stack, fast, full, guess};
use crate::arch::code::{self, Callee};
use crate::arch::{FP, Registers};
use crate::elf::Svma;
use crate::module::{Module, ModuleCache, Placed, Site};
use gimli::CfaRule;
use std::rc::Rc;
use std::sync::Arc;

/// More frames than fit on a stack of the usual 8 MiB.
pub const MAX_FRAMES: usize = 1 << 20;
/// How often one walk may move down in memory, which only a change of stack does.
const MAX_STACK_SWITCHES: usize = 64;
/// How many words a search for a return address looks at: above a frame of varying size, and above
/// bare code.
const VARYING_FRAME_WORDS: u64 = 1 << 17;
const BARE_FRAME_WORDS: u64 = 128;
/// How many candidates the searches of one walk may follow.
const MAX_TRIALS: usize = 16;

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

#[derive(Default)]
pub struct Unwinder {
    modules: ModuleCache<ModulePlans>,
    cache: fast::Cache,
}

impl Unwinder {
    pub fn unwind(
        &mut self,
        registers: Registers,
        memory: &impl Memory,
        code: &mut impl CodeMap,
        options: Options,
    ) -> Stack {
        let mut walk = Walk {
            unwinder: self,
            memory,
            code,
            options,
            frames: Vec::with_capacity(32),
            trials: 0,
            doubt: None,
        };
        let first = Caller {
            registers,
            interrupted: true,
            guessed: false,
        };
        let mut end = walk.go(first);
        // The fast steps dropped the registers that a rule further out turned out to need.
        if end == End::NeedsRegister && options.fast {
            (walk.options.fast, walk.trials, walk.doubt) = (false, 0, None);
            walk.frames.clear();
            end = walk.go(first);
        }
        let Walk {
            mut frames, doubt, ..
        } = walk;
        // A frame pointer that was worked out counts only if it leads to the root. Memory that is
        // missing says nothing against it yet: the caller may come back with more.
        if let Some(kept) =
            doubt.filter(|_| !matches!(end, End::Root | End::Unreadable(_) | End::DepthLimit))
        {
            if options.search {
                frames[kept..]
                    .iter_mut()
                    .take(1)
                    .for_each(|frame| frame.guessed = true);
            } else {
                frames.truncate(kept);
                end = End::NeedsRegister;
            }
        }
        Stack { frames, end }
    }

    /// The frame pointer of a frame whose unwind rule rests on it, from its stack pointer and the
    /// function's code.
    pub fn frame_pointer_from_code(&mut self, frame: &Frame) -> Option<u64> {
        let placed = frame.placed.as_ref()?;
        let address = placed.svma(frame.address);
        let plans = self.plans(&placed.module);
        let plan = plans.plan(address, frame.is_return_address);
        let Method::Cfi { row, .. } = &plan.method else {
            return None;
        };
        let CfaRule::RegisterAndOffset {
            register: FP,
            offset,
        } = row.cfa
        else {
            return None;
        };
        let layout = plans.layout(row.function.clone(), address, frame.is_return_address)?;
        // The code and the unwind rule each say where rbp points. In a `.cold` part, entered
        // mid-frame, they differ.
        let fp = layout.fp.filter(|&fp| fp.checked_add(8) == Some(offset))?;
        frame.sp.checked_add_signed(layout.sp?.checked_sub(fp)?)
    }

    /// The frames of these return addresses up to a root, if all are in Go code. Their stack
    /// pointers are not known.
    pub(super) fn go_frames(
        &mut self,
        addresses: &[u64],
        code: &mut impl CodeMap,
    ) -> Option<Vec<Frame>> {
        let mut frames = Vec::new();
        for &address in addresses {
            let Site::Module(placed) = code.site(address.wrapping_sub(1)) else {
                return None;
            };
            placed
                .module
                .go()?
                .function(placed.svma(address.wrapping_sub(1)))?;
            let plan = self.plans(&placed.module).plan(placed.svma(address), true);

            frames.push(Frame {
                kind: FrameKind::Native,
                address,
                is_return_address: true,
                placed: Some(placed),
                sp: 0,
                fp: None,
                guessed: !plan.is_plausible,
                is_signal: false,
            });
            if matches!(plan.method, Method::Root) {
                return Some(frames);
            }
        }
        None
    }

    pub(super) fn plans(&mut self, module: &Arc<Module>) -> &mut ModulePlans {
        self.modules
            .get_or_insert_with(module, || ModulePlans::new(module))
    }
}

struct Walk<'a, M, C> {
    unwinder: &'a mut Unwinder,
    memory: &'a M,
    code: &'a mut C,
    options: Options,
    frames: Vec<Frame>,
    trials: usize,
    /// How many frames there were when a frame pointer was first worked out instead of read.
    doubt: Option<usize>,
}

impl<M: Memory, C: CodeMap> Walk<'_, M, C> {
    /// Adds `next` and its callers to the frames.
    fn go(&mut self, mut next: Caller) -> End {
        let mut switches = 0;
        loop {
            if self.frames.len() >= MAX_FRAMES {
                return End::DepthLimit;
            }
            let registers = next.registers;
            let mut frame = Frame {
                kind: FrameKind::Native,
                address: registers.pc(),
                is_return_address: !next.interrupted,
                placed: None,
                sp: registers.sp(),
                fp: registers.get(FP),
                guessed: next.guessed,
                is_signal: false,
            };
            let stepped = match self.code.site(frame.instruction()) {
                Site::Module(placed) => {
                    let plan = self.plan(&placed, frame.address, frame.is_return_address);
                    frame.placed = Some(placed.clone());
                    frame.guessed |= !plan.is_plausible;
                    frame.is_signal = matches!(
                        &plan.method,
                        Method::Signal
                            | Method::Cfi {
                                row: Row {
                                    is_signal: true,
                                    ..
                                },
                                ..
                            }
                    );
                    let instruction = placed.svma(frame.instruction());
                    frame.is_return_address &= !plan.is_entry && !frame.is_signal;
                    self.frames.push(frame);
                    self.step(&plan.method, &placed, instruction, &registers)
                }
                Site::Generated => {
                    self.frames.push(frame);
                    self.leave_generated(&registers, next.interrupted)
                }
                // A call through a wild pointer faults with its return address still on top of the
                // stack.
                Site::NotCode if next.interrupted => {
                    self.frames.push(frame);
                    self.first_plausible([guess::at_entry(&registers, self.memory)])
                }
                Site::NotCode => return End::BadReturnAddress(frame.address),
            };
            next = match stepped {
                Ok(caller) => caller,
                Err(end) => return end,
            };
            // The stack pointer stays put only where the return address is in a register, as in
            // `vfork`.
            let stays = next.registers.sp() == registers.sp();
            if next.registers.sp() <= registers.sp() {
                switches += 1;
                if switches > MAX_STACK_SWITCHES || (stays && next.registers.pc() == registers.pc())
                {
                    return End::NoProgress;
                }
            }
        }
    }

    fn plan(&mut self, placed: &Placed, address: u64, is_return_address: bool) -> Rc<Plan> {
        self.unwinder
            .plans(&placed.module)
            .plan(placed.svma(address), is_return_address)
    }

    fn step(
        &mut self,
        method: &Method,
        placed: &Placed,
        instruction: Svma,
        registers: &Registers,
    ) -> Result<Caller, End> {
        let memory = self.memory;
        let (sp, fp) = (registers.sp(), registers.get(FP));
        match method {
            Method::Root => Err(End::Root),
            Method::Signal => {
                let registers = Registers::of_signal_frame(sp, |address| memory.read(address))?;
                Ok(Caller {
                    registers,
                    interrupted: true,
                    guessed: false,
                })
            }
            Method::Cfi { row, fast } => {
                let Unwinder { modules, cache } = &mut *self.unwinder;
                let hop = |rule| {
                    modules.get(&placed.module)?.fast.step(
                        rule,
                        instruction,
                        registers,
                        memory,
                        cache,
                    )
                };
                let caller = match fast.filter(|_| self.options.fast).and_then(hop) {
                    Some(caller) => caller,
                    None => match full::step(row, registers, memory) {
                        Err(End::NeedsRegister) if fp.is_none() => {
                            return self.without_fp(row, placed, registers);
                        }
                        stepped => stepped?,
                    },
                };
                // A chain of frame pointers that leads down the stack is corrupt, and often
                // circular.
                if caller.sp() <= sp
                    && matches!(row.cfa, CfaRule::RegisterAndOffset { register: FP, .. })
                    && sp - caller.sp() < 4096
                {
                    return Err(End::NoProgress);
                }
                Ok(Caller {
                    interrupted: row.is_signal,
                    ..Caller::exact(caller)
                })
            }
            &Method::Go {
                frame_size,
                injected,
            } => {
                // A Go function that has a frame keeps its caller's rbp at the top of it.
                let slot = sp.wrapping_add(frame_size);
                let is_innermost = self
                    .frames
                    .last()
                    .is_some_and(|frame| !frame.is_return_address);
                let saved = memory.word(slot.wrapping_sub(8));
                let has_saved = frame_size > 0
                    && (!is_innermost || fp.is_none_or(|fp| fp == slot.wrapping_sub(8)));
                let caller =
                    guess::returning_from(slot, if has_saved { saved } else { fp }, memory)?;
                Ok(Caller {
                    interrupted: injected,
                    ..Caller::exact(caller)
                })
            }
            &Method::GoToC { frame_size } => {
                match guess::to_goroutine(frame_size, registers, memory) {
                    Ok(caller) if self.is_return_address(caller.pc()) => Ok(Caller::exact(caller)),
                    Err(end @ End::Unreadable(_)) => Err(end),
                    _ => self.step(&Method::GoSwitch, placed, instruction, registers),
                }
            }
            Method::GoSwitch => match guess::by_frame_pointer(registers, memory) {
                Err(end @ (End::Unreadable(_) | End::NeedsRegister)) => Err(end),
                by_pointer => {
                    let is_innermost = self
                        .frames
                        .last()
                        .is_some_and(|frame| !frame.is_return_address);
                    self.first_plausible(
                        [by_pointer]
                            .into_iter()
                            .chain(is_innermost.then(|| guess::at_entry(registers, memory))),
                    )
                }
            },
            Method::Plt { depth } => {
                guess::returning_from(sp.wrapping_add(*depth), fp, memory).map(Caller::exact)
            }
            Method::Bare { .. }
                if code::is_new_thread(
                    placed
                        .module
                        .elf
                        .bytes_before(instruction, code::CLONE_CALL_LENGTH),
                    registers,
                ) =>
            {
                Err(End::Root)
            }
            Method::Bare { layout, exit } => {
                let by_prologue = layout
                    .iter()
                    .map(|layout| guess::by_prologue(layout, registers, memory));
                let by_epilogue = exit
                    .iter()
                    .map(|exit| guess::by_epilogue(exit, registers, memory));
                let by_pointer =
                    guess::by_frame_pointer(registers, memory).and_then(|caller| above(sp, caller));
                self.first_plausible(by_prologue.chain(by_epilogue).chain([by_pointer]))
                    .or_else(|end| {
                        let slots = (0..BARE_FRAME_WORDS).map(|index| sp.wrapping_add(8 * index));
                        self.search(
                            slots.map(|slot| guess::returning_from(slot, None, memory)),
                            None,
                            end,
                        )
                    })
            }
        }
    }

    /// Steps by a rule that rests on the frame pointer, which `/proc` does not tell of a blocked
    /// thread.
    fn without_fp(
        &mut self,
        row: &Row,
        placed: &Placed,
        registers: &Registers,
    ) -> Result<Caller, End> {
        let memory = self.memory;
        let with_fp = |fp| full::step(row, &registers.with_fp(Some(fp)), memory);
        let frame = self.frames.last().ok_or(End::NeedsRegister)?.clone();
        if let Some(fp) = self.unwinder.frame_pointer_from_code(&frame) {
            let caller = with_fp(fp)?;
            if self.is_return_address(caller.pc()) {
                self.doubt.get_or_insert(self.frames.len());
                return Ok(Caller::exact(caller));
            }
        }
        if !self.options.search || self.options.fast {
            return Err(End::NeedsRegister);
        }
        let slots = (0..VARYING_FRAME_WORDS).map(|index| frame.sp.wrapping_add(8 * index));
        let candidates = slots.map(|fp| {
            memory
                .read(fp)
                .and_then(|_| with_fp(fp).map_err(|_| End::NeedsRegister))
        });
        self.search(
            candidates,
            Some(placed.address(Svma(row.function.start))),
            End::NeedsRegister,
        )
    }

    /// Takes the first candidate from which the walk reaches the root. `callee` is the function
    /// that it must call.
    ///
    /// Old return addresses lie all over a stack, so even this one may be stale: it is marked as a
    /// guess.
    fn search(
        &mut self,
        candidates: impl Iterator<Item = Result<Registers, End>>,
        callee: Option<u64>,
        failure: End,
    ) -> Result<Caller, End> {
        let (kept, doubt) = (self.frames.len(), self.doubt);
        for candidate in candidates {
            let registers = match candidate {
                Ok(registers) => registers,
                Err(end @ End::Unreadable(_)) if callee.is_some() => return Err(end),
                Err(_) => continue,
            };
            if self.trials >= MAX_TRIALS {
                break;
            }
            if self.is_return_address(registers.pc())
                && callee.is_none_or(|callee| self.may_call(registers.pc(), callee))
            {
                self.trials += 1;
                match self.go(Caller {
                    registers,
                    interrupted: false,
                    guessed: true,
                }) {
                    End::Root => return Err(End::Root),
                    end => {
                        self.frames.truncate(kept);
                        self.doubt = doubt;
                        // It may lead to the root once more of the stack has been copied.
                        if matches!(end, End::Unreadable(address) if address.wrapping_sub(registers.sp()) < 1 << 26)
                        {
                            return Err(end);
                        }
                    }
                }
            }
        }
        Err(failure)
    }

    /// Generated code is crossed by frame pointers. Its return addresses need not follow a call.
    fn leave_generated(&mut self, registers: &Registers, interrupted: bool) -> Result<Caller, End> {
        let by_pointer = guess::by_frame_pointer(registers, self.memory)
            .and_then(|caller| above(registers.sp(), caller));
        match by_pointer {
            Ok(caller) if self.code.site(caller.pc()) != Site::NotCode => Ok(Caller {
                guessed: true,
                ..Caller::exact(caller)
            }),
            _ => self.first_plausible(
                [by_pointer]
                    .into_iter()
                    .chain(interrupted.then(|| guess::at_entry(registers, self.memory))),
            ),
        }
    }

    fn first_plausible(
        &mut self,
        guesses: impl IntoIterator<Item = Result<Registers, End>>,
    ) -> Result<Caller, End> {
        let mut failure = End::NoUnwindData;
        for guess in guesses {
            match guess {
                Ok(registers) if self.is_return_address(registers.pc()) => {
                    return Ok(Caller {
                        guessed: true,
                        ..Caller::exact(registers)
                    });
                }
                Err(end) if failure == End::NoUnwindData => failure = end,
                _ => {}
            }
        }
        Err(failure)
    }

    fn is_return_address(&mut self, address: u64) -> bool {
        match self.code.site(address.wrapping_sub(1)) {
            Site::Module(placed) => {
                let plan = self.plan(&placed, address, true);
                plan.is_plausible && !plan.is_entry
            }
            Site::Generated => true,
            Site::NotCode => false,
        }
    }

    /// Whether the call before `return_address` could have led to the function at `callee`.
    fn may_call(&mut self, return_address: u64, callee: u64) -> bool {
        let Site::Module(placed) = self.code.site(return_address.wrapping_sub(1)) else {
            return true;
        };
        let (elf, address) = (&placed.module.elf, placed.svma(return_address));
        match code::call_before(elf.bytes_before(address, code::LONGEST_CALL), address.0) {
            Some(Callee::Direct(target)) => {
                placed.address(Svma(target)) == callee
                    || code::stub_slot(elf.bytes_at(Svma(target)), target).is_some()
            }
            _ => true,
        }
    }
}

/// A frame pointer is believed only a little way up the stack. In code that has none, rbp points
/// anywhere.
fn above(sp: u64, caller: Registers) -> Result<Registers, End> {
    if (16..1 << 24).contains(&caller.sp().wrapping_sub(sp)) {
        Ok(caller)
    } else {
        Err(End::NoUnwindData)
    }
}
