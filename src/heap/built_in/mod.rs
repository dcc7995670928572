//! An allocator that is part of the program. Calls to it pass no GOT slot, so each of its entries gets
//! a [detour](crate::arch::detour) instead.

mod calls;
mod layout;

pub use layout::{Layout, Patch, free_place_near};

use super::hookable::{FUNCTIONS, Family, Hookable, Role};
use super::unhooked::{self, Unhooked};
use crate::arch::detour::{Code, Detour, Needs};
use crate::elf::Svma;
use crate::module::Placed;
use crate::module::symtab::{Binding, Symbol};
use crate::text;
use calls::{CallGraph, code_of, function_at};
use rustc_hash::{FxHashMap, FxHashSet};

/// How the names of the allocators' own functions start.
const OWN_PREFIXES: [&str; 10] = [
    "je_",
    "_rjem_",
    "mi_",
    "_mi_",
    "tc_",
    "_ZN8tcmalloc",
    "_Z20TCMalloc",
    "_Z22TCMalloc",
    "__malloc_",
    "tcache_",
];
/// An operator that does the allocator's work calls into its inside by a helper at most.
const OPERATOR_DEPTH: usize = 2;
/// A plain allocation or free that hands its work over to another entry does so within this many calls.
/// Further in, an allocator calls itself only for blocks of its own, which is not worth a wrapper.
const HANDOVER_DEPTH: usize = 3;

#[derive(Clone)]
pub struct BuiltIn {
    pub placed: Placed,
    pub entries: Vec<Entry>,
    /// The starts of the functions that the entries lead to, and of the entries themselves.
    inside: FxHashSet<u64>,
    pub unhooked: Vec<Unhooked>,
}

/// A function that gets a detour.
#[derive(Clone)]
pub struct Entry {
    /// Its position in [`FUNCTIONS`].
    pub row: usize,
    detour: Detour,
    /// It can lead to another entry of its kind. Its hook then leaves a frame on the stack, by which
    /// the inner call is told from one of the program's.
    is_wrapped: bool,
    /// For a `new` that throws, the row of a function that does the same and does not.
    quiet_row: Option<usize>,
}

/// A function that has a row.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    row: usize,
    symbol: Symbol<'a>,
    code: Code<'a>,
}

impl Candidate<'_> {
    fn function(&self) -> &'static Hookable {
        &FUNCTIONS[self.row]
    }
}

/// Which of the rows a program's own functions may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Those with a prefix. Its `malloc` is a library's, unless it hides one of its own.
    Prefixed,
    /// All, since its `malloc` is the whole process's.
    Everything,
}

impl BuiltIn {
    /// `None` if the program has no allocator that we know.
    pub fn find(placed: &Placed, scope: Scope) -> Result<Option<BuiltIn>, String> {
        let module = &placed.module;
        if !module.symbols().is_full || module.from_memory {
            return match scope {
                Scope::Prefixed => Ok(None),
                _ => Err("its allocator is built into the program, and hooking that needs the program's \
                          symbols: install its debug package, or give --debuginfo-path DIR".into()),
            };
        }

        let mut candidates = candidates(placed, scope);
        let is_plain = |it: &Candidate| it.function().family == Family::Malloc;
        if !candidates.iter().any(is_plain) {
            return Ok(None);
        }

        let mut planner = Planner {
            placed,
            graph: CallGraph::new(placed),
            starts: candidates.iter().map(|it| it.code.address).collect(),
            unhooked: Vec::new(),
            essential: None,
        };
        planner.drop_mere_callers(&mut candidates);
        let entries = planner.entries(&candidates);
        if let Some(essential) = planner.essential {
            return Err(format!(
                "its allocator is built into the program, and cannot be patched safely: {essential}"
            ));
        }
        if !entries
            .iter()
            .any(|it| FUNCTIONS[it.row].role == Role::Free)
        {
            return Ok(None);
        }

        let mut inside = planner.starts.clone();
        for candidate in candidates.iter().filter(|it| is_plain(it)) {
            inside.extend(
                planner
                    .graph
                    .reached(candidate.code.address, usize::MAX, |_| false),
            );
        }
        let mut built_in = BuiltIn {
            placed: placed.clone(),
            entries,
            inside,
            unhooked: planner.unhooked,
        };
        let others = built_in.other_ways_in(&planner.starts);
        built_in.unhooked.extend(others);
        Ok(Some(built_in))
    }

    /// Whether the code at an address is the allocator's own.
    pub fn is_inside(&self, address: u64) -> bool {
        function_at(&self.placed, address).is_some_and(|symbol| {
            let has_prefix = |prefix: &&str| symbol.name().starts_with(prefix.as_bytes());
            self.inside
                .contains(&self.placed.address(Svma(symbol.start)))
                || OWN_PREFIXES.iter().any(has_prefix)
        })
    }

