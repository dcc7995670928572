//! Following every path from one instruction to the end of its function, to see what each would
//! first do with each lock. A thread holds a lock that all paths release without taking it.

use super::code::{Code, Role};
use crate::arch::code::atomic_in_helper;
use crate::arch::machine::{Machine, Step, Target, Update};
use crate::inspect::wait::Route;
use crate::module::Placed;
use rustc_hash::FxHashSet;
use std::collections::VecDeque;

/// How deeply calls are followed. Unoptimised Rust takes six calls to drop a guard.
const MAX_DEPTH: usize = 10;
/// A path leaves a loop that it has gone round so often.
const MAX_ROUNDS: usize = 8;
/// So many bytes of the stack are forgotten where a function that is not followed gets a pointer.
const MOST_WRITTEN: u64 = 32;
/// A pointer counts as one into the frame if it is at most this far above the stack pointer.
const LARGEST_FRAME: u64 = 1 << 16;
/// Stands for the exception in a landing pad. The cleanup ends where a function is given it.
pub const EXCEPTION: u64 = 0xe8ce_9710_e8ce_9710;

/// What the `RwLock` of Rust's std adds to its state when the writer leaves. Any other subtraction
/// from an rwlock is a reader's, but for parking_lot's writer.
const STD_WRITER_LEAVES: i64 = -((1 << 30) - 1);
const PARKING_LOT_WRITER_LEAVES: i64 = -8;

/// Has a bit for each index of some [`Locks`].
pub type LockSet = u64;

/// The addresses that a thread's code has been seen to treat as locks. Further ones are ignored once
/// a [`LockSet`] is full.
#[derive(Default)]
pub struct Locks(Vec<u64>);

impl Locks {
    /// The set of the lock at an address, which is added if it is new.
    pub fn at(&mut self, address: Option<u64>) -> LockSet {
        let Some(address) = address else { return 0 };
        let known = self.0.iter().position(|&lock| lock == address);
        if known.is_none() && self.0.len() == LockSet::BITS as usize {
            return 0;
        }

        1 << known.unwrap_or_else(|| {
            self.0.push(address);
            self.0.len() - 1
        })
    }

    /// The members of a set, each as a set of its own and as an address.
    pub fn members(&self, set: LockSet) -> impl Iterator<Item = (LockSet, u64)> {
        let all = self.0.iter().enumerate();
        all.map(|(index, &address)| (1 << index, address))
            .filter(move |(lock, _)| set & lock != 0)
    }
}

/// The most instructions that are followed for a frame, and for one of its calls.
fn budgets(route: Route) -> (usize, usize) {
    match route {
        Route::Cleanup => (10_000, 2_000),
        Route::Onwards => (3_000, 400),
    }
}

/// What the paths do first with each lock.
#[derive(Clone, Copy, Default)]
pub struct Effects {
    released: LockSet,
    /// Those of `released` that look like a reader's.
    pub shared: LockSet,
    pub taken: LockSet,
    /// Some path ends without releasing these.
    kept: LockSet,
    /// Some path takes one of Rust's mutexes at a known address.
    pub takes_known_lock: bool,
    /// Some path releases more locks than it has taken, at addresses that are not known.
    pub releases_unknown: bool,
}

impl Effects {
    pub fn held(self) -> LockSet {
        self.released & !self.taken & !self.kept
    }

    /// The same effects, with their locks numbered as in another list.
    pub fn renumbered(self, from: &Locks, to: &mut Locks) -> Effects {
        let mut renumber = |set| from.members(set).map(|(_, lock)| to.at(Some(lock))).sum();
        Effects {
            released: renumber(self.released),
            shared: renumber(self.shared),
            taken: renumber(self.taken),
            kept: renumber(self.kept & self.released),
            ..self
        }
    }

    /// For paths that were followed without knowing any register: whether a thread could hold a
    /// lock there.
    pub fn can_hold(self) -> bool {
        self.releases_unknown || self.released & !self.taken != 0
    }
}

#[derive(Clone)]
struct Path {
    machine: Machine,
    /// The locks that it has taken or released.
    decided: LockSet,
    /// How many locks it has taken at addresses that are not known, and not released since.
    unknown_taken: u32,
    /// The branches that it has passed with a known condition.
    branches: Vec<u64>,
}

/// The paths through one call of a function.
#[derive(Default)]
struct Search {
    depth: usize,
    open: VecDeque<Path>,
    /// The branches at which paths have parted, with the locks that they had decided.
    forks: FxHashSet<(u64, LockSet)>,
    effects: Effects,
    returned: Vec<Machine>,
    /// A path was given up that may return too.
    is_partial: bool,
}

