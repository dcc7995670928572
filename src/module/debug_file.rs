//! The search for a module's debug files on this machine. A file is used only if it is from the
//! same build.

use super::Module;
use super::candidate::{Candidate, below};
use super::debuginfod::Debuginfod;
use super::disk_cache::DiskCache;
use super::source::{EmbeddedCache, SourcePath};
use crate::elf::{Elf, HEAD_SIZE, string_at};
use crate::sys::fs::open_regular;
use crate::text;
use bytes::Bytes;
use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
/// How many files of the user's directories are searched for a build id, and how much of each.
const MAX_LISTED: usize = 10_000;
const SEARCHED_BYTES: usize = 4 * HEAD_SIZE;

/// Where else to look for files.
#[derive(Default)]
pub struct Search {
    pub directories: Vec<PathBuf>,
    pub sysroot: Option<PathBuf>,
    pub sources: Vec<SourcePath>,
    pub debuginfod: Option<Debuginfod>,
    pub disk_cache: Option<DiskCache>,
    pub embedded: EmbeddedCache,
}

#[derive(Clone)]
pub struct DebugFile {
    pub path: PathBuf,
    pub elf: Elf,
}

impl DebugFile {
    /// `None` if there is no such file. The error is a warning for the user.
    fn open(candidate: &Candidate) -> Option<Result<DebugFile, String>> {
        let file = candidate.open()?;
        let path = candidate.shown_path();

        let why = match Elf::open(&file) {
            Ok(Elf {
                section_error: Some(why),
                ..
            })
            | Err(why) => why,
            Ok(elf) => return Some(Ok(DebugFile { path, elf })),
        };
        candidate.log_rejection(format_args!("it is corrupt ({why})"));
        Some(Err(format!(
            "ignored {}: it is corrupt ({why})",
            text::from_path(&path)
        )))
    }

    /// As [`DebugFile::open`], for a file that the user need not hear of if it is corrupt.
    pub(super) fn open_quietly(candidate: Candidate) -> Option<DebugFile> {
        DebugFile::open(&candidate)?.ok()
    }

    /// How many of the sections that give names it has.
    fn usefulness(&self) -> usize {
        let sections = [".debug_info", ".debug_str", ".symtab"].iter();
        sections
            .filter(|name| self.elf.section(name).is_some())
            .count()
    }
}

/// Looks in gdb's order, and then for an unstripped copy in the places that the user gave.
pub(super) fn find(module: &Module) -> Option<DebugFile> {
    if module.elf.has_dwarf() {
        return None;
    }
    let id = module.elf.build_id();
    let link = DebugLink::of(&module.elf);

    let by_id = id.into_iter().flat_map(|id| module.by_build_id(id));
    let by_link = link.iter().flat_map(|link| module.by_debug_link(link.name));
    let candidates = by_id.chain(by_link).chain(module.unstripped_copies());

    let is_same_build = |elf: &Elf| match (id, elf.build_id()) {
        (Some(ours), Some(theirs)) => ours == theirs,
        _ => link.is_some_and(|link| link.matches(elf)) || has_same_code(&module.elf, elf),
    };
    let found = module.first_match(candidates, is_same_build);
    let found = found.or_else(|| module.in_any_user_file(id?));

    if found.is_none() {
        log::debug!("{} has no debug file on this machine", module.name);
    }
    found
}

impl Module {
    /// The file that `dwz` moved the shared parts of `owner`'s DWARF to. `None` if it names none.
    pub fn supplement_of(&self, owner: &DebugFile) -> Option<Result<Elf, String>> {
        let link = SupplementLink::of(&owner.elf)?;
        let name = path_of(&link.name);
        let id = &*link.id;

        // A relative name counts from where the file really is, and `.build-id` holds only links.
        let real = owner.path.canonicalize().unwrap_or_else(|error| {
            log::debug!("cannot resolve {}: {error}", text::from_path(&owner.path));
            owner.path.clone()
        });
        let named = self.in_each_root(directory_of(&real).join(name));

        // The user may have copied the system's directory, or the file alone.
        let moved = [
            name.strip_prefix(SYSTEM_DIRECTORY).ok(),
            name.file_name().map(Path::new),
        ];
        let moved = moved
            .into_iter()
            .flatten()
            .flat_map(|path| self.in_user_directories(path.into()));

        let is_same_build = |elf: &Elf| {
            elf.build_id() == Some(id) || SupplementLink::of(elf).is_some_and(|own| own.id == id)
        };
        let candidates = named.chain(self.by_build_id(id)).chain(moved);
        let found = self
            .first_match(candidates, is_same_build)
            .or_else(|| self.download(id));
        Some(match found {
            Some(file) => Ok(file.elf),
            None => Err(format!("its dwz file {} is missing", text::from_path(name))),
        })
    }

