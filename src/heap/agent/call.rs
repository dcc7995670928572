//! What all handlers have in common: a call's arguments, the real function, and the outcome.

use crate::protocol::Function;
use crate::{get, ring, table};

/// What a handler has made of a call. Unless the call is done, the hook goes on to jump to the real
/// function.
#[repr(C)]
pub struct Outcome {
    result: u64,
    is_done: u64,
}

pub const PASS_ON: Outcome = Outcome {
    result: 0,
    is_done: 0,
};

pub fn done(result: u64) -> Outcome {
    Outcome { result, is_done: 1 }
}

pub type Arguments = [u64; 6];

#[inline(always)]
pub fn call(function: &Function, &[a, b, c, d, e, f]: &Arguments) -> u64 {
    type Any = extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64;
    // SAFETY: it is the address of a function that takes at most six integers.
    unsafe { core::mem::transmute::<u64, Any>(get(&function.callee))(a, b, c, d, e, f) }
}

#[inline(always)]
pub fn index_of(function: &Function) -> usize {
    (core::ptr::from_ref(function).addr() - table().functions.as_ptr().addr())
        / size_of::<Function>()
}

#[inline(always)]
pub fn report(event: u8, function: &Function, address: u64, size: u64) -> bool {
    ring::report(event, index_of(function), address, size)
}

impl Function {
    /// Whether it has any of these [`traits`](crate::hookable::traits).
    #[inline(always)]
    pub fn has(&self, traits: u64) -> bool {
        get(&self.traits) & traits != 0
    }
}
