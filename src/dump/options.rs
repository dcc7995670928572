//! What a dump is to show, and what it may do to the target for that.

use crate::capture::{Choice, Settings};
use crate::memory::Progress;
use crate::model::filter::ThreadFilter;
use crate::symbol::ownership::Ownership;
use crate::value::WantedVariables;
use crate::value::expression::Expression;
use std::sync::Arc;

/// Most fields are the options of rstack that have the same names.
#[derive(Clone, Default)]
pub struct Options {
    pub threads: ThreadFilter,
    pub depth: Option<usize>,
    pub names_only: bool,
    pub capture: Choice,
    pub no_stop: bool,
    pub consistent: bool,
    pub kernel: bool,
    pub tasks: bool,
    pub modules: bool,
    /// The memory is to be explained, and this is told how far that has come.
    pub memory: Option<Arc<Progress>>,
    pub variables: WantedVariables,
    pub registers: bool,
    pub stack_usage: bool,
    pub expressions: Vec<Expression>,
    pub ownership: Ownership,
    /// Only the expressions or the memory are wanted, so no thread is looked at.
    pub skips_threads: bool,
}

impl Options {
    pub(super) fn wants_variables(&self) -> bool {
        self.variables.arguments || self.variables.locals
    }

    /// Whether a running thread has to be stopped, though a perf sample could give its stack.
    pub(super) fn needs_stops(&self) -> bool {
        self.consistent || self.needs_all_registers()
    }

    fn needs_all_registers(&self) -> bool {
        self.wants_variables() || self.registers
    }

    pub(super) fn capture_settings(&self) -> Settings {
        Settings {
            no_stop: self.no_stop,
            kernel: self.kernel,
            all_registers: self.needs_all_registers(),
            keep_snapshots: true,
            script_variables: self.wants_variables(),
            ..Settings::default()
        }
    }
}
