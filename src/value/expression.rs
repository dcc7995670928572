//! The expressions of `--print`: a variable, with `.`, `->`, `[i]`, `*` and parentheses.

use std::str::FromStr;

const MAX_LENGTH: usize = 1024;
const MAX_NESTING: usize = 32;

/// An expression that has been parsed. Its names have not been looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expression {
    /// As the user wrote it.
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
    /// The variable's name, with as many of its scopes as were given.
    pub scoped: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Member(String),
    Index(i64),
    /// The index is the value of another variable.
    IndexBy(Path),
    Dereference,
}

impl FromStr for Expression {
    type Err = String;

    fn from_str(text: &str) -> Result<Expression, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("it is longer than {MAX_LENGTH} bytes"));
        }

        let mut parser = Parser { rest: text };
        let path = parser.path(0)?;
        if !parser.rest.trim().is_empty() {
            return Err(parser.expected("`.`, `->`, `[` or the end"));
        }

        Ok(Expression {
            text: text.trim().to_owned(),
            path,
        })
    }
}

/// Parses by recursive descent. Any token may follow white space.
struct Parser<'t> {
    rest: &'t str,
}

impl<'t> Parser<'t> {
    fn expected(&self, what: &str) -> String {
        match self.rest.trim() {
            "" => format!("expected {what} at the end"),
            rest => format!("expected {what} at `{rest}`"),
        }
    }

    fn is_at_digit(&self) -> bool {
        let rest = self.rest.trim_start();
        rest.starts_with(|c: char| c.is_ascii_digit())
    }

    /// Passes over a token if it comes next, and returns whether it did.
    fn take(&mut self, token: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(token) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn require(&mut self, token: &str) -> Result<(), String> {
        if self.take(token) {
            Ok(())
        } else {
            Err(self.expected(&format!("`{token}`")))
        }
    }

    /// An identifier or a number. `what` names it in the error.
    fn word(&mut self, what: &str) -> Result<&'t str, String> {
        let ends_word = |c: char| !c.is_alphanumeric() && c != '_' && c != '$';
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(ends_word).unwrap_or(text.len()));
        if word.is_empty() {
            return Err(self.expected(what));
        }

        self.rest = rest;
        Ok(word)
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

        let mut path = self.operand(nesting)?;
        loop {
            if self.take(".") || self.take("->") {
                let member = self.word("a member's name")?;
                path.steps.push(Step::Member(member.to_owned()));
            } else if self.take("[") {
                path.steps.push(self.index(nesting)?);
                self.require("]")?;
            } else {
                return Ok(path);
            }
        }
    }

    /// A variable, or a path in parentheses.
    fn operand(&mut self, nesting: usize) -> Result<Path, String> {
        if self.take("(") {
            let inner = self.path(nesting + 1)?;
            self.require(")")?;
            return Ok(inner);
        }

        Ok(Path {
            name: self.name()?,
            steps: Vec::new(),
        })
    }

    fn index(&mut self, nesting: usize) -> Result<Step, String> {
        let is_negative = self.take("-");
        if !is_negative && !self.is_at_digit() {
            return self.path(nesting + 1).map(Step::IndexBy);
        }

        let word = self.word("a number")?;
        let parsed = match word.strip_prefix("0x") {
            Some(digits) => i64::from_str_radix(digits, 16),
            None => word.parse(),
        };
        let number = parsed.map_err(|_| format!("`{word}` is not an index"))?;
        Ok(Step::Index(if is_negative { -number } else { number }))
    }

    fn name(&mut self) -> Result<Name, String> {
        const NAME: &str = "a variable's name";

        let mut file = None;
        if self.take("'") {
            let (quoted, rest) = self.rest.split_once('\'').ok_or("a quote is not closed")?;
            file = Some(quoted.to_owned());
            self.rest = rest;
            self.require("::")?;
        }

        if self.is_at_digit() {
            return Err(self.expected(NAME));
        }
        let mut parts = vec![self.word(NAME)?];
        while self.take("::") {
            parts.push(self.word(NAME)?);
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
