//! The types that `-fdebug-types-section` has put into units of their own. Entries refer to such a
//! type by a signature, and not by an offset.

use super::headers::Headers;
use super::split::SplitUnits;
use super::unit::{DieRef, Unit};
use super::units::{FileKey, Units};
use super::{Dwarf, UnitHeader};
use gimli::{DebugTypeSignature, UnitOffset, UnitType};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

#[derive(Clone)]
struct TypeHeader {
    header: UnitHeader,
    /// Where in the unit the type is.
    offset: UnitOffset,
}

type TypeHeaders = FxHashMap<DebugTypeSignature, TypeHeader>;

#[derive(Default)]
pub struct TypeUnits {
    headers: FxHashMap<FileKey, TypeHeaders>,
    types: FxHashMap<DebugTypeSignature, Option<DieRef>>,
}

/// Where type units are looked for: in the packages first, and then in the file that refers to one.
pub struct Sources<'a> {
    pub split: &'a SplitUnits,
    /// The module's own DWARF.
    pub parent: &'a Dwarf,
    pub units: &'a mut Units,
}

impl TypeUnits {
    /// The type that an entry of the unit `from` refers to.
    pub fn get(
        &mut self,
        signature: DebugTypeSignature,
        from: &Unit,
        sources: Sources,
    ) -> Option<DieRef> {
        if let Some(known) = self.types.get(&signature) {
            return known.clone();
        }

        let found = self.find(signature, from, sources);
        if found.is_none() {
            let module = &from.module.name;
            log::debug!(
                "{module}: no type unit has the signature {:#x}",
                signature.0
            );
        }
        self.types.insert(signature, found.clone());
        found
    }

    fn find(
        &mut self,
        signature: DebugTypeSignature,
        from: &Unit,
        sources: Sources,
    ) -> Option<DieRef> {
        if let Some(dwarf) = sources.split.packaged_type(signature, sources.parent) {
            let mut headers = Headers::plain(&dwarf.debug_info);
            let header = type_headers(&dwarf, &mut headers).remove(&signature)?;
            return read_type(from, Arc::new(dwarf), header);
        }

        let dwarf = &from.dwarf;
        let headers = self
            .headers
            .entry(FileKey::of(dwarf))
            .or_insert_with(|| type_headers(dwarf, sources.units.headers(dwarf)));
        read_type(from, Arc::clone(dwarf), headers.get(&signature)?.clone())
    }
}

/// DWARF 5 has type units in `.debug_info`, and DWARF 4 in `.debug_types`.
fn type_headers(dwarf: &Dwarf, debug_info: &mut Headers) -> TypeHeaders {
    let debug_types = dwarf.type_units().map_while(Result::ok);

    let mut found = TypeHeaders::default();
    for header in debug_info.all().chain(debug_types) {
        if let UnitType::Type {
            type_signature,
            type_offset: offset,
        }
        | UnitType::SplitType {
            type_signature,
            type_offset: offset,
        } = header.type_()
        {
            found.insert(type_signature, TypeHeader { header, offset });
        }
    }
    found
}

fn read_type(from: &Unit, dwarf: Arc<Dwarf>, header: TypeHeader) -> Option<DieRef> {
    let raw = dwarf
        .unit(header.header)
        .inspect_err(|error| log::debug!("{}: corrupt type unit: {error}", from.module.name))
        .ok()?;

    Some(DieRef {
        unit: Rc::new(Unit::new(&from.module, dwarf, raw, None)),
        offset: header.offset,
    })
}
