//! What following a module's code takes: its functions, their landing pads, and the functions of
//! the C library that take and release locks.

use crate::arch::code::stub_slot;
use crate::arch::machine::Decoded;
use crate::elf::Svma;
use crate::module::Module;
use crate::unwind::LandingPads;
use crate::unwind::cfi::Cfi;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// The cache of instructions is emptied at this size.
const MAX_INSTRUCTIONS: usize = 1 << 14;

/// What a function of the C library does with a lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It takes its first argument.
    Takes,
    ReleasesMutex,
    ReleasesRwlock,
    /// It releases its second argument, and takes it back.
    AwaitsCondition,
}

impl Role {
    fn of(symbol: &[u8]) -> Option<Role> {
        let name = str::from_utf8(symbol).ok()?.trim_start_matches('_');
        let (object, action) = name.strip_prefix("pthread_")?.split_once('_')?;
        match (object, action) {
            ("mutex", "unlock") => Some(Role::ReleasesMutex),
            ("rwlock", "unlock") => Some(Role::ReleasesRwlock),
            ("mutex" | "rwlock", _) if action.ends_with("lock") => Some(Role::Takes),
            ("cond", _) if action.ends_with("wait") => Some(Role::AwaitsCondition),
            _ => None,
        }
    }
}

pub struct Function {
    addresses: Range<u64>,
    pub pads: LandingPads,
}

impl Function {
    /// Whether the code at an address can be what follows one of its calls. If not, that call never
    /// returns.
    pub fn can_resume_at(&self, address: Svma) -> bool {
        self.addresses.contains(&address.0) && !self.pads.has_pad_at(address)
    }
}

/// The code of one module.
pub struct Code {
    module: Arc<Module>,
    cfi: Cfi,
    /// By an address within each.
    functions: FxHashMap<Svma, Option<Rc<Function>>>,
    /// By the function's start, its stub or its slot.
    roles: FxHashMap<Svma, Option<Role>>,
    /// By their address in the file and in the process.
    instructions: FxHashMap<(Svma, u64), Decoded>,
    /// Whether the code that starts at an address can release a lock that it has not taken.
    pub can_release: FxHashMap<Svma, bool>,
}

impl Code {
    pub fn new(module: &Arc<Module>) -> Code {
        Code {
            module: Arc::clone(module),
            cfi: Cfi::new(module),
            functions: FxHashMap::default(),
            roles: FxHashMap::default(),
            instructions: FxHashMap::default(),
            can_release: FxHashMap::default(),
        }
    }

    /// `address` is where the process has it.
    pub fn instruction_at(&mut self, svma: Svma, address: u64) -> Decoded {
        if self.instructions.len() >= MAX_INSTRUCTIONS {
            self.instructions.clear();
        }
        let decode = || Decoded::new(self.module.elf.bytes_at(svma), address);
        *self
            .instructions
            .entry((svma, address))
            .or_insert_with(decode)
    }

    pub fn function_at(&mut self, address: Svma) -> Option<Rc<Function>> {
        let read = || {
            Some(Rc::new(Function {
                addresses: self.cfi.function(address)?,
                pads: self.cfi.landing_pads(address),
            }))
        };
        self.functions.entry(address).or_insert_with(read).clone()
    }

    /// The role of the function that starts at an address, or that a stub or a slot there leads to.
    pub fn role_at(&mut self, address: Svma) -> Option<Role> {
        let find = || {
            let symbols = self.module.symbols();
            let elf = &self.module.elf;
            if !elf.is_code(address) {
                return Role::of(symbols.import(address)?);
            }
            if let Some(slot) = stub_slot(elf.bytes_at(address), address.0) {
                return Role::of(symbols.import(Svma(slot))?);
            }

            let mut starting = symbols.at(address).filter(|it| it.start == address.0);
            starting.find_map(|symbol| Role::of(symbol.name()))
        };
        *self.roles.entry(address).or_insert_with(find)
    }
}
