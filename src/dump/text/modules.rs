//! The list of `--modules`.

use super::style::BOLD;
use super::{Printer, process_title};
use crate::model::record::{ModuleRecord, Package, SectionRecord};
use crate::text::{self, printable};
use std::io::{Result, Write};

impl Printer<'_> {
    /// Writes the modules of each process, if they were asked for.
    pub(super) fn modules(&mut self) -> Result<()> {
        if !self.look.with_modules {
            return Ok(());
        }

        for dumped in &self.dump.processes {
            let heading = format!("{} has these modules:", process_title(dumped));
            writeln!(self.out, "\n{}", self.paint(BOLD, heading))?;
            for module in &dumped.modules {
                write_module(self.out, module)?;
            }
        }
        Ok(())
    }
}

fn write_module(out: &mut dyn Write, module: &ModuleRecord) -> Result<()> {
    writeln!(out, "{}", printable(&module.path))?;

    let mut field =
        |name: &str, value: &str| writeln!(out, "    {}: {}", printable(name), printable(value));
    field("build id", module.build_id.as_deref().unwrap_or("none"))?;
    if let Some(package) = &module.package {
        field("package", &package_text(package))?;
    }
    if let Some(path) = &module.debug_file {
        field("debug file", path)?;
    }
    for section in &module.sections {
        field(&section.name, &section_text(section))?;
    }
    Ok(())
}

fn package_text(package: &Package) -> String {
    let pairs = package.iter().map(|(key, value)| match value.as_str() {
        Some(text) => format!("{key}={text}"),
        None => format!("{key}={value}"),
    });
    pairs.collect::<Vec<_>>().join(" ")
}

fn section_text(section: &SectionRecord) -> String {
    let shown = match &section.text {
        Some(text) => text.clone(),
        None => format!("(hex) {}", section.hex.as_deref().unwrap_or_default()),
    };

    if section.truncated {
        format!("{shown}... ({} bytes)", text::thousands(section.size))
    } else {
        shown
    }
}
