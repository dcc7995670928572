//! The CPU time of a run of many processes, by process and by container.

use super::sums;
use crate::model::metric::CPU;
use crate::model::record::Program;
use crate::model::{CellId, Micros, Table, ThreadId};
use crate::profile::{Profile, Thread};
use crate::sys::Tid;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::sync::Arc;

/// A container's id has 64 hexadecimal digits, and its tools show the first twelve.
const ID_DIGITS: usize = 64;
const SHOWN_DIGITS: usize = 12;

/// Some of the processes of a run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    /// Those in a cgroup.
    Container(Option<String>),
    /// One process, for as long as it is one program.
    Process(Tid, Arc<Program>),
    /// All that have ended as this program. A build has thousands.
    Ended(Arc<Program>),
}

impl Group {
    /// For each thread, whether it is of this group.
    pub fn threads(&self, profile: &Profile) -> Table<ThreadId, bool> {
        let ended = ended_processes(profile);
        let has = |thread: &Thread| match (self, &thread.program) {
            (_, None) => false,
            (Group::Container(cgroup), Some(own)) => *cgroup == own.cgroup,
            (Group::Process(pid, program), Some(own)) => *pid == thread.pid && program == own,
            (Group::Ended(program), Some(own)) => {
                program == own && ended.contains(&(thread.pid, own))
            }
        };
        profile.threads.iter().map(has).collect()
    }

    pub fn cgroup(&self) -> Option<&str> {
        match self {
            Group::Container(cgroup) => cgroup.as_deref(),
            Group::Process(_, program) | Group::Ended(program) => program.cgroup.as_deref(),
        }
    }
}

/// A group with its time.
#[derive(Clone)]
pub struct Share {
    pub group: Group,
    /// How many processes it has, and whether all have ended.
    pub count: usize,
    pub has_ended: bool,
    pub cpu: Micros,
    pub in_kernel: Micros,
    pub cells: Vec<CellId>,
}

impl Share {
    /// `cc1`, `cc1 (212 ended)` or `docker-3f2a1b9c8d7e`. It is not yet safe to print.
    pub fn name(&self) -> String {
        match &self.group {
            Group::Container(cgroup) => container_name(cgroup.as_deref()),
            Group::Ended(program) => format!("{} ({} ended)", program.name, self.count),
            Group::Process(_, program) if self.has_ended => format!("{} (ended)", program.name),
            Group::Process(_, program) => program.name.clone(),
        }
    }

    /// The innermost functions of its stacks with their time, the hottest first. The names are not yet
    /// safe to print.
    pub fn hottest_functions<'a>(&self, profile: &'a Profile) -> Vec<(&'a str, Micros)> {
        let code = &profile.code;
        sums::ranked(self.cells.iter().map(|&cell| {
            let innermost = &code.innermost_location(profile.cells[cell].stack).lines[0];
            let name = &code.functions[innermost.function].short_name;
            (name.as_str(), profile.value(CPU, cell))
        }))
    }

    pub fn pid(&self) -> Option<Tid> {
        match self.group {
            Group::Process(pid, _) => Some(pid),
            Group::Container(_) | Group::Ended(_) => None,
        }
    }
}

fn ended_processes(profile: &Profile) -> FxHashSet<(Tid, &Arc<Program>)> {
    let ended = profile.threads.iter().filter(|thread| thread.has_exited);
    ended
        .filter_map(|thread| Some((thread.pid, thread.program.as_ref()?)))
        .collect()
}

