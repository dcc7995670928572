//! What a block is. A *shape* has its name, and tells what each pointer in it leads to.
//!
//! Shapes come from vtables, and from the types of globals, which are carried on from pointer to
//! pointer. A type is believed only if the block has the size that it needs.

mod fit;
mod links;
mod names;

pub use fit::Arrival;
pub use links::Link;

use super::WORD;
use super::blocks::Look;
use super::pages::PageReader;
use crate::elf::Svma;
use crate::module::{AddressSpace, Placed};
use crate::symbol::class::{Class, class_of, unqualified};
use crate::symbol::types::{Type, Types, containers, type_of};
use crate::symbol::{Die, NameKind, Symbolizer};
use crate::text;
use rustc_hash::FxHashMap;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

/// The links at larger offsets than this are worked out anew each time.
const MAX_REMEMBERED_OFFSET: u64 = 1 << 16;

/// A type, with the entry that names it.
#[derive(Clone)]
pub struct Element {
    ty: Rc<Type>,
    die: Rc<Die>,
}

impl PartialEq for Element {
    fn eq(&self, other: &Element) -> bool {
        Rc::ptr_eq(&self.ty, &other.ty)
    }
}

impl Eq for Element {}

impl Hash for Element {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Rc::as_ptr(&self.ty).hash(state);
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Only its size is known.
    Bytes(u64),
    Text,
    /// A class whose members are not known.
    Class(Rc<str>),
    Object(Element),
    Array(Element),
    /// What such a node is called, and the offset of its element.
    Node(&'static str, u64, Element),
    /// An array of pointers.
    Pointers(Rc<Layout>),
    Swiss(Element),
    /// The element is the type of a leaf. An inner node has the pointers to its children after that.
    BTree(Element),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ShapeId(pub u32);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Shape {
    layout: Layout,
    /// The offset in the block from which the layout counts.
    base: u64,
    is_guess: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LabelId(u32);

/// What blocks are called. Shapes from different source files can have the same label.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Label {
    pub name: String,
    /// The shorter name that it has in a path.
    pub step: String,
    pub is_guess: bool,
}

pub struct Shapes<'a> {
    reader: &'a PageReader<'a>,
    space: &'a mut AddressSpace,
    symbols: &'a mut Symbolizer,
    types: Types,
    shapes: Vec<(Shape, LabelId)>,
    shape_ids: FxHashMap<Shape, ShapeId>,
    labels: Vec<Label>,
    label_ids: FxHashMap<Label, LabelId>,
    links: FxHashMap<(ShapeId, u64), Rc<[Link]>>,
    /// By the first word of an object.
    classes: FxHashMap<u64, Option<ShapeId>>,
    /// What [`Look::address_index`] is an index into.
    first_words: &'a [u64],
}

impl<'a> Shapes<'a> {
    pub fn new(
        reader: &'a PageReader<'a>,
        space: &'a mut AddressSpace,
        symbols: &'a mut Symbolizer,
        first_words: &'a [u64],
    ) -> Shapes<'a> {
        Shapes {
            reader,
            space,
            symbols,
            types: Types::default(),
            shapes: Vec::new(),
            shape_ids: FxHashMap::default(),
            labels: Vec::new(),
            label_ids: FxHashMap::default(),
            links: FxHashMap::default(),
            classes: FxHashMap::default(),
            first_words,
        }
    }

    fn shape(&self, id: ShapeId) -> &Shape {
        &self.shapes[id.0 as usize].0
    }

    pub fn label_of(&self, id: ShapeId) -> LabelId {
        self.shapes[id.0 as usize].1
    }

    /// The label that a block has in a path. A hash table or a deque leads to its parts both directly
    /// and through an array of pointers, so that array counts with the parts there.
    pub fn label_in_path(&mut self, id: ShapeId) -> LabelId {
        let Shape {
            layout, is_guess, ..
        } = self.shape(id);
        if let Layout::Pointers(inner) = layout {
            let node = self.intern(Layout::clone(inner), 0, *is_guess);
            return self.label_of(node);
        }
        self.label_of(id)
    }

    pub fn label(&self, id: LabelId) -> &Label {
        &self.labels[id.0 as usize]
    }

    /// Whether anything is known of what the pointers in such a block lead to.
    pub fn has_links(&self, id: ShapeId) -> bool {
        let layout = &self.shape(id).layout;
        !matches!(layout, Layout::Bytes(_) | Layout::Text | Layout::Class(_))
    }

    fn intern(&mut self, layout: Layout, base: u64, is_guess: bool) -> ShapeId {
        let shape = Shape {
            layout,
            base,
            is_guess,
        };
        if let Some(&id) = self.shape_ids.get(&shape) {
            return id;
        }

        let (name, step) = self.names_of(&shape.layout);
        let label = Label {
            step: step.map_or_else(|| name.clone(), str::to_owned),
            name,
            is_guess,
        };
        let label = *self.label_ids.entry(label).or_insert_with_key(|label| {
            self.labels.push(label.clone());
            LabelId(self.labels.len() as u32 - 1)
        });

        let id = ShapeId(self.shapes.len() as u32);
        self.shapes.push((shape.clone(), label));
        self.shape_ids.insert(shape, id);
        id
    }

