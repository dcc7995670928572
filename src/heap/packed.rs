//! A stack on its way to being named, in a seventh of the room. A program can allocate from new stacks
//! faster than they are named, and they then wait by the ten thousand.

use crate::module::Placed;
use crate::unwind::{End, Frame, FrameKind, Stack};

/// What naming needs of a frame.
struct PackedFrame {
    address: u64,
    /// Its place among the stack's modules. One beyond them stands for no module.
    module: u32,
    is_return_address: bool,
    guessed: bool,
    is_signal: bool,
}

pub struct PackedStack {
    frames: Box<[PackedFrame]>,
    modules: Box<[Placed]>,
    end: End,
}

impl PackedStack {
    /// The stack has only machine code of the process.
    pub(super) fn of(stack: &Stack) -> PackedStack {
        let modules: Box<[Placed]> = stack.modules().into();
        let pack = |frame: &Frame| {
            let position = modules
                .iter()
                .position(|it| Some(it) == frame.placed.as_ref());
            PackedFrame {
                address: frame.address,
                module: position.unwrap_or(modules.len()) as u32,
                is_return_address: frame.is_return_address,
                guessed: frame.guessed,
                is_signal: frame.is_signal,
            }
        };
        PackedStack {
            frames: stack.frames.iter().map(pack).collect(),
            modules,
            end: stack.end,
        }
    }

    /// The frames have no stack pointers and no frame pointers.
    pub fn unpack(&self) -> Stack {
        let unpack = |frame: &PackedFrame| Frame {
            kind: FrameKind::Native,
            address: frame.address,
            is_return_address: frame.is_return_address,
            placed: self.modules.get(frame.module as usize).cloned(),
            sp: 0,
            fp: None,
            guessed: frame.guessed,
            is_signal: frame.is_signal,
            script: None,
        };
        Stack {
            frames: self.frames.iter().map(unpack).collect(),
            end: self.end,
        }
    }
}
