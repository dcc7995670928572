//! What the views show, worked out from a copy of the profile on a thread of its own.
//!
//! The thread that draws never touches the live profile and never sums it up, so a key is answered
//! at once however large the profile is. Until the new figures come, it shows the old ones.

pub mod detail;
pub mod summary;
pub mod threads;
pub mod window;
mod worker;

pub use rstack_tools::analysis::findings::Subject;
pub use worker::{Source, Worker};

use detail::Detail;
use std::sync::Arc;
use summary::{Scope, Summary};

/// Which figures the UI wants.
#[derive(Clone, PartialEq)]
pub struct Query {
    pub scope: Scope,
    /// What the user has drilled into.
    pub subject: Option<Subject>,
    /// While this is set, the worker keeps its copy of the profile and takes no new one.
    pub is_paused: bool,
}

/// The figures that answer a query.
#[derive(Clone)]
pub struct Figures {
    pub query: Query,
    pub summary: Arc<Summary>,
    pub detail: Arc<Detail>,
}
