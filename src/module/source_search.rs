//! Where a source file is looked for: under `--source-path`, in each root, and then by debuginfod.

use super::Module;
use super::candidate::Candidate;
use super::debug_file::Search;
use super::source::{Embedded, MAX_SOURCE, SourcePath, lines_of};
use crate::text::printable;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

impl Search {
    pub fn of_sources(sources: &[SourcePath]) -> Search {
        Search {
            sources: sources.to_vec(),
            ..Search::default()
        }
    }

    /// The lines of a source file, safe to print. There are none if it cannot be found. `root` is
    /// the target's root directory, and `build_id` that of the module that was built from the file.
    pub fn source_lines(
        &self,
        path: &str,
        root: Option<&Path>,
        build_id: Option<&[u8]>,
    ) -> Vec<String> {
        let file = Path::new(path);
        let given = self.sources.iter().flat_map(|place| place.candidates(file));

        // A relative path counts from our working directory, and not from the target's root.
        let root = root.filter(|_| file.is_absolute());
        let roots = self.sysroot.as_deref().into_iter().chain(root);

        let local = given
            .map(Candidate::at)
            .chain(roots.map(|root| Candidate::in_root(root, file.to_owned())))
            .chain([Candidate::at(file.to_owned())])
            .find_map(read);
        let bytes = local.or_else(|| read(self.download_source(build_id?, path)?));
        bytes.as_deref().map(lines_of).unwrap_or_default()
    }

    fn download_source(&self, build_id: &[u8], path: &str) -> Option<Candidate<'_>> {
        let debuginfod = self.debuginfod.as_ref()?;
        let cached = debuginfod
            .fetch_source(build_id, path, MAX_SOURCE)
            .inspect_err(|why| log::debug!("no source for {}: {why}", printable(path)));
        cached.ok()?.map(Candidate::at)
    }
}

impl Module {
    /// As [`Search::source_lines`], for one of the files that the module was built from.
    pub fn source_lines(&self, path: &str) -> Vec<String> {
        self.search
            .source_lines(path, Some(&self.root), self.elf.build_id())
    }

    /// As [`Module::source_lines`], for a script that the module interprets.
    pub fn script_lines(&self, path: &str) -> Vec<String> {
        self.search.source_lines(path, Some(&self.root), None)
    }

    /// `read` is called only once for a module that has a build id.
    pub fn embedded_sources(&self, read: impl FnOnce(&Module) -> Embedded) -> Arc<Embedded> {
        let Some(build_id) = self.build_id() else {
            return Arc::new(read(self));
        };

        let mut cache = crate::lock(&self.search.embedded.0);
        let known = cache.entry((self.path.clone(), build_id));
        Arc::clone(known.or_insert_with(|| Arc::new(read(self))))
    }
}

fn read(candidate: Candidate) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = candidate.open()?.take(MAX_SOURCE).read_to_end(&mut bytes);
    read.inspect_err(|error| candidate.log_rejection(error))
        .ok()?;
    Some(bytes)
}
