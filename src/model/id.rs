//! A type of id for each table of a profile, so that one cannot be taken for another.
//!
//! Things of one kind are numbered from 0, in the order in which the records introduce them. In a
//! recording, an id is a plain number.

use serde::{Deserialize, Serialize};

/// A position in a table.
pub trait Id: Copy {
    fn from_index(index: usize) -> Self;
    fn index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl Id for $name {
            #[inline]
            fn from_index(index: usize) -> $name {
                $name(index as u32)
            }

            #[inline]
            fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl From<$name> for u64 {
            fn from(id: $name) -> u64 {
                id.0.into()
            }
        }
    )*};
}

ids! {
    /// A thread of a profile. The kernel's number for a thread is a [`crate::sys::Tid`].
    ThreadId,
    /// A location together with all its callers.
    StackId,
    /// An instruction, or a remark that stands in for a frame.
    LocationId,
    /// Something that threads wait for.
    ObjectId,
    MetricId,
    CounterId,
    ProbeId,
    /// A module of a profile. A module that we have loaded has a `ModuleId` instead.
    ModuleIndex,
    /// A function. The profile numbers these itself, and no record has one.
    FunctionId,
    /// A source file. The profile numbers these itself, and no record has one.
    FileId,
    /// A thread, a stack and a state. The profile numbers these itself, and no record has one.
    CellId,
}
