//! The rows of the overview. They are worked out on a thread of their own, from snapshots of the profile.

use crate::ui::Source;
use rstack_tools::analysis::programs::{self, Group, Share};
use rstack_tools::lock;
use rstack_tools::model::Micros;
use rstack_tools::model::metric::CPU;
use rstack_tools::profile::Profile;
use rustc_hash::FxHashMap;
use std::io;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

const REFRESH: Duration = Duration::from_millis(500);
/// A huge profile is summed up less often, so that this takes one part in so many of a CPU.
const CPU_SHARE_DIVISOR: u32 = 20;
/// The present use of the CPU is averaged over this long.
const RECENT: Micros = 2_000_000;
const FUNCTIONS: usize = 5;

/// A container, or a process within it.
pub struct Row {
    pub share: Share,
    /// How many CPUs it has lately kept busy.
    pub recent: f64,
    /// The hottest first.
    pub functions: Vec<(String, Micros)>,
}

#[derive(Default)]
pub struct Figures {
    pub title: String,
    pub seconds: f64,
    pub cpu: Micros,
    pub lost_samples: u64,
    pub note: Option<String>,
    /// Each container is followed by its processes. The busiest come first.
    pub rows: Vec<Row>,
}

impl Figures {
    pub fn of(profile: &Profile, source: &Source) -> Figures {
        let cells = source.choices.filter.cells(profile);
        let processes = programs::processes(profile, &cells);

        let mut by_cgroup: FxHashMap<Option<String>, Vec<Share>> = FxHashMap::default();
        for share in programs::with_ended_together(&processes) {
            let cgroup = share.group.cgroup().map(str::to_owned);
            by_cgroup.entry(cgroup).or_default().push(share);
        }

        let latest = profile.latest(RECENT);
        let recent = profile.narrowed(latest.clone());
        let row_of = |share: Share| {
            let hottest = share.hottest_functions(profile).into_iter().take(FUNCTIONS);
            Row {
                recent: recent.sum(CPU, &share.cells) as f64
                    / (latest.end - latest.start).max(1) as f64,
                functions: hottest.map(|(name, time)| (name.into(), time)).collect(),
                share,
            }
        };

        let mut rows = Vec::new();
        for container in programs::containers(&processes) {
            let Group::Container(cgroup) = &container.group else {
                continue;
            };
            let members = by_cgroup.remove(cgroup).unwrap_or_default();
            rows.extend(std::iter::once(container).chain(members).map(row_of));
        }

        Figures {
            title: profile.run.command.clone(),
            seconds: profile.seconds(),
            cpu: profile.sum(CPU, &cells),
            lost_samples: profile.quality.lost_samples,
            note: profile.quality.notes.first().cloned(),
            rows,
        }
    }
}

/// Starts a thread that sends new figures until the profile is complete, or the receiver is dropped.
pub fn watch(source: Source) -> io::Result<Receiver<Figures>> {
    // With no room in the channel, the thread rests while another screen is shown.
    let (sender, figures) = mpsc::sync_channel(0);
    let serve = move || {
        loop {
            let began = Instant::now();
            let profile = lock(&source.profile).snapshot();
            let figures = Figures::of(&profile, &source);
            let cost = began.elapsed();

            if sender.send(figures).is_err() || profile.quality.is_complete {
                return;
            }
            std::thread::sleep(REFRESH.max(CPU_SHARE_DIVISOR * cost));
        }
    };
    std::thread::Builder::new()
        .name("overview".into())
        .spawn(serve)?;
    Ok(figures)
}
