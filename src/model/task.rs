//! The runtimes that have tasks.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Runtime {
    #[serde(rename = "go")]
    Go,
    #[serde(rename = "asyncio")]
    Asyncio,
    #[serde(rename = "tokio")]
    Tokio,
}

impl Runtime {
    /// What one of its tasks is called.
    pub fn noun(self) -> &'static str {
        match self {
            Runtime::Go => "goroutine",
            Runtime::Asyncio | Runtime::Tokio => "task",
        }
    }
}
