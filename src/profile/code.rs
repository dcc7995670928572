//! The code that a profile has seen: its modules, files, functions, locations and stacks.

use super::{Interner, Invalid, SharedTable, check};
use crate::model::record::{CallRecord, LocationRecord, ModuleRecord};
use crate::model::script::Language;
use crate::model::{FileId, FunctionId, LocationId, ModuleIndex, StackId, StackNode};
use crate::symbol::name;
use crate::symbol::ownership::{Ownership, Provenance, is_python, telling_file};
use crate::text;

/// The path of the module of frames in the kernel.
pub const KERNEL: &str = "[kernel]";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: String,
    /// The name without parameters and template arguments.
    pub short_name: String,
    /// A function without a symbol has a name that we made of its module and offset.
    pub is_named: bool,
    pub module: Option<ModuleIndex>,
    /// Where the function is declared.
    pub file: Option<FileId>,
    pub line: Option<u32>,
    /// See [`CallRecord::script`].
    pub script: Option<Language>,
}

/// A function, and the source line that it is executing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Line {
    pub function: FunctionId,
    pub file: Option<FileId>,
    pub line: Option<u32>,
    /// The function is the user's own code, and no library's.
    pub is_own: bool,
}

/// The instruction of a frame. [`LocationRecord`] explains the fields.
#[derive(Clone)]
pub struct Location {
    pub module: Option<ModuleIndex>,
    pub address: u64,
    /// One line for each inlined call, innermost first. There is always at least one.
    pub lines: Vec<Line>,
    pub guessed: bool,
    pub cut: Option<String>,
}

#[derive(Clone, Default)]
pub struct Code {
    pub modules: SharedTable<ModuleIndex, ModuleRecord>,
    /// The paths of source files.
    pub files: Interner<FileId, String>,
    pub functions: Interner<FunctionId, Function>,
    pub locations: SharedTable<LocationId, Location>,
    pub stacks: SharedTable<StackId, StackNode>,
    pub(super) ownership: Ownership,
    /// Some function is the user's own. None is in an interpreter that runs the user's code.
    pub has_own_code: bool,
}

impl Code {
    /// A stack and then each of its callers.
    pub fn stack_and_callers(&self, stack: StackId) -> impl Iterator<Item = StackId> {
        std::iter::successors(Some(stack), |&stack| self.stacks[stack].caller())
    }

    pub fn innermost_location(&self, stack: StackId) -> &Location {
        &self.locations[self.stacks[stack].location]
    }

    /// The locations of a stack, innermost first.
    pub fn locations_of(&self, stack: StackId) -> impl Iterator<Item = &Location> {
        self.stack_and_callers(stack)
            .map(|stack| self.innermost_location(stack))
    }

    /// The calls of a stack, innermost first, including those that are inlined.
    pub fn lines_of(&self, stack: StackId) -> impl Iterator<Item = &Line> {
        self.locations_of(stack)
            .flat_map(|location| &location.lines)
    }

    /// Whether a stack has no code, but only a remark such as "[holder unknown]".
    pub fn is_remark(&self, stack: StackId) -> bool {
        let location = self.innermost_location(stack);
        let is_script = self.is_script(&location.lines[0]);
        self.stacks[stack].caller().is_none() && location.module.is_none() && !is_script
    }

    /// Whether a blamed stack is that of a thread which the lock itself has not named.
    pub fn is_of_likely_holder(&self, stack: StackId) -> bool {
        let root = self
            .lines_of(stack)
            .last()
            .map(|line| &self.functions[line.function]);
        root.is_some_and(|it| it.module.is_none() && it.name == LocationRecord::LIKELY_HOLDER)
    }

    /// "held", or "likely held", for a blamed stack.
    pub fn how_held(&self, stack: StackId) -> &'static str {
        if self.is_of_likely_holder(stack) {
            "likely held"
        } else {
            "held"
        }
    }

    pub fn file(&self, file: Option<FileId>) -> Option<&str> {
        Some(&self.files[file?])
    }

    pub fn module_path(&self, module: Option<ModuleIndex>) -> Option<&str> {
        Some(&self.modules[module?].path)
    }

    /// As [`Line::is_own`], where there is no line at hand.
    pub fn is_own(&self, function: FunctionId) -> bool {
        self.is_own_in(function, None)
    }

    /// `file` stands in if it is not known where the function is declared.
    fn is_own_in(&self, function: FunctionId, file: Option<FileId>) -> bool {
        let function = &self.functions[function];
        self.ownership.is_own(Provenance {
            function: function.is_named.then_some(&function.name),
            file: telling_file(self.file(function.file), self.file(file)),
            module: self.module_path(function.module),
            script: function.script,
        })
    }

    /// Whether a line is the machine code of [Python's interpreter](is_python).
    pub fn is_in_python(&self, line: &Line) -> bool {
        let module = self.module_path(self.functions[line.function].module);
        module.is_some_and(is_python)
    }

    pub fn is_script(&self, line: &Line) -> bool {
        self.functions[line.function].script.is_some()
    }

    pub fn language(&self, line: &Line) -> Option<Language> {
        let by_file = || Language::of_source_file(self.file(line.file)?);
        self.functions[line.function].script.or_else(by_file)
    }

    /// "bank.c:41", if both are known. It is not yet safe to print.
    pub fn file_and_line(&self, line: &Line) -> Option<String> {
        let file = text::file_name(self.file(line.file)?);
        Some(format!("{file}:{}", line.line?))
    }

    pub(super) fn add_stack(
        &mut self,
        caller: Option<StackId>,
        location: LocationId,
    ) -> Result<(), Invalid> {
        check(caller.is_none_or(|caller| self.stacks.has(caller)))?;
        check(self.locations.has(location))?;
        self.stacks.push(StackNode::new(caller, location));
        Ok(())
    }

    pub(super) fn add_location(&mut self, record: LocationRecord) -> Result<(), Invalid> {
        let module = record.module;
        check(!record.calls.is_empty())?;
        check(module.is_none_or(|module| self.modules.has(module)))?;

        let start = record.start.unwrap_or(record.address);
        let mut lines = Vec::with_capacity(record.calls.len());
        for call in record.calls {
            lines.push(self.add_call(call, module, start));
        }

        self.locations.push(Location {
            module,
            address: record.address,
            lines,
            guessed: record.guessed,
            cut: record.cut,
        });
        Ok(())
    }

    /// A function without a name is called after `start`, its address in the module.
    fn add_call(&mut self, call: CallRecord, module: Option<ModuleIndex>, start: u64) -> Line {
        let is_named = call.function.is_some();
        let name = match (call.function, self.module_path(module)) {
            (Some(name), _) => name,
            (None, Some(path)) => format!("{}+{start:#x}", text::file_name(path)),
            (None, None) => "[generated code]".into(),
        };

        let file = call.file.map(|path| self.files.intern(path));
        let declared_file = call.declared_file.map(|path| self.files.intern(path));
        let function = self.functions.intern(Function {
            short_name: name::shorten(&name),
            name,
            is_named,
            module,
            file: declared_file,
            line: call.declared_line,
            script: call.script,
        });

        let is_own = self.is_own_in(function, file);
        self.has_own_code |= is_own;
        Line {
            function,
            file,
            line: call.line,
            is_own,
        }
    }
}
