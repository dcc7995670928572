//! Sharing out our file descriptors, so that no part of a run can leave another without any.

use crate::arguments::Arguments;
use rstack_tools::capture::SourcePlan;
use rstack_tools::sys;

/// So many descriptors are left for modules, debug files, exports and the like.
const RESERVED_FILES: u64 = 48;
/// No more than this are shared out, however high the limit is.
const MAX_SHARED_FILES: u64 = 1 << 20;
/// Each event lengthens its thread's context switches a little, and is read twice a second.
const MAX_EVENT_FILES: usize = 4096;
/// For each CPU, a feed of samples takes two rings and two events at least.
const MIN_FEED_FILES_PER_CPU: usize = 4;
/// Each of the three tracepoints takes one for each CPU.
const TRACEPOINT_FILES_PER_CPU: usize = 3;

/// How many descriptors each part of a run may use.
pub struct Budget {
    /// For the feed of perf samples.
    pub feed: usize,
    pub has_tracepoints: bool,
    /// For the child processes that are followed, which take one each.
    pub children: usize,
    /// For counters and sampled events.
    pub events: usize,
    /// The rest, for the files that capturing keeps open between samples.
    pub spare: usize,
}

impl Budget {
    /// The feed first gets the least that it needs. Then each part gets up to half of what is left.
    pub fn new(file_limit: u64, plan: &SourcePlan, arguments: &Arguments) -> Budget {
        let unreserved = file_limit.saturating_sub(RESERVED_FILES);
        let mut left = unreserved.min(MAX_SHARED_FILES) as usize;

        let mut feed = match plan.perf {
            Some(_) => left.min(MIN_FEED_FILES_PER_CPU * sys::own::online_cpus()),
            None => 0,
        };
        left -= feed;

        let for_tracepoints = TRACEPOINT_FILES_PER_CPU * sys::own::online_cpus();
        let is_allowed = plan.perf.is_some_and(|access| access.by_cpu);
        let has_tracepoints = is_allowed && for_tracepoints <= left / 2;
        if has_tracepoints {
            left -= for_tracepoints;
        }

        let children = if arguments.children { left / 2 } else { 0 };
        left -= children;

        let events = (left / 2).min(MAX_EVENT_FILES);
        left -= events;

        // A feed that cannot watch whole CPUs needs events for the threads.
        if plan.perf.is_some_and(|access| !access.by_cpu) {
            let for_threads = left / 2;
            feed += for_threads;
            left -= for_threads;
        }

        Budget {
            feed,
            has_tracepoints,
            children,
            events,
            spare: left,
        }
    }
}
