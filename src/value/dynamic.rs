//! The type that an object really has, by its vtable: of a C++ class, or behind a Rust trait object.

use super::ValueReader;
use super::data::{Storage, Value};
use super::error::Missing;
use crate::arch::WORD_SIZE as WORD;
use crate::elf::Svma;
use crate::module::{ModuleCache, Placed};
use crate::symbol::class::{Class, VTABLE_FOR, class_of};
use crate::symbol::name::demangle;
use crate::symbol::types::{Kind, Member, Type, type_of};
use crate::symbol::{Die, NameKind};
use gimli::constants as dw;
use rustc_hash::FxHashMap;
use std::sync::Arc;

#[derive(Default)]
pub struct DynamicTypes {
    /// The definitions of classes by their names, in the modules that have their vtables.
    classes: ModuleCache<FxHashMap<String, Option<Die>>>,
    /// The type of each of Rust's vtables. It is `None` for one that several types share.
    vtables: ModuleCache<FxHashMap<Svma, Option<Die>>>,
}

/// An object that is of another class than its pointer says.
pub struct Derived {
    pub name: String,
    /// `None` if the debug information does not define that class.
    pub whole: Option<Value>,
}

impl ValueReader<'_> {
    /// `None` unless the value is a base of some larger object.
    pub(super) fn derived(&mut self, base: &Value) -> Option<Derived> {
        let address = base.storage.address().ok()?;
        let is_declared = matches!(base.ty.kind, Kind::Incomplete) && base.ty.size.is_none();
        if !is_declared && !self.has_vtable(base) {
            return None;
        }

        let vtable = self.memory.word(address).ok()?;
        let process = Arc::clone(self.memory.space.process());
        let read = |address| process.read_word(address);
        let class = class_of(vtable, &read, &mut self.memory.space, self.symbols)?;
        if is_same_name(&class.name, base.ty.qualified_name()) && !is_declared {
            return None;
        }

        let Some(die) = self.definition_of(&class) else {
            // The demangler and the compiler spell some type arguments differently.
            let [one, other] =
                [&class.name, base.ty.qualified_name()].map(|it| it.split('<').next());
            let may_be_same = one == other;
            return (!may_be_same).then_some(Derived {
                name: class.name,
                whole: None,
            });
        };
        let ty = self.cache.types.get(Some(&die));
        Some(Derived {
            name: class.name,
            whole: Some(Value::at(&ty, address.wrapping_sub(class.offset))),
        })
    }

    fn has_vtable(&mut self, value: &Value) -> bool {
        let is_first_base = |member: &Member| member.is_base && member.bit_offset == Some(0);
        // clang only declares a base whose virtual functions are defined in another module.
        let is_sign = |member: &Member, ty: &Type| {
            member
                .name
                .as_deref()
                .is_some_and(|name| name.starts_with("_vptr"))
                || (is_first_base(member)
                    && matches!(ty.kind, Kind::Incomplete)
                    && ty.size.is_none())
        };
        self.find_member(value, is_first_base, is_sign).is_some()
    }

    fn definition_of(&mut self, class: &Class) -> Option<Die> {
        let module = &class.placed.module;
        let known = self
            .cache
            .dynamic_types
            .classes
            .get_or_insert_with(module, FxHashMap::default);
        if let Some(die) = known.get(&class.name) {
            return die.clone();
        }

        let found = self.definitions_named(&class.placed, NameKind::Type, &class.name);
        let die = <[Die; 1]>::try_from(found).ok().map(|[only]| only);
        let die = die.filter(|_| !self.may_have_namesake(class));
        let known = self
            .cache
            .dynamic_types
            .classes
            .get_or_insert_with(module, FxHashMap::default);
        known.insert(class.name.clone(), die.clone());
        die
    }

    /// Each file may have its own class of a name in an anonymous namespace, with or without debug information.
    fn may_have_namesake(&mut self, class: &Class) -> bool {
        if !class.name.contains("(anonymous namespace)") {
            return false;
        }
        let symbols = self.cache.globals.symbols(&class.placed.module);
        let vtables = symbols.mentioning(b"_ZTV").filter_map(|symbol| {
            let stem = symbol.name().split(|&byte| byte == b'.').next()?;
            demangle(stem).strip_prefix(VTABLE_FOR).map(str::to_owned)
        });
        vtables.filter(|name| *name == class.name).count() != 1
    }

    /// The object of a trait object's two pointers. `None` if its type is not known.
    pub(super) fn behind_trait(
        &mut self,
        data: u64,
        vtable: u64,
    ) -> Result<Option<Value>, Missing> {
        let Some(placed) = self.memory.space.module_at(vtable) else {
            return Ok(None);
        };
        let Some(die) = self.type_of_vtable(&placed, vtable) else {
            return Ok(None);
        };

        // A vtable has the function that drops the object, and then the object's size.
        let ty = self.cache.types.get(Some(&die));
        let is_right = ty.size == Some(self.memory.word(vtable.wrapping_add(WORD))?);
        let storage = Storage::Memory(data);
        Ok(is_right.then_some(Value { ty, storage }))
    }

    fn type_of_vtable(&mut self, placed: &Placed, vtable: u64) -> Option<Die> {
        let read_all = || {
            let mut types: FxHashMap<Svma, Option<Die>> = FxHashMap::default();
            for die in
                self.symbols
                    .entries_named(&placed.module, NameKind::Vtable, "{vtable}", |_| false)
            {
                let Some(address) = die.fixed_address() else {
                    continue;
                };
                let ty = type_of(&die).and_then(|it| it.follow(dw::DW_AT_containing_type));

                let name = |ty: &Option<Die>| ty.as_ref().map(Die::qualified_name);
                let known = types.entry(address).or_insert_with(|| ty.clone());
                if name(known) != name(&ty) {
                    *known = None;
                }
            }
            types
        };
        let types = self
            .cache
            .dynamic_types
            .vtables
            .get_or_insert_with(&placed.module, read_all);
        types.get(&placed.svma(vtable))?.clone()
    }
}

fn is_same_name(one: &str, other: &str) -> bool {
    one.replace(' ', "") == other.replace(' ', "")
}
