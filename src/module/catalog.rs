//! The modules that we have loaded. Processes that map the same file share one, and with it all
//! that was parsed.
//!
//! A module that no address space has in place any more is idle. A few idle ones are kept, since a
//! build or a shell starts the same programs again and again. The rest are retired, and are dropped
//! with their last stack.

use super::archive;
use super::candidate::Candidate;
use super::debug_file::Search;
use super::image::Image;
use super::locate::Loaded;
use super::{Module, ModuleId};
use crate::elf::Elf;
use crate::target::Process;
use crate::target::maps::FileId;
use crate::text;
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

/// How many idle modules are kept.
const MAX_IDLE: usize = 128;

/// What two mappings must have in common to share a module.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    file: Option<FileId>,
    offset_in_file: u64,
    fingerprint: Vec<u8>,
}

/// An address space's claim on a module. The catalog retires no module while there is one.
#[derive(Clone)]
pub(super) struct Lease {
    module: Arc<Module>,
    /// Counts the leases alone, whereas stacks and caches hold the module too.
    count: Arc<()>,
}

impl Lease {
    pub fn new(module: Module) -> Lease {
        Lease {
            module: Arc::new(module),
            count: Arc::default(),
        }
    }

    pub fn module(&self) -> &Arc<Module> {
        &self.module
    }

    /// For the catalog's own lease: whether it is the only one.
    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.count) == 1
    }

    pub fn retire(self) {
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
    shown_sections: Arc<[String]>,
    modules: Mutex<FxHashMap<Identity, Known>>,
}

impl Catalog {
    pub fn new(search: Search) -> Arc<Catalog> {
        Catalog::showing_sections(search, &[])
    }

    /// The records of its modules have the contents of the sections of these names.
    pub fn showing_sections(search: Search, sections: &[String]) -> Arc<Catalog> {
        Arc::new(Catalog {
            shown_sections: sections.into(),
            search: Arc::new(search),
            modules: Mutex::default(),
        })
    }

    pub fn shows_sections(&self) -> bool {
        !self.shown_sections.is_empty()
    }

    /// Whether we alone keep a deleted file from being freed.
    pub fn holds_deleted_file(&self) -> bool {
        let modules = crate::lock(&self.modules);
        let idle = modules.iter().filter(|(_, known)| known.lease.is_idle());
        let inodes: Vec<u64> = idle.filter_map(|(it, _)| Some(it.file?.inode)).collect();
        drop(modules);

        let deleted = std::cell::LazyCell::new(super::deleted::mapped_inodes);
        inodes.iter().any(|inode| deleted.contains(inode))
    }

    /// The module that is `loaded` in the process. It is loaded here too, unless it is known.
    pub(super) fn lease(&self, loaded: &Loaded, process: &Process) -> Option<Lease> {
        let identity = Identity {
            file: loaded.file_mapping().and_then(|mapping| mapping.file),
            offset_in_file: loaded.offset_in_file(),
            fingerprint: loaded.fingerprint.bytes.clone(),
        };
        if let Some(lease) = lease_known(&mut crate::lock(&self.modules), &identity) {
            return Some(lease);
        }

        // Loading takes long, so it happens without the lock, and another thread may finish first.
        let module = self.load(loaded, process)?;
        let mut modules = crate::lock(&self.modules);
        if let Some(lease) = lease_known(&mut modules, &identity) {
            return Some(lease);
        }

        let lease = Lease::new(module);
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
        let path = loaded.path();
        let name = text::from_path(&path);
        if loaded.is_outdated(process) {
            log::debug!("not loading {name}: its mapping has been replaced");
            return None;
        }

        let mut warnings = Vec::new();
        let file = if process.has_all_memory() {
            loaded.open_file(process, &self.search)
        } else {
            loaded.open_stand_in(process, &self.search, &mut warnings)
        };

        let from_memory = file.is_none();
        let Image { elf, member } = match file {
            Some(image) => image,
            None => {
                log::debug!("{name} has no file that we can use, so it is read from memory");
                let elf = loaded
                    .read_image(process)
                    .inspect_err(|why| log::debug!("cannot read {name} from memory: {why}"))
                    .ok()?;
                Image { elf, member: None }
            }
        };

        let mut module = self.new_module(path, elf, process.path("root"));
        module.name = archive::module_name(&name, loaded.offset_in_file(), member.as_deref());
        module.from_memory = from_memory;
        for warning in warnings {
            module.warn(warning);
        }
        Some(module)
    }

    /// A module that is in no process: a file by itself.
    pub fn adopt(&self, path: PathBuf, elf: Elf) -> Arc<Module> {
        Arc::new(self.new_module(path, elf, "/".into()))
    }

    /// A file with the symbols of the build that a recording names, from where the user said to
    /// look.
    pub fn find_build(
        &self,
        path: &Path,
        id: &[u8],
        warnings: &mut Vec<String>,
    ) -> Option<Arc<Module>> {
        let absent = self.new_module(path.to_owned(), Elf::absent(id), "/".into());
        let found = absent.debug_file().cloned().or_else(|| absent.download(id));

        for warning in absent.warnings() {
            warnings.push(format!("{}: {warning}", absent.name));
        }
        found.map(|file| self.adopt(file.path, file.elf))
    }

    /// A module of this build that has its code, which a debug file does not.
    pub fn code_of(&self, path: &Path, build_id: Option<&str>) -> Option<Arc<Module>> {
        let is_same = |module: &&Arc<Module>| {
            *path == *module.name && module.build_id().as_deref() == build_id
        };
        let loaded = crate::lock(&self.modules)
            .values()
            .map(|known| known.lease.module())
            .find(is_same)
            .cloned();
        loaded.or_else(|| {
            let elf = self.find_code(path, build_id?)?;
            Some(self.adopt(path.to_owned(), elf))
        })
    }

    fn find_code(&self, path: &Path, build_id: &str) -> Option<Elf> {
        let mut candidates = Vec::new();
        if let Some(sysroot) = &self.search.sysroot {
            candidates.push(Candidate::in_root(sysroot, path.to_owned()));
        }
        candidates.push(Candidate::at(path.to_owned()));
        for directory in &self.search.directories {
            candidates.push(Candidate::at(
                directory.join(path.file_name().unwrap_or_default()),
            ));
        }

        for candidate in candidates {
            let Some(elf) = candidate.open_elf() else {
                continue;
            };
            if elf.build_id().map(text::hex).as_deref() != Some(build_id) {
                candidate.log_rejection("it is from another build");
            } else if elf.section(".text").is_none() {
                candidate.log_rejection("it has no code");
            } else {
                log::debug!(
                    "using {candidate} for the code of {}",
                    text::from_path(path)
                );
                return Some(elf);
            }
        }
        None
    }

    pub(super) fn new_module(&self, path: PathBuf, elf: Elf, root: PathBuf) -> Module {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);

        let mut warnings = Vec::new();
        if let Some(error) = &elf.section_error {
            warnings.push(format!("its section headers are corrupt ({error})"));
        }

        Module {
            id: ModuleId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            name: text::from_path(&path),
            warnings: Mutex::new(warnings),
            path,
            elf,
            from_memory: false,
            root,
            search: Arc::clone(&self.search),
            shown_sections: Arc::clone(&self.shown_sections),
            debug_file: OnceLock::new(),
            symbols: OnceLock::new(),
            go: OnceLock::new(),
            python: OnceLock::new(),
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

    let is_surplus = |known: &Known| known.lease.is_idle() && known.last_leased <= cutoff;
    for (_, known) in modules.extract_if(|_, known| is_surplus(known)) {
        known.lease.retire();
    }
}
