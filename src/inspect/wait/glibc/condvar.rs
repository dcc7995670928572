//! `pthread_cond_t`. Its futex is not its first field, so the layout decides which variable is
//! named.

use super::{mutex, only};
use crate::inspect::wait::Kind;
use crate::inspect::wait::futex::{Futex, LONG_ALIGNMENT, Meaning, Structure, WORD};

/// In the algorithm with groups, the low bits of these fields are flags, and a count is above them.
const WSEQ_SHIFT: u32 = 1;
const G1_ORIG_SIZE_SHIFT: u32 = 2;
const WREFS_SHIFT: u32 = 3;
/// The same for `g_refs`, `g1_start` and `g_signals`, where references are counted.
const COUNTED_SHIFT: u32 = 1;
/// The bit of `wseq` that is the index of the second group. `g1_start` has it too, where references
/// are counted.
const GROUP_INDEX: u64 = 1;

/// The offsets of fields, which have glibc's own names.
pub enum Layout {
    Sequences(Sequences),
    Groups(Groups),
}

/// One futex, which counts the waits and the wake-ups together.
pub struct Sequences {
    futex: u64,
    total_seq: u64,
    wakeup_seq: u64,
    woken_seq: u64,
    mutex: u64,
}

/// Two groups of waiters with a futex each. Signals go to the first group, and new waiters to the
/// second.
pub struct Groups {
    /// Twice the number of waits so far, plus the index of the second group.
    wseq: u64,
    /// The number of the first group's first wait.
    g1_start: u64,
    g_refs: References,
    /// For the first group, its waiters that have no signal yet. For the second, less those that
    /// gave up.
    g_size: u64,
    /// Four times the size that the first group started with.
    g1_orig_size: u64,
    /// Eight times the number of waiters.
    wrefs: u64,
    g_signals: u64,
}

enum References {
    /// Each group counts its sleepers here, twice. `g1_start` is doubled too, and a futex is 0
    /// without signals.
    Counted(u64),
    /// The field is there, and stays 0. The first group's futex counts on from `g1_start`.
    Unused(u64),
    /// As `Unused`, without the field.
    Removed,
}

/// Up to 2.24.
static WITH_SEQUENCES: Layout = Layout::Sequences(Sequences {
    futex: 4,
    total_seq: 8,
    wakeup_seq: 16,
    woken_seq: 24,
    mutex: 32,
});

/// 2.25 to 2.40.
static WITH_REFERENCES: Layout = Layout::Groups(Groups {
    wseq: 0,
    g1_start: 8,
    g_refs: References::Counted(16),
    g_size: 24,
    g1_orig_size: 32,
    wrefs: 36,
    g_signals: 40,
});

/// RHEL 9 and 10, which took the algorithm of 2.41 and kept the offsets of their own releases.
static WITH_UNUSED_REFERENCES: Layout = Layout::Groups(Groups {
    wseq: 0,
    g1_start: 8,
    g_refs: References::Unused(16),
    g_size: 24,
    g1_orig_size: 32,
    wrefs: 36,
    g_signals: 40,
});

/// From 2.41 on.
static WITHOUT_REFERENCES: Layout = Layout::Groups(Groups {
    wseq: 0,
    g1_start: 8,
    g_refs: References::Removed,
    g_size: 16,
    g1_orig_size: 24,
    wrefs: 28,
    g_signals: 32,
});

static LAYOUTS: [&Layout; 4] = [
    &WITH_SEQUENCES,
    &WITH_REFERENCES,
    &WITH_UNUSED_REFERENCES,
    &WITHOUT_REFERENCES,
];

/// Small counters, read at the wrong offsets, can look possible too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// The fields allow it, if some waiters are on their way out.
    Possible,
    /// Every waiter is accounted for, and no signal is left over.
    Exact,
}

/// `known` is the layout that the process was last seen to have.
pub fn interpret(futex: &Futex, known: &mut Option<&'static Layout>) -> Option<Meaning> {
    let fitting = |least| {
        LAYOUTS
            .into_iter()
            .filter(move |layout| layout.fit(futex) >= Some(least))
    };
    let Some(layout) = only(fitting(Fit::Exact)).or_else(|| only(fitting(Fit::Possible))) else {
        // On its way out of a wait, a thread takes its mutex back.
        return mutex::in_use(futex).or_else(|| known.as_ref()?.meaning(futex));
    };
    *known = Some(layout);

    let requeued = match layout {
        Layout::Sequences(sequences) => sequences.requeued_to(futex),
        Layout::Groups(_) => None,
    };
    let on_condvar = layout.meaning(futex)?;
    Some(requeued.unwrap_or(on_condvar))
}

