//! The expressions of `--print`: a variable or a cast address, with `.`, `->`, `[]`, `*` and parentheses.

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

/// A start, and the steps from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Path {
    pub start: Start,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Start {
    Variable(Name),
    /// Its first step is a cast.
    Address(u64),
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
    /// A position, or the key of a map or a set.
    Index(i128),
    Key(String),
    /// The index is the value of another variable, or an enumerator.
    IndexBy(Path),
    /// The positions from the first up to the second, or to the end.
    Range(u64, Option<u64>),
    Length,
    Dereference,
    /// To a pointer to the type of this name.
    Cast(String),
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

        if let Some(name) = self.cast() {
            let mut path = match self.is_at_digit() {
                true => Path {
                    start: Start::Address(self.number()?),
                    steps: Vec::new(),
                },
                false => self.path(nesting + 1)?,
            };
            path.steps.push(Step::Cast(name));
            return Ok(path);
        }

        let mut path = self.operand(nesting)?;
        loop {
            if self.take(".") || self.take("->") {
                let member = self.word("a member's name")?;
                let is_length = ["size", "len", "length"].contains(&member) && self.take("(");
                if is_length {
                    self.require(")")?;
                }
                path.steps.push(if is_length {
                    Step::Length
                } else {
                    Step::Member(member.to_owned())
                });
            } else if self.take("[") {
                path.steps.push(self.index(nesting)?);
                self.require("]")?;
            } else {
                return Ok(path);
            }
        }
    }

    /// Passes over `(Type *)` if that comes next, and returns the type's name.
    fn cast(&mut self) -> Option<String> {
        let (inside, rest) = self.rest.trim_start().strip_prefix('(')?.split_once(')')?;
        let name = inside
            .trim_end()
            .strip_suffix('*')
            .filter(|it| !it.contains('('))?;

        let is_noise =
            |word: &&str| ["const", "volatile", "struct", "class", "union", "enum"].contains(word);
        let words = Vec::from_iter(name.split_whitespace().skip_while(is_noise));
        words.first()?;
        self.rest = rest;
        Some(words.join(" "))
    }

    /// A variable, or a path in parentheses.
    fn operand(&mut self, nesting: usize) -> Result<Path, String> {
        if self.take("(") {
            let inner = self.path(nesting + 1)?;
            self.require(")")?;
            return Ok(inner);
        }

        Ok(Path {
            start: Start::Variable(self.name()?),
            steps: Vec::new(),
        })
    }

    fn index(&mut self, nesting: usize) -> Result<Step, String> {
        if self.take("\"") {
            return self.rest_of_text().map(Step::Key);
        }
        if self.take("-") {
            return Ok(Step::Index(-i128::from(self.number()?)));
        }

        let first = self.is_at_digit().then(|| self.number()).transpose()?;
        if self.take("..") {
            let end = self.is_at_digit().then(|| self.number()).transpose()?;
            return Ok(Step::Range(first.unwrap_or(0), end));
        }
        match first {
            Some(number) => Ok(Step::Index(number.into())),
            None => self.path(nesting + 1).map(Step::IndexBy),
        }
    }

    fn number(&mut self) -> Result<u64, String> {
        let word = self.word("a number")?;
        let parsed = match word.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => word.parse(),
        };
        parsed.map_err(|_| format!("`{word}` is not a number of up to 64 bits"))
    }

    /// The text up to the closing quote. It has the commonest escapes of C.
    fn rest_of_text(&mut self) -> Result<String, String> {
        let mut text = String::new();
        let mut characters = self.rest.chars();
        loop {
            match characters.next().ok_or("a quote is not closed")? {
                '"' => break,
                '\\' => text.push(match characters.next().ok_or("a quote is not closed")? {
                    '0' => '\0',
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    itself @ ('"' | '\\') => itself,
                    other => return Err(format!("`\\{other}` is not a known escape")),
                }),
                other => text.push(other),
            }
        }
        self.rest = characters.as_str();
        Ok(text)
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
    fn casts_keys_ranges_and_lengths() {
        let path = |text: &str| text.parse::<Expression>().unwrap().path;
        let cast = path("((const struct a::B<int, 2> *) 0x10)->c.size()");
        assert_eq!(cast.start, Start::Address(16));
        assert_eq!(
            cast.steps,
            [
                Step::Cast("a::B<int, 2>".into()),
                Step::Member("c".into()),
                Step::Length
            ]
        );
        assert_eq!(
            path(r#"a["x\"]"][..3][1..].len"#).steps,
            [
                Step::Key("x\"]".into()),
                Step::Range(0, Some(3)),
                Step::Range(1, None),
                Step::Member("len".into())
            ]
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
            "a[\"b]",
            "a[1..2..3]",
            "a.size(",
            "(*)1",
            "(T *)",
            &"(".repeat(999),
        ] {
            assert!(text.parse::<Expression>().is_err(), "{text}");
        }
    }
}
