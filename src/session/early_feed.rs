//! A feed that is opened before a command is started. On a busy machine, the command would
//! otherwise run for tenths of a second without samples while we set up.

use crate::capture::SourcePlan;
use crate::perf::{Feed, FeedOptions};
use crate::sys::Tid;
use log::debug;
use std::sync::{Arc, Mutex};

/// Keeps the feed until the first ticker takes it. The default holds no feed.
#[derive(Clone, Default)]
pub struct EarlyFeed(Arc<Mutex<Option<Feed>>>);

impl EarlyFeed {
    /// Only events on whole CPUs can be opened without a target. If they fail, the ticker tries
    /// again and says why.
    pub fn open(plan: &SourcePlan, rate_hz: f64, children: bool) -> EarlyFeed {
        let Some(access) = plan.perf.filter(|access| access.by_cpu) else {
            return EarlyFeed::default();
        };

        let options = FeedOptions {
            access,
            rate_hz,
            // The command will start in our own cgroup.
            pid: std::process::id() as Tid,
            children,
            files: usize::MAX,
        };
        match Feed::open(options) {
            Ok(feed) => EarlyFeed(Arc::new(Mutex::new(Some(feed)))),
            Err(error) => {
                debug!("cannot open the feed before the command starts: {error}");
                EarlyFeed::default()
            }
        }
    }

    /// Gives the feed once, for the process that has been started.
    pub(super) fn take(&self, pid: Tid) -> Option<Feed> {
        let mut feed = crate::lock(&self.0).take()?;
        feed.set_target(pid);
        Some(feed)
    }
}
