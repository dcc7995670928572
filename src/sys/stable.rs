//! Bytes that gimli may keep pointers into.

use bytes::Bytes;
use std::ops::Deref;
use std::rc::Rc;

/// gimli clones its reader for nearly every attribute. The `Rc` spares each clone the atomic count
/// of `Bytes`.
#[derive(Clone, Debug)]
pub struct StableBytes(Rc<Bytes>);

impl From<Bytes> for StableBytes {
    fn from(bytes: Bytes) -> StableBytes {
        StableBytes(Rc::new(bytes))
    }
}

impl Deref for StableBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: a `Bytes` that is never changed always gives the same slice, and this one does not move
// with its `Rc`.
unsafe impl gimli::StableDeref for StableBytes {}
// SAFETY: a clone shares the same `Bytes`.
unsafe impl gimli::CloneStableDeref for StableBytes {}
