//! Whether a block can be what a pointer's type says, and so which shape it has.

use super::{Element, Layout, Link, ShapeId, Shapes};
use crate::memory::WORD;
use crate::memory::blocks::Look;
use crate::symbol::types::{Kind, Length, Type};
use crate::sys::page_size;
use std::rc::Rc;

/// How much larger than its request a block can be: by rounding, and by a rest that was too small to
/// be split off.
const MAX_SLACK: u64 = 32;
/// From this size on, a block may have been rounded up to whole pages.
const LEAST_MAPPED: u64 = 120 << 10;
/// The most that lies before a string's text or an array's first element.
const MAX_PREFIX: u64 = 24;
/// The pointers to its children that an inner node of a `BTreeMap` has.
const BTREE_EDGES: u64 = 12 * WORD;
const MAX_BASES: usize = 16;

/// A block, as one pointer leads into it.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub offset: u64,
    /// The block's usable size.
    pub size: u64,
    pub look: Look,
}

/// Whether a request for so many bytes can have given a block of this size.
fn is_snug(wanted: u64, size: u64) -> bool {
    let rounding = if size >= LEAST_MAPPED { page_size() } else { 0 };
    size.checked_sub(wanted)
        .is_some_and(|spare| spare < MAX_SLACK + rounding + WORD)
}

impl Shapes<'_> {
    /// The shape of a block to which a block of the shape `from` has a pointer with these links.
    pub fn fit<'l>(
        &mut self,
        from: ShapeId,
        links: &'l [Link],
        arrival: Arrival,
    ) -> Option<(ShapeId, &'l Link)> {
        let is_guess = self.shape(from).is_guess;
        let mut rest = links.iter();
        let (shape, link) =
            rest.find_map(|it| Some((self.fit_link(it, arrival, is_guess)?, it)))?;

        let is_ambiguous = rest.any(|other| {
            let other = self.fit_link(other, arrival, is_guess);
            other.is_some_and(|other| self.label_of(other) != self.label_of(shape))
        });
        if is_ambiguous {
            return Some((self.fit_link(link, arrival, true)?, link));
        }
        Some((shape, link))
    }

    fn fit_link(&mut self, link: &Link, arrival: Arrival, is_guess: bool) -> Option<ShapeId> {
        let Arrival { offset, size, .. } = arrival;
        let has_class = self.class_by_look(arrival.look).is_some();

        let does_fit = match &link.layout {
            Layout::Object(element) => return self.fit_object(link, element, arrival, is_guess),
            Layout::Bytes(_) | Layout::Class(_) => false,
            // Spare room has stale pointers, and almost any block is large enough for an array.
            Layout::Array(element) if has_class && element.ty.record().is_none() => false,
            Layout::Text | Layout::Pointers(_) if has_class => false,
            Layout::Text => offset <= MAX_PREFIX,
            Layout::Pointers(_) => offset == 0,
            Layout::Array(element) => {
                offset <= 2 * WORD
                    && element.ty.size.unwrap_or(0) <= size - offset
                    && offset % WORD == 0
                    && (offset == 0 || element.ty.size > Some(offset))
            }
            Layout::Swiss(element) => offset >= element.ty.size?,
            Layout::Node(_, start, element) => {
                // Some hash tables keep the hash after the element.
                let wanted = start.checked_add(element.ty.size?)?;
                offset == 0 && (is_snug(wanted, size) || is_snug(wanted.checked_add(WORD)?, size))
            }
            Layout::BTree(leaf) => {
                let wanted = leaf.ty.size?;
                offset == 0
                    && (is_snug(wanted, size) || is_snug(wanted.checked_add(BTREE_EDGES)?, size))
            }
        };

        let base = if link.layout == Layout::Text {
            0
        } else {
            offset
        };
        does_fit.then(|| self.intern(link.layout.clone(), base, is_guess))
    }

    fn fit_object(
        &mut self,
        link: &Link,
        element: &Element,
        Arrival { offset, size, look }: Arrival,
        is_guess: bool,
    ) -> Option<ShapeId> {
        let wanted = element.ty.size;
        let may_start_here = offset == 0 || link.is_owning;
        let is_exact = may_start_here && wanted.is_some_and(|it| is_snug(it, size - offset));

        // A vtable knows better than a pointer to a base class. It may also be that of a `shared_ptr`'s
        // counts, or of a first member.
        if let Some(class) = self.class_by_look(look) {
            let is_of_counts = link.is_owning && offset > 0 && self.has_links(class);
            if self.has_vtable(&element.ty) || is_of_counts {
                return Some(self.fit_class(class, size));
            }
            if !is_exact {
                return None;
            }
        }
        if is_exact {
            return Some(self.intern(link.layout.clone(), offset, is_guess));
        }
        if offset > 0 || wanted > Some(size) {
            return None;
        }

        // The block is larger than the type: it ends in an array, is one, or extends the type.
        Some(if self.ends_in_array(&element.ty) {
            self.intern(link.layout.clone(), 0, is_guess)
        } else if wanted.is_some_and(|it| it <= size / 2) {
            self.intern(Layout::Array(element.clone()), 0, true)
        } else {
            self.intern(link.layout.clone(), 0, true)
        })
    }

    /// A block that starts with an object of a class may be an array of them, or something that has
    /// one as its first member.
    pub(super) fn fit_class(&mut self, class: ShapeId, size: u64) -> ShapeId {
        let shape = self.shape(class).clone();
        match (self.object_size(class), shape.layout) {
            (Some(wanted), Layout::Object(element))
                if wanted <= size / 2 && !is_snug(wanted, size) =>
            {
                self.intern(Layout::Array(element), shape.base, true)
            }
            (Some(wanted), layout) if !is_snug(wanted, size) => {
                self.intern(layout, shape.base, true)
            }
            _ => class,
        }
    }

    fn has_vtable(&mut self, ty: &Rc<Type>) -> bool {
        let mut ty = Rc::clone(ty);
        for _ in 0..MAX_BASES {
            let mut members = ty.record().into_iter().flat_map(|it| &it.members);
            let Some(first) = members.find(|it| it.bit_offset == Some(0)) else {
                // Compilers leave out the members of a class whose vtable is in another file.
                return matches!(ty.kind, Kind::Incomplete);
            };
            if !first.is_base {
                return first
                    .name
                    .as_ref()
                    .is_some_and(|it| it.starts_with("_vptr"));
            }
            ty = self.types.get(first.type_die.as_ref());
        }
        false
    }

    fn ends_in_array(&mut self, ty: &Type) -> bool {
        let Some(last) = ty.record().and_then(|it| it.members.last()) else {
            return false;
        };
        let last = self.types.get(last.type_die.as_ref());
        matches!(
            last.kind,
            Kind::Array {
                length: Length::Unknown | Length::Known(0 | 1),
                ..
            }
        )
    }
}
