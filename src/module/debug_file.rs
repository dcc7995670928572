//! The search for a module's debug files on this machine. A file is used only if it is from the
//! same build.

use super::Module;
use super::debuginfod::Debuginfod;
use crate::elf::{Elf, string_at};
use crate::sys::fs::{open_regular, open_regular_in};
use crate::text;
use bytes::Bytes;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
/// How many files of the user's directories are searched for a build id.
const MAX_LISTED: usize = 10_000;

/// Where else to look for files.
#[derive(Default)]
pub struct Search {
    pub directories: Vec<PathBuf>,
    pub sysroot: Option<PathBuf>,
    pub debuginfod: Option<Debuginfod>,
}

#[derive(Clone)]
pub struct DebugFile {
    pub path: PathBuf,
    pub elf: Elf,
}

/// A path, and the directory that stands for `/` in it if that is not our own.
struct Place<'a> {
    root: Option<&'a Path>,
    path: PathBuf,
}

impl Place<'_> {
    /// `None` if there is no such file.
    fn open(&self) -> Option<Result<DebugFile, String>> {
        let file = self
            .root
            .map_or_else(
                || open_regular(&self.path),
                |root| open_regular_in(root, &self.path),
            )
            .ok()?;
        // What lies in the target's root is reported by the path that the target knows.
        let shown = self.root.filter(|root| !root.starts_with("/proc"));
        let path = shown.map_or_else(|| self.path.clone(), |root| below(root, &self.path));
        Some(match Elf::open(&file) {
            Ok(Elf {
                section_error: Some(why),
                ..
            })
            | Err(why) => Err(format!(
                "ignored {}: it is corrupt ({why})",
                text::from_path(&path)
            )),
            Ok(elf) => Ok(DebugFile { path, elf }),
        })
    }
}

fn usefulness(elf: &Elf) -> usize {
    [".debug_info", ".debug_str", ".symtab"]
        .iter()
        .filter(|name| elf.section(name).is_some())
        .count()
}

fn below(directory: &Path, path: &Path) -> PathBuf {
    directory.join(path.strip_prefix("/").unwrap_or(path))
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

impl Module {
    /// A path as `--sysroot`, the target and we ourselves see it, in that order.
    fn in_each_root(&self, path: PathBuf) -> impl Iterator<Item = Place<'_>> {
        let roots = self
            .search
            .sysroot
            .as_deref()
            .into_iter()
            .chain([self.root.as_path()]);
        roots.map(Some).chain([None]).map(move |root| Place {
            root,
            path: path.clone(),
        })
    }

    fn in_user_directories(&self, path: PathBuf) -> impl Iterator<Item = Place<'_>> {
        self.search.directories.iter().map(move |directory| Place {
            root: None,
            path: below(directory, &path),
        })
    }

    fn in_debug_directories(&self, path: PathBuf) -> impl Iterator<Item = Place<'_>> {
        let system = below(Path::new(SYSTEM_DIRECTORY), &path);
        self.in_user_directories(path)
            .chain(self.in_each_root(system))
    }

    fn by_build_id(&self, id: Option<&[u8]>) -> impl Iterator<Item = Place<'_>> {
        let path = id
            .and_then(<[u8]>::split_first)
            .map(|(first, rest)| format!(".build-id/{first:02x}/{}.debug", text::hex(rest)));
        path.into_iter()
            .flat_map(|path| self.in_debug_directories(path.into()))
    }

    /// The first of the places that holds a file of the right build. The others that hold one get a
    /// warning.
    fn first_match<'a>(
        &self,
        places: impl Iterator<Item = Place<'a>>,
        matches: impl Fn(&Elf) -> bool,
    ) -> Option<DebugFile> {
        places.filter_map(|place| place.open()).find_map(|opened| {
            let checked = opened.and_then(|file| match matches(&file.elf) {
                true => Ok(file),
                false => Err(format!(
                    "ignored {}: it is from another build",
                    text::from_path(&file.path)
                )),
            });
            let file = checked.map_err(|warning| self.warn(warning)).ok()?;
            // A stripped copy of the module itself is the right build, and no help.
            (usefulness(&file.elf) > 0).then_some(file)
        })
    }

    /// A file of this build that lies directly in one of the user's directories, under whatever
    /// name.
    fn in_any_user_file(&self, id: &[u8]) -> Option<DebugFile> {
        let entries = self
            .search
            .directories
            .iter()
            .filter_map(|directory| std::fs::read_dir(directory).ok())
            .flatten()
            .flatten();
        let has_id = |path: &PathBuf| {
            let mut head = vec![0; 4 * crate::elf::HEAD_SIZE];
            let length = open_regular(path)
                .and_then(|mut file| std::io::Read::read(&mut file, &mut head))
                .unwrap_or(0);
            head[..length]
                .windows(id.len().max(1))
                .any(|bytes| bytes == id)
        };
        let paths = entries
            .take(MAX_LISTED)
            .map(|entry| entry.path())
            .filter(has_id);
        paths
            .filter_map(|path| Place { root: None, path }.open()?.ok())
            .filter(|file| file.elf.build_id() == Some(id))
            .max_by_key(|file| usefulness(&file.elf))
            .filter(|file| usefulness(&file.elf) > 0)
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// The file that `dwz` moved the shared parts of `owner`'s DWARF to. `None` if it names none.
    pub fn supplement_of(&self, owner: &DebugFile) -> Option<Result<Elf, String>> {
        let (name, id) = supplement_link(&owner.elf)?;
        let name = path_of(&name);
        let id = &*id;
        // A relative name counts from where the file really is, and `.build-id` holds only links.
        let real = owner
            .path
            .canonicalize()
            .unwrap_or_else(|_| owner.path.clone());
        let named = self.in_each_root(real.parent().unwrap_or(Path::new("/")).join(name));
        let moved = name
            .strip_prefix(SYSTEM_DIRECTORY)
            .ok()
            .into_iter()
            .chain(name.file_name().map(Path::new));
        let places = named
            .chain(self.by_build_id(Some(id)))
            .chain(moved.flat_map(|path| self.in_user_directories(path.into())));
        let matches = |elf: &Elf| {
            elf.build_id() == Some(id) || supplement_link(elf).is_some_and(|(_, own)| own == id)
        };
        let found = self
            .first_match(places, matches)
            .or_else(|| self.download(id));
        Some(
            found
                .map(|file| file.elf)
                .ok_or_else(|| format!("its dwz file {} is missing", text::from_path(name))),
        )
    }

    /// Files that may hold the rest of a split unit: its `.dwo`, where it was built and where it
    /// may have moved.
    pub fn split_files(&self, directory: &[u8], name: &[u8]) -> impl Iterator<Item = Elf> {
        let built_at = path_of(directory).join(path_of(name));
        let bare = PathBuf::from(built_at.file_name().unwrap_or_default());
        let places = self
            .in_each_root(built_at)
            .chain(self.in_each_root(self.directory().join(&bare)));
        places
            .chain(self.in_user_directories(bare))
            .filter_map(|place| Some(place.open()?.ok()?.elf))
    }

    /// Files that may be the `.dwp` package of all the module's split units.
    pub fn package_files(&self) -> impl Iterator<Item = Elf> {
        let path = self.path.with_added_extension("dwp");
        let bare = PathBuf::from(path.file_name().unwrap_or_default());
        let places = self
            .in_each_root(path.clone())
            .chain(self.in_debug_directories(path));
        places
            .chain(self.in_user_directories(bare))
            .filter_map(|place| Some(place.open()?.ok()?.elf))
    }

    /// The debug file with this build id from debuginfod, if that is set up. It may take long.
    pub fn download(&self, id: &[u8]) -> Option<DebugFile> {
        let path = self
            .search
            .debuginfod
            .as_ref()?
            .fetch(id, text::file_name(&self.name));
        let path = path.map_err(|warning| self.warn(warning)).ok()??;
        self.first_match([Place { root: None, path }].into_iter(), |elf| {
            elf.build_id() == Some(id)
        })
    }
}

