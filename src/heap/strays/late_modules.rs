//! Libraries that are loaded after the attach can rule a check out, as those before it can.

use crate::heap::accounting::Accounting;
use crate::heap::plan::Plan;
use crate::heap::stray_plan::restrict;
use crate::model::misuse::StrayChecks;
use crate::module::{ModuleId, Placed};
use rustc_hash::FxHashSet;
use std::time::{Duration, Instant};

/// The mappings are read for this at most so often, and in one part in so many of the time.
const LEAST_INTERVAL: Duration = Duration::from_millis(200);
const REST_FACTOR: u32 = 100;

pub struct LateModules {
    /// Those that are still possible.
    pub checks: StrayChecks,
    allocator: Placed,
    known: FxHashSet<ModuleId>,
    next_look: Instant,
}

impl LateModules {
    pub fn new(plan: &Plan) -> LateModules {
        LateModules {
            checks: plan.strays.checks,
            allocator: plan
                .allocator_library
                .as_ref()
                .unwrap_or(&plan.libc)
                .clone(),
            known: plan.modules.iter().map(|it| it.module.id).collect(),
            next_look: Instant::now(),
        }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next_look
    }

    pub fn look(&mut self, accounting: &mut Accounting) {
        let began = Instant::now();
        let space = accounting.sites.space();
        space.refresh();

        for placed in space.modules() {
            if self.known.insert(placed.module.id)
                && placed.module.name != self.allocator.module.name
            {
                let notes = restrict(&mut self.checks, &placed, &self.allocator);
                notes.into_iter().for_each(|note| accounting.note(note));
            }
        }
        self.next_look = Instant::now() + LEAST_INTERVAL.max(REST_FACTOR * began.elapsed());
    }
}
