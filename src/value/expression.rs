//! The expressions of `--print`: a variable, with `.`, `->`, `[i]`, `*` and parentheses.

use std::str::FromStr;

const MAX_LENGTH: usize = 1024;
const MAX_NESTING: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expression {
    pub text: String,
    pub(super) path: Path,
}

/// A variable, and the steps from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Path {
    pub name: Name,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Name {
    /// From `'file.c'::name`: the source file or the library.
    pub file: Option<String>,
    /// With as many of its scopes as were given.
    pub scoped: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Member(String),
    Index(i64),
    IndexBy(Path),
    Dereference,
}

impl FromStr for Expression {
    type Err = String;

    fn from_str(text: &str) -> Result<Expression, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("it is longer than {MAX_LENGTH} bytes"));
        }
        let mut parser = Parser(text);
        let path = parser.path(0)?;
        if !parser.0.trim().is_empty() {
            return Err(parser.expected("`.`, `->`, `[` or the end"));
        }
        Ok(Expression {
            text: text.trim().to_owned(),
            path,
        })
    }
}

/// What is left of the text.
struct Parser<'t>(&'t str);

impl<'t> Parser<'t> {
    fn expected(&self, what: &str) -> String {
        match self.0.trim() {
            "" => format!("expected {what} at the end"),
            rest => format!("expected {what} at `{rest}`"),
        }
    }

    fn take(&mut self, token: &str) -> bool {
        self.0
            .trim_start()
            .strip_prefix(token)
            .map(|rest| self.0 = rest)
            .is_some()
    }

    fn require(&mut self, token: &str) -> Result<(), String> {
        if self.take(token) {
            Ok(())
        } else {
            Err(self.expected(&format!("`{token}`")))
        }
    }

    fn word(&mut self, what: &str) -> Result<&'t str, String> {
        let rest = self.0.trim_start();
        match rest.split_at(
            rest.find(|c: char| !c.is_alphanumeric() && c != '_' && c != '$')
                .unwrap_or(rest.len()),
        ) {
            ("", _) => Err(self.expected(what)),
            (word, rest) => {
                self.0 = rest;
                Ok(word)
            }
        }
    }

    fn path(&mut self, nesting: usize) -> Result<Path, String> {
        if nesting > MAX_NESTING {
            return Err(format!("it nests more than {MAX_NESTING} deep"));
        }
        if self.take("*") {
            let mut path = self.path(nesting + 1)?;
            path.steps.push(Step::Dereference);
            return Ok(path);
        }
        let mut path = match self.take("(") {
            true => self
                .path(nesting + 1)
                .and_then(|inner| self.require(")").map(|()| inner))?,
            false => Path {
                name: self.name()?,
                steps: Vec::new(),
            },
        };
        loop {
            if self.take(".") || self.take("->") {
                path.steps
                    .push(Step::Member(self.word("a member's name")?.to_owned()));
            } else if self.take("[") {
                path.steps.push(self.index(nesting)?);
                self.require("]")?;
            } else {
                return Ok(path);
            }
        }
    }

    fn index(&mut self, nesting: usize) -> Result<Step, String> {
        let sign = if self.take("-") { -1 } else { 1 };
        if sign == 1
            && !self
                .0
                .trim_start()
                .starts_with(|c: char| c.is_ascii_digit())
        {
            return self.path(nesting + 1).map(Step::IndexBy);
        }
        let word = self.word("a number")?;
        let number = word
            .strip_prefix("0x")
            .map_or_else(|| word.parse(), |digits| i64::from_str_radix(digits, 16));
        number
            .map(|number| Step::Index(sign * number))
            .map_err(|_| format!("`{word}` is not an index"))
    }

    fn name(&mut self) -> Result<Name, String> {
        let mut file = None;
        if self.take("'") {
            let (quoted, rest) = self.0.split_once('\'').ok_or("a quote is not closed")?;
            (file, self.0) = (Some(quoted.to_owned()), rest);
            self.require("::")?;
        }
        if self
            .0
            .trim_start()
            .starts_with(|c: char| c.is_ascii_digit())
        {
            return Err(self.expected("a variable's name"));
        }
        let mut parts = Vec::new();
        while parts.is_empty() || self.take("::") {
            parts.push(self.word("a variable's name")?);
        }
        Ok(Name {
            file,
            scoped: parts.join("::"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_binds_last_unless_in_parentheses() {
        let steps = |text: &str| text.parse::<Expression>().unwrap().path.steps;
        let member = || Step::Member("b".into());
        assert_eq!(
            steps("*a.b[0x10]"),
            [member(), Step::Index(16), Step::Dereference]
        );
        assert_eq!(
            steps(" ( *a ) -> b [ -1 ]"),
            [Step::Dereference, member(), Step::Index(-1)]
        );
    }

    #[test]
    fn nonsense_is_refused() {
        for text in [
            "",
            "1",
            "a +",
            "a.",
            "a[",
            "a[1",
            "a[1x]",
            "(a",
            "'f.c::a",
            "a::",
            "f()",
            "a = 1",
            &"(".repeat(999),
        ] {
            assert!(text.parse::<Expression>().is_err(), "{text}");
        }
    }
}
