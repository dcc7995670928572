//! Stacks on their way to being named, at four bytes a frame. A program can allocate from new stacks
//! faster than they are named, and they then wait by the ten thousand.

use crate::module::Placed;
use crate::unwind::{End, Frame, FrameKind, Stack};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};

/// What naming needs of a frame.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PackedFrame {
    address: u64,
    /// Its place among the stack's modules. One beyond them stands for no module.
    module: u32,
    is_return_address: bool,
    guessed: bool,
    is_signal: bool,
}

/// Each frame that has been packed, once.
type Frames = Arc<Mutex<Vec<PackedFrame>>>;

#[derive(Default)]
pub(super) struct Packer {
    frames: Frames,
    indices: FxHashMap<PackedFrame, u32>,
}

impl Packer {
    /// The stack has only machine code of the process.
    pub fn pack(&mut self, stack: &Stack) -> PackedStack {
        let modules: Box<[Placed]> = stack.modules().into();
        let index_of = |frame: &Frame| {
            let position = modules
                .iter()
                .position(|it| Some(it) == frame.placed.as_ref());
            let packed = PackedFrame {
                address: frame.address,
                module: position.unwrap_or(modules.len()) as u32,
                is_return_address: frame.is_return_address,
                guessed: frame.guessed,
                is_signal: frame.is_signal,
            };
            *self.indices.entry(packed).or_insert_with(|| {
                let mut frames = crate::lock(&self.frames);
                frames.push(packed);
                frames.len() as u32 - 1
            })
        };
        PackedStack {
            indices: stack.frames.iter().map(index_of).collect(),
            frames: Arc::clone(&self.frames),
            modules,
            end: stack.end,
        }
    }
}

pub struct PackedStack {
    frames: Frames,
    indices: Box<[u32]>,
    modules: Box<[Placed]>,
    end: End,
}

impl PackedStack {
    /// The frames have no stack pointers and no frame pointers.
    pub fn unpack(&self) -> Stack {
        let frames = crate::lock(&self.frames);
        let unpack = |&index: &u32| {
            let frame = frames[index as usize];
            Frame {
                kind: FrameKind::Native,
                address: frame.address,
                is_return_address: frame.is_return_address,
                placed: self.modules.get(frame.module as usize).cloned(),
                sp: 0,
                fp: None,
                guessed: frame.guessed,
                is_signal: frame.is_signal,
                script: None,
            }
        };
        Stack {
            frames: self.indices.iter().map(unpack).collect(),
            end: self.end,
        }
    }
}
