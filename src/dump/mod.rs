//! A dump: what every thread of some processes is doing and waiting for.
//!
//! A [`Dumper`] takes a [`Dump`], and [`text`] and [`json`] show it. A process that cannot be read
//! does not spoil the dump of the others, and whatever a dump lacks is in its errors and warnings.

mod chains;
mod data;
mod details;
mod dumper;
mod findings;
mod gather;
mod holders;
pub mod json;
mod modules;
mod occasions;
mod options;
pub mod progress;
mod recursion;
mod shortfalls;
mod sleepers;
mod stack;
mod task_findings;
mod tasks;
pub mod text;
mod usage;

pub use data::Dump;
pub use dumper::Dumper;
pub use occasions::{at_crash, with_children};
pub use options::Options;

use crate::model::filter::ThreadFilter;
use crate::module::Catalog;
use crate::sys::Tid;
use crate::target::Process;
use crate::value::WantedVariables;
use crate::{Error, Result};
use std::sync::Arc;

/// One thread's stack as it is now, with arguments, as `rstack --args` prints it but without
/// addresses.
///
/// The lines are inert text. It stops the thread for a moment where `--args` would, and may take as
/// long as reading the debug information does.
pub fn frames_with_arguments(
    process: &Arc<Process>,
    tid: Tid,
    catalog: &Arc<Catalog>,
) -> Result<Vec<String>> {
    const MAX_LINES: usize = 1000;

    let options = Options {
        threads: ThreadFilter {
            tid: vec![tid],
            ..ThreadFilter::default()
        },
        depth: Some(MAX_LINES),
        variables: WantedVariables {
            arguments: true,
            locals: false,
        },
        ..Options::default()
    };
    let mut dump = Dumper::new(options, Arc::clone(catalog)).dump(std::slice::from_ref(process));
    if let Some(error) = dump.errors.pop() {
        return Err(error);
    }
    let thread = dump.thread(tid).ok_or(Error::Exited(tid))?;

    let mut bytes = Vec::new();
    text::Printer::new(&mut bytes, &dump, &text::Look::default())
        .stack(&thread.stack, text::Addresses::Hidden)
        .map_err(Error::io("cannot write a stack"))?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.lines().map(str::to_owned).collect())
}
