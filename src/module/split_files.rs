//! Where the files of split DWARF may be: in the places that gdb and lldb try, and below the user's
//! directories. A file from another build does no harm, since each unit is picked by its id.

use super::Module;
use super::candidate::{Candidate, tails};
use super::debug_file::{DebugFile, directory_of, file_name_of, path_of};
use crate::elf::Elf;
use crate::text;
use rustc_hash::FxHashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

impl Module {
    /// Files that may hold the rest of a split unit: its `.dwo`, where it was built and where it
    /// may have moved. `directory` is that of the build, and `name` counts from there.
    pub fn split_files(&self, directory: &[u8], name: &[u8]) -> impl Iterator<Item = Elf> {
        let name = path_of(name);
        let built_at = path_of(directory).join(name);

        // A relative path may start with `..`, which no tail has.
        let mut relative = vec![built_at.clone(), name.to_owned()];
        relative.retain(|path| path.is_relative());
        relative.extend(tails(&built_at));
        let relative = distinct(relative);

        let homes = self.own_paths().into_iter();
        let homes = distinct(homes.map(|path| directory_of(&path).to_owned()).collect());
        let mut beside = Vec::new();
        for home in homes {
            beside.extend(relative.iter().map(|path| home.join(path)));
        }

        let as_named = [built_at, name.to_owned()].into_iter().chain(beside);
        let as_named = as_named.flat_map(|path| self.in_each_root(path));
        let elsewhere = relative.into_iter();
        open_each_once(as_named.chain(elsewhere.flat_map(|path| self.in_debug_directories(path))))
    }

    /// Files that may be the `.dwp` package of all the module's split units.
    pub fn package_files(&self) -> impl Iterator<Item = Elf> {
        let mut paths = Vec::new();
        for own in self.own_paths() {
            paths.push(own.with_added_extension("dwp"));
            if own.extension().is_some_and(|it| it == "debug") {
                paths.push(own.with_extension("dwp"));
            }
        }

        let mut candidates = Vec::new();
        for path in distinct(paths) {
            candidates.extend(self.in_each_root(path.clone()));
            candidates.extend(self.in_debug_directories(path.clone()));
            candidates.extend(self.in_debug_directories(file_name_of(&path)));
        }
        if let Some((first, rest)) = self.elf.build_id().and_then(<[u8]>::split_first) {
            let path = format!(".build-id/{first:02x}/{}.dwp", text::hex(rest));
            candidates.extend(self.in_debug_directories(path.into()));
        }
        open_each_once(candidates.into_iter())
    }

    /// The paths of the module and of its debug file. One in `.build-id` is usually a link, so the
    /// place that it leads to counts too.
    fn own_paths(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.path.clone()];
        if let Some(file) = self.debug_file() {
            paths.push(file.path.clone());
            paths.extend(Path::canonicalize(&file.path));
        }
        paths
    }
}

fn distinct(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut seen = FxHashSet::default();
    paths.retain(|path| seen.insert(path.clone()));
    paths
}

/// Many of the paths lead to one file, and expanding a package again would take long.
fn open_each_once<'a>(
    candidates: impl Iterator<Item = Candidate<'a>>,
) -> impl Iterator<Item = Elf> {
    let mut seen = FxHashSet::default();
    let is_new = move |candidate: &Candidate| {
        let metadata = candidate.open().and_then(|file| file.metadata().ok());
        metadata.is_some_and(|it| seen.insert((it.dev(), it.ino())))
    };

    let files = candidates
        .filter(is_new)
        .filter_map(DebugFile::open_quietly);
    files.map(|file| file.elf)
}
