//! The options of a run without end: what it keeps, its triggers, and where it pushes.

use rstack_tools::cli;
use rstack_tools::flight::{Gauge, Limits, Trigger};
use rstack_tools::push::{self, Credentials, Label, Server};
use std::path::PathBuf;
use std::time::Duration;

/// What `--trigger` and `--push` keep unless they are told.
const DEFAULT_KEEP: Duration = Duration::from_secs(60);
const DEFAULT_INTERVAL: Duration = Duration::from_secs(15);
const DEFAULT_LIMITS: Limits = Limits {
    count: 20,
    bytes: 256 << 20,
};
const LEAST_KEEP: Duration = Duration::from_secs(1);
/// The server refuses a profile whose start is an hour old.
const INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(600);

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Always on")]
pub struct AlwaysOnOptions {
    /// Run without end and without the UI, and keep only this much of the past. SIGUSR1 saves it. A
    /// NAME is waited for, also after each restart [default with --trigger or --push: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_keep)]
    keep: Option<Duration>,
    /// Save the past, a report and a dump when this happens: stall:100ms, deadlock, cpu:80%, rss:2GiB,
    /// fds:1000, threads:500 or exit (repeatable)
    #[arg(long, value_name = "KIND[:LIMIT]", value_parser = parse_trigger)]
    pub trigger: Vec<Trigger>,
    /// Where incidents go [default: $XDG_STATE_HOME/rtop/incidents]
    #[arg(long, value_name = "DIR")]
    pub incidents: Option<PathBuf>,
    /// Remove the oldest incidents beyond this number [default: 20]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_incidents: Option<u32>,
    /// The same for their size, all together [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = cli::size)]
    max_incident_bytes: Option<u64>,
    /// Send profiles to this Pyroscope server, such as http://pyroscope:4040
    #[arg(long, value_name = "URL")]
    push: Option<String>,
    /// How often [default: 15s]
    #[arg(long, value_name = "TIME", value_parser = parse_interval, requires = "push")]
    push_interval: Option<Duration>,
    /// A label for what is pushed, such as service_name=shop (repeatable)
    #[arg(long, value_name = "K=V", value_parser = Label::parse, requires = "push")]
    label: Vec<Label>,
    /// The tenant, for the header X-Scope-OrgID
    #[arg(long, value_name = "ID", requires = "push")]
    push_tenant: Option<String>,
    /// A file with USER:PASSWORD or a token [default: the same in $RTOP_PUSH_CREDENTIALS]
    #[arg(long, value_name = "FILE", requires = "push")]
    push_credentials: Option<PathBuf>,
}

fn parse_keep(text: &str) -> Result<Duration, String> {
    Some(cli::duration(text)?)
        .filter(|&keep| keep >= LEAST_KEEP)
        .ok_or("it must be 1s at least".into())
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    Some(cli::duration(text)?)
        .filter(|interval| INTERVALS.contains(interval))
        .ok_or("it must be from 100ms to 10m".into())
}

fn parse_trigger(text: &str) -> Result<Trigger, String> {
    let (kind, limit) = match text.split_once(':') {
        Some((kind, limit)) => (kind, Some(limit)),
        None => (text, None),
    };
    let count = |limit: &str| match limit.parse::<u32>() {
        Ok(count @ 1..) => Ok(u64::from(count)),
        _ => Err(format!("the limit of {kind} is a whole number above 0")),
    };

    Ok(match (kind, limit) {
        ("stall", None) => Trigger::Stall(Trigger::LEAST_STALL),
        ("stall", Some(limit)) => match cli::duration(limit)?.as_micros() as u64 {
            least @ Trigger::LEAST_STALL.. => Trigger::Stall(least),
            _ => return Err("a stall has 100ms at least".into()),
        },
        ("deadlock", None) => Trigger::Deadlock,
        ("exit", None) => Trigger::Exit,
        ("cpu", Some(limit)) => Trigger::Level(Gauge::Cpu, count(limit.trim_end_matches('%'))?),
        ("rss", Some(limit)) => Trigger::Level(Gauge::Resident, cli::size(limit)?),
        ("fds", Some(limit)) => Trigger::Level(Gauge::Descriptors, count(limit)?),
        ("threads", Some(limit)) => Trigger::Level(Gauge::Threads, count(limit)?),
        _ => {
            return Err(
                "expected one such as stall:100ms, deadlock, cpu:80%, rss:2GiB, fds:1000, \
                        threads:500 or exit"
                    .into(),
            );
        }
    })
}

impl AlwaysOnOptions {
    /// The option that makes the run endless, if any does.
    pub fn named(&self) -> Option<&'static str> {
        let options = [
            (self.keep.is_some(), "--keep"),
            (!self.trigger.is_empty(), "--trigger"),
            (self.push.is_some(), "--push"),
        ];
        options
            .into_iter()
            .find_map(|(is_given, name)| is_given.then_some(name))
    }

    /// How much an endless run keeps. `None` for any other run.
    pub fn kept(&self) -> Option<Duration> {
        self.named().map(|_| self.keep.unwrap_or(DEFAULT_KEEP))
    }

    pub fn limits(&self) -> Limits {
        Limits {
            count: self
                .max_incidents
                .map_or(DEFAULT_LIMITS.count, |it| it as usize),
            bytes: self.max_incident_bytes.unwrap_or(DEFAULT_LIMITS.bytes),
        }
    }

    /// `None` without `--push`. Nothing is filtered.
    pub fn push_settings(&self) -> Result<Option<push::Settings>, String> {
        let Some(url) = &self.push else {
            return Ok(None);
        };
        let file = self.push_credentials.clone();
        let credentials = file.map_or(Credentials::Environment, Credentials::File);

        push::check_labels(&self.label)?;
        Ok(Some(push::Settings {
            server: Server::new(url, self.push_tenant.as_deref(), credentials)?,
            interval: self.push_interval.unwrap_or(DEFAULT_INTERVAL),
            labels: self.label.clone(),
            filter: Default::default(),
        }))
    }

    pub fn check(&self) -> Result<(), String> {
        let is_about_incidents = self.incidents.is_some()
            || self.max_incidents.is_some()
            || self.max_incident_bytes.is_some();
        if is_about_incidents && self.named().is_none() {
            return Err("incidents need --trigger or --keep".into());
        }
        self.push_settings().map(drop)
    }
}
