//! Names for generated code, from the `/tmp/perf-PID.map` that Node.js, the JVM and others can
//! write.

use super::Resolved;
use crate::sys::fs::open_regular_in;
use crate::target::Process;
use crate::text;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most of the file that is read.
const MAX_SIZE: u64 = 256 << 20;
const MAX_NAME: usize = 1024;
/// How often the file is checked for new lines.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct PerfMap {
    file: Option<File>,
    path: String,
    read_to: u64,
    checked: Option<Instant>,
    /// By start address: the end, and the name. They do not overlap.
    functions: BTreeMap<u64, (u64, Arc<Resolved>)>,
    unnamed: Option<Arc<Resolved>>,
}

impl PerfMap {
    pub fn resolve(&mut self, process: &Process, address: u64) -> Arc<Resolved> {
        if self
            .checked
            .is_none_or(|checked| checked.elapsed() >= CHECK_INTERVAL)
        {
            self.read_more(process);
            self.checked = Some(Instant::now());
        }
        let found = self
            .functions
            .range(..=address)
            .next_back()
            .filter(|(_, (end, _))| address < *end);
        Arc::clone(found.map_or_else(
            || {
                &*self
                    .unnamed
                    .get_or_insert_with(|| Arc::new(Resolved::named(None)))
            },
            |(_, (_, name))| name,
        ))
    }

    pub fn warning(&self) -> Option<String> {
        let remedy =
            "Node.js writes it under --perf-basic-prof, and the JVM on `jcmd PID Compiler.perfmap`";
        (self.file.is_none() && self.unnamed.is_some()).then(|| {
            format!(
                "no names for generated code: there is no usable {}; {remedy}",
                self.path
            )
        })
    }

    fn read_more(&mut self, process: &Process) {
        if self.file.is_none() {
            self.path = format!(
                "/tmp/perf-{}.map",
                process.own_tid(process.pid()).unwrap_or(process.pid())
            );
            self.file = open_regular_in(&process.path("root"), self.path.as_ref())
                .ok()
                // Nothing tells whether a map is that of a core's process.
                .filter(|file| process.has_current_ids() && is_written_by(file, process));
        }
        let Some((file, size)) = self
            .file
            .as_ref()
            .and_then(|file| Some((file, file.metadata().ok()?.len().min(MAX_SIZE))))
        else {
            return;
        };
        if size < self.read_to {
            (self.read_to, self.functions) = Default::default();
        }
        let mut bytes = vec![0; (size - self.read_to) as usize];
        let length = file.read_at(&mut bytes, self.read_to).unwrap_or(0);
        // The last line may be half written.
        let whole = bytes[..length]
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |at| at + 1);
        self.read_to += whole as u64;
        self.add(&bytes[..whole]);
    }

    /// Code is moved and replaced, so a later line wins over all that it overlaps.
    fn add(&mut self, lines: &[u8]) {
        for (start, end, name) in lines.split(|&byte| byte == b'\n').filter_map(parse_line) {
            while let Some((&old, _)) = self
                .functions
                .range(..end)
                .next_back()
                .filter(|(_, (old_end, _))| *old_end > start)
            {
                self.functions.remove(&old);
            }
            self.functions.insert(
                start,
                (end, Arc::new(Resolved::named(Some(text::from_bytes(name))))),
            );
        }
    }
}

/// Anyone can write to `/tmp`, and an earlier process with the same pid may have left its file
/// there.
fn is_written_by(file: &File, process: &Process) -> bool {
    let uid = process
        .status(process.live_thread())
        .and_then(|status| status.number::<u32>("Uid"));
    let is_owned =
        |metadata: &std::fs::Metadata| metadata.uid() == 0 || Some(metadata.uid()) == uid;
    let age = |metadata: std::fs::Metadata| metadata.modified().ok()?.elapsed().ok();
    let is_stale = |metadata| {
        age(metadata)
            .zip(process.age())
            .is_some_and(|(file, process)| file > process + Duration::from_secs(2))
    };
    file.metadata()
        .is_ok_and(|metadata| is_owned(&metadata) && !is_stale(metadata))
}

fn parse_line(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let mut fields = line.trim_ascii().splitn(3, |&byte| byte == b' ');
    let mut hex = || {
        u64::from_str_radix(
            str::from_utf8(fields.next()?)
                .ok()?
                .trim_start_matches("0x"),
            16,
        )
        .ok()
    };
    let (start, size) = (hex()?, hex().filter(|&size| size > 0)?);
    let name = fields.next()?.trim_ascii();
    Some((
        start,
        start.checked_add(size)?,
        &name[..name.len().min(MAX_NAME)],
    ))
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
            .map(|(start, (_, name))| (*start, name.calls[0].function.as_deref()))
            .collect();
        assert_eq!(
            names,
            [(0x120, Some("JS:*new app.js:3")), (0x140, Some("kept"))]
        );
    }
}
