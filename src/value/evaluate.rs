//! Following an expression of `--print` from its start to its value.

use super::ValueReader;
use super::data::Value;
use super::error::Failure;
use super::expression::{Expression, Path, Start, Step};
use super::key::Key;
use super::print::{Limits, Shown, Syntax};
use crate::symbol::types::{Kind, Type};
use crate::sys::Tid;

/// What has come of an expression, with the thread that it is for if it has a thread-local variable.
pub type Outcome = (Option<Tid>, Result<String, Failure>);

impl ValueReader<'_> {
    /// The value of an expression as it is now. With a thread-local variable, it has one for each of the
    /// `threads`.
    pub fn evaluate(
        &mut self,
        expression: &Expression,
        threads: impl FnOnce() -> Vec<Tid>,
    ) -> Vec<Outcome> {
        let shared = self.evaluate_for(None, expression);
        if !self.has_met_thread_local {
            return vec![(None, shared)];
        }

        let threads = threads();
        if threads.is_empty() {
            let why = "it is thread-local, and no thread passes the filters";
            return vec![(None, Err(Failure::Meaningless(why.into())))];
        }
        let threads = threads.into_iter().map(Some);
        threads
            .map(|tid| (tid, self.evaluate_for(tid, expression)))
            .collect()
    }

    fn evaluate_for(
        &mut self,
        thread: Option<Tid>,
        expression: &Expression,
    ) -> Result<String, Failure> {
        self.memory.start_over(None);
        (self.thread, self.has_met_thread_local) = (thread, false);

        let (shown, syntax) = self.walk(&expression.path)?;
        if let Shown::Value(value) | Shown::Object(value) = &shown
            && !value.ty.is_zero_sized()
        {
            self.check_address(value)?;
        }
        Ok(self.print(shown, syntax, Limits::GLOBAL))
    }

    /// Where the value of an expression is now, and how many bytes it has.
    pub fn address_and_size(&mut self, expression: &Expression) -> Result<(u64, u64), Failure> {
        self.memory.start_over(None);
        (self.thread, self.has_met_thread_local) = (None, false);

        let walked = self.walk(&expression.path);
        if self.has_met_thread_local {
            let why = "it is thread-local, so each thread has one of its own";
            return Err(Failure::Meaningless(why.into()));
        }
        let value = as_value(walked?.0)?;
        self.check_address(&value)?;

        let why =
            "it has no bytes of its own in memory: it is a bit field, a constant or optimized out";
        let place = value.storage.address().ok().zip(value.ty.size);
        place.ok_or_else(|| Failure::Meaningless(why.into()))
    }

    /// What is at the end of a path, and the syntax of its variable or of its latest cast.
    fn walk(&mut self, path: &Path) -> Result<(Shown, Syntax), Failure> {
        let (value, mut syntax) = match &path.start {
            Start::Variable(name) => self.global(name)?,
            &Start::Address(address) => (Value::of_number(Type::count(), address), Syntax::C),
        };

        let mut shown = Shown::Value(value);
        for step in &path.steps {
            shown = self.take_step(as_value(shown)?, step, &mut syntax)?;
            if let Shown::Value(value) | Shown::Object(value) = &shown
                && matches!(value.ty.kind, Kind::Opaque)
            {
                let why = "it leads to `void` or to a function, which has no value";
                return Err(Failure::Meaningless(why.into()));
            }
        }
        Ok((shown, syntax))
    }

    fn take_step(
        &mut self,
        value: Value,
        step: &Step,
        syntax: &mut Syntax,
    ) -> Result<Shown, Failure> {
        let value = match step {
            Step::Dereference => return self.dereference(value).map(Shown::Object),
            &Step::Range(start, end) => return self.range(value, start, end),
            Step::Member(name) => self.member_named(value, name)?,
            &Step::Index(index) => self.element(value, &Key::Number(index))?,
            Step::Key(text) => self.element(value, &Key::Text(text.clone().into()))?,
            Step::IndexBy(path) => self.element_by(value, path)?,
            Step::Length => Value::of_number(Type::count(), self.length(value)?),
            Step::Cast(name) => {
                let target = self.type_named(name)?;
                *syntax = Syntax::of(&target);
                Value::of_number(Type::pointer_to(target), self.address_in(value)?)
            }
        };
        Ok(Shown::Value(value))
    }

    /// A bare name that is no variable's may be an enumerator of the keys' type.
    fn element_by(&mut self, value: Value, path: &Path) -> Result<Value, Failure> {
        match (self.walk(path), &path.start) {
            (Ok((index, _)), _) => {
                let key = self.key(as_value(index)?)?;
                self.element(value, &key)
            }
            (Err(unknown @ Failure::Meaningless(_)), Start::Variable(name))
                if path.steps.is_empty() =>
            {
                match self.element(value, &Key::Enumerator(name.scoped.clone())) {
                    Err(Failure::Meaningless(_)) => Err(unknown),
                    outcome => outcome,
                }
            }
            (Err(failure), _) => Err(failure),
        }
    }
}

fn as_value(shown: Shown) -> Result<Value, Failure> {
    match shown {
        Shown::Value(value) | Shown::Object(value) => Ok(value),
        _ => Err(Failure::Meaningless(
            "nothing can follow a range of a string, a map or a list".into(),
        )),
    }
}