    /// The debug file with this build id from debuginfod, if that is set up. It may take long.
    pub fn download(&self, id: &[u8]) -> Option<DebugFile> {
        let debuginfod = self.search.debuginfod.as_ref()?;
        match debuginfod.fetch(id, text::file_name(&self.name)) {
            Ok(path) => self.first_match([Candidate::at(path?)], |elf| elf.build_id() == Some(id)),
            Err(warning) => {
                self.warn(warning);
                None
            }
        }
    }

    /// The first of the candidates that is a useful file of the right build. Those before it that
    /// are corrupt or of another build get a warning.
    fn first_match<'a>(
        &self,
        candidates: impl IntoIterator<Item = Candidate<'a>>,
        is_same_build: impl Fn(&Elf) -> bool,
    ) -> Option<DebugFile> {
        for candidate in candidates {
            match DebugFile::open(&candidate) {
                None => {}
                Some(Err(warning)) => self.warn(warning),
                Some(Ok(file)) if !is_same_build(&file.elf) => {
                    candidate.log_rejection("it is from another build");
                    let path = text::from_path(&file.path);
                    self.warn(format!("ignored {path}: it is from another build"));
                }
                // A stripped copy of the module itself is the right build, and no help.
                Some(Ok(file)) if file.usefulness() == 0 => {
                    candidate.log_rejection("it has neither DWARF nor symbols");
                }
                Some(Ok(file)) => {
                    log::debug!("using {candidate} as a debug file of {}", self.name);
                    return Some(file);
                }
            }
        }
        None
    }

    /// The most useful file of this build that lies directly in one of the user's directories,
    /// under whatever name.
    fn in_any_user_file(&self, id: &[u8]) -> Option<DebugFile> {
        let is_usable = |file: &DebugFile| {
            let is_usable = file.elf.build_id() == Some(id) && file.usefulness() > 0;
            if !is_usable {
                let path = text::from_path(&file.path);
                log::debug!("not using {path}: it is stripped, or from another build");
            }
            is_usable
        };

        let paths = self
            .search
            .directories
            .iter()
            .flat_map(|directory| list(directory));
        let best = paths
            .take(MAX_LISTED)
            .filter(|path| mentions_at_start(path, id))
            .filter_map(|path| DebugFile::open_quietly(Candidate::at(path)))
            .filter(is_usable)
            .max_by_key(DebugFile::usefulness)?;

        log::debug!(
            "using {} as a debug file of {}",
            text::from_path(&best.path),
            self.name
        );
        Some(best)
    }

    /// A path as `--sysroot`, the target and we ourselves see it, in that order.
    pub(super) fn in_each_root(&self, path: PathBuf) -> impl Iterator<Item = Candidate<'_>> {
        let in_sysroot = self.in_sysroot(&path);
        let in_target = Candidate::in_root(&self.root, path.clone());
        in_sysroot
            .into_iter()
            .chain([in_target, Candidate::at(path)])
    }

    fn in_sysroot(&self, path: &Path) -> Option<Candidate<'_>> {
        let sysroot = self.search.sysroot.as_ref()?;
        Some(Candidate::in_root(sysroot, path.to_owned()))
    }

    fn in_user_directories(&self, path: PathBuf) -> impl Iterator<Item = Candidate<'_>> {
        let directories = self.search.directories.iter();
        directories.map(move |directory| Candidate::at(below(directory, &path)))
    }

    pub(super) fn in_debug_directories(
        &self,
        path: PathBuf,
    ) -> impl Iterator<Item = Candidate<'_>> {
        let system = below(Path::new(SYSTEM_DIRECTORY), &path);
        self.in_user_directories(path)
            .chain(self.in_each_root(system))
    }

    fn by_build_id(&self, id: &[u8]) -> Vec<Candidate<'_>> {
        let Some((first, rest)) = id.split_first() else {
            return Vec::new();
        };

        let path = format!(".build-id/{first:02x}/{}.debug", text::hex(rest));
        self.in_debug_directories(path.into()).collect()
    }

    fn by_debug_link(&self, name: &Path) -> impl Iterator<Item = Candidate<'_>> {
        let directory = directory_of(&self.path);
        self.in_each_root(directory.join(name))
            .chain(self.in_each_root(directory.join(".debug").join(name)))
            .chain(self.in_debug_directories(directory.join(name)))
            .chain(self.in_user_directories(name.into()))
    }

    fn unstripped_copies(&self) -> impl Iterator<Item = Candidate<'_>> {
        let file_name = file_name_of(&self.path);
        self.in_user_directories(file_name.with_added_extension("debug"))
            .chain(self.in_user_directories(file_name))
            .chain(self.in_sysroot(&self.path))
    }
}