    /// The functions of the allocator that have no row, and that the program refers to.
    fn other_ways_in(&self, with_rows: &FxHashSet<u64>) -> Vec<Unhooked> {
        let (placed, elf) = (&self.placed, &self.placed.module.elf);
        let mut ways: FxHashMap<u64, &str> = FxHashMap::default();
        for symbol in placed
            .module
            .symbols()
            .all()
            .filter(|it| it.binding != Binding::Stub)
        {
            let start = placed.address(Svma(symbol.start));
            if let Ok(name) = str::from_utf8(symbol.name())
                && unhooked::is_way_in(name)
                && !with_rows.contains(&start)
            {
                ways.insert(start, name);
            }
        }

        let segments = elf
            .segments
            .iter()
            .filter(|it| it.is_load() && it.executable);
        let code = segments.map(|segment| Code {
            bytes: elf.segment_bytes(segment),
            address: placed.address(Svma(segment.address)),
        });
        let from_code = code.flat_map(Code::possible_references);
        let from_code = from_code
            .filter(|(place, target)| ways.contains_key(target) && !self.is_inside(*place));
        let from_data = elf.relocated_addresses().map(|it| placed.address(it));

        let used = from_code.map(|(_, target)| target).chain(from_data);
        let used: FxHashSet<&str> = used
            .filter_map(|target| ways.get(&target).copied())
            .collect();
        used.into_iter().map(Unhooked::unknown).collect()
    }
}

/// The program's functions that have rows, each under one name: the first that is no operator's.
fn candidates<'a>(placed: &'a Placed, scope: Scope) -> Vec<Candidate<'a>> {
    // Any program may have a `mi_free` of its own, with arguments that a hook would not pass on.
    let proved: Vec<&str> = placed.module.allocators_by_text().collect();

    let mut rows: FxHashMap<&[u8], usize> = FxHashMap::default();
    for (row, function) in FUNCTIONS.iter().enumerate() {
        let is_in_scope = match function.family {
            _ if matches!(function.role, Role::Unload | Role::Measure) => false,
            Family::Lock => false,
            Family::Malloc => match function.prefixed_by() {
                Some(allocator) => proved.contains(&allocator),
                None => scope == Scope::Everything,
            },
            Family::New | Family::NewArray | Family::Mmap => true,
        };
        if is_in_scope {
            rows.insert(function.symbol.as_bytes(), row);
        }
    }

    // A `malloc` that the libraries do not see takes the rows of jemalloc's, since theirs needs its own.
    let symbols = placed.module.symbols();
    if scope == Scope::Prefixed
        && ["malloc", "free"]
            .iter()
            .all(|name| symbols.defined(name).is_some())
    {
        for (row, function) in FUNCTIONS.iter().enumerate() {
            rows.extend(
                function
                    .symbol
                    .strip_prefix("je_")
                    .map(|it| (it.as_bytes(), row)),
            );
        }
    }

    let defined = symbols
        .all()
        .filter(|it| it.binding != Binding::Stub && it.sized);
    let with_row = |symbol: Symbol<'a>| {
        let (&row, code) = (rows.get(symbol.name())?, code_of(placed, &symbol));
        Some(Candidate { row, symbol, code })
    };
    let mut found: Vec<Candidate> = defined.filter_map(with_row).collect();
    found.sort_by_key(|it| (it.function().is_operator(), it.row, it.symbol.binding));

    let (mut starts, mut taken_rows) = (FxHashSet::default(), FxHashSet::default());
    found.retain(|it| {
        !starts.contains(&it.code.address)
            && taken_rows.insert(it.row)
            && starts.insert(it.code.address)
    });
    found
}

struct Planner<'a> {
    placed: &'a Placed,
    graph: CallGraph<'a>,
    /// Where the candidates are.
    starts: FxHashSet<u64>,
    unhooked: Vec<Unhooked>,
    /// An entry that has no detour and cannot be done without, with the reason.
    essential: Option<String>,
}

