//! The words of the shared memory, for those who do not take from the ring. The target can write
//! anything there.

use super::check_tables::{CHECKS, Checks};
use super::protocol::Control;
use crate::sys::shared::Shared;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

#[derive(Clone)]
pub struct Words(pub Arc<Shared>);

impl Words {
    pub fn at(&self, offset: usize) -> &AtomicU64 {
        &self.0.words()[offset / 8]
    }

    pub fn get(&self, offset: usize) -> u64 {
        self.at(offset).load(Acquire)
    }

    pub fn set(&self, offset: usize, value: u64) {
        self.at(offset).store(value, Release);
    }

    /// The position in the ring up to which hooks have reserved room.
    pub fn head(&self) -> u64 {
        self.get(offset_of!(Control, head))
    }

    pub fn set_quarantine(&self, state: u64) {
        self.set(CHECKS + offset_of!(Checks, drained), 0);
        self.set(CHECKS + offset_of!(Checks, quarantine), state);
    }
}
