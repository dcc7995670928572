//! How much memory we can take before the kernel kills something for it.

use std::fs;
use std::path::Path;

/// How a version of cgroups names a group's limit, its use, and the part of that use which the
/// kernel can drop.
struct Hierarchy {
    /// The second field of its line in `/proc/self/cgroup`.
    controller: &'static str,
    root: &'static str,
    limit: &'static str,
    usage: &'static str,
    droppable: &'static str,
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        root: "/sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        droppable: "inactive_file",
    },
    Hierarchy {
        controller: "memory",
        root: "/sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        droppable: "total_inactive_file",
    },
];

/// The least that the machine and our cgroups have left. Within a container, we share those with
/// the target.
pub fn bytes() -> Option<u64> {
    let of_machine = field(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);

    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut spare = Vec::from_iter(of_machine);
    for hierarchy in HIERARCHIES {
        let marker = format!(":{}:/", hierarchy.controller);
        if let Some((_, path)) = own.lines().find_map(|line| line.split_once(&marker)) {
            let groups = Path::new(path).ancestors();
            spare.extend(groups.filter_map(|group| hierarchy.spare_in(group)));
        }
    }
    spare.into_iter().min()
}

impl Hierarchy {
    fn spare_in(&self, group: &Path) -> Option<u64> {
        let file = |name| Path::new(self.root).join(group).join(name);
        let number = |name| fs::read_to_string(file(name)).ok()?.trim().parse().ok();

        let (limit, usage): (u64, u64) = (number(self.limit)?, number(self.usage)?);
        let droppable = field(&file("memory.stat"), self.droppable).unwrap_or(0);
        Some(limit.saturating_sub(usage.saturating_sub(droppable)))
    }
}

/// The number that follows a key.
fn field(file: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let mut words = text.split_ascii_whitespace().skip_while(|&it| it != key);
    words.nth(1)?.parse().ok()
}

/// Asks the kernel to kill us first if memory runs out all the same.
pub fn offer_ourselves() {
    if let Err(error) = fs::write("/proc/self/oom_score_adj", "1000") {
        log::debug!("cannot raise our oom_score_adj: {error}");
    }
}