/// Each process by itself, the busiest first.
pub fn processes(profile: &Profile, cells: &[CellId]) -> Vec<Share> {
    let mut by_process: FxHashMap<(Tid, &Arc<Program>), Vec<CellId>> = FxHashMap::default();
    for &cell in cells.iter().filter(|&&cell| profile.value(CPU, cell) > 0) {
        let thread = &profile.threads[profile.cells[cell].thread];
        if let Some(program) = &thread.program {
            by_process
                .entry((thread.pid, program))
                .or_default()
                .push(cell);
        }
    }

    let ended = ended_processes(profile);
    let share_of = |((pid, program), cells): ((Tid, &Arc<Program>), Vec<CellId>)| Share {
        group: Group::Process(pid, Arc::clone(program)),
        count: 1,
        has_ended: ended.contains(&(pid, program)),
        cpu: profile.sum(CPU, &cells),
        in_kernel: sums::in_kernel(profile, &cells, CPU),
        cells,
    };
    busiest_first(by_process.into_iter().map(share_of))
}

/// The same processes, with those that have ended as one program summed up.
pub fn with_ended_together(processes: &[Share]) -> Vec<Share> {
    let mut shares = merge(processes, |share| match &share.group {
        Group::Process(_, program) if share.has_ended => Group::Ended(Arc::clone(program)),
        group => group.clone(),
    });

    // One that is alone keeps its pid.
    let first_cells = FxHashMap::from_iter(processes.iter().map(|it| (it.cells[0], &it.group)));
    for share in shares.iter_mut().filter(|share| share.count == 1) {
        share.group = first_cells[&share.cells[0]].clone();
    }
    shares
}

pub fn containers(processes: &[Share]) -> Vec<Share> {
    merge(processes, |share| {
        Group::Container(share.group.cgroup().map(str::to_owned))
    })
}

fn merge(shares: &[Share], group_of: impl Fn(&Share) -> Group) -> Vec<Share> {
    let mut merged: FxHashMap<Group, Share> = FxHashMap::default();
    for share in shares {
        let add = |sum: &mut Share| {
            sum.count += share.count;
            sum.has_ended &= share.has_ended;
            sum.cpu += share.cpu;
            sum.in_kernel += share.in_kernel;
            sum.cells.extend(&share.cells);
        };
        let first = |group: &Group| Share {
            group: group.clone(),
            ..share.clone()
        };
        let entry = merged.entry(group_of(share));
        entry.and_modify(add).or_insert_with_key(first);
    }
    busiest_first(merged.into_values())
}

fn busiest_first(shares: impl Iterator<Item = Share>) -> Vec<Share> {
    let mut shares = Vec::from_iter(shares);
    shares.sort_unstable_by_key(|share| (Reverse(share.cpu), share.cells[0]));
    shares
}

/// The last part of a cgroup's path, with a container's id cut short. It is not yet safe to print.
pub fn container_name(cgroup: Option<&str>) -> String {
    let Some(path) = cgroup else {
        return "[unknown]".into();
    };
    let name = crate::text::file_name(path).trim_end_matches(".scope");

    let (runtime, id) = name.split_at(name.rfind('-').map_or(0, |dash| dash + 1));
    match name {
        "" => "/".into(),
        _ if id.len() == ID_DIGITS && id.bytes().all(|it| it.is_ascii_hexdigit()) => {
            format!("{runtime}{}", &id[..SHOWN_DIGITS])
        }
        _ => name.into(),
    }
}

/// The name under which a fleet knows a program: that of its systemd service, or else its own. The
/// ids of containers change with each start, so they would not do.
pub fn service(program: &Program) -> &str {
    let unit = program.cgroup.as_deref().map(crate::text::file_name);
    let service = unit.and_then(|unit| unit.strip_suffix(".service"));
    service.unwrap_or(&program.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_are_named_as_their_tools_name_them() {
        let id = "0123456789ab".repeat(6);
        let id = &id[..ID_DIGITS];
        for (cgroup, name) in [
            (
                format!("/system.slice/docker-{id}.scope"),
                "docker-0123456789ab",
            ),
            (format!("/kubepods/burstable/pod1/{id}"), "0123456789ab"),
            ("/system.slice/php-fpm.service".into(), "php-fpm.service"),
            ("/".into(), "/"),
        ] {
            assert_eq!(container_name(Some(&cgroup)), name);
        }
    }
}
