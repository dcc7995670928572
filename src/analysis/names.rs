//! What functions and threads are called in views and exports. Two different ones never get the
//! same name.

use crate::model::{FunctionId, Id, StackId, Table, ThreadId};
use crate::profile::{Code, Function, Line, Profile};
use crate::text::{self, printable};
use rustc_hash::FxHashMap;

/// How far out a stack is searched for the program's own calls.
pub(super) const MAX_SEARCHED_CALLS: usize = 256;

/// What a node of a tree or a row of a table stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Label {
    /// The root of a tree.
    #[default]
    All,
    Function(FunctionId),
    /// A thread, where threads are kept apart as outermost frames.
    Thread(ThreadId),
}

impl From<FunctionId> for Label {
    fn from(function: FunctionId) -> Label {
        Label::Function(function)
    }
}

impl Label {
    pub fn function_id(self) -> Option<FunctionId> {
        match self {
            Label::Function(function) => Some(function),
            Label::All | Label::Thread(_) => None,
        }
    }

    pub fn function(self, profile: &Profile) -> Option<&Function> {
        Some(&profile.code.functions[self.function_id()?])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NameStyle {
    /// Parameters and template arguments are left out where that merges no two functions.
    Short,
    Whole,
}

impl NameStyle {
    pub fn whole_if(is_whole: bool) -> NameStyle {
        if is_whole {
            NameStyle::Whole
        } else {
            NameStyle::Short
        }
    }
}

/// The names of a profile's labels. All are safe to print.
pub struct Names {
    functions: Table<FunctionId, String>,
    threads: Table<ThreadId, String>,
}

impl Names {
    pub fn new(profile: &Profile, style: NameStyle) -> Names {
        let code = &profile.code;
        let mut names = Vec::with_capacity(code.functions.len() + profile.threads.len());
        for function in code.functions.iter() {
            names.push(match style {
                NameStyle::Short => function.short_name.clone(),
                NameStyle::Whole => function.name.clone(),
            });
        }
        for thread in profile.threads.iter() {
            names.push(format!("{} (LWP {})", thread.name, thread.tid));
        }
        make_unique(&mut names, code);

        let mut names = names.iter().map(|name| printable(name).into_owned());
        Names {
            functions: names.by_ref().take(code.functions.len()).collect(),
            threads: names.collect(),
        }
    }

    pub fn of(&self, label: impl Into<Label>) -> &str {
        match label.into() {
            Label::All => "all",
            Label::Function(function) => &self.functions[function],
            Label::Thread(thread) => &self.threads[thread],
        }
    }

    /// "transfer at bank.c:41".
    pub fn line(&self, profile: &Profile, line: &Line) -> String {
        let function = self.of(line.function);
        match profile.code.file_and_line(line) {
            Some(place) => format!("{function} at {}", printable(&place)),
            None => function.to_owned(),
        }
    }

    /// A stack in one line: "transfer at bank.c:41 < worker at bank.c:60". It shows the innermost
    /// `calls` that are the program's own, or else simply the innermost.
    pub fn brief_stack(&self, profile: &Profile, stack: StackId, calls: usize) -> String {
        let searched = profile.code.lines_of(stack).take(MAX_SEARCHED_CALLS);
        let own = searched.filter(|line| line.is_own);
        let mut shown: Vec<&Line> = own.take(calls).collect();
        if shown.is_empty() {
            shown = profile.code.lines_of(stack).take(calls).collect();
        }

        let shown: Vec<String> = shown.iter().map(|line| self.line(profile, line)).collect();
        shown.join(" < ")
    }
}

/// What is added to a function's whole name, to tell it from others.
#[derive(Clone, Copy)]
enum Qualifier {
    Nothing,
    FileOrModuleName,
    ModuleName,
    PathAndLine,
    ModulePath,
}

impl Qualifier {
    /// The order in which they are tried.
    const ALL: [Qualifier; 5] = [
        Qualifier::Nothing,
        Qualifier::FileOrModuleName,
        Qualifier::ModuleName,
        Qualifier::PathAndLine,
        Qualifier::ModulePath,
    ];

    fn of(self, function: &Function, code: &Code) -> Option<String> {
        let file = code.file(function.file);
        let module_path = code.module_path(function.module);
        let module_name = module_path.map(|path| text::file_name(path).trim_matches(['[', ']']));

        match self {
            Qualifier::Nothing => None,
            Qualifier::FileOrModuleName => {
                file.map(text::file_name).or(module_name).map(String::from)
            }
            Qualifier::ModuleName => module_name.map(String::from),
            Qualifier::PathAndLine => Some(format!("{}:{}", file?, function.line?)),
            Qualifier::ModulePath => module_path.map(String::from),
        }
    }
}

/// `names` has those of all functions, and then those of all threads. Names that no qualifier tells
/// apart are numbered.
fn make_unique(names: &mut [String], code: &Code) {
    let mut clashing = clashes(names, (0..names.len()).collect());
    for qualifier in Qualifier::ALL {
        for &index in clashing
            .iter()
            .filter(|&&index| index < code.functions.len())
        {
            let function = &code.functions[FunctionId::from_index(index)];
            names[index] = match qualifier.of(function, code) {
                Some(qualifier) => format!("{} [{qualifier}]", function.name),
                None => function.name.clone(),
            };
        }
        clashing = clashes(names, clashing);
    }

    for (number, index) in (1..).zip(clashing) {
        names[index] += &format!(" #{number}");
    }
}

/// Keeps those of `indices` whose name another of them has too.
fn clashes(names: &[String], mut indices: Vec<usize>) -> Vec<usize> {
    let mut uses: FxHashMap<&str, u32> = FxHashMap::default();
    for &index in &indices {
        *uses.entry(&names[index]).or_default() += 1;
    }
    indices.retain(|&index| uses[names[index].as_str()] > 1);
    indices
}
