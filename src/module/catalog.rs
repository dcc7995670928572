//! The modules that we have loaded. Processes that map the same file share one, and with it all
//! that was parsed.
//!
//! A module that no address space has in place any more is idle. A few idle ones are kept, since a
//! build or a shell starts the same programs again and again. The rest are retired, and are dropped
//! with their last stack.

use super::debug_file::Search;
use super::locate::Loaded;
use super::{Module, ModuleId};
use crate::elf::Elf;
use crate::sys::fs::{open_regular, open_regular_in};
use crate::target::Process;
use crate::target::maps::FileId;
use crate::text;
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

const MAX_IDLE: usize = 128;

/// A file, and the bytes that tell its build.
type Identity = (Option<FileId>, Vec<u8>);

/// An address space's claim on a module. The catalog retires no module while there is one.
#[derive(Clone)]
pub(super) struct Lease {
    module: Arc<Module>,
    /// Counts the leases alone, whereas stacks and caches hold the module too.
    count: Arc<()>,
}

impl Lease {
    pub fn module(&self) -> &Arc<Module> {
        &self.module
    }

    /// For the catalog's own lease: whether it is the only one.
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.count) == 1
    }

    fn retire(self) {
        log::debug!("letting go of {}", self.module.name);
        self.module.is_retired.store(true, Ordering::Relaxed);
    }
}

struct Known {
    lease: Lease,
    last_leased: Instant,
}

#[derive(Default)]
pub struct Catalog {
    pub search: Arc<Search>,
    modules: Mutex<FxHashMap<Identity, Known>>,
}

impl Catalog {
    pub fn new(search: Search) -> Arc<Catalog> {
        Arc::new(Catalog {
            search: Arc::new(search),
            modules: Mutex::default(),
        })
    }

    pub(super) fn lease(&self, loaded: &Loaded, process: &Process) -> Option<Lease> {
        let identity = (loaded.header.file, loaded.witness.bytes.clone());
        if let Some(lease) = lease_known(&mut crate::lock(&self.modules), &identity) {
            return Some(lease);
        }

        // Loading takes long, so it happens without the lock, and another thread may finish first.
        let module = self.load(loaded, process)?;
        let mut modules = crate::lock(&self.modules);
        if let Some(lease) = lease_known(&mut modules, &identity) {
            return Some(lease);
        }

        let lease = Lease {
            module: Arc::new(module),
            count: Arc::default(),
        };
        let known = Known {
            lease: lease.clone(),
            last_leased: Instant::now(),
        };
        if let Some(damaged) = modules.insert(identity, known) {
            damaged.lease.retire();
        }
        retire_surplus(&mut modules);
        Some(lease)
    }

    fn load(&self, loaded: &Loaded, process: &Process) -> Option<Module> {
        if loaded.is_outdated(process) {
            return None;
        }
        let mut warnings = Vec::new();
        let file = if process.has_all_memory() {
            loaded.open_file(process, &self.search)
        } else {
            loaded.open_stand_in(process, &self.search, &mut warnings)
        };
        let from_memory = file.is_none();
        let elf = file.or_else(|| loaded.read_image(process))?;
        let module = Module {
            from_memory,
            ..self.describe(loaded.path(), elf, process.path("root"))
        };
        warnings
            .into_iter()
            .for_each(|warning| module.warn(warning));
        Some(module)
    }

    /// A module that is in no process: a file by itself.
    pub fn adopt(&self, path: PathBuf, elf: Elf) -> Arc<Module> {
        Arc::new(self.describe(path, elf, "/".into()))
    }

    /// A file with the symbols of the build that a recording names, from where the user said to
    /// look.
    pub fn find_build(
        &self,
        path: &Path,
        id: &[u8],
        warnings: &mut Vec<String>,
    ) -> Option<Arc<Module>> {
        let absent = self.describe(path.to_owned(), Elf::absent(id), "/".into());
        let found = absent.debug_file().cloned().or_else(|| absent.download(id));
        warnings.extend(
            absent
                .warnings()
                .iter()
                .map(|warning| format!("{}: {warning}", absent.name)),
        );
        found.map(|file| self.adopt(file.path, file.elf))
    }

    /// A module of this build that has its code, which a debug file does not.
    pub fn code_of(&self, path: &Path, build_id: Option<&str>) -> Option<Arc<Module>> {
        let is_same =
            |module: &&Arc<Module>| module.path == path && module.build_id().as_deref() == build_id;
        let loaded = crate::lock(&self.modules)
            .values()
            .map(|known| known.lease.module())
            .find(is_same)
            .cloned();
        loaded.or_else(|| {
            let in_sysroot = self
                .search
                .sysroot
                .iter()
                .map(|root| open_regular_in(root, path));
            let copies = self.search.directories.iter().map(|directory| {
                open_regular(&directory.join(path.file_name().unwrap_or_default()))
            });
            let mut files = in_sysroot
                .chain([open_regular(path)])
                .chain(copies)
                .filter_map(|file| Elf::open(&file.ok()?).ok());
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
        let corrupt = elf
            .section_error
            .iter()
            .map(|error| format!("its section headers are corrupt ({error})"));
        Module {
            id: ModuleId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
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
            is_retired: AtomicBool::new(false),
        }
    }
}

/// `None` also for a module whose file has been truncated or overwritten.
fn lease_known(modules: &mut FxHashMap<Identity, Known>, identity: &Identity) -> Option<Lease> {
    let known = modules
        .get_mut(identity)
        .filter(|known| known.lease.module().elf.is_intact())?;
    known.last_leased = Instant::now();
    Some(known.lease.clone())
}

/// Retires the idle modules beyond [`MAX_IDLE`], the least recently leased first.
fn retire_surplus(modules: &mut FxHashMap<Identity, Known>) {
    let idle = modules.values().filter(|known| known.lease.is_idle());
    let mut times: Vec<Instant> = idle.map(|known| known.last_leased).collect();
    times.sort_unstable();
    let Some(&cutoff) = times.iter().nth_back(MAX_IDLE) else {
        return;
    };

    for (_, known) in
        modules.extract_if(|_, known| known.lease.is_idle() && known.last_leased <= cutoff)
    {
        known.lease.retire();
    }
}
