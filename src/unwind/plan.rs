//! How to leave the frame at one address of a module. It is worked out once, and then looked up.

use super::cfi::{Cfi, Row};
use super::fast::{FastRule, FastUnwinder};
use crate::arch::epilogue::{self, Exit};
use crate::arch::prologue::{FunctionLayout, Layout};
use crate::arch::{PC, code};
use crate::elf::Svma;
use crate::module::Module;
use crate::module::symtab::PLT_SECTIONS;
use gimli::RegisterRule;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// How far after a file's entry point its start-up code, which often has no unwind data, is taken
/// to reach.
const ENTRY_CODE: u64 = 64;

pub enum Method {
    Root,
    /// The signal trampoline, known by its code.
    Signal,
    Cfi {
        row: Row,
        fast: Option<FastRule>,
    },
    /// `injected`: the runtime called this function by pushing the address of an instruction that
    /// it had interrupted.
    Go {
        frame_size: u64,
        injected: bool,
    },
    /// Go code that moves between stacks. Only the frame pointer leads across.
    GoSwitch,
    /// Go's call into C, which has noted on the system stack how deep the goroutine's was.
    GoToC {
        frame_size: u64,
    },
    /// The return address is this far above the stack pointer.
    Plt {
        depth: u64,
    },
    /// No unwind data: what reading the function from its start, and on to its end, suggests.
    Bare {
        layout: Option<Layout>,
        exit: Option<Exit>,
    },
}

pub struct Plan {
    pub method: Method,
    /// The address was found as a return address, but is the first instruction of a function.
    pub is_entry: bool,
    /// The address is interrupted code or follows a call, as any true return address does.
    pub is_plausible: bool,
}

pub struct ModulePlans {
    module: Arc<Module>,
    pub cfi: Cfi,
    pub fast: FastUnwinder,
    plans: FxHashMap<(Svma, bool), Rc<Plan>>,
    layouts: FxHashMap<(Svma, bool), Option<Layout>>,
    /// The last function analysed. Samples tend to come back to it at other addresses.
    analysed: Option<(Range<u64>, Option<FunctionLayout>)>,
}

impl ModulePlans {
    pub fn new(module: &Arc<Module>) -> ModulePlans {
        let cfi = Cfi::new(module);
        let fast = FastUnwinder::new(&cfi);
        ModulePlans {
            module: Arc::clone(module),
            cfi,
            fast,
            plans: FxHashMap::default(),
            layouts: FxHashMap::default(),
            analysed: None,
        }
    }

    pub fn plan(&mut self, address: Svma, is_return_address: bool) -> Rc<Plan> {
        if let Some(plan) = self.plans.get(&(address, is_return_address)) {
            return Rc::clone(plan);
        }
        let plan = Rc::new(self.work_out(address, is_return_address));
        self.plans
            .insert((address, is_return_address), Rc::clone(&plan));
        plan
    }

    fn work_out(&mut self, address: Svma, is_return_address: bool) -> Plan {
        let elf = &self.module.elf;
        if code::is_signal_trampoline(elf.bytes_at(address)) {
            return Plan {
                method: Method::Signal,
                is_entry: false,
                is_plausible: true,
            };
        }
        let follows_call = || {
            code::call_before(elf.bytes_before(address, code::LONGEST_CALL), address.0).is_some()
        };
        let is_plausible = !is_return_address || follows_call();
        // `makecontext` and coroutine libraries make a stack's first function return into the start
        // of a trampoline.
        if !is_plausible
            && self
                .cfi
                .function(address)
                .is_some_and(|function| function.start == address.0)
        {
            return Plan {
                method: Method::Root,
                is_entry: true,
                is_plausible: true,
            };
        }
        let method = self.method(address, is_return_address);
        // A goroutine's first function returns into `goexit`, which never called it.
        let is_plausible =
            is_plausible || (matches!(method, Method::Root) && self.module.go().is_some());
        Plan {
            method,
            is_entry: false,
            is_plausible,
        }
    }

    fn method(&mut self, address: Svma, is_return_address: bool) -> Method {
        let module = Arc::clone(&self.module);
        let elf = &module.elf;
        let instruction = Svma(address.0.wrapping_sub(is_return_address.into()));
        if let Some(function) = self
            .module
            .go()
            .and_then(|table| table.function(instruction))
        {
            return match function
                .name()
                .strip_prefix(b"runtime.")
                .unwrap_or_default()
            {
                // `mcall` and `morestack` leave the goroutine for good and start the scheduler's
                // stack afresh.
                b"goexit" | b"mstart" | b"rt0_go" | b"mcall" | b"morestack" => Method::Root,
                b"asmcgocall" if is_return_address => Method::GoToC {
                    frame_size: function.frame_size(instruction).unwrap_or(0),
                },
                _ if function.switches_stack() => Method::GoSwitch,
                name => Method::Go {
                    frame_size: function.frame_size(instruction).unwrap_or(0),
                    injected: name == b"asyncPreempt" || name.starts_with(b"sigpanic"),
                },
            };
        }
        if let Some(row) = self.cfi.row(instruction) {
            return match row.rule(PC) {
                None | Some(RegisterRule::Undefined) => Method::Root,
                _ => Method::Cfi {
                    fast: FastRule::of(&row, instruction),
                    row,
                },
            };
        }
        let mut plts = PLT_SECTIONS.iter().filter_map(|name| elf.section(name));
        if let Some(plt) = plts.find(|plt| plt.addresses().contains(&instruction.0)) {
            return Method::Plt {
                depth: code::plt_depth(&plt.bytes, (instruction.0 - plt.address) as usize),
            };
        }
        let is_thread_entry =
            is_return_address && code::is_thread_entry(elf.bytes_before(address, 48), address.0);
        if is_thread_entry || self.is_entry_code(instruction) {
            return Method::Root;
        }
        let symbol = self
            .module
            .symbols()
            .at(instruction)
            .next()
            .map(|symbol| symbol.range());
        Method::Bare {
            layout: symbol.and_then(|function| self.layout(function, address, is_return_address)),
            exit: epilogue::find_exit(address.0, |at| elf.bytes_at(Svma(at))),
        }
    }

    fn is_entry_code(&self, address: Svma) -> bool {
        let entry = self.module.elf.entry.0;
        let begins_function = |at| self.cfi.function(Svma(at)).is_some();
        entry != 0
            && address
                .0
                .checked_sub(entry)
                .is_some_and(|distance| distance < ENTRY_CODE)
            && !(entry..address.0).any(begins_function)
    }

    /// The layout of `function`'s frame at `address`, from its code.
    pub fn layout(
        &mut self,
        function: Range<u64>,
        address: Svma,
        is_return_address: bool,
    ) -> Option<Layout> {
        let elf = &self.module.elf;
        *self
            .layouts
            .entry((address, is_return_address))
            .or_insert_with(|| {
                if self
                    .analysed
                    .as_ref()
                    .is_none_or(|(range, _)| *range != function)
                {
                    self.analysed = Some((
                        function.clone(),
                        FunctionLayout::analyse(function, |at| elf.bytes_at(Svma(at))),
                    ));
                }
                self.analysed
                    .as_ref()?
                    .1
                    .as_ref()?
                    .at(address.0, is_return_address)
            })
    }
}
