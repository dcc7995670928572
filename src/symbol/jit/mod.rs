//! Names for generated code, from the `/tmp/perf-PID.map` that Node.js, the JVM and others can
//! write.

mod file;

use super::call::Resolved;
use crate::sys::fs::open_regular_in;
use crate::target::Process;
use crate::text;
use file::{Lines, MapFile};
use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_NAME: usize = 1024;
/// The file is checked for changes at most this often. A stack that is taken after a change and named
/// before the next check would get the old names.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// A file may seem this much older than the process that wrote it, since both ages are coarse.
const AGE_TOLERANCE: Duration = Duration::from_secs(2);

/// The map of one process, which follows the file as the process appends to it or writes it anew.
#[derive(Default)]
pub struct PerfMap {
    file: Option<MapFile>,
    /// The path as the process sees it.
    path: String,
    next_check: Option<Instant>,
    /// By start address. They do not overlap.
    functions: BTreeMap<u64, Function>,
    /// The answer for every address without a name. It is set once there has been one.
    unnamed: Option<Arc<Resolved>>,
    /// The page in which the kernel runs the instructions that uprobes have replaced.
    uprobes: Option<Function>,
}

struct Function {
    end: u64,
    name: Arc<Resolved>,
}

impl PerfMap {
    pub fn resolve(&mut self, process: &Process, address: u64) -> Arc<Resolved> {
        let now = Instant::now();
        if self.next_check.is_none_or(|due| now >= due) {
            self.open(process);
            if let Err(error) = self.read_more() {
                log::trace!("cannot read {}: {error}", self.path);
            }
            // A large map that is written anew all the time must leave us time for names.
            self.next_check = Some(Instant::now() + now.elapsed().max(CHECK_INTERVAL));
        }

        if let Some((_, function)) = self.functions.range(..=address).next_back()
            && address < function.end
        {
            return Arc::clone(&function.name);
        }
        if let Some(name) = self.name_in_uprobes(process, address) {
            return name;
        }
        let unnamed = || Arc::new(Resolved::named(None));
        Arc::clone(self.unnamed.get_or_insert_with(unnamed))
    }

    /// The mappings are read only until some address has turned out to be generated code.
    fn name_in_uprobes(&mut self, process: &Process, address: u64) -> Option<Arc<Resolved>> {
        const NAME: &str = "[uprobes]";
        if self.uprobes.is_none() && self.unnamed.is_none() {
            let mappings = process.mappings().ok()?;
            let page = mappings.iter().find(|it| it.path.as_os_str() == NAME)?;
            self.uprobes = Some(Function {
                end: page.range.end,
                name: Arc::new(Resolved::named(Some(NAME.into()))),
            });
        }
        let page = self.uprobes.as_ref()?;
        let start = page.end - crate::sys::page_size();
        (start..page.end)
            .contains(&address)
            .then(|| Arc::clone(&page.name))
    }

    pub fn warning(&self) -> Option<String> {
        if self.file.is_some() || self.unnamed.is_none() {
            return None;
        }
        Some(format!(
            "no names for generated code: there is no usable {}; Node.js writes it under \
             --perf-basic-prof, and the JVM on `jcmd PID Compiler.perfmap`",
            self.path
        ))
    }

    /// Opens the map, unless its path still leads to the file that we have. If a map is removed, or
    /// replaced by one that cannot be trusted, the names that it gave stay.
    fn open(&mut self, process: &Process) {
        let pid = process.pid();
        if self.path.is_empty() {
            self.path = format!("/tmp/perf-{}.map", process.own_tid(pid).unwrap_or(pid));
        }
        let path = &self.path;

        match open_map(path, process, self.file.as_ref()) {
            Ok(None) => {}
            Ok(Some(file)) => {
                log::debug!("process {pid}: names of generated code come from {path}");
                self.file = Some(MapFile::new(file));
            }
            // We try again at every check, since the process may write its map later.
            Err(why) if self.next_check.is_some() => log::trace!("process {pid}: {path}: {why}"),
            Err(why) => log::debug!("process {pid}: {path}: {why}"),
        }
    }

    fn read_more(&mut self) -> io::Result<()> {
        let Some(file) = &mut self.file else {
            return Ok(());
        };

        match file.read()? {
            Lines::Appended(lines) => self.add(&lines),
            Lines::All(lines) => self.replace(&lines),
        }
        Ok(())
    }

    /// A function that has not changed keeps its `Arc`, by which a profile knows its locations.
    fn replace(&mut self, lines: &[u8]) {
        let before = std::mem::take(&mut self.functions);
        self.add(lines);

        for (start, function) in &mut self.functions {
            if let Some(old) = before.get(start)
                && old.name.calls[0].function == function.name.calls[0].function
            {
                function.name = Arc::clone(&old.name);
            }
        }
    }

    /// Code is moved and replaced, so a later line wins over all that it overlaps.
    fn add(&mut self, lines: &[u8]) {
        for (range, name) in lines.split(|&byte| byte == b'\n').filter_map(parse_line) {
            while let Some((&start, old)) = self.functions.range(..range.end).next_back()
                && old.end > range.start
            {
                self.functions.remove(&start);
            }

            let function = Function {
                end: range.end,
                name: Arc::new(Resolved::named(Some(text::from_bytes(name)))),
            };
            self.functions.insert(range.start, function);
        }
    }
}

/// Opens the map if it can be trusted. Anyone can write to `/tmp`, and an earlier process with the
/// same pid may have left its file there. `None` if it is the `known` one.
fn open_map(path: &str, process: &Process, known: Option<&MapFile>) -> io::Result<Option<File>> {
    let file = open_regular_in(&process.path("root"), path.as_ref())?;
    let metadata = file.metadata()?;
    if known.is_some_and(|known| known.is(&metadata)) {
        return Ok(None);
    }

    if !process.has_current_ids() {
        return Err(io::Error::other(
            "nothing tells whether it is the map of a core's process",
        ));
    }

    let status = process.status(process.live_thread());
    let uid = status.and_then(|status| status.number::<u32>("Uid"));
    if metadata.uid() != 0 && Some(metadata.uid()) != uid {
        return Err(io::Error::other("it belongs to another user"));
    }
    if is_older_than(process, &metadata) {
        return Err(io::Error::other("it is older than the process"));
    }
    Ok(Some(file))
}

fn is_older_than(process: &Process, file: &Metadata) -> bool {
    let file_age = file.modified().ok().and_then(|time| time.elapsed().ok());
    match (file_age, process.age()) {
        (Some(file_age), Some(process_age)) => file_age > process_age + AGE_TOLERANCE,
        _ => false,
    }
}

/// A line is `START SIZE NAME`.
pub fn parse_line(line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    let mut fields = line.trim_ascii().splitn(3, |&byte| byte == b' ');
    let start = parse_hex(fields.next()?)?;
    let size = parse_hex(fields.next()?).filter(|&size| size > 0)?;
    let name = fields.next()?.trim_ascii();

    let range = start..start.checked_add(size)?;
    Some((range, &name[..name.len().min(MAX_NAME)]))
}

fn parse_hex(field: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(field).ok()?.trim_start_matches("0x");
    u64::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_lines_replace_what_they_overlap() {
        let mut map = PerfMap::default();
        map.add(b"100 40 old\n140 10 kept\njunk\n0x120 0x10 JS:*new app.js:3\r\n");
        let names: Vec<_> = map
            .functions
            .iter()
            .map(|(start, function)| (*start, function.name.calls[0].function.as_deref()))
            .collect();
        assert_eq!(
            names,
            [(0x120, Some("JS:*new app.js:3")), (0x140, Some("kept"))]
        );
    }
}
