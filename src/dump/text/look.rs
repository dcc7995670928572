//! The choices of how a dump is shown.

use crate::module::source::SourcePath;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Grouping {
    #[default]
    None,
    /// Threads with the same stack are shown together.
    WithinProcesses,
    AcrossProcesses,
}

#[derive(Clone, Default)]
pub struct Look {
    pub colour: bool,
    pub grouping: Grouping,
    /// Each process has a heading, which under `with_titles` has its title too.
    pub with_headings: bool,
    pub with_titles: bool,
    /// The modules of each process are listed.
    pub with_modules: bool,
    /// Runs of library frames are folded.
    pub is_brief: bool,
    /// The directories of toolchains and registries are left out of paths.
    pub short_paths: bool,
    /// If there are any, the user's own frames have their lines of source.
    pub sources: Vec<SourcePath>,
}
