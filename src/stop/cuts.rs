//! The system calls that our stops have cut short. The list is kept for the whole program, whoever made the stop.

use crate::sys::Tid;
use std::sync::Mutex;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub tid: Tid,
    /// The name of the call.
    pub call: &'static str,
}

static UNREPORTED: Mutex<Vec<Cut>> = Mutex::new(Vec::new());

pub(super) fn add(cut: Cut) {
    crate::lock(&UNREPORTED).push(cut);
}

/// The cuts that have been made since the last call.
pub fn take_new() -> Vec<Cut> {
    std::mem::take(&mut crate::lock(&UNREPORTED))
}