impl Planner<'_> {
    /// What a function calls nearby, without going through another candidate.
    fn nearby(&mut self, candidate: &Candidate) -> FxHashSet<u64> {
        let is_candidate = |start| self.starts.contains(&start);
        self.graph
            .reached(candidate.code.address, OPERATOR_DEPTH, is_candidate)
    }

    /// Whether an operator calls the same insides of the allocator as a plain function does.
    fn works_as(&mut self, operator: &Candidate, plain: &Candidate) -> bool {
        let nearby = self.nearby(operator);
        let mut callees = self.graph.callees(plain.code.address).iter();
        callees.any(|it| nearby.contains(it) && !self.starts.contains(it))
    }

    /// Drops the operators that leave the work to `malloc` or `free`, as a C++ runtime's do.
    fn drop_mere_callers(&mut self, candidates: &mut Vec<Candidate>) {
        let plain = candidates
            .iter()
            .filter(|it| it.function().family == Family::Malloc);
        let plain: Vec<Candidate> = plain.copied().collect();

        let symbols = self.placed.module.symbols();
        candidates.retain(|candidate| {
            let mut aliases = symbols.at(Svma(candidate.symbol.start));
            !candidate.function().is_operator()
                || aliases.any(|it| it.name().starts_with(b"tc_") || it.name().starts_with(b"mi_"))
                || plain.iter().any(|it| self.works_as(candidate, it))
        });
    }

    fn entries(&mut self, candidates: &[Candidate]) -> Vec<Entry> {
        let mut patched: Vec<(Candidate, Detour)> = Vec::new();
        for candidate in candidates {
            match self.detour(candidate) {
                Ok(detour) => patched.push((*candidate, detour)),
                Err(_) if self.is_mere_caller(candidate) => {}
                Err(why) => self.leave(candidate, why),
            }
        }

        let others: Vec<Candidate> = patched.iter().map(|(it, _)| *it).collect();
        let mut entries = Vec::new();
        for (candidate, detour) in patched {
            let throws = candidate.function().nothrow_form.is_some();
            let quiet_row = throws
                .then(|| self.quiet_form(&candidate, &others))
                .flatten();
            if throws && quiet_row.is_none() {
                self.leave(&candidate, "it throws, and has no form that does not");
                continue;
            }

            let is_wrapped = !throws && self.leads_to_its_kind(&candidate, &others);
            let (name, site) = (candidate.function().symbol, detour.site_address());
            log::debug!("{name} gets a detour at {site:#x}; wrapped: {is_wrapped}");
            entries.push(Entry {
                row: candidate.row,
                detour,
                is_wrapped,
                quiet_row,
            });
        }
        entries
    }

    /// Whether it is a `strdup` or a `reallocarray` whose work another entry does.
    fn is_mere_caller(&mut self, candidate: &Candidate) -> bool {
        let mut callees = self.graph.callees(candidate.code.address).iter();
        matches!(candidate.function().role, Role::Text | Role::ReallocArray)
            && callees.any(|it| self.starts.contains(it))
    }

    fn leave(&mut self, candidate: &Candidate, why: &'static str) {
        let function = candidate.function();
        let unhooked = Unhooked {
            name: text::from_bytes(candidate.symbol.name()),
            why: Some(why),
            frees: function.frees(),
        };

        // Without these, the figures would be far off, or a hook could meet a guard page.
        let is_free = function.role == Role::Free && !function.is_operator();
        if is_free || function.is_malloc() || function.family == Family::Mmap {
            self.essential = Some(unhooked.describe());
        }
        self.unhooked.push(unhooked);
    }

    fn detour(&self, candidate: &Candidate) -> Result<Detour, &'static str> {
        let symbols = self.placed.module.symbols();
        let names = symbols.at(Svma(candidate.symbol.start));
        let cold_names = names.map(|it| [it.name(), b".cold"].concat());
        let cold_parts = cold_names.filter_map(|name| symbols.named(&name).next());
        let cold_parts: Vec<Code> = cold_parts.map(|it| code_of(self.placed, &it)).collect();

        let role = candidate.function().role;
        let needs = Needs {
            arguments: role.arguments(),
            ignores_null: role == Role::Free,
        };
        Detour::plan(candidate.code, &cold_parts, needs)
    }

    /// No exception can pass through a frame of the agent, so a hook calls this in place of a `new`.
    fn quiet_form(&mut self, operator: &Candidate, all: &[Candidate]) -> Option<usize> {
        let function = operator.function();
        let is_nothrow_form = |it: &&Candidate| Some(it.function().symbol) == function.nothrow_form;
        if let Some(form) = all.iter().find(is_nothrow_form)
            && !self.nearby(form).contains(&operator.code.address)
        {
            return Some(form.row);
        }

        let is_aligned = function.symbol.contains("align_val_t");
        let is_malloc = |it: &&Candidate| !is_aligned && it.function().is_malloc();
        Some(
            all.iter()
                .filter(is_malloc)
                .find(|it| self.works_as(operator, it))?
                .row,
        )
    }

    fn leads_to_its_kind(&mut self, candidate: &Candidate, all: &[Candidate]) -> bool {
        let one = candidate.function();
        let depth = match one.role {
            Role::WordsFirst | Role::SizeFirst | Role::Free => HANDOVER_DEPTH,
            _ => usize::MAX,
        };
        let reached = self.graph.reached(candidate.code.address, depth, |_| false);
        all.iter()
            .filter(|it| reached.contains(&it.code.address))
            .any(|other| {
                let other = other.function();
                let is_alike =
                    (one.allocates() && other.allocates()) || (one.frees() && other.frees());
                is_alike && one.family != Family::Mmap && other.family != Family::Mmap
            })
    }
}
