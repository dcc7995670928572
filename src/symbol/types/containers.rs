//! What the pointers in the standard libraries' containers lead to.
//!
//! Their debug information says that they lead to bytes, or to the base class of a node. What is really
//! there follows from the container's type arguments.

use super::Type;

/// What every pointer within a container leads to.
#[derive(Clone, Copy)]
pub enum Container {
    Text,
    /// An array of the first type argument.
    Vector,
    /// The same, or an array of pointers to such arrays.
    Deque,
    /// A node that has an element after its links, or the array of a hash table's buckets.
    Nodes(Nodes),
    /// The control bytes of a Swiss table, below which its elements lie.
    Swiss,
    /// A node of Rust's `BTreeMap`.
    BTree,
    /// What the pointer's own type says. The container owns it.
    Owner,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Nodes {
    pub name: &'static str,
    /// Which type argument is the element.
    pub argument: usize,
    /// The bytes before the element.
    pub header: u64,
}

impl Nodes {
    /// Where a node has an element of this alignment.
    pub fn offset(&self, alignment: u64) -> u64 {
        self.header.next_multiple_of(alignment)
    }
}

const fn nodes(name: &'static str, argument: usize, header: u64) -> Container {
    Container::Nodes(Nodes {
        name,
        argument,
        header,
    })
}

/// By the names of the types without their arguments.
const CPP: [(&str, Container); 15] = [
    ("basic_string", Container::Text),
    ("unique_ptr", Container::Owner),
    ("shared_ptr", Container::Owner),
    ("vector", Container::Vector),
    ("deque", Container::Deque),
    // libstdc++
    ("_Rb_tree", nodes("map node", 1, 32)),
    ("_Hashtable", nodes("hash node", 1, 8)),
    ("_List_base", nodes("list node", 0, 16)),
    ("_Fwd_list_base", nodes("list node", 0, 8)),
    ("function", Container::Owner),
    // libc++
    ("__tree", nodes("map node", 0, 25)),
    ("__hash_table", nodes("hash node", 0, 16)),
    ("__list_imp", nodes("list node", 0, 16)),
    ("__forward_list_base", nodes("list node", 0, 8)),
    ("valarray", Container::Vector),
];

/// By the starts of the whole names.
const RUST: [(&str, Container); 14] = [
    ("alloc::string::String", Container::Text),
    ("alloc::boxed::Box<str,", Container::Text),
    ("alloc::sync::Arc<str,", Container::Text),
    ("alloc::rc::Rc<str,", Container::Text),
    ("std::ffi::os_str::OsString", Container::Text),
    ("alloc::vec::Vec<", Container::Vector),
    (
        "alloc::collections::vec_deque::VecDeque<",
        Container::Vector,
    ),
    ("hashbrown::raw::RawTable<", Container::Swiss),
    (
        "alloc::collections::btree::map::BTreeMap<",
        Container::BTree,
    ),
    ("alloc::collections::linked_list::", Container::Owner),
    ("alloc::boxed::Box<[", Container::Deque),
    ("alloc::boxed::Box<", Container::Owner),
    ("alloc::sync::Arc<", Container::Owner),
    ("alloc::rc::Rc<", Container::Owner),
];

/// The classes that have a `shared_ptr`'s counts and its object in one block, with the offset of the
/// object. Their first type argument is its type.
pub const WITH_COUNTS: [(&str, u64); 2] = [
    ("std::_Sp_counted_ptr_inplace<", 16),
    ("std::__1::__shared_ptr_emplace<", 24),
];

impl Container {
    pub fn of(ty: &Type) -> Option<Container> {
        let is_cpp = |&(name, _): &(&str, _)| {
            ty.bare_name() == name && ty.qualified_name().starts_with("std::")
        };
        let is_rust = |&(start, _): &(&str, _)| ty.qualified_name().starts_with(start);

        let known = CPP.into_iter().find(is_cpp);
        Some(known.or_else(|| RUST.into_iter().find(is_rust))?.1)
    }
}
