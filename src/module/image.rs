//! The contents of a loaded module: the file that really is the one that was loaded, or else what
//! the process has of it in memory.
//!
//! A path proves nothing. The file may have been replaced, or be another one in our mount
//! namespace. So a file is used only if it agrees with the module's fingerprint in memory.

use super::candidate::Candidate;
use super::debug_file::Search;
use super::locate::{Loaded, is_anonymous, size_of_mapping};
use crate::elf::Elf;
use crate::sys::fs::open_regular_in;
use crate::target::Process;
use crate::target::maps::FileId;
use crate::text;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

/// The largest image that we rebuild from memory.
const MAX_IMAGE: u64 = 1 << 30;

impl Loaded<'_> {
    /// The file that `maps` names, if the module is the whole of one and not a part of an archive.
    fn file_id(&self) -> Option<FileId> {
        if self.header.offset == 0 {
            self.header.file
        } else {
            None
        }
    }

    /// Whether the very file that `maps` named is another build than memory holds. The mapping has
    /// then been replaced.
    pub fn is_outdated(&self, process: &Process) -> bool {
        let Some(id) = self.file_id() else {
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
        let offset = self.fingerprint.address - self.header.range.start;
        file.read_exact_at(&mut in_file, offset).is_ok() && in_file != self.fingerprint.bytes
    }

    /// The module's file, if any of the ways to it leads to the right one.
    pub fn open_file(&self, process: &Process, search: &Search) -> Option<Elf> {
        let id = self.file_id()?;
        let range = &self.header.range;
        let path = &self.header.path;
        let root = process.path("root");

        let mut candidates = vec![
            // This is exact even for a deleted file, but only the privileged may use it.
            Candidate::at(process.path(&format!("map_files/{:x}-{:x}", range.start, range.end))),
            Candidate::in_root(&root, path.clone()),
            Candidate::at(process.path("exe")),
            // The path of a file in a chroot is given from our root, not from the process's.
            Candidate::at(path.clone()),
        ];
        if let Some(sysroot) = &search.sysroot {
            candidates.push(Candidate::in_root(sysroot, path.clone()));
        }
        candidates
            .iter()
            .find_map(|candidate| self.try_file(candidate, id))
    }

    fn try_file(&self, candidate: &Candidate, id: FileId) -> Option<Elf> {
        let file = candidate.open()?;
        // The device is left out: overlayfs and btrfs report one in `maps` and another in `stat`.
        let is_same_inode = file
            .metadata()
            .is_ok_and(|metadata| metadata.ino() == id.inode);
        let elf = candidate.parse(&file)?;

        if !self.fingerprint.is_build_id && !is_same_inode {
            candidate.log_rejection("it is another file, and no build id can show it to be a copy");
            return None;
        }
        if !self.agrees_with(&elf) {
            candidate.log_rejection("it is from another build");
            return None;
        }

        log::debug!(
            "using {candidate} for {}",
            text::from_path(&self.header.path)
        );
        Some(elf)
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
    ) -> Option<Elf> {
        self.file_id()?;

        let Some(elf) = self.find_stand_in(process, search, warnings) else {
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
        Some(elf)
    }

    fn find_stand_in(
        &self,
        process: &Process,
        search: &Search,
        warnings: &mut Vec<String>,
    ) -> Option<Elf> {
        let wanted = &self.header.path;
        let stand_ins = process.stand_ins(wanted).into_iter();
        let stand_ins = stand_ins.map(|(path, file)| (path, Elf::open(&file)));
        let copies = search.directories.iter().filter_map(|directory| {
            let path = directory.join(wanted.file_name()?);
            let elf = open_with_code(path.clone())?;
            Some((path, Ok(elf)))
        });

        for (path, opened) in stand_ins.chain(copies) {
            let shown = text::from_path(&path);
            let why = match opened {
                Ok(elf) if self.agrees_with(&elf) => {
                    log::debug!("using {shown} for {}", text::from_path(wanted));
                    return Some(elf);
                }
                Ok(_) => "from another build".to_owned(),
                Err(why) => why,
            };
            log::debug!("not using {shown}: it is {why}");
            warnings.push(format!("ignored {shown}: it is {why}"));
        }
        None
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
        if is_anonymous(self.header) {
            image.resize(size.max(size_of_mapping(self.header)) as usize, 0);
            process.read(self.header.range.start, &mut image);
        }
        Some(image)
    }
}

/// `None` also for a debug file, which has the module's build id and none of its code.
fn open_with_code(path: PathBuf) -> Option<Elf> {
    let candidate = Candidate::at(path);
    let elf = candidate.open_elf()?;
    if elf.section(".text").is_none() {
        candidate.log_rejection("it has no code");
        return None;
    }
    Some(elf)
}