/// The contents of `.gnu_debuglink`.
#[derive(Clone, Copy)]
struct DebugLink<'a> {
    name: &'a Path,
    crc: u32,
}

impl DebugLink<'_> {
    fn of(elf: &Elf) -> Option<DebugLink<'_>> {
        let bytes = &elf.section(".gnu_debuglink")?.bytes;
        let name = path_of(string_at(bytes, 0)).file_name()?;
        Some(DebugLink {
            name: Path::new(name),
            crc: u32::from_le_bytes(*bytes.last_chunk()?),
        })
    }

    fn matches(&self, elf: &Elf) -> bool {
        crc32fast::hash(elf.bytes()) == self.crc
    }
}

/// The contents of `.gnu_debugaltlink`, or of DWARF 5's `.debug_sup`.
struct SupplementLink {
    name: Bytes,
    id: Bytes,
}

impl SupplementLink {
    fn of(elf: &Elf) -> Option<SupplementLink> {
        /// In `.debug_sup`, a version and a flag come before the name.
        const HEADER_SIZE: usize = 3;
        /// There, the id also has its length in front.
        const LENGTH_SIZE: usize = 1;

        if let Some(section) = elf.section(".gnu_debugaltlink") {
            return SupplementLink::parse(&section.bytes, 0);
        }
        let section = elf.section(".debug_sup")?.data().ok()?;
        SupplementLink::parse(&section.slice_ref(section.get(HEADER_SIZE..)?), LENGTH_SIZE)
    }

    /// `gap` is the number of bytes between the name's NUL and the id.
    fn parse(bytes: &Bytes, gap: usize) -> Option<SupplementLink> {
        let name = string_at(bytes, 0);
        let id = bytes.get(name.len() + 1 + gap..)?;
        Some(SupplementLink {
            name: bytes.slice_ref(name),
            id: bytes.slice_ref(id),
        })
    }
}

/// How an unstripped copy without a build id is recognised.
fn has_same_code(module: &Elf, copy: &Elf) -> bool {
    match (module.section(".text"), copy.section(".text")) {
        (Some(ours), Some(theirs)) => ours.address == theirs.address && ours.bytes == theirs.bytes,
        _ => false,
    }
}

fn list(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory)
        .inspect_err(|error| log::debug!("cannot list {}: {error}", text::from_path(directory)));
    let readable = entries.into_iter().flatten().filter_map(Result::ok);
    readable.map(|entry| entry.path())
}

/// Whether the file has these bytes near its start. This is far cheaper than parsing it.
fn mentions_at_start(path: &Path, id: &[u8]) -> bool {
    let mut head = vec![0; SEARCHED_BYTES];
    match open_regular(path).and_then(|mut file| file.read(&mut head)) {
        Ok(length) => head[..length]
            .windows(id.len().max(1))
            .any(|bytes| bytes == id),
        Err(error) => {
            log::trace!(
                "cannot search {} for a build id: {error}",
                text::from_path(path)
            );
            false
        }
    }
}

pub(super) fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(super) fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

pub(super) fn file_name_of(path: &Path) -> PathBuf {
    path.file_name().unwrap_or_default().into()
}
