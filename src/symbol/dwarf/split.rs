//! Split DWARF (`-gsplit-dwarf`). The module keeps only a *skeleton* of each unit, with its lines.
//! The entries are in a `.dwo` file, or in a `.dwp` package of many such files.

use super::unit::Unit;
use super::{Dwarf, sections};
use crate::elf::Reader;
use crate::module::Module;
use crate::text;
use gimli::{DebugInfoOffset, DebugTypeSignature, DwarfPackage, DwoId};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

const NOT_FOUND: &str = "inlined calls are missing: no .dwo or .dwp file of this build was found";

#[derive(Default)]
pub struct SplitUnits {
    /// These are looked for when the first skeleton is met.
    packages: OnceCell<Vec<DwarfPackage<Reader>>>,
    by_skeleton: FxHashMap<DebugInfoOffset, Option<Rc<Unit>>>,
}

impl SplitUnits {
    /// The rest of the unit that starts at `start`. `None` also if that unit is no skeleton.
    /// `parent` is the module's own DWARF.
    pub fn of_skeleton(
        &mut self,
        skeleton: &Rc<Unit>,
        start: DebugInfoOffset,
        parent: &Dwarf,
    ) -> Option<Rc<Unit>> {
        let id = skeleton.raw.dwo_id?;
        if let Some(known) = self.by_skeleton.get(&start) {
            return known.clone();
        }

        let unit = self.find(skeleton, id, parent).map(Rc::new);
        self.by_skeleton.insert(start, unit.clone());
        unit
    }

    fn find(&self, skeleton: &Rc<Unit>, id: DwoId, parent: &Dwarf) -> Option<Unit> {
        let module = &skeleton.module;
        let packages = self.packages.get_or_init(|| open_packages(module));
        let name = skeleton.raw.dwo_name().ok()??;
        let name = skeleton.reference().attr_string(name).ok()?;
        let directory = skeleton.raw.comp_dir.as_deref().unwrap_or_default();

        let packaged = packages
            .iter()
            .filter_map(|package| or_log(package.find_cu(id, parent)));
        let loose = module.split_files(directory, &name).filter_map(|elf| {
            let mut dwarf = sections::load_dwo(&elf)
                .inspect_err(|why| log::debug!("{}: a .dwo file is unusable: {why}", module.name))
                .ok()?;
            dwarf.make_dwo(parent);
            Some(dwarf)
        });

        let found = packaged
            .chain(loose)
            .find_map(|dwarf| unit_with_id(dwarf, id, skeleton));
        if found.is_none() {
            log::debug!("{}: {} was not found", module.name, text::from_bytes(&name));
            module.warn(NOT_FOUND.into());
        }
        found
    }

    /// The part of a package that has this type unit.
    pub fn packaged_type(&self, signature: DebugTypeSignature, parent: &Dwarf) -> Option<Dwarf> {
        let mut packages = self.packages.get()?.iter();
        packages.find_map(|package| or_log(package.find_tu(signature, parent)))
    }
}

fn open_packages(module: &Module) -> Vec<DwarfPackage<Reader>> {
    let mut packages = Vec::new();
    for elf in module.package_files() {
        match sections::load_package(&elf) {
            Ok(package) => packages.push(package),
            Err(why) => log::debug!("{}: a .dwp file is unusable: {why}", module.name),
        }
    }
    packages
}

fn or_log(found: gimli::Result<Option<Dwarf>>) -> Option<Dwarf> {
    found
        .inspect_err(|error| log::debug!("the index of a .dwp file is corrupt: {error}"))
        .ok()?
}

/// A file of the right name may be from another build, and then has no unit with this id.
fn unit_with_id(dwarf: Dwarf, id: DwoId, skeleton: &Rc<Unit>) -> Option<Unit> {
    let mut raw = dwarf
        .units()
        .map_while(|header| dwarf.unit(header.ok()?).ok())
        .find(|unit| unit.dwo_id == Some(id))?;
    raw.copy_relocated_attributes(&skeleton.raw);

    let owner = Some(Rc::clone(skeleton));
    Some(Unit::new(&skeleton.module, Arc::new(dwarf), raw, owner))
}
