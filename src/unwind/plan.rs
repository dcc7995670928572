//! How to leave the frame at one address of a module. It is worked out once, and then looked up.

use super::Frame;
use super::cfi::{Cfi, Row};
use super::fast::{FastStep, FastUnwinder};
use super::go::{self, GoStep};
use crate::arch::epilogue::{self, Exit};
use crate::arch::prologue::{FunctionLayout, Layout};
use crate::arch::{PC, code, step};
use crate::elf::{Elf, Svma};
use crate::module::symtab::PLT_SECTIONS;
use crate::module::{Module, ModuleCache, Placed};
use gimli::RegisterRule;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// How far after a file's entry point its start-up code, which often has no unwind data, is taken
/// to reach.
const ENTRY_CODE: u64 = 64;

/// The means by which a frame's caller is found.
pub enum Method {
    /// The frame has no caller.
    Root,
    /// The signal trampoline, known by its code.
    Signal,
    /// DWARF's call frame information.
    Cfi {
        row: Row,
        fast: Option<FastStep>,
    },
    Go(GoStep),
    /// A PLT without unwind data. The return address is this far above the stack pointer.
    Plt {
        depth: u64,
    },
    Bare(BareCode),
}

/// What the instructions of a function without unwind data suggest.
pub struct BareCode {
    /// From reading the function from its start.
    pub layout: Option<Layout>,
    /// From reading on to its end.
    pub exit: Option<Exit>,
}

pub struct Plan {
    pub method: Method,
    /// The address was found as a return address, but is the first instruction of a function.
    pub is_entry: bool,
    /// The address is interrupted code or follows a call, as any true return address does.
    pub is_plausible: bool,
    /// The previous instruction is the system call that makes a thread, and the method does not
    /// tell the new thread from its parent.
    pub follows_clone: bool,
}

impl Plan {
    /// Whether the address is in the trampoline that a signal handler returns into.
    pub fn is_signal(&self) -> bool {
        match &self.method {
            Method::Signal => true,
            Method::Cfi { row, .. } => row.is_signal,
            _ => false,
        }
    }
}

/// For one module: where the calls of a leaf return to, by the start of the calling function and the
/// leaf's module and start.
#[cfg(target_arch = "aarch64")]
pub type KnownCalls = FxHashMap<(Svma, crate::module::ModuleId, Svma), Vec<Svma>>;

/// The plans of all modules.
#[derive(Default)]
pub struct Plans(ModuleCache<ModulePlans>);

impl Plans {
    /// `address` is one in the process.
    pub fn at(&mut self, placed: &Placed, address: u64, is_return_address: bool) -> Rc<Plan> {
        let position = Position {
            address: placed.svma(address),
            is_return_address,
        };
        self.of(&placed.module).plan(position)
    }

    pub fn cfi(&mut self, module: &Arc<Module>) -> &Cfi {
        &self.of(module).cfi
    }

    /// The frame pointer of a frame whose unwind rule rests on it, from its stack pointer and the
    /// function's code.
    pub fn frame_pointer_from_code(&mut self, frame: &Frame) -> Option<u64> {
        let placed = frame.placed.as_ref()?;
        let position = Position {
            address: placed.svma(frame.address),
            is_return_address: frame.is_return_address,
        };

        let plans = self.of(&placed.module);
        let plan = plans.plan(position);
        let Method::Cfi { row, .. } = &plan.method else {
            return None;
        };
        let cfa_offset = row.cfa_offset_from_fp()?;

        let layout = plans.layout(row.function.clone(), position)?;
        step::frame_pointer(&layout, cfa_offset, frame.sp)
    }

    /// The stack pointer of a frame that is in a call, from its frame pointer and the function's code.
    #[cfg(target_arch = "aarch64")]
    pub fn stack_pointer_from_code(
        &mut self,
        placed: &Placed,
        address: u64,
        fp: u64,
    ) -> Option<u64> {
        let position = Position {
            address: placed.svma(address),
            is_return_address: true,
        };

        let function = self.function(&placed.module, position.instruction())?;
        let layout = self.of(&placed.module).layout(function, position)?;
        step::stack_pointer(&layout, fp)
    }

