//! The requests for one interval. They keep within Pyroscope's default limits, by splitting what is
//! too large.

use super::labels::Label;
use crate::analysis::names::{NameStyle, Names};
use crate::analysis::programs;
use crate::analysis::select::Filter;
use crate::analysis::sums::ranked;
use crate::export::pprof::{self, Times};
use crate::model::metric::{CPU, LOCK_WAIT, WALL};
use crate::model::{CellId, MetricId, Micros, StackId};
use crate::profile::Profile;
use prost::Message;
use std::collections::BTreeMap;

/// The server takes 4 MiB in a profile, but its rate limit lets only 2 MB through at once. Both count
/// bytes before compression.
const MAX_REQUEST_BYTES: usize = 1 << 20;
const MAX_SAMPLES: usize = 16_000;
const MAX_DEPTH: usize = 1000;

/// One of our metrics, under the names that Pyroscope knows it by.
struct Kind {
    metric: MetricId,
    series: &'static str,
    sample_type: &'static str,
    period_type: (&'static str, &'static str),
}

/// A run of many processes has only the first.
const KINDS: [Kind; 3] = [
    Kind {
        metric: CPU,
        series: "process_cpu",
        sample_type: "cpu",
        period_type: ("cpu", "nanoseconds"),
    },
    Kind {
        metric: WALL,
        series: "wall",
        sample_type: "wall",
        period_type: ("wall", "nanoseconds"),
    },
    Kind {
        metric: LOCK_WAIT,
        series: "mutex",
        sample_type: "delay",
        period_type: ("contentions", "count"),
    },
];

/// The profile of an interval, and when that was.
pub struct Interval<'a> {
    pub profile: &'a Profile,
    pub start_unix_ms: u64,
    pub length: Micros,
}

// The field numbers of these three are those of Pyroscope's `push.proto`.

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawSample>,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes = "vec", tag = "1")]
    raw_profile: Vec<u8>,
}

/// The bodies of the requests. There are none for an interval without any time.
pub fn requests(interval: &Interval, filter: &Filter, own_labels: &[Label]) -> Vec<Vec<u8>> {
    let profile = interval.profile;
    let names = Names::new(profile, NameStyle::Whole);
    let kinds = &KINDS[..if profile.run.is_of_many {
        1
    } else {
        KINDS.len()
    }];

    let mut batches = Batches::default();
    for (service, cells) in by_service(profile, filter, own_labels) {
        for kind in kinds {
            let time_of = |&id: &CellId| (profile.cells[id].stack, profile.value(kind.metric, id));
            let stacks = ranked(cells.iter().map(time_of));
            let labels = labels(kind, service, own_labels);
            for message in encode_in_parts(interval, &names, kind, &stacks) {
                batches.add(labels.clone(), &message);
            }
        }
    }
    batches
        .requests
        .iter()
        .map(Message::encode_to_vec)
        .collect()
}

fn by_service<'a>(
    profile: &'a Profile,
    filter: &Filter,
    own_labels: &'a [Label],
) -> BTreeMap<&'a str, Vec<CellId>> {
    let given = own_labels.iter().find(|it| it.name == "service_name");

    let mut services: BTreeMap<&str, Vec<CellId>> = BTreeMap::new();
    for cell in filter.cells(profile) {
        let service = match (given, &profile.threads[profile.cells[cell].thread].program) {
            (Some(given), _) => &given.value,
            (None, Some(program)) => programs::service(program),
            (None, None) => &profile.run.command,
        };
        services.entry(service).or_default().push(cell);
    }
    services
}

/// The user's labels take the place of ours.
fn labels(kind: &Kind, service: &str, own_labels: &[Label]) -> Vec<Label> {
    let host = crate::sys::kernel::setting("hostname").unwrap_or_default();
    let mut labels = own_labels.to_vec();
    labels.extend([
        Label::new("__name__", kind.series),
        Label::new("service_name", service),
        Label::new("hostname", &host),
    ]);

    labels.sort_by(|one, other| one.name.cmp(&other.name));
    labels.dedup_by(|later, first| later.name == first.name);
    labels
}

fn encode_in_parts(
    interval: &Interval,
    names: &Names,
    kind: &Kind,
    stacks: &[(StackId, Micros)],
) -> Vec<Vec<u8>> {
    let mut messages = Vec::new();
    let mut parts = Vec::from_iter(stacks.chunks(MAX_SAMPLES));
    while let Some(part) = parts.pop() {
        let times = Times {
            name: kind.sample_type,
            period_type: kind.period_type,
            stacks: part,
            max_depth: MAX_DEPTH,
            // Profiles of one series and one time would be taken for replicas of each other.
            start_unix_ms: interval.start_unix_ms + messages.len() as u64,
            length: interval.length,
        };
        let message = times.encode(interval.profile, names);

        if message.len() > MAX_REQUEST_BYTES && part.len() > 1 {
            parts.extend(part.chunks(part.len().div_ceil(2)));
        } else {
            messages.push(message);
        }
    }
    messages
}

#[derive(Default)]
struct Batches {
    requests: Vec<PushRequest>,
    /// How much the last request has before compression.
    bytes: usize,
}

impl Batches {
    fn add(&mut self, labels: Vec<Label>, message: &[u8]) {
        let mut raw_profile = Vec::new();
        pprof::compress(message, &mut raw_profile).expect("writing to memory cannot fail");
        let bytes = message.len() + labels.iter().map(Message::encoded_len).sum::<usize>();
        let series = Series {
            labels,
            samples: vec![RawSample { raw_profile }],
        };

        match self.requests.last_mut() {
            Some(last) if self.bytes + bytes <= MAX_REQUEST_BYTES => {
                last.series.push(series);
                self.bytes += bytes;
            }
            _ => {
                let series = vec![series];
                self.requests.push(PushRequest { series });
                self.bytes = bytes;
            }
        }
    }
}
