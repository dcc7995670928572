//! What an expert would point at first, in plain words. docs/findings.md states the rules.

mod contention;
mod failures;
mod growing;
mod kind;
mod probes;
mod slow;
mod tasks;
pub mod unknown;

pub use failures::deadlock_text;
pub use growing::{LEAST_TASK_GROWTH, SCARCE_BELOW};
pub use kind::FindingKind;

use super::activity::Activities;
use super::growth::Site;
use super::places::Place;
use super::spots::{self, Spot};
use super::stalls::{self, Stall};
use crate::model::{CellId, FunctionId, MetricId, Micros, ObjectId, StackId, ThreadId};
use crate::profile::{Cell, Deadlock, Profile};

/// Something in a profile that can be looked into.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Thread(ThreadId),
    Lock(ObjectId),
    /// An allocation site.
    Site(StackId),
    Function(FunctionId),
    /// The stack of a finding.
    Stack(StackId),
    /// The stack of a slow call, or of some hits of a probe.
    Hit(StackId),
}

pub struct Finding {
    pub kind: FindingKind,
    /// One sentence, with its cause early. It is not yet safe to print.
    pub text: String,
    pub thread: Option<ThreadId>,
    /// The code to look at.
    pub stack: Option<StackId>,
    /// What tells more than that stack.
    pub subject: Option<Subject>,
}

impl Finding {
    fn new(kind: FindingKind, text: String) -> Finding {
        Finding {
            kind,
            text,
            thread: None,
            stack: None,
            subject: None,
        }
    }

    fn at(self, thread: ThreadId, stack: StackId) -> Finding {
        Finding {
            thread: Some(thread),
            stack: Some(stack),
            ..self
        }
    }

    fn about(self, subject: Subject) -> Finding {
        Finding {
            subject: Some(subject),
            ..self
        }
    }
}

/// The part of a profile that is to be judged.
pub struct Case<'a> {
    pub profile: &'a Profile,
    pub cells: &'a [CellId],
    /// The metric that the user looks at.
    pub metric: MetricId,
    pub sites: &'a [Site],
}

/// All that we conclude from a [`Case`].
pub struct Diagnosis {
    pub activities: Activities,
    /// The heaviest comes first.
    pub spots: Vec<Spot>,
    /// The longest comes first.
    pub stalls: Vec<Stall>,
    /// The gravest comes first.
    pub findings: Vec<Finding>,
}

impl Diagnosis {
    pub fn new(case: &Case) -> Diagnosis {
        let activities = Activities::new(case.profile);
        let spots = spots::spots(case.profile, case.cells, &activities);
        let stalls = stalls::stalls(case.profile, case.cells, &activities);

        let mut finder = Finder {
            case,
            profile: case.profile,
            activities: &activities,
            spots: &spots,
            stalls: &stalls,
            findings: Vec::new(),
        };
        finder.find_failures();
        finder.find_slowness();
        finder.find_growth();
        finder.find_among_tasks();
        finder.find_among_probes();
        finder.find_unknowns();

        let mut findings = finder.findings;
        findings.sort_by_key(|finding| finding.kind);
        Diagnosis {
            activities,
            spots,
            stalls,
            findings,
        }
    }
}

/// The text of the finding for these stalls, which have one cause. The longest comes first.
pub fn describe_stalls(profile: &Profile, activities: &Activities, stalls: &[&Stall]) -> String {
    with_finder(profile, activities, |finder| finder.stall(stalls).text)
}

/// The same for a deadlock.
pub fn describe_deadlock(profile: &Profile, deadlock: &Deadlock) -> String {
    let finding = with_finder(profile, &Activities::new(profile), |it| {
        it.deadlock(deadlock)
    });
    finding.map(|finding| finding.text).unwrap_or_default()
}

/// Such a finder can describe what it is given, and finds nothing by itself.
fn with_finder<T>(profile: &Profile, activities: &Activities, ask: impl FnOnce(&Finder) -> T) -> T {
    let case = Case {
        profile,
        cells: &[],
        metric: crate::model::metric::WALL,
        sites: &[],
    };
    ask(&Finder {
        case: &case,
        profile,
        activities,
        spots: &[],
        stalls: &[],
        findings: Vec::new(),
    })
}

/// Each of the other files adds some kinds of findings to this.
struct Finder<'a> {
    case: &'a Case<'a>,
    profile: &'a Profile,
    activities: &'a Activities,
    spots: &'a [Spot],
    stalls: &'a [Stall],
    findings: Vec<Finding>,
}

impl Finder<'_> {
    /// `LWP 4312 "worker"`.
    fn thread_title(&self, thread: ThreadId) -> String {
        self.profile.threads[thread].title()
    }

    /// `LWP 4312 "worker" (and 2 more)`.
    fn threads_title(&self, first: ThreadId, count: usize) -> String {
        match count {
            ..=1 => self.thread_title(first),
            _ => format!("{} (and {} more)", self.thread_title(first), count - 1),
        }
    }

    fn place(&self, stack: StackId) -> Place {
        self.activities.place(self.profile, stack)
    }

    /// "transfer at bank.c:41 < teller at bank.c:60".
    fn describe_place(&self, stack: StackId) -> String {
        self.place(stack).describe(self.profile)
    }

    fn describe_wait(&self, cell: Cell) -> String {
        self.activities.describe(self.profile, cell)
    }

    /// How many threads, on average, a sum of their time stands for.
    fn mean_threads(&self, time: Micros) -> f64 {
        time as f64 / self.profile.duration().max(1) as f64
    }
}