    /// The bounds of the function at an address, by whatever tells them.
    #[cfg(target_arch = "aarch64")]
    pub fn function(&mut self, module: &Arc<Module>, address: Svma) -> Option<Range<u64>> {
        let by_go = || Some(module.go()?.function(address)?.range);
        let by_symbol = || Some(module.symbols().at(address).find(|it| it.sized)?.range());
        let by_cfi = self.cfi(module).function(address);
        by_cfi.or_else(by_go).or_else(by_symbol)
    }

    #[cfg(target_arch = "aarch64")]
    pub fn leaf_calls(&mut self, module: &Arc<Module>) -> &mut KnownCalls {
        &mut self.of(module).leaf_calls
    }

    fn of(&mut self, module: &Arc<Module>) -> &mut ModulePlans {
        self.0
            .get_or_insert_with(module, || ModulePlans::new(module))
    }
}

/// Where a frame is in its module.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Position {
    address: Svma,
    is_return_address: bool,
}

impl Position {
    /// As [`Frame::instruction`].
    fn instruction(self) -> Svma {
        Svma(self.address.0.wrapping_sub(self.is_return_address.into()))
    }
}

struct AnalysedFunction {
    range: Range<u64>,
    /// `None` if the function is too large.
    layout: Option<FunctionLayout>,
}

struct ModulePlans {
    module: Arc<Module>,
    cfi: Cfi,
    fast: FastUnwinder,
    plans: FxHashMap<Position, Rc<Plan>>,
    layouts: FxHashMap<Position, Option<Layout>>,
    /// Samples tend to come back to the same function at other addresses.
    last_analysed: Option<AnalysedFunction>,
    #[cfg(target_arch = "aarch64")]
    leaf_calls: KnownCalls,
}

impl ModulePlans {
    fn new(module: &Arc<Module>) -> ModulePlans {
        let cfi = Cfi::new(module);
        let fast = FastUnwinder::new(&cfi);
        ModulePlans {
            module: Arc::clone(module),
            cfi,
            fast,
            plans: FxHashMap::default(),
            layouts: FxHashMap::default(),
            last_analysed: None,
            #[cfg(target_arch = "aarch64")]
            leaf_calls: Default::default(),
        }
    }

    fn plan(&mut self, position: Position) -> Rc<Plan> {
        if let Some(plan) = self.plans.get(&position) {
            return Rc::clone(plan);
        }

        let plan = Rc::new(self.make_plan(position));
        self.plans.insert(position, Rc::clone(&plan));
        plan
    }

    fn make_plan(&mut self, position: Position) -> Plan {
        let elf = &self.module.elf;
        let is_in_trampoline = |&offset: &u64| {
            let start = Svma(position.address.0.wrapping_sub(offset));
            code::is_signal_trampoline(elf.bytes_at(start))
        };
        if code::TRAMPOLINE_OFFSETS.iter().any(is_in_trampoline) {
            return Plan {
                method: Method::Signal,
                is_entry: false,
                is_plausible: true,
                follows_clone: false,
            };
        }

        // `makecontext` and coroutine libraries make a stack's first function return into the start
        // of a trampoline.
        let is_plausible = !position.is_return_address || follows_call(elf, position.address);
        if !is_plausible && self.starts_function(position.address) {
            return Plan {
                method: Method::Root,
                is_entry: true,
                is_plausible: true,
                follows_clone: false,
            };
        }

        let method = self.method(position);
        let is_root = matches!(method, Method::Root);
        let before =
            (self.module.elf).bytes_before(position.instruction(), code::CLONE_CALL_LENGTH);
        let fits_parent = matches!(method, Method::Bare(_) | Method::Cfi { .. });
        Plan {
            follows_clone: fits_parent && code::ends_with_clone(before),
            method,
            is_entry: false,
            is_plausible: is_plausible || (is_root && go::has_roots_without_calls(&self.module)),
        }
    }

