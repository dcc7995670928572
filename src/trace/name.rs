//! The name of a function as the user gives it, and how well a whole name fits it.

use crate::symbol::name::shorten;
use crate::text;
use std::path::Path;

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Whole,
    /// But for parameters and template arguments.
    Bare,
    /// But for those and for outer scopes.
    Tail,
}

pub struct Name<'a> {
    /// From `'file'::name`: a source file or a module.
    pub file: Option<&'a str>,
    pub text: &'a str,
}

impl<'a> Name<'a> {
    pub fn parse(given: &'a str) -> Name<'a> {
        let given = given.trim();
        let quoted = given.strip_prefix('\'').and_then(|it| it.split_once("'::"));
        Name {
            file: quoted.map(|(file, _)| file),
            text: quoted.map_or(given, |(_, text)| text),
        }
    }

    /// A word that the function's symbol has, however that is mangled. It may be empty.
    pub fn keyword(&self) -> String {
        let bare = bare(self.text);
        if bare.contains("operator") || bare.contains('{') {
            return String::new();
        }
        let mut words = bare.rsplit(|it: char| !it.is_alphanumeric() && it != '_');
        words.find(|it| !it.is_empty()).unwrap_or_default().into()
    }

    pub fn fit(&self, whole: &str) -> Option<Fit> {
        let ends_with_it = |name: &str| {
            let scopes = name.strip_suffix(self.text);
            scopes.is_some_and(|it| it.ends_with("::") || it.ends_with(['.', '/']))
        };
        let forms = [shorten(whole), bare(whole)];

        if whole == self.text {
            Some(Fit::Whole)
        } else if forms.iter().any(|it| it == self.text) {
            Some(Fit::Bare)
        } else {
            (ends_with_it(whole) || forms.iter().any(|it| ends_with_it(it))).then_some(Fit::Tail)
        }
    }

    /// `libc` will do for `libc.so.6`.
    pub fn admits_module(&self, path: &str) -> bool {
        self.file.is_none_or(|file| {
            let rest = text::file_name(path).strip_prefix(file);
            rest.is_some_and(|it| it.starts_with(['.', '-'])) || Path::new(path).ends_with(file)
        })
    }

    pub fn admits_source(&self, path: &str) -> bool {
        self.file.is_none_or(|file| Path::new(path).ends_with(file))
    }
}

/// Go has its type arguments in square brackets.
pub fn bare(whole: &str) -> String {
    let short = shorten(whole).replace("<…>", "");
    match short.split_once('[').zip(short.rsplit_once(']')) {
        Some(((before, _), (_, after))) if !before.ends_with("operator") => {
            format!("{before}{after}")
        }
        _ => short,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_fit_whole_bare_or_by_their_end() {
        for (given, whole, expected) in [
            ("db::find(int)", "db::find(int)", Some(Fit::Whole)),
            ("db::find", "db::find<int>(int) const", Some(Fit::Bare)),
            ("find", "db::Table<int>::find(int)", Some(Fit::Tail)),
            ("find(int)", "db::find(int)", Some(Fit::Tail)),
            ("get", "<db::Map as db::Store>::get", Some(Fit::Tail)),
            ("(*T).Get", "example.org/db.(*T).Get", Some(Fit::Tail)),
            ("main.Sum", "main.Sum[go.shape.int]", Some(Fit::Bare)),
            ("find", "refind", None),
            ("find", "db::find_all(int)", None),
        ] {
            assert_eq!(Name::parse(given).fit(whole), expected, "{given}: {whole}");
        }
    }
}