/// Whether a path goes on after an instruction.
type Flow = std::ops::ControlFlow<()>;

/// Follows the code of one frame. It stays within the frame's module.
pub struct Follower<'a> {
    pub placed: &'a Placed,
    pub code: &'a mut Code,
    pub route: Route,
    pub locks: &'a mut Locks,
    pub load: &'a mut dyn FnMut(u64) -> Option<u64>,
}

impl Follower<'_> {
    pub fn follow(&mut self, machine: Machine) -> Effects {
        let (mut budget, _) = budgets(self.route);
        let start = Path {
            machine,
            decided: 0,
            unknown_taken: 0,
            branches: Vec::new(),
        };
        self.search(start, 0, &mut budget).effects
    }

    /// Paths take turns at each fork, so that the budget goes to the nearest code.
    fn search(&mut self, start: Path, depth: usize, left: &mut usize) -> Search {
        let mut search = Search {
            depth,
            ..Search::default()
        };
        search.open.push_back(start);

        while let Some(mut path) = search.open.pop_front() {
            while self.step(&mut path, &mut search, left).is_continue() {}
        }
        search
    }

    fn step(&mut self, path: &mut Path, search: &mut Search, left: &mut usize) -> Flow {
        if *left == 0 {
            search.is_partial = true;
            return Flow::Break(());
        }
        *left -= 1;

        let at = path.machine.pc;
        let instruction = self.code.instruction_at(self.placed.svma(at), at);
        match path.machine.step(instruction, self.load) {
            Step::Plain | Step::Pause => Flow::Continue(()),
            Step::Trap => Flow::Break(()),
            Step::Return => search.end(path),
            Step::Branch { target, is_taken } => search.branch(path, at, target, is_taken),
            Step::Atomic { address, update } => {
                self.update(address, update, path, &mut search.effects);
                Flow::Continue(())
            }
            Step::Jump(target) => self.jump(target, path, search),
            Step::Call(_) if path.machine.arguments()[0] == Some(EXCEPTION) => search.end(path),
            Step::Call(_) if !self.can_return(at, &path.machine) => Flow::Break(()),
            Step::Call(target) => self.call(target, path, search, left),
        }
    }

    /// Whether the compiler expects the call at an address to return. Following one that panics
    /// would only use up the budget.
    fn can_return(&mut self, call: u64, after: &Machine) -> bool {
        let function = self.code.function_at(self.placed.svma(call));
        if function.is_some_and(|it| !it.can_resume_at(self.placed.svma(after.pc))) {
            return false;
        }

        let mut step_at = |pc| {
            let instruction = self.code.instruction_at(self.placed.svma(pc), pc);
            Machine::default().step(instruction, &mut |_| None)
        };
        match step_at(after.pc) {
            Step::Jump(Target::Address(next)) => step_at(next) != Step::Trap,
            step => step != Step::Trap,
        }
    }

    fn update(
        &mut self,
        address: Option<u64>,
        update: Update,
        path: &mut Path,
        effects: &mut Effects,
    ) {
        match update {
            Update::Swap(Some(0))
            | Update::CompareAndSwap(Some(0))
            | Update::Add(Some(STD_WRITER_LEAVES | PARKING_LOT_WRITER_LEAVES)) => {
                self.release(address, path, effects);
            }
            Update::Add(Some(..0)) => effects.shared |= self.release(address, path, effects),
            Update::Other => effects.taken |= self.decide(address, path),
            _ => {
                // With the thread's own registers, this may turn out to be a release.
                effects.releases_unknown |=
                    matches!(update, Update::Swap(None) | Update::Add(None));
                effects.takes_known_lock |=
                    address.is_some() && update == Update::CompareAndSwap(Some(1));
                self.take(address, path, effects);
            }
        }
    }

    fn take(&mut self, address: Option<u64>, path: &mut Path, effects: &mut Effects) {
        path.unknown_taken += u32::from(address.is_none());
        effects.taken |= self.decide(address, path);
    }

    fn release(&mut self, address: Option<u64>, path: &mut Path, effects: &mut Effects) -> LockSet {
        if address.is_none() {
            effects.releases_unknown |= path.unknown_taken == 0;
            path.unknown_taken = path.unknown_taken.saturating_sub(1);
        }

        let lock = self.decide(address, path);
        effects.released |= lock;
        lock
    }

    /// The lock at an address, unless the path has met it before.
    fn decide(&mut self, address: Option<u64>, path: &mut Path) -> LockSet {
        let lock = self.locks.at(address) & !path.decided;
        path.decided |= lock;
        lock
    }

    /// Applies a call of the C library's locks. Returns whether it was one.
    fn apply_role(&mut self, target: Target, path: &mut Path, effects: &mut Effects) -> bool {
        let (Target::Address(address) | Target::Slot(address)) = target else {
            return false;
        };
        let Some(role) = self.code.role_at(self.placed.svma(address)) else {
            return false;
        };

        let [first, second, ..] = path.machine.arguments();
        match role {
            Role::Takes => self.take(first, path, effects),
            Role::ReleasesMutex => _ = self.release(first, path, effects),
            Role::ReleasesRwlock => effects.shared |= self.release(first, path, effects),
            Role::AwaitsCondition => _ = self.release(second, path, effects),
        }
        path.machine.skip_call();
        true
    }

    /// Where a call or a jump leads, if that is code of this module.
    fn destination(&mut self, target: Target) -> Option<u64> {
        let address = match target {
            Target::Address(address) => address,
            Target::Slot(slot) => (self.load)(slot)?,
            Target::Unknown => return None,
        };
        let (elf, svma) = (&self.placed.module.elf, self.placed.svma(address));

        // The other way through an atomic helper is a loop that comes to the same.
        let skipped = atomic_in_helper(elf.bytes_at(svma)).unwrap_or(0);
        elf.is_code(svma).then_some(address.wrapping_add(skipped))
    }

    fn jump(&mut self, target: Target, path: &mut Path, search: &mut Search) -> Flow {
        // A jump to another function takes the place of a call and a return.
        let is_tail_call = self.apply_role(target, path, &mut search.effects);
        match self.destination(target) {
            Some(address) if !is_tail_call => {
                path.machine.pc = address;
                Flow::Continue(())
            }
            _ => {
                search.is_partial = true;
                search.end(path)
            }
        }
    }

    fn call(
        &mut self,
        target: Target,
        path: &mut Path,
        search: &mut Search,
        left: &mut usize,
    ) -> Flow {
        if self.apply_role(target, path, &mut search.effects) {
            return Flow::Continue(());
        }
        let Some(function) = self
            .destination(target)
            .filter(|_| search.depth < MAX_DEPTH)
        else {
            self.skip_call(&mut path.machine);
            return Flow::Continue(());
        };

        let mut inner = Path {
            machine: path.machine.clone(),
            branches: Vec::new(),
            ..*path
        };
        inner.machine.enter(function);
        let allowed = budgets(self.route).1.min(*left - *left / 4);
        let mut unused = allowed;
        let mut called = self.search(inner, search.depth + 1, &mut unused);
        *left -= allowed - unused;

        search.add_call(path, called.effects);
        match (called.returned.len(), called.is_partial) {
            (0, false) => return Flow::Break(()),
            (1, false) => {
                let return_address = path.machine.pc;
                path.machine = called.returned.remove(0);
                path.machine.pc = return_address;
            }
            _ => self.skip_call(&mut path.machine),
        }
        Flow::Continue(())
    }

    /// A function may return a guard through a pointer, to a slot that still has an older one. A
    /// cleanup makes no guards.
    fn skip_call(&self, machine: &mut Machine) {
        if let (Route::Onwards, Some(sp)) = (self.route, machine.sp()) {
            for pointer in machine.arguments().into_iter().flatten() {
                if pointer.wrapping_sub(sp) < LARGEST_FRAME {
                    machine.forget_memory(pointer, MOST_WRITTEN);
                }
            }
        }
        machine.skip_call();
    }
}

impl Search {
    fn end(&mut self, path: &Path) -> Flow {
        self.effects.kept |= !path.decided;
        self.returned.push(path.machine.clone());
        Flow::Break(())
    }

    fn branch(&mut self, path: &mut Path, at: u64, target: u64, is_taken: Option<bool>) -> Flow {
        let rounds = path.branches.iter().filter(|&&branch| branch == at).count();
        if let Some(is_taken) = is_taken
            && rounds < MAX_ROUNDS
        {
            path.branches.push(at);
            if is_taken {
                path.machine.pc = target;
            }
            return Flow::Continue(());
        }

        if self.forks.insert((at, path.decided)) {
            let mut taken = path.clone();
            taken.machine.pc = target;
            self.open.extend([path.clone(), taken]);
        } else {
            self.is_partial = true;
        }
        Flow::Break(())
    }

    fn add_call(&mut self, path: &mut Path, called: Effects) {
        let effects = &mut self.effects;
        effects.released |= called.released;
        effects.shared |= called.shared;
        effects.taken |= called.taken;
        effects.kept |= called.kept & called.released;
        effects.takes_known_lock |= called.takes_known_lock;
        effects.releases_unknown |= called.releases_unknown;
        path.decided |= called.released | called.taken;
    }
}