    fn starts_function(&self, address: Svma) -> bool {
        let function = self.cfi.function(address);
        function.is_some_and(|function| function.start == address.0)
    }

    /// The most exact method that the code offers.
    fn method(&mut self, position: Position) -> Method {
        let instruction = position.instruction();

        if let Some(table) = self.module.go()
            && let Some(function) = table.function(instruction)
        {
            if go::is_root(&function) {
                return Method::Root;
            }
            return Method::Go(GoStep::of(
                &function,
                instruction,
                position.is_return_address,
            ));
        }

        if let Some(row) = self.cfi.row(instruction) {
            if let None | Some(RegisterRule::Undefined) = row.rule(PC) {
                return Method::Root;
            }
            let fast = self.fast.step_at(instruction, &row);
            return Method::Cfi { row, fast };
        }

        if let Some(depth) = plt_depth(&self.module.elf, instruction) {
            return Method::Plt { depth };
        }
        if is_thread_entry(&self.module.elf, position) || self.is_program_entry(instruction) {
            return Method::Root;
        }
        Method::Bare(self.read_bare_code(position))
    }

    /// Whether `address` is a little after the file's entry point, with no other function between.
    fn is_program_entry(&self, address: Svma) -> bool {
        let entry = self.module.elf.entry.0;
        let distance = address.0.checked_sub(entry);
        let is_near = entry != 0 && distance.is_some_and(|distance| distance < ENTRY_CODE);

        let has_unwind_data = |address| self.cfi.function(Svma(address)).is_some();
        is_near && !(entry..address.0).any(has_unwind_data)
    }

    fn read_bare_code(&mut self, position: Position) -> BareCode {
        let instruction = position.instruction();
        let symbol = self.module.symbols().at(instruction).next();
        let function = symbol.map(|symbol| symbol.range());
        let layout = function.and_then(|function| self.layout(function, position));

        let elf = &self.module.elf;
        BareCode {
            layout,
            exit: epilogue::find_exit(position.address.0, |at| elf.bytes_at(Svma(at))),
        }
    }

    /// The layout of `function`'s frame at `position`, from its code.
    fn layout(&mut self, function: Range<u64>, position: Position) -> Option<Layout> {
        if let Some(&layout) = self.layouts.get(&position) {
            return layout;
        }

        let layout = self
            .analyse(function)
            .and_then(|layouts| layouts.at(position.address.0, position.is_return_address));
        self.layouts.insert(position, layout);
        layout
    }

    fn analyse(&mut self, function: Range<u64>) -> Option<&FunctionLayout> {
        self.last_analysed.take_if(|last| last.range != function);

        let elf = &self.module.elf;
        let analysed = self.last_analysed.get_or_insert_with(|| AnalysedFunction {
            range: function.clone(),
            layout: FunctionLayout::analyse(function, |at| elf.bytes_at(Svma(at))),
        });
        analysed.layout.as_ref()
    }
}

fn follows_call(elf: &Elf, address: Svma) -> bool {
    let before = elf.bytes_before(address, code::LONGEST_CALL);
    code::call_before(before, address.0).is_some()
}

fn is_thread_entry(elf: &Elf, position: Position) -> bool {
    if !position.is_return_address {
        return false;
    }

    let before = elf.bytes_before(position.address, code::THREAD_ENTRY_LENGTH);
    code::is_thread_entry(before, position.address.0)
}

/// `None` if the instruction is in no PLT.
fn plt_depth(elf: &Elf, instruction: Svma) -> Option<u64> {
    let mut plts = PLT_SECTIONS.iter().filter_map(|name| elf.section(name));
    let plt = plts.find(|plt| plt.addresses().contains(&instruction.0))?;

    let offset = (instruction.0 - plt.address) as usize;
    Some(code::plt_depth(&plt.bytes, offset))
}