/// The name and id in `.gnu_debugaltlink`, or in DWARF 5's `.debug_sup`.
fn supplement_link(elf: &Elf) -> Option<(Bytes, Bytes)> {
    let (bytes, length_bytes) = match elf.section(".gnu_debugaltlink") {
        Some(section) => (section.bytes.clone(), 0),
        None => {
            // A version and a flag come before the name, and the id has its length in front.
            let section = elf.section(".debug_sup")?.data().ok()?;
            (section.slice_ref(section.get(3..)?), 1)
        }
    };

    let name = string_at(&bytes, 0);
    let id = bytes.get(name.len() + 1 + length_bytes..)?;
    Some((bytes.slice_ref(name), bytes.slice_ref(id)))
}

/// The name and CRC in `.gnu_debuglink`.
fn debug_link(elf: &Elf) -> Option<(&Path, u32)> {
    let bytes = &elf.section(".gnu_debuglink")?.bytes;
    let name = path_of(string_at(bytes, 0)).file_name()?;
    Some((Path::new(name), u32::from_le_bytes(*bytes.last_chunk()?)))
}

/// Looks in gdb's order, and then for an unstripped copy in the places that the user gave.
pub(super) fn find(module: &Module) -> Option<DebugFile> {
    if module.elf.has_dwarf() {
        return None;
    }
    let (id, link) = (module.elf.build_id(), debug_link(&module.elf));
    let directory = module.directory();
    let by_link = link.into_iter().flat_map(|(name, _)| {
        let beside = [directory.join(name), directory.join(".debug").join(name)];
        let beside = beside
            .into_iter()
            .flat_map(|path| module.in_each_root(path));
        beside
            .chain(module.in_debug_directories(directory.join(name)))
            .chain(module.in_user_directories(name.into()))
    });
    let bare = PathBuf::from(module.path.file_name().unwrap_or_default());
    let copies = [bare.with_added_extension("debug"), bare]
        .into_iter()
        .flat_map(|name| module.in_user_directories(name));
    let in_sysroot = module.search.sysroot.as_deref().map(|root| Place {
        root: Some(root),
        path: module.path.clone(),
    });
    let places = module
        .by_build_id(id)
        .chain(by_link)
        .chain(copies)
        .chain(in_sysroot);
    let found = module.first_match(places, |elf| match (id, elf.build_id()) {
        (Some(ours), Some(theirs)) => ours == theirs,
        _ => {
            link.is_some_and(|(_, crc)| crc32fast::hash(elf.bytes()) == crc)
                || has_same_code(&module.elf, elf)
        }
    });
    found.or_else(|| module.in_any_user_file(id?))
}

/// How an unstripped copy without a build id is recognised.
fn has_same_code(module: &Elf, copy: &Elf) -> bool {
    let code = |elf: &Elf| {
        elf.section(".text")
            .map(|section| (section.address, section.bytes.clone()))
    };
    code(module).is_some() && code(module) == code(copy)
}
