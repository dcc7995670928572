//! ELF images: which one holds an address, where its file is, and where its debug information can
//! be found.

pub mod archive;
mod build;
mod cache;
mod candidate;
mod catalog;
pub mod debug_file;
pub mod debuginfod;
mod deleted;
pub mod disk_cache;
pub mod go;
mod image;
mod libc;
mod locate;
mod placed;
pub mod python;
mod recorded;
mod second_mapping;
mod shelf;
pub mod source;
mod source_search;
mod space;
mod split_files;
pub mod symtab;

pub use self::libc::Libc;
pub use cache::ModuleCache;
pub use catalog::Catalog;
pub use placed::{Placed, Site};
pub use recorded::{Lookup, RecordedSpace};
pub use shelf::{Owner, Shelf, Unusable};
pub use space::AddressSpace;

use crate::elf::Elf;
use debug_file::{DebugFile, Search};
use go::GoTable;
use python::PythonImage;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use symtab::SymbolTable;

/// Distinct among all modules that we load. A file that is loaded again after it was retired gets a
/// new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModuleId(u32);

/// One executable or library. Its parts are parsed on first use, and its files are unmapped when it
/// is dropped.
pub struct Module {
    pub id: ModuleId,
    /// As the target's `maps` gives it.
    pub path: PathBuf,
    /// The path as text. For a part of an archive, it also tells which part.
    pub name: String,
    pub elf: Elf,
    /// Its file is gone or out of reach, so the image is what the process has of it in memory.
    pub from_memory: bool,
    /// The target's root directory, which is where its debug files are too.
    root: PathBuf,
    search: Arc<Search>,
    /// The names of the sections that its record has.
    shown_sections: Arc<[String]>,
    debug_file: OnceLock<Option<DebugFile>>,
    symbols: OnceLock<SymbolTable>,
    go: OnceLock<Option<GoTable>>,
    python: OnceLock<Option<PythonImage>>,
    warnings: Mutex<Vec<String>>,
    is_retired: AtomicBool,
}

impl Module {
    /// In hexadecimal.
    pub fn build_id(&self) -> Option<String> {
        self.elf.build_id().map(crate::text::hex)
    }

    /// The separate debug file on this machine. The unwinder may ask for it, so it never involves
    /// the network.
    pub fn debug_file(&self) -> Option<&DebugFile> {
        self.debug_file
            .get_or_init(|| debug_file::find(self))
            .as_ref()
    }

    /// The symbols of its functions.
    pub fn symbols(&self) -> &SymbolTable {
        self.symbols.get_or_init(|| {
            SymbolTable::functions(&self.elf, self.debug_file().map(|file| &file.elf))
        })
    }

    /// Whether it is a shared C library, as opposed to a program that has one linked in.
    pub fn is_libc(&self) -> bool {
        let file = crate::text::file_name(&self.name);
        ["libc.so", "libc-2.", "libpthread", "ld-musl-"]
            .iter()
            .any(|start| file.starts_with(start))
    }

    /// Whether it is a dynamic loader.
    pub fn is_loader(&self) -> bool {
        let is_defined = |name| symtab::exported(&self.elf, name).is_some();
        self.elf.segment(object::elf::PT_INTERP).is_none()
            && ["_rtld_global", "__dls3"].into_iter().any(is_defined)
    }

    /// The allocators whose messages it has among its constants. Those outlast stripping.
    pub fn allocators_by_text(&self) -> impl Iterator<Item = &'static str> {
        const TEXTS: [(&str, &str); 3] = [
            ("jemalloc", "<jemalloc>: "),
            ("mimalloc", "mimalloc: warning: "),
            ("tcmalloc", "TCMALLOC_RELEASE_RATE"),
        ];
        let constants = self.elf.section(".rodata").map_or(&[][..], |it| &it.bytes);
        TEXTS.into_iter().filter_map(move |(name, text)| {
            memchr::memmem::find(constants, text.as_bytes()).map(|_| name)
        })
    }

    /// The tables of Go's runtime, if the module has Go code.
    pub fn go(&self) -> Option<&GoTable> {
        self.go.get_or_init(|| GoTable::find(&self.elf)).as_ref()
    }

    /// Whether it has Go code, even of a version that has no tables that we can read.
    pub fn has_go(&self) -> bool {
        self.go().is_some() || go::is_go(&self.elf)
    }

    /// `None` unless the module is a Python interpreter.
    pub fn python(&self) -> Option<&PythonImage> {
        self.python.get_or_init(|| PythonImage::find(self)).as_ref()
    }

    /// Whether the catalog has let go of it. It still works, but caches should let go of it too.
    fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::Relaxed)
    }

    /// Notes a problem that costs this module something, to be told to the user once.
    pub fn warn(&self, warning: String) {
        let mut warnings = crate::lock(&self.warnings);
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        crate::lock(&self.warnings).clone()
    }
}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for Module {
    fn eq(&self, other: &Module) -> bool {
        self.id == other.id
    }
}

impl Eq for Module {}

impl std::hash::Hash for Module {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