impl Layout {
    fn meaning(&self, futex: &Futex) -> Option<Meaning> {
        Some(Meaning::at(Kind::Condvar, self.condvar_of(futex)?.start))
    }

    fn condvar_of<'a>(&self, futex: &'a Futex) -> Option<Structure<'a>> {
        let offset = match self {
            Layout::Sequences(sequences) => sequences.futex,
            Layout::Groups(groups) => groups.g_signals + WORD * group_of(futex),
        };
        let condvar = futex.within(offset);
        condvar.is_aligned().then_some(condvar)
    }

    fn fit(&self, futex: &Futex) -> Option<Fit> {
        let condvar = self.condvar_of(futex)?;
        match self {
            Layout::Sequences(sequences) => sequences.fits(condvar)?.then_some(Fit::Exact),
            Layout::Groups(groups) => groups.fit(condvar, futex),
        }
    }
}

/// The index of the group that the thread waits in. The two groups' futexes lie side by side, and
/// the structure is aligned to 8 bytes.
fn group_of(futex: &Futex) -> u64 {
    futex.address % LONG_ALIGNMENT / WORD
}

impl Sequences {
    fn fits(&self, condvar: Structure) -> Option<bool> {
        let total = condvar.long(self.total_seq)?;
        let wakeups = condvar.long(self.wakeup_seq)?;
        let woken = condvar.long(self.woken_seq)?;

        let is_in_order = woken <= wakeups && wakeups <= total;
        let is_counted = condvar.word(self.futex)? == total.wrapping_add(wakeups) as u32;
        Some(is_in_order && is_counted && total > 0 && condvar.long(self.mutex)? != 0)
    }

    /// A broadcast wakes one waiter and moves the others to the mutex's futex, while their calls
    /// still name the old one.
    fn requeued_to(&self, futex: &Futex) -> Option<Meaning> {
        let condvar = futex.within(self.futex);
        let is_none_waiting = condvar.long(self.total_seq)? == condvar.long(self.wakeup_seq)?;
        if !is_none_waiting || futex.is_shared {
            return None;
        }

        mutex::describe(futex.structure_at(condvar.long(self.mutex)?))
    }
}

impl Groups {
    fn fit(&self, condvar: Structure, futex: &Futex) -> Option<Fit> {
        let wseq = condvar.long(self.wseq)?;
        let second = wseq & GROUP_INDEX;
        let first = second ^ GROUP_INDEX;
        let first_size = condvar.word(self.g1_orig_size)? >> G1_ORIG_SIZE_SHIFT;
        let (first_start, signals) = self.first_group(condvar, futex, first)?;

        // Each wait since the first group's last is in the second group, unless it was given up.
        let arrived = (wseq >> WSEQ_SHIFT)
            .checked_sub(first_start)?
            .checked_sub(first_size.into())?;
        let given_up = condvar.word(self.g_size + WORD * second)?.wrapping_neg();
        let in_second = arrived.checked_sub(given_up.into())?;
        let in_first = condvar.word(self.g_size + WORD * first)?;
        let asleep = in_second + u64::from(in_first);
        let waiters = u64::from(condvar.word(self.wrefs)? >> WREFS_SHIFT);

        let in_own_group = if group_of(futex) == second {
            in_second
        } else {
            in_first.into()
        };
        let adds_up = in_own_group > 0 && asleep <= waiters && in_first.max(signals) <= first_size;
        // The first group starts after wait 0 only if there has been a group before it, and no
        // group is empty.
        let is_possible = adds_up && (first_start == 0 || first_size > 0);
        if !is_possible {
            None
        } else if asleep == waiters && signals == 0 {
            Some(Fit::Exact)
        } else {
            Some(Fit::Possible)
        }
    }

    /// The number of the first group's first wait, and how many signals the group has yet to take.
    /// `None` if the references do not suit the layout.
    fn first_group(&self, condvar: Structure, futex: &Futex, first: u64) -> Option<(u64, u32)> {
        let start = condvar.long(self.g1_start)?;
        let signals = condvar.word(self.g_signals + WORD * first)?;

        match self.g_refs {
            References::Counted(offset) => {
                let sleepers = condvar.word(offset + WORD * group_of(futex))? >> COUNTED_SHIFT;
                let names_second_group = start & GROUP_INDEX != first;
                let fits = sleepers > 0 && names_second_group && futex.value == 0;
                fits.then_some((start >> COUNTED_SHIFT, signals >> COUNTED_SHIFT))
            }
            References::Unused(offset) if condvar.long(offset)? != 0 => None,
            References::Unused(_) | References::Removed => {
                Some((start, signals.wrapping_sub(start as u32)))
            }
        }
    }
}
