//! The modules that we have loaded. Processes that map the same file share one, and with it all that was parsed.

use super::Module;
use super::debug_file::Search;
use super::elf::Elf;
use super::locate::Loaded;
use crate::sys::fs::{open_regular, open_regular_in};
use crate::target::Process;
use crate::target::maps::FileId;
use crate::text;
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

/// A file, and the bytes that tell its build.
type Identity = (Option<FileId>, Vec<u8>);

#[derive(Default)]
pub struct Catalog {
    pub search: Arc<Search>,
    modules: Mutex<FxHashMap<Identity, &'static Module>>,
}

impl Catalog {
    pub fn new(search: Search) -> Arc<Catalog> {
        Arc::new(Catalog { search: Arc::new(search), modules: Mutex::default() })
    }

    pub(super) fn module(&self, loaded: &Loaded, process: &Process) -> Option<&'static Module> {
        let identity = (loaded.header.file, loaded.witness.bytes.clone());
        if let Some(&module) = crate::lock(&self.modules).get(&identity).filter(|module| module.elf.is_intact()) {
            return Some(module);
        }
        if loaded.is_outdated(process) {
            return None;
        }
        let mut warnings = Vec::new();
        let file = match process.core() {
            Some(core) => loaded.open_file_of_core(core, &self.search, &mut warnings),
            None => loaded.open_file(process, &self.search),
        };
        let from_memory = file.is_none();
        let elf = file.or_else(|| loaded.read_image(process))?;
        let module = Module { from_memory, ..self.describe(loaded.path(), elf, process.path("root")) };
        warnings.into_iter().for_each(|warning| module.warn(warning));
        // Another thread may have loaded it meanwhile.
        let mut modules = crate::lock(&self.modules);
        let known = modules.get(&identity).copied().filter(|known| known.elf.is_intact());
        let module = known.unwrap_or_else(|| Box::leak(Box::new(module)));
        modules.insert(identity, module);
        Some(module)
    }

    /// A module that is in no process: a file by itself.
    pub fn adopt(&self, path: PathBuf, elf: Elf) -> &'static Module {
        Box::leak(Box::new(self.describe(path, elf, "/".into())))
    }

    /// A file with the symbols of the build that a recording names, from where the user said to look.
    pub fn find_build(&self, path: &Path, id: &[u8], warnings: &mut Vec<String>) -> Option<&'static Module> {
        let absent = self.describe(path.to_owned(), Elf::absent(id), "/".into());
        let found = absent.debug_file().cloned().or_else(|| absent.download(id));
        warnings.extend(absent.warnings().iter().map(|warning| format!("{}: {warning}", absent.name)));
        found.map(|file| self.adopt(file.path, file.elf))
    }

    /// A module of this build that has its code, which a debug file does not.
    pub fn code_of(&self, path: &Path, build_id: Option<&str>) -> Option<&'static Module> {
        let is_same = |module: &&Module| module.path == path && module.build_id().as_deref() == build_id;
        let loaded = crate::lock(&self.modules).values().copied().find(is_same);
        loaded.or_else(|| {
            let in_sysroot = self.search.sysroot.iter().map(|root| open_regular_in(root, path));
            let copies = self
                .search
                .directories
                .iter()
                .map(|directory| open_regular(&directory.join(path.file_name().unwrap_or_default())));
            let mut files =
                in_sysroot.chain([open_regular(path)]).chain(copies).filter_map(|file| Elf::open(&file.ok()?).ok());
            let elf = files.find(|elf| {
                build_id.is_some()
                    && elf.build_id().map(text::hex).as_deref() == build_id
                    && elf.section(".text").is_some()
            })?;
            Some(self.adopt(path.to_owned(), elf))
        })
    }

    fn describe(&self, path: PathBuf, elf: Elf, root: PathBuf) -> Module {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let corrupt = elf.section_error.iter().map(|error| format!("its section headers are corrupt ({error})"));
        Module {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            name: text::from_path(&path),
            warnings: Mutex::new(corrupt.collect()),
            path,
            elf,
            from_memory: false,
            root,
            search: Arc::clone(&self.search),
            debug_file: Default::default(),
            symbols: Default::default(),
            go: Default::default(),
        }
    }
}
