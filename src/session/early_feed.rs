//! A feed that is opened before a command is started. On a busy machine, the command would
//! otherwise run for tenths of a second without samples while we set up.

use crate::capture::Plan;
use crate::perf::{Feed, FeedOptions};
use crate::sys::Tid;
use std::sync::{Arc, Mutex};

/// The default holds no feed.
#[derive(Clone, Default)]
pub struct EarlyFeed(Arc<Mutex<Option<Feed>>>);

impl EarlyFeed {
    /// Only events on whole CPUs can be opened without a target. If they fail, the ticker tries
    /// again and says why.
    pub fn open(plan: &Plan, rate_hz: f64, children: bool) -> EarlyFeed {
        // The command will start in our own cgroup.
        let pid = std::process::id() as Tid;
        let open = |access| {
            Feed::open(FeedOptions {
                access,
                rate_hz,
                pid,
                children,
                files: usize::MAX,
            })
            .ok()
        };
        EarlyFeed(Arc::new(Mutex::new(
            plan.perf.filter(|access| access.by_cpu).and_then(open),
        )))
    }

    /// Gives the feed once, for the process that has been started.
    pub(super) fn take(&self, pid: Tid) -> Option<Feed> {
        let mut feed = crate::lock(&self.0).take()?;
        feed.set_target(pid);
        Some(feed)
    }
}
