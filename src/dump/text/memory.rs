//! The reports of `--memory`.

use super::Printer;
use super::style::BOLD;
use crate::memory::text;
use std::io::Result;

impl Printer<'_> {
    /// Writes the report of each process, with its findings first.
    pub(super) fn memories(&mut self) -> Result<()> {
        for (index, dumped) in self.dump.processes.iter().enumerate() {
            if index > 0 {
                writeln!(self.out)?;
            }
            self.heading(dumped)?;
            self.preamble(dumped)?;
            self.findings(std::slice::from_ref(dumped))?;

            for section in dumped.memory.iter().flat_map(text::sections) {
                writeln!(self.out, "\n{}", self.paint(BOLD, section.heading))?;
                for line in section.lines {
                    writeln!(self.out, "{line}")?;
                }
            }
        }
        Ok(())
    }
}
