//! The frame in which a DWARF expression is worked out.

use super::operations::Borrowed;
use crate::module::Placed;
use crate::unwind::{Frame, Recovered};

#[derive(Clone, Copy)]
pub struct Context<'c> {
    pub placed: &'c Placed,
    /// The frames from this one outwards. There are none for a global.
    pub frames: &'c [Frame],
    /// The registers of each of those frames.
    pub(super) recovered: &'c [Recovered],
    /// The frame inside this one.
    pub(super) callee: Option<&'c Frame>,
    /// Above 0, the function meant is not the frame's, but the one so many tail calls earlier,
    /// whose frame is gone.
    pub(super) tail_calls_back: usize,
    /// Where the variable will be once the frame's call has returned.
    pub(super) after_call: Option<Borrowed<'c>>,
    /// How many expressions are waiting for the result of this one.
    pub(super) nesting: u32,
}

impl<'c> Context<'c> {
    pub fn global(placed: &'c Placed) -> Context<'c> {
        Context {
            placed,
            frames: &[],
            recovered: &[],
            callee: None,
            tail_calls_back: 0,
            after_call: None,
            nesting: 0,
        }
    }

    /// `None` if there is no frame with this index, or it is in no module.
    pub fn of_frame(
        frames: &'c [Frame],
        recovered: &'c [Recovered],
        index: usize,
    ) -> Option<Context<'c>> {
        let placed = frames.get(index)?.placed.as_ref()?;
        Some(Context {
            frames: &frames[index..],
            recovered: &recovered[index..],
            callee: frames[..index].last(),
            ..Context::global(placed)
        })
    }

    pub(super) fn caller(&self) -> Option<Context<'c>> {
        Some(Context {
            nesting: self.nesting,
            ..Context::of_frame(self.frames, self.recovered, 1)?
        })
    }

    pub(super) fn before_tail_call(&self) -> Context<'c> {
        Context {
            tail_calls_back: self.tail_calls_back + 1,
            after_call: None,
            ..*self
        }
    }

    /// Whether a tail call has reused the frame and the registers of the function that is meant.
    pub(super) fn is_frame_gone(&self) -> bool {
        self.tail_calls_back > 0
    }

    /// The address that location lists are asked for.
    pub fn instruction(&self) -> Option<u64> {
        Some(self.frames.first()?.svma()?.0)
    }

    /// A general register of this frame, if unwinding has recovered it.
    pub(super) fn register(&self, register: gimli::Register) -> Option<u64> {
        self.recovered.first()?.registers.get(register)
    }

    /// The canonical frame address: the stack pointer as it was before the call into this frame.
    pub(super) fn cfa(&self) -> Option<u64> {
        self.recovered.first()?.cfa
    }
}
