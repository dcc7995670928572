//! What a lookup gives: the calls at an address, and their positions in the source.

use crate::elf::Svma;
use crate::model::record::{CallRecord, LocationRecord};
use crate::model::script::{Language, ScriptPlace};
use crate::text;
use crate::unwind::Frame;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceFile {
    pub path: String,
    /// Where in `path` the part starts that is relative to the directory of the build.
    pub(super) relative_from: usize,
}

impl SourceFile {
    /// A file for which the directory of the build is not known.
    pub(super) fn with_path(path: &[u8]) -> Arc<SourceFile> {
        Arc::new(SourceFile {
            path: text::from_bytes(path),
            relative_from: 0,
        })
    }

    /// The path from the directory of the build, or the whole path of a file outside it.
    pub fn as_compiled(&self) -> &str {
        &self.path[self.relative_from..]
    }
}

/// A file and a line, as far as they are known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourcePosition {
    pub file: Option<Arc<SourceFile>>,
    pub line: Option<u32>,
}

impl SourcePosition {
    /// This position, with what it lacks taken from `other`.
    pub(super) fn or(self, other: SourcePosition) -> SourcePosition {
        SourcePosition {
            file: self.file.or(other.file),
            line: self.line.or(other.line),
        }
    }

    fn path(&self) -> Option<String> {
        self.file.as_ref().map(|file| file.path.clone())
    }
}

/// One function in a frame: the frame's own, or one that was inlined there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Call {
    pub function: Option<String>,
    /// What the function is executing.
    pub at: SourcePosition,
    /// Where the function is defined, which tells static functions of one name apart.
    pub declared: SourcePosition,
    /// The language of a call that a runtime has told of. It is `None` for machine code.
    pub script: Option<Language>,
}

impl Call {
    pub fn of_script(place: &ScriptPlace) -> Call {
        let function = &place.function;
        let position = |path: Option<&str>, line| SourcePosition {
            file: path.map(|path| SourceFile::with_path(path.as_bytes())),
            line,
        };
        let own_file = function.file.as_deref();
        Call {
            function: Some(function.name.clone()),
            at: position(place.other_file.as_deref().or(own_file), place.line),
            declared: position(own_file, function.first_line),
            script: Some(function.language),
        }
    }

    pub fn language(&self) -> Option<Language> {
        let by_file = || Language::of_source_file(&self.at.file.as_ref()?.path);
        self.script.or_else(by_file)
    }

    pub fn to_record(&self) -> CallRecord {
        CallRecord {
            function: self.function.clone(),
            file: self.at.path(),
            line: self.at.line,
            declared_file: self.declared.path(),
            declared_line: self.declared.line,
            script: self.script,
        }
    }
}

/// All that is known of one address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resolved {
    /// Innermost first, and never empty. The last is the function that the frame belongs to.
    pub calls: Vec<Call>,
    /// Where a function without a name starts.
    pub unnamed_start: Option<Svma>,
    /// Other functions that the linker folded into this same code. Any of them may be the one that
    /// was called.
    pub shared_with: Vec<String>,
}

impl Resolved {
    pub(super) fn of_calls(calls: Vec<Call>) -> Resolved {
        Resolved {
            calls,
            ..Resolved::default()
        }
    }

    /// A function of which at most the name is known.
    pub(super) fn named(function: Option<String>) -> Resolved {
        let call = Call {
            function,
            ..Call::default()
        };
        Resolved::of_calls(vec![call])
    }

    /// These names with the frame's script, whose calls count as inlined into the frame's function.
    pub fn with_script_of(self: Arc<Resolved>, frame: &Frame) -> Arc<Resolved> {
        let Some(script) = &frame.script else {
            return self;
        };
        let calls = script.iter().map(|call| Call::of_script(&call.place));
        if frame.is_only_script() {
            return Arc::new(Resolved::of_calls(calls.collect()));
        }

        let mut names = Arc::unwrap_or_clone(self);
        let own = names.calls.len() - 1;
        names.calls.splice(own..own, calls);
        Arc::new(names)
    }

    /// Gives these names to a location of a recording.
    pub fn write_to(&self, location: &mut LocationRecord) {
        location.calls = self.calls.iter().map(Call::to_record).collect();
        location.start = self.unnamed_start.map(|start| start.0);

        if !self.shared_with.is_empty()
            && let Some(own) = location.calls.last_mut()
            && let Some(name) = &mut own.function
        {
            let others = self.shared_with.join(", ");
            *name += &format!(" [identical code shared with {others}]");
        }
    }
}
