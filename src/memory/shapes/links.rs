//! What the word at an offset in a type points to, if it is a pointer.

use super::{Element, Layout};
use crate::symbol::Die;
use crate::symbol::types::containers::{Container, Nodes};
use crate::symbol::types::{Kind, Length, Member, Type, Types};
use std::rc::Rc;

/// How deeply types are followed into each other, and how many of them for one offset.
const MAX_DEPTH: usize = 48;
const MAX_VISITS: usize = 2000;

/// What a pointer's type says of its target.
#[derive(Clone)]
pub struct Link {
    pub layout: Layout,
    /// It is a container's or a smart pointer's, and no plain pointer.
    pub is_owning: bool,
    /// The member of the outermost struct in which the pointer is, unless that is a library's.
    pub member: Option<Rc<str>>,
}

/// There can be several, since any member of a union or variant of an enum may be the live one.
pub fn links_at(types: &mut Types, ty: &Rc<Type>, offset: u64) -> Vec<Link> {
    let mut search = Search {
        types,
        found: Vec::new(),
        visits: 0,
    };
    search.descend(ty, offset, &Surroundings::default());
    search.found
}

struct Search<'a> {
    types: &'a mut Types,
    found: Vec<Link>,
    visits: usize,
}

/// What has been passed on the way to a part of a type.
#[derive(Clone, Default)]
struct Surroundings {
    depth: usize,
    /// The outermost container, and its type.
    container: Option<(Container, Rc<Type>)>,
    member: Option<Rc<str>>,
}

impl Search<'_> {
    fn descend(&mut self, ty: &Rc<Type>, offset: u64, around: &Surroundings) {
        self.visits += 1;
        let is_outside = ty.size.is_some_and(|size| offset >= size);
        if is_outside || around.depth >= MAX_DEPTH || self.visits > MAX_VISITS {
            return;
        }

        let mut around = around.clone();
        around.depth += 1;
        if around.container.is_none() {
            around.container = Container::of(ty).map(|it| (it, Rc::clone(ty)));
        }

        match &ty.kind {
            // Whether a string is declared or defined, its one pointer is to its text.
            _ if matches!(around.container, Some((Container::Text, _))) => {
                self.add(Layout::Text, &around);
            }
            Kind::Pointer { target, .. } if offset == 0 => {
                if let Some(layout) = self.layout_behind(target.as_ref(), &around) {
                    self.add(layout, &around);
                }
            }
            Kind::Array { element, .. } => {
                if let Some(offset) = element.size.and_then(|size| offset.checked_rem(size)) {
                    self.descend(element, offset, &around);
                }
            }
            Kind::Record(record) => {
                let cases = record.variants.iter().flat_map(|it| &it.cases);
                for member in record.members.iter().chain(cases.map(|it| &it.member)) {
                    self.enter(ty, member, offset, &around);
                }
            }
            _ => {}
        }
    }

    fn enter(&mut self, owner: &Type, member: &Member, offset: u64, around: &Surroundings) {
        let Some(offset) = member.bit_offset.and_then(|it| offset.checked_sub(it / 8)) else {
            return;
        };
        let ty = self.types.get(member.type_die.as_ref());
        if ty.size.is_some_and(|size| offset >= size) {
            return;
        }

        let mut around = around.clone();
        if around.depth == 1 && !member.is_base && !is_of_library(owner) {
            around.member = member.name.as_deref().map(Rc::from);
        }
        self.descend(&ty, offset, &around);
    }

    fn add(&mut self, layout: Layout, around: &Surroundings) {
        if self.found.iter().all(|link| link.layout != layout) {
            self.found.push(Link {
                layout,
                is_owning: around.container.is_some(),
                member: around.member.clone(),
            });
        }
    }

    /// `target` is what the pointer is declared to lead to.
    fn layout_behind(&mut self, target: Option<&Die>, around: &Surroundings) -> Option<Layout> {
        let declared = self.types.get(target);
        let Some((container, ty)) = &around.container else {
            // A `char *` or a `void *` can lead to anything.
            let is_telling = !matches!(declared.kind, Kind::Opaque) && declared.size != Some(1);
            return self
                .element(target.cloned())
                .filter(|_| is_telling)
                .map(Layout::Object);
        };

        let in_array = |layout| match declared.is_pointer() {
            true => Layout::Pointers(Rc::new(layout)),
            false => layout,
        };
        Some(match *container {
            Container::Text => Layout::Text,
            Container::Vector => Layout::Array(self.element(ty.type_argument(0))?),
            Container::Deque => {
                let element = self.element(ty.type_argument(0).or(target.cloned()))?;
                if Rc::ptr_eq(&element.ty, &declared) {
                    Layout::Array(element)
                } else {
                    in_array(Layout::Array(element))
                }
            }
            Container::Nodes(nodes) => in_array(self.node(nodes, ty)?),
            Container::Swiss => Layout::Swiss(self.element(ty.type_argument(0))?),
            Container::BTree => Layout::BTree(self.element(target.cloned())?),
            Container::Owner => {
                let owned = self.types.get(ty.type_argument(0).as_ref());
                match owned.kind {
                    Kind::Array {
                        length: Length::Unknown,
                        ..
                    } => Layout::Array(self.element(target.cloned())?),
                    _ => Layout::Object(self.element(target.cloned())?),
                }
            }
        })
    }

    fn node(&mut self, nodes: Nodes, container: &Type) -> Option<Layout> {
        let element = self.element(container.type_argument(nodes.argument))?;
        let offset = nodes.offset(self.types.alignment(&element.ty));
        Some(Layout::Node(nodes.name, offset, element))
    }

    fn element(&mut self, die: Option<Die>) -> Option<Element> {
        let die = Rc::new(die?);
        let ty = self.types.get(Some(&die));
        Some(Element { ty, die })
    }
}

fn is_of_library(ty: &Type) -> bool {
    [
        "std::",
        "core::",
        "alloc::",
        "hashbrown::",
        "once_cell::",
        "__",
    ]
    .iter()
    .any(|start| ty.qualified_name().starts_with(start))
}
