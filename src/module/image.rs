//! The contents of a loaded module: the file that really is the one that was loaded, or else what
//! the process has of it in memory.
//!
//! A path proves nothing. The file may have been replaced, or be another one in our mount
//! namespace. So a file is used only if it agrees with the module's fingerprint in memory.

use super::archive;
use super::candidate::Candidate;
use super::debug_file::Search;
use super::locate::{Loaded, Origin, size_of_mapping};
use crate::elf::Elf;
use crate::sys::fs::open_regular_in;
use crate::target::Process;
use crate::target::maps::{self, Mapping};
use crate::text;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The largest image that we rebuild from memory.
const MAX_IMAGE: u64 = 1 << 30;
/// How many descriptors are searched for a file that has no path any more.
const MAX_DESCRIPTORS: usize = 4096;

/// A module as a file has it.
pub struct Image {
    pub elf: Elf,
    /// Its name within an archive, if the archive tells that.
    pub member: Option<String>,
}

impl Loaded<'_> {
    /// Whether the very file that `maps` named is another build than memory holds. The mapping has
    /// then been replaced.
    pub fn is_outdated(&self, process: &Process) -> bool {
        let (Origin::Header, Some(id)) = (&self.origin, self.header.file) else {
            return false;
        };
        // A failure is logged when the same file is tried for the module.
        let Ok(file) = open_regular_in(&process.path("root"), &self.header.path) else {
            return false;
        };

        let is_mapped_file = file
            .metadata()
            .is_ok_and(|metadata| metadata.dev() == id.device && metadata.ino() == id.inode);
        if !is_mapped_file || !self.header.range.contains(&self.fingerprint.address) {
            return false;
        }

        let mut in_file = vec![0; self.fingerprint.bytes.len()];
        let in_image = self.fingerprint.address - self.header.range.start;
        let offset = self.header.offset.saturating_add(in_image);
        file.read_exact_at(&mut in_file, offset).is_ok() && in_file != self.fingerprint.bytes
    }

    /// The module's file, if any of the ways to it leads to the right one.
    pub fn open_file(&self, process: &Process, search: &Search) -> Option<Image> {
        let program = Candidate::at(process.path("exe"));
        if let Origin::Program(_) = self.origin {
            return self.try_file(&program);
        }

        let mapping = self.file_mapping()?;
        let Mapping { range, path, .. } = mapping;
        let root = process.path("root");
        let mut candidates = vec![
            // This is exact even for a deleted file, but only the privileged may use it.
            Candidate::at(process.path(&format!("map_files/{:x}-{:x}", range.start, range.end))),
            Candidate::in_root(&root, path.clone()),
            program,
            // The path of a file in a chroot is given from our root, not from the process's.
            Candidate::at(path.clone()),
        ];
        if let Some(sysroot) = &search.sysroot {
            candidates.push(Candidate::in_root(sysroot, path.clone()));
        }

        let still_open = std::iter::once(mapping)
            .filter(|mapping| mapping.deleted)
            .flat_map(|mapping| descriptors_of(process, &mapping.path))
            .map(Candidate::at);
        let mut candidates = candidates.into_iter().chain(still_open);
        candidates.find_map(|candidate| self.try_file(&candidate))
    }

    fn try_file(&self, candidate: &Candidate) -> Option<Image> {
        let file = candidate.open()?;
        let image = self
            .image_in(&file)
            .inspect_err(|why| candidate.log_rejection(why))
            .ok()?;

        if !self.fingerprint.is_build_id && !self.is_mapped(&file) {
            candidate.log_rejection("it is another file, and no build id can show it to be a copy");
            return None;
        }
        if !self.agrees_with(&image.elf) {
            candidate.log_rejection("it is from another build");
            return None;
        }
        if self.header.is_shared_memory() && !image.elf.has_all_segments() {
            candidate.log_rejection("it is a copy of only a part of the module");
            return None;
        }

        log::debug!("using {candidate} for {}", text::from_path(&self.path()));
        Some(image)
    }

    /// The device is left out: overlayfs and btrfs report one in `maps` and another in `stat`. A
    /// program that has no mapping left is reached only by the kernel's own link to it.
    fn is_mapped(&self, file: &File) -> bool {
        let id = self.file_mapping().and_then(|mapping| mapping.file);
        id.is_none_or(|id| file.metadata().is_ok_and(|it| it.ino() == id.inode))
    }

    fn image_in(&self, file: &File) -> Result<Image, String> {
        let offset = self.offset_in_file();
        Ok(Image {
            elf: Elf::open_at(file, offset)?,
            member: archive::member_at(file, offset),
        })
    }

    fn agrees_with(&self, elf: &Elf) -> bool {
        let expected = &self.fingerprint.bytes;
        if self.fingerprint.is_build_id {
            elf.build_id() == Some(expected)
        } else {
            let mut pairs = expected.iter().zip(elf.bytes());
            pairs.all(|(in_memory, in_file)| in_memory == in_file)
        }
    }

    /// As [`Loaded::open_file`], for a core. That lacks the code, so a file that is missing or in
    /// doubt gets a warning.
    pub fn open_stand_in(
        &self,
        process: &Process,
        search: &Search,
        warnings: &mut Vec<String>,
    ) -> Option<Image> {
        if self.file_mapping().is_none() && matches!(self.origin, Origin::Header) {
            return None;
        }

        let Some(image) = self.find_stand_in(process, search, warnings) else {
            let build = if self.fingerprint.is_build_id {
                format!("build id {}", text::hex(&self.fingerprint.bytes))
            } else {
                "no build id".to_owned()
            };
            warnings.push(format!(
                "no file of this build ({build}) was found, so stacks may end in it; \
                 give --exe FILE or --sysroot DIR"
            ));
            return None;
        };

        if process.is_header_from_stand_in(self.header.range.start) {
            let warning =
                "the core lacks its build id, so the file found for it could not be checked";
            warnings.push(warning.to_owned());
        } else if !self.fingerprint.is_build_id {
            let warning =
                "it has no build id, so only the first page of the file found for it was checked";
            warnings.push(warning.to_owned());
        }
        Some(image)
    }

    fn find_stand_in(
        &self,
        process: &Process,
        search: &Search,
        warnings: &mut Vec<String>,
    ) -> Option<Image> {
        let whole = |elf| Image { elf, member: None };
        let wanted = &self.path();
        let stand_ins = process.stand_ins(wanted).into_iter();
        let stand_ins = stand_ins.map(|(path, file)| (path, self.image_in(&file)));
        let copies = search.directories.iter().filter_map(|directory| {
            let path = directory.join(wanted.file_name()?);
            let image = self.open_with_code(path.clone())?;
            Some((path, Ok(image)))
        });

        // A core does not always tell which of its files is the program, so `--exe` is tried for each.
        let given = process.program_path().and_then(|path| {
            let elf = Candidate::at(path.clone()).open_elf()?;
            self.agrees_with(&elf).then(|| (path, Ok(whole(elf))))
        });

        for (path, opened) in given.into_iter().chain(stand_ins).chain(copies) {
            let shown = text::from_path(&path);
            let why = match opened {
                Ok(image) if self.agrees_with(&image.elf) => {
                    log::debug!("using {shown} for {}", text::from_path(wanted));
                    return Some(image);
                }
                Ok(_) => "from another build".to_owned(),
                Err(why) => why,
            };
            log::debug!("not using {shown}: it is {why}");
            warnings.push(format!("ignored {shown}: it is {why}"));
        }
        None
    }

    /// `None` also for a debug file, which has the module's build id and none of its code.
    fn open_with_code(&self, path: PathBuf) -> Option<Image> {
        let candidate = Candidate::at(path);
        let image = self
            .image_in(&candidate.open()?)
            .inspect_err(|why| candidate.log_rejection(why))
            .ok()?;

        if image.elf.section(".text").is_none() {
            candidate.log_rejection("it has no code");
            return None;
        }
        Some(image)
    }

    /// Rebuilds the loaded parts of the file from memory. They hold the unwind tables and the
    /// exported names.
    pub fn read_image(&self, process: &Process) -> Result<Elf, String> {
        let image = self
            .copy_segments(process)
            .ok_or("its segments are too large")?;

        // The module may have been unloaded, and another put in its place, before or while it was
        // read.
        let expected = &self.fingerprint.bytes;
        let mut found = vec![0; expected.len()];
        if process.read(self.fingerprint.address, &mut found) != found.len() || found != *expected {
            return Err("it has been unloaded".into());
        }

        let elf = Elf::of_memory(image.into(), self.bias)?;
        if self.fingerprint.is_build_id && elf.build_id() != Some(expected) {
            return Err("the copy has another build id".into());
        }
        Ok(elf)
    }

    /// The segments at their offsets in the file. What cannot be read is left as zeros.
    fn copy_segments(&self, process: &Process) -> Option<Vec<u8>> {
        let ends = self
            .load_segments()
            .map(|segment| segment.offset.saturating_add(segment.file_size));
        let size = ends.max().filter(|&size| size <= MAX_IMAGE)?;

        let mut image = vec![0; size as usize];
        for segment in self.load_segments() {
            let part = &mut image[segment.offset as usize..][..segment.file_size as usize];
            process.read(self.bias.wrapping_add(segment.address), part);
        }

        // An injected copy of the whole file has its symbols too, beyond the segment.
        if self.is_injected() {
            image.resize(size.max(size_of_mapping(self.header)) as usize, 0);
            process.read(self.header.range.start, &mut image);
        }
        Some(image)
    }
}

/// The process's descriptors for a deleted file of this path, such as a memfd.
fn descriptors_of(process: &Process, path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = process.path("fd").read_dir().into_iter().flatten();
    let links = entries.take(MAX_DESCRIPTORS).flatten().map(|it| it.path());
    links.filter(move |link| {
        let target = link.read_link();
        target.is_ok_and(|target| maps::without_deleted_suffix(&target) == path)
    })
}
