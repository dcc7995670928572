//! What a walk yields.

use crate::arch::Registers;
use crate::elf::Svma;
use crate::model::frame::{End, FrameKind};
use crate::model::script::ScriptCall;
use crate::module::Placed;
use std::sync::Arc;

/// One frame of a stack. Inlined calls are added later, with the names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: FrameKind,
    pub address: u64,
    /// `address` is where a call returns to, not an instruction that was interrupted.
    pub is_return_address: bool,
    /// `None` for generated code and for the kernel.
    pub placed: Option<Placed>,
    pub sp: u64,
    /// The frame-pointer register, if its value here is known.
    pub fp: Option<u64>,
    /// No unwind data led to this frame.
    pub guessed: bool,
    /// This is the trampoline between a signal handler and the code that it interrupted.
    pub is_signal: bool,
    /// The calls that an interpreter runs in this frame, innermost first.
    pub script: Option<Arc<[ScriptCall]>>,
}

impl Frame {
    /// A frame that no walk has found, so that its stack pointer is not known.
    pub fn in_module(placed: Placed, address: u64, is_return_address: bool) -> Frame {
        Frame {
            placed: Some(placed),
            ..Frame::without_module(FrameKind::Native, address, is_return_address)
        }
    }

    /// Stands for calls whose machine frames are not known, or that have none.
    pub fn of_script(calls: Vec<ScriptCall>) -> Frame {
        Frame {
            script: Some(calls.into()),
            ..Frame::without_module(FrameKind::Native, 0, false)
        }
    }

    /// Whether it is a [`Frame::of_script`].
    pub fn is_only_script(&self) -> bool {
        self.address == 0 && self.script.is_some()
    }

    pub fn script(&self) -> &[ScriptCall] {
        self.script.as_deref().unwrap_or_default()
    }

    fn without_module(kind: FrameKind, address: u64, is_return_address: bool) -> Frame {
        Frame {
            kind,
            address,
            is_return_address,
            placed: None,
            sp: 0,
            fp: None,
            guessed: false,
            is_signal: false,
            script: None,
        }
    }

    pub fn is_native(&self) -> bool {
        self.kind == FrameKind::Native
    }

    /// An address inside the instruction that the frame is executing.
    ///
    /// A return address may already belong to the next line, or after a `noreturn` call to the next
    /// function.
    pub fn instruction(&self) -> u64 {
        self.address.wrapping_sub(self.is_return_address.into())
    }

    /// [`Frame::instruction`] as the module's file states it.
    pub fn svma(&self) -> Option<Svma> {
        Some(self.placed.as_ref()?.svma(self.instruction()))
    }
}

/// Whether the first of these native frames is the one of these registers. It is not in a sample that
/// has lost its innermost frames to a script's.
pub fn begins_at(frames: &[Frame], registers: &Registers) -> bool {
    frames.first().is_some_and(|it| it.sp == registers.sp())
}

/// A thread's frames, the innermost first, and why there are no more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    pub frames: Vec<Frame>,
    pub end: End,
}

impl Stack {
    /// For a thread whose registers could not be had.
    pub fn missing(why: End) -> Stack {
        Stack {
            frames: Vec::new(),
            end: why,
        }
    }

    /// Puts the kernel's frames on top, from their addresses. The innermost comes first.
    pub fn add_kernel_addresses(&mut self, addresses: &[u64]) {
        let kind = FrameKind::Kernel { name: None };
        let frames = addresses
            .iter()
            .enumerate()
            .map(|(depth, &address)| Frame::without_module(kind, address, depth > 0));
        self.frames.splice(..0, frames);
    }

    /// Puts the kernel's frames on top, from their names. The innermost comes first.
    pub fn add_kernel_functions(&mut self, names: &[String]) {
        let frames = names
            .iter()
            .map(|name| Frame::without_module(FrameKind::kernel_function(name), 0, false));
        self.frames.splice(..0, frames);
    }

    /// The frames of the process itself, without the kernel's.
    pub fn native(&self) -> &[Frame] {
        let first = self.frames.partition_point(|frame| !frame.is_native());
        &self.frames[first..]
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.frames.iter().map(|frame| frame.address)
    }

    /// The modules that the frames are in, each once.
    pub fn modules(&self) -> Vec<Placed> {
        let runs = self.frames.chunk_by(|a, b| a.placed == b.placed);
        let mut modules: Vec<Placed> = runs.filter_map(|run| run[0].placed.clone()).collect();

        modules.sort_unstable_by_key(|placed| (placed.bias, placed.module.id));
        modules.dedup();
        modules
    }
}
