//! The tables of a run of many processes: the processes, and the containers that they are in.

use super::parts::write_omitted;
use crate::analysis::programs::{self, Share};
use crate::export::Selection;
use crate::text::{fit, percent, printable, time};
use std::io::{Result, Write};

const PROCESSES: usize = 15;
const CONTAINERS: usize = 10;
const NAME_WIDTH: usize = 26;

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let profile = selection.unfolded;
    let processes = programs::processes(profile, &selection.cells);
    let total = processes.iter().map(|share| share.cpu).sum();
    let figures = |share: &Share| {
        format!(
            "{:>5.1}% {:>9} {:>5.0}%",
            percent(share.cpu, total),
            time(share.cpu as f64),
            percent(share.in_kernel, share.cpu)
        )
    };
    let headings = format!("{:>6} {:>9} {:>6}", "SHARE", "CPU", "KERNEL");

    let rows = programs::with_ended_together(&processes);
    if !rows.is_empty() {
        writeln!(
            out,
            "\nProcesses\n{headings} {:>8}  {:NAME_WIDTH$} HOTTEST FUNCTION",
            "PID", "NAME"
        )?;
    }
    for share in rows.iter().take(PROCESSES) {
        let pid = share.pid().map(|pid| pid.to_string()).unwrap_or_default();
        let name = printable(&share.name()).into_owned();
        let hottest = share.hottest_functions(profile);
        let function = hottest.first().map_or("", |(name, _)| name);
        writeln!(
            out,
            "{} {pid:>8}  {:NAME_WIDTH$} {}",
            figures(share),
            fit(&name, NAME_WIDTH),
            printable(function)
        )?;
    }
    write_omitted(rows.len(), PROCESSES, "row", out)?;

    let containers = programs::containers(&processes);
    if containers.len() < 2 {
        return Ok(());
    }
    writeln!(out, "\nContainers\n{headings} {:>9}  NAME", "PROCESSES")?;
    for share in containers.iter().take(CONTAINERS) {
        let name = share.name();
        writeln!(
            out,
            "{} {:>9}  {}",
            figures(share),
            share.count,
            printable(&name)
        )?;
    }
    write_omitted(containers.len(), CONTAINERS, "container", out)
}
