//! Finding the type that a name means.

use super::ValueReader;
use super::error::Failure;
use crate::module::Placed;
use crate::symbol::class::unqualified;
use crate::symbol::{Die, NameKind};
use gimli::constants as dw;

/// How gcc spells the integers that programmers and clang spell otherwise.
const SPELLINGS: [(&str, &str); 7] = [
    ("short", "short int"),
    ("long", "long int"),
    ("long long", "long long int"),
    ("unsigned", "unsigned int"),
    ("unsigned short", "short unsigned int"),
    ("unsigned long", "long unsigned int"),
    ("unsigned long long", "long long unsigned int"),
];

impl ValueReader<'_> {
    /// The type of a cast. It is looked for in the program, and then in the libraries.
    pub(super) fn type_named(&mut self, name: &str) -> Result<Die, Failure> {
        let gccs = SPELLINGS.iter().find(|it| it.0 == name).map(|it| it.1);
        let modules = self
            .program()
            .into_iter()
            .chain(self.memory.space.modules());

        for placed in modules {
            for kind in [NameKind::Type, NameKind::OtherType] {
                let spellings = [name].into_iter().chain(gccs);
                let mut lists = spellings.map(|it| self.definitions_named(&placed, kind, it));
                match &lists.find(|found| !found.is_empty()).unwrap_or_default()[..] {
                    [] => {}
                    [only] => return Ok(only.clone()),
                    several => {
                        let why = format!("{} different types are named `{name}`", several.len());
                        return Err(Failure::Meaningless(why));
                    }
                }
            }
        }
        Err(Failure::Meaningless(format!("no type is named `{name}`")))
    }

    /// One entry for each type that has this name. Outer scopes may be left out of it.
    pub(super) fn definitions_named(
        &mut self,
        placed: &Placed,
        kind: NameKind,
        name: &str,
    ) -> Vec<Die> {
        let is_whole = |die: &Die| die.qualified_name().as_deref() == Some(name);
        let ends_so = |die: &Die| {
            die.qualified_name()
                .is_some_and(|it| it.ends_with(&format!("::{name}")))
        };

        // Only in C and in an anonymous namespace may each file have its own type of a name.
        let is_unique = name.contains("::") && !name.contains("(anonymous namespace)");
        let is_final =
            |die: &Die| (is_unique || die.tag() == dw::DW_TAG_base_type) && is_whole(die);
        let mut found =
            (self.symbols).entries_named(&placed.module, kind, unqualified(name), is_final);
        if found.iter().any(is_whole) {
            found.retain(is_whole);
        } else {
            found.retain(ends_so);
        }

        // Each unit that uses a type describes it again.
        let mut seen = Vec::new();
        found.retain(|die| {
            let mark = (
                die.qualified_name(),
                die.number(dw::DW_AT_byte_size),
                die.declared().line,
            );
            let is_new = !seen.contains(&mark);
            seen.extend(is_new.then_some(mark));
            is_new
        });
        found
    }
}
