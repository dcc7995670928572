//! The modules of a run of many processes, found from the kernel's word on a mapping.
//!
//! The process may be gone, so its memory cannot prove that a file is the right one. Instead the
//! file must have the mapping's inode, and must not have changed since it was mapped.

use super::candidate::Candidate;
use super::catalog::Lease;
use super::{AddressSpace, Catalog, Placed, Site, deleted};
use crate::elf::{Elf, Segment};
use crate::model::Nanos;
use crate::sys::{Tid, clock, page_size};
use crate::target::Process;
use crate::target::maps::Mapping;
use rustc_hash::FxHashMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A module that no process has is kept for this long, since a build starts the same programs again.
const IDLE_TIME: Duration = Duration::from_secs(60);
const MAX_IDLE: usize = 128;

/// A process, and through whose roots its files may be reached.
pub struct Owner<'a> {
    pub pid: Tid,
    /// Its ancestors, the nearest first. Those of a container's process see the same files.
    pub ancestors: &'a dyn Fn() -> Vec<Tid>,
}

/// Why a mapping has no module.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unusable {
    /// It is of no ELF file, as the code of a JIT compiler.
    Generated,
    /// Its file is out of reach, and its process has ended.
    Gone,
    NotPermitted,
    /// It is for another processor, or for 32 bits.
    Foreign,
}

/// A module at its place, and the claim that keeps it on the shelf.
#[derive(Clone)]
pub(super) struct Held {
    pub placed: Placed,
    _lease: Option<Lease>,
}

/// A file that is written anew, or another with its inode, has another version.
#[derive(PartialEq, Eq, Hash)]
struct Version {
    device: u64,
    inode: u64,
    changed: (i64, i64),
}

struct Shelved {
    lease: Lease,
    last_used: Instant,
}

pub struct Shelf {
    catalog: Arc<Catalog>,
    modules: FxHashMap<Version, Shelved>,
    /// Our own, which is the same as that of any other process.
    vdso: Option<Placed>,
}

impl Shelf {
    pub fn new(catalog: Arc<Catalog>) -> Shelf {
        Shelf {
            vdso: own_vdso(&catalog),
            catalog,
            modules: FxHashMap::default(),
        }
    }

    /// The module of a mapping that was made, or found, at the time `at`.
    pub(super) fn find(
        &mut self,
        mapping: &Mapping,
        at: Nanos,
        owner: &Owner,
    ) -> Result<Held, Unusable> {
        if mapping.path.as_os_str() == "[vdso]" {
            let module = Arc::clone(&self.vdso.as_ref().ok_or(Unusable::Foreign)?.module);
            let first = module.elf.segments.iter().find(|it| it.is_load());
            let bias = first.ok_or(Unusable::Foreign)?.bias(mapping.range.start);
            let placed = Placed { module, bias };
            return Ok(Held {
                placed,
                _lease: None,
            });
        }
        if mapping.file.is_none() || mapping.is_special() {
            return Err(Unusable::Generated);
        }

        let from_file = match open(mapping, at, owner) {
            Some((file, metadata, root)) => self.place(mapping, &file, &metadata, root),
            None if mapping.is_shared_memory() => Err(Unusable::Generated),
            None => Err(Unusable::Gone),
        };
        from_file.or_else(|why| self.find_in_memory(mapping, owner.pid, why))
    }

