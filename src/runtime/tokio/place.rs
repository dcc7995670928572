//! A value in the target with its type from DWARF, and the ways to its parts by their names.

use crate::runtime::memory::{Blocks, field};
use crate::symbol::Die;
use crate::symbol::types::{Kind, Member, Type, Types, Variant};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

/// A search looks at no more than so many members.
const MAX_SEARCHED: usize = 512;

/// What places are read with.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub memory: &'a Blocks<'a>,
    pub types: &'a RefCell<Types>,
}

impl<'a> Reader<'a> {
    pub fn place(self, ty: Rc<Type>, address: u64) -> Place<'a> {
        Place {
            reader: self,
            ty,
            address,
        }
    }

    pub fn type_at(self, die: Option<&Die>) -> Rc<Type> {
        self.types.borrow_mut().get(die)
    }
}

#[derive(Clone)]
pub struct Place<'a> {
    pub reader: Reader<'a>,
    pub ty: Rc<Type>,
    pub address: u64,
}

impl<'a> Place<'a> {
    /// The word at its start.
    pub fn word(&self) -> Option<u64> {
        self.reader.memory.u64(self.address, 0)
    }

    fn part(&self, member: &Member) -> Option<Place<'a>> {
        let ty = self.reader.type_at(member.type_die.as_ref());
        Some(
            self.reader
                .place(ty, field(self.address, member.bit_offset? / 8)?),
        )
    }

    /// The variant that an enum holds, and its fields.
    pub fn variant(&self) -> Option<(&Variant, Place<'a>)> {
        let variants = self.ty.record()?.variants.as_ref()?;
        let tagged = match &variants.tag {
            Some(tag) => {
                let tag = self.part(tag)?;
                let size = tag.ty.size.filter(|&size| size <= 16)?;
                let bytes = self.reader.memory.bytes(tag.address, 0, size)?;
                variants.tagged(crate::symbol::types::little_endian(&bytes), 8 * size)
            }
            None => None,
        };

        let variant = tagged.or_else(|| variants.untagged())?;
        Some((variant, self.part(&variant.member)?))
    }

    /// The fields of a struct, or of the variant that an enum holds, with their names. A union has
    /// none, since nothing tells which is in use.
    pub fn fields(&self) -> Vec<(String, Place<'a>)> {
        let holder = self.variant().map_or(self.clone(), |(_, fields)| fields);
        let record = holder.ty.record().filter(|_| !holder.ty.is_union());
        let members = record.iter().flat_map(|record| &record.members);
        members
            .filter_map(|member| Some((member.name.clone()?, holder.part(member)?)))
            .collect()
    }

    pub fn field(&self, name: &str) -> Option<Place<'a>> {
        let mut fields = self.fields().into_iter();
        fields.find_map(|(it, place)| (it == name).then_some(place))
    }

    /// The nearest field at any depth that passes a test. No pointer is followed.
    fn search(&self, is_wanted: impl Fn(&str, &Place) -> bool) -> Option<Place<'a>> {
        let mut queue = VecDeque::from(self.fields());
        for _ in 0..MAX_SEARCHED {
            let (name, place) = queue.pop_front()?;
            if is_wanted(&name, &place) {
                return Some(place);
            }
            queue.extend(place.fields());
        }
        None
    }

    /// Follows a path of names. Wrappers such as `Cell`, `Mutex` and `Option` come and go between the
    /// releases of Rust and of tokio, so each name may lie at any depth.
    pub fn find(&self, path: &[&str]) -> Option<Place<'a>> {
        let step = |place: Place<'a>, wanted: &&str| place.search(|name, _| name == *wanted);
        path.iter().try_fold(self.clone(), step)
    }

    /// What it points to, if it is a pointer or has one in it, as `Box`, `Arc` and `NonNull` have.
    pub fn target(&self) -> Option<Place<'a>> {
        let pointer = match self.ty.is_pointer() {
            true => self.clone(),
            false => self.search(|_, place| place.ty.is_pointer())?,
        };
        let Kind::Pointer { target, .. } = &pointer.ty.kind else {
            return None;
        };
        let address = pointer.word().filter(|&address| address != 0)?;
        Some(
            self.reader
                .place(self.reader.type_at(target.as_ref()), address),
        )
    }
}
