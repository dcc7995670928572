//! Naming a lock that is no global variable, by the object that it is part of.

use super::ValueReader;
use super::data::Value;
use super::locate::Context;
use crate::arch::{Memory, Registers};
use crate::capture::Snapshot;
use crate::symbol::types::{Kind, Type};
use crate::target::Process;
use crate::unwind::Frame;

/// How many of the innermost frames are searched, and how deeply the lock may be nested.
const MAX_FRAMES: usize = 12;
const MAX_NESTING: usize = 16;

/// A stack from its copy, or else as it is now.
struct StackMemory<'a>(Option<&'a Snapshot>, &'a Process);

impl Memory for StackMemory<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        match self.0 {
            Some(snapshot) => snapshot.word(address),
            None => self.1.read_word(address),
        }
    }
}

impl<'a> ValueReader<'a> {
    /// `Account::lock`, if a variable of these frames leads to an object with a lock at this very
    /// address. A stack that has changed meanwhile is as good as certain to lead to none.
    pub fn name_lock(
        &mut self,
        address: u64,
        frames: &[Frame],
        registers: Registers,
        snapshot: Option<&'a Snapshot>,
    ) -> Option<String> {
        self.memory.start_over(snapshot);
        let frames = &frames[..frames.len().min(MAX_FRAMES)];
        let stack = StackMemory(snapshot, self.memory.space.process());
        let recovered = self.cache.unwinder.recover(frames, registers, &stack);

        (0..frames.len()).find_map(|index| {
            let context = Context::of_frame(frames, &recovered, index)?;
            let is_libc = context.placed.module.is_libc();
            let function = (!is_libc).then(|| self.function(context))??;

            let scopes = function.scopes.iter();
            let mut variables =
                scopes.flat_map(|scope| scope.arguments.iter().chain(&scope.locals));
            variables.find_map(|variable| {
                let value = self.variable(&variable.die, context);
                let object = self.target(&value).unwrap_or(value);
                self.name_in(&object, &variable.name, address)
            })
        })
    }

    /// A type that C knows only by a `typedef` has no name, so that of the variable stands in.
    fn name_in(&mut self, object: &Value, variable: &str, address: u64) -> Option<String> {
        if object.ty.record().is_none() || is_lock(&object.ty) || is_of_library(&object.ty) {
            return None;
        }

        let path = self.path_to_lock(object.clone(), address)?;
        Some(match object.ty.bare_name() {
            "" => format!("{variable}{path}"),
            name => format!("{name}::{}", path.trim_start_matches('.')),
        })
    }

    /// `.shards[3].lock`. The members of a library's types are left out.
    fn path_to_lock(&mut self, mut part: Value, address: u64) -> Option<String> {
        let mut path = String::new();
        for _ in 0..MAX_NESTING {
            let offset = offset_in(&part, address)?;
            if is_lock(&part.ty) {
                return (offset == 0).then_some(path);
            }

            if let Kind::Array { element, .. } = &part.ty.kind {
                let index = offset.checked_div(element.size?)?;
                path += &format!("[{index}]");
                part = part.with_type(element).nth(index);
                continue;
            }
            let mut members = part.ty.record()?.members.iter();
            let (name, inner) = members.find_map(|member| {
                let inner = self.member(&part, member);
                offset_in(&inner, address).map(|_| (member.name.as_deref(), inner))
            })?;
            if let Some(name) = name.filter(|_| !is_of_library(&part.ty)) {
                path += &format!(".{name}");
            }
            part = inner;
        }
        None
    }
}

fn offset_in(value: &Value, address: u64) -> Option<u64> {
    let offset = address.checked_sub(value.storage.address().ok()?)?;
    (offset < value.ty.size?).then_some(offset)
}

fn is_of_library(ty: &Type) -> bool {
    ["std::", "core::", "alloc::", "__"]
        .iter()
        .any(|start| ty.qualified_name().starts_with(start))
}

/// The C library's locks have no names but their `typedef`s, and are known by their one member.
fn is_lock(ty: &Type) -> bool {
    let mut members = ty.record().into_iter().flat_map(|record| &record.members);
    ty.name.is_empty() && members.any(|member| member.is_named("__data") || member.is_named("__u"))
}