    fn place(
        &mut self,
        mapping: &Mapping,
        file: &File,
        metadata: &Metadata,
        root: PathBuf,
    ) -> Result<Held, Unusable> {
        let version = Version {
            device: metadata.dev(),
            inode: metadata.ino(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        };
        let lease = match self.modules.get(&version) {
            Some(known) => known.lease.clone(),
            None => {
                let elf = Elf::open(file).map_err(|why| why_no_elf(file, mapping, &why))?;
                Lease::new(self.catalog.new_module(mapping.path.clone(), elf, root))
            }
        };

        let module = Arc::clone(lease.module());
        let shelved = Shelved {
            lease: lease.clone(),
            last_used: Instant::now(),
        };
        self.modules.insert(version, shelved);

        let mut segments = module.elf.segments.iter();
        let bias = segments.find_map(|segment| bias_by(segment, mapping));
        let bias = bias.ok_or(Unusable::Generated)?;
        Ok(Held {
            placed: Placed { module, bias },
            _lease: Some(lease),
        })
    }

    /// For a library that has been deleted, or that lies in an archive, while its process lives.
    fn find_in_memory(&self, mapping: &Mapping, pid: Tid, why: Unusable) -> Result<Held, Unusable> {
        if why == Unusable::Foreign || mapping.is_shared_memory() {
            return Err(why);
        }
        let process = Process::open(pid).ok().filter(Process::find_live_thread);
        let mut space = AddressSpace::new(Arc::new(process.ok_or(why)?), Arc::clone(&self.catalog));

        let start = mapping.range.start;
        let is_the_same = space
            .mapping(start)
            .is_some_and(|now| now.path == mapping.path);
        match (space.site(start), why) {
            (Site::Module(placed), _) if is_the_same => Ok(Held {
                placed,
                _lease: None,
            }),
            (_, Unusable::Gone) if space.process().check_access().is_err() => {
                Err(Unusable::NotPermitted)
            }
            _ => Err(why),
        }
    }

    /// Lets go of the modules that no process has, if they are old, too many or deleted.
    pub fn sweep(&mut self) {
        let mut idle_since = Vec::new();
        for shelved in self.modules.values_mut() {
            match shelved.lease.is_idle() {
                true => idle_since.push(shelved.last_used),
                false => shelved.last_used = Instant::now(),
            }
        }
        idle_since.sort_unstable();
        let surplus_until = idle_since.iter().nth_back(MAX_IDLE).copied();

        let deleted = std::cell::LazyCell::new(deleted::mapped_inodes);
        let is_useless = |version: &Version, shelved: &mut Shelved| {
            shelved.lease.is_idle()
                && (shelved.last_used.elapsed() > IDLE_TIME
                    || Some(shelved.last_used) <= surplus_until
                    || deleted.contains(&version.inode))
        };
        for (_, shelved) in self.modules.extract_if(is_useless) {
            shelved.lease.retire();
        }
    }
}

fn own_vdso(catalog: &Arc<Catalog>) -> Option<Placed> {
    let ourselves = Process::open(std::process::id() as Tid).ok()?;
    let mappings = ourselves.mappings().ok()?;
    let vdso = mappings.iter().find(|it| it.path.as_os_str() == "[vdso]")?;
    AddressSpace::new(Arc::new(ourselves), Arc::clone(catalog)).module_at(vdso.range.start)
}

/// The mapping's file, and the root in which its debug files are.
fn open(mapping: &Mapping, at: Nanos, owner: &Owner) -> Option<(File, Metadata, PathBuf)> {
    let id = mapping.file?;
    let root_of = |pid: Tid| PathBuf::from(format!("/proc/{pid}/root"));
    let try_open = |candidate: Candidate| {
        let file = candidate.open()?;
        let metadata = file.metadata().ok()?;
        (metadata.ino() == id.inode).then_some((file, metadata))
    };
    // The inode of a deleted file soon goes to another, such as the next build at the same path.
    let is_unchanged = |(_, metadata): &(File, Metadata)| {
        let seconds = metadata.ctime().saturating_mul(1000);
        seconds.saturating_add(metadata.ctime_nsec() / 1_000_000) <= clock::unix_ms_at(at) as i64
    };

    let (pid, range) = (owner.pid, &mapping.range);
    let exact = format!("/proc/{pid}/map_files/{:x}-{:x}", range.start, range.end);
    if let Some((file, metadata)) = try_open(Candidate::at(exact.into())) {
        return Some((file, metadata, lasting(root_of(pid))));
    }

    for root in std::iter::once(pid).chain((owner.ancestors)()).map(root_of) {
        let candidate = Candidate::in_root(&root, mapping.path.clone());
        if let Some((file, metadata)) = try_open(candidate).filter(is_unchanged) {
            return Some((file, metadata, lasting(root)));
        }
    }

    // Only here is the device compared: overlayfs and btrfs report one for a mapping and another in `stat`.
    let (file, metadata) = try_open(Candidate::at(mapping.path.clone())).filter(is_unchanged)?;
    (metadata.dev() == id.device).then(|| (file, metadata, "/".into()))
}

/// Debug files are looked for later, when the process may be gone. Our own root stays.
fn lasting(root: PathBuf) -> PathBuf {
    let id_of = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
    if id_of(&root) == id_of("/".as_ref()) {
        "/".into()
    } else {
        root
    }
}

fn why_no_elf(file: &File, mapping: &Mapping, why: &str) -> Unusable {
    log::trace!(
        "{} is no module: {why}",
        crate::text::from_path(&mapping.path)
    );
    let mut start = [0; crate::elf::IDENTIFYING_BYTES];
    match file.read_exact_at(&mut start, 0) {
        Ok(()) if crate::elf::is_for_another_machine(&start) => Unusable::Foreign,
        _ => Unusable::Generated,
    }
}

/// What the loader has added to the file's addresses, if the mapping is of this segment's code.
fn bias_by(segment: &Segment, mapping: &Mapping) -> Option<u64> {
    let first_page = segment.offset - segment.offset % page_size();
    let in_file = first_page..segment.offset.saturating_add(segment.file_size);
    let is_of_segment =
        segment.is_load() && segment.executable && in_file.contains(&mapping.offset);
    is_of_segment.then(|| segment.bias(mapping.range.start.wrapping_sub(mapping.offset)))
}