    /// The name, and the one for a path if that is another.
    fn names_of(&mut self, layout: &Layout) -> (String, Option<&'static str>) {
        let mut name = |element: &Element| names::name_of(&mut self.types, Some(&element.die));
        match layout {
            Layout::Bytes(size) => (format!("{}-byte block", text::thousands(*size)), None),
            Layout::Text => ("text".into(), None),
            Layout::Class(class) => (names::plain(class), None),
            Layout::Object(element) => (name(element), None),
            Layout::Array(element) => (name(element) + "[]", None),
            Layout::Node(kind, _, element) => (format!("{kind} of {}", name(element)), Some(kind)),
            Layout::Swiss(element) => (
                format!("hash table of {}", name(element)),
                Some("hash table"),
            ),
            Layout::BTree(leaf) => {
                let name = name(leaf);
                let arguments = name.trim_start_matches("LeafNode");
                (format!("map node of {arguments}"), Some("map node"))
            }
            Layout::Pointers(inner) if matches!(**inner, Layout::Node(..)) => {
                ("hash buckets".into(), None)
            }
            Layout::Pointers(_) => ("deque index".into(), None),
        }
    }

    /// The shape that a block has by its own contents. `size` is its usable size.
    pub fn by_look(&mut self, look: Look, size: u64) -> ShapeId {
        match self.class_by_look(look) {
            Some(class) => self.fit_class(class, size),
            None if look == Look::TEXT => self.intern(Layout::Text, 0, true),
            None => self.intern(Layout::Bytes(size), 0, false),
        }
    }

    fn class_by_look(&mut self, look: Look) -> Option<ShapeId> {
        self.class(self.first_words[look.address_index()?])
    }

    /// The shape of an object that starts with this word, if that leads to a vtable.
    pub fn class(&mut self, word: u64) -> Option<ShapeId> {
        if let Some(&known) = self.classes.get(&word) {
            return known;
        }

        let class = class_of(
            word,
            &|address| self.reader.word(address),
            self.space,
            self.symbols,
        );
        let class = class.filter(|class| class.offset == 0);
        let shape = class.map(
            |Class {
                 name: class,
                 placed,
                 ..
             }| {
                let mut with_counts = containers::WITH_COUNTS.into_iter();
                let shared = with_counts.find_map(|(start, base)| {
                    Some((names::first_argument(class.strip_prefix(start)?), base))
                });
                let (class, base) = shared.unwrap_or((&class, 0));

                let layout = self.type_named(&placed, class).map(Layout::Object);
                self.intern(
                    layout.unwrap_or_else(|| Layout::Class(class.into())),
                    base,
                    false,
                )
            },
        );
        self.classes.insert(word, shape);
        shape
    }

    /// The size of one object of a shape, if its type is known.
    pub fn object_size(&self, id: ShapeId) -> Option<u64> {
        let Shape { layout, base, .. } = self.shape(id);
        match layout {
            Layout::Object(element) => base.checked_add(element.ty.size?),
            _ => None,
        }
    }

    fn type_named(&mut self, placed: &Placed, name: &str) -> Option<Element> {
        let is_it = |die: &Die| die.qualified_name().as_deref() == Some(name);
        let plain = unqualified(name);
        let found = (self.symbols).entries_named(&placed.module, NameKind::Type, plain, is_it);

        let die = Rc::new(found.into_iter().find(is_it)?);
        let ty = self.types.get(Some(&die));
        Some(Element { ty, die })
    }

    /// The shape of the global that has this symbol and address, if debug information describes it.
    pub fn of_global(&mut self, placed: &Placed, symbol: &str, address: Svma) -> Option<ShapeId> {
        let last = symbol.rsplit("::").next()?;
        let plain = last.split(['.', '[']).next()?;
        let is_it = |die: &Die| die.fixed_address() == Some(address);
        let found = (self.symbols).entries_named(&placed.module, NameKind::Variable, plain, is_it);

        let die = Rc::new(type_of(&found.into_iter().find(is_it)?)?);
        let ty = self.types.get(Some(&die));
        Some(self.intern(Layout::Object(Element { ty, die }), 0, false))
    }

    /// What the pointer at an offset in a block of this shape may lead to.
    pub fn links_at(&mut self, id: ShapeId, offset: u64) -> Rc<[Link]> {
        let Shape { layout, base, .. } = self.shape(id);
        let in_element = |element: &Element| {
            let size = element.ty.size.filter(|&size| size > 0)?;
            Some((offset % size + size - base % size) % size)
        };
        let offset = match layout {
            Layout::Pointers(_) => Some(0),
            Layout::Array(element) => in_element(element),
            Layout::Swiss(element) => in_element(element).filter(|_| offset < *base),
            _ => offset.checked_sub(*base),
        };
        let Some(offset) = offset else {
            return Rc::default();
        };

        if let Some(known) = self.links.get(&(id, offset)) {
            return Rc::clone(known);
        }
        let links: Rc<[Link]> = self
            .find_links(self.shape(id).layout.clone(), offset)
            .into();
        if offset < MAX_REMEMBERED_OFFSET {
            self.links.insert((id, offset), Rc::clone(&links));
        }
        links
    }

    fn find_links(&mut self, layout: Layout, offset: u64) -> Vec<Link> {
        let owning = |layout| {
            vec![Link {
                layout,
                is_owning: true,
                member: None,
            }]
        };
        match &layout {
            Layout::Bytes(_) | Layout::Text | Layout::Class(_) => Vec::new(),
            Layout::Pointers(inner) => owning(Layout::clone(inner)),
            Layout::Node(_, start, _) if offset + WORD <= *start => owning(layout),
            Layout::BTree(leaf) if leaf.ty.size <= Some(offset) => owning(layout),
            Layout::Node(_, start, element) => {
                links::links_at(&mut self.types, &element.ty, offset.saturating_sub(*start))
            }
            Layout::Object(element)
            | Layout::Array(element)
            | Layout::Swiss(element)
            | Layout::BTree(element) => links::links_at(&mut self.types, &element.ty, offset),
        }
    }
}
