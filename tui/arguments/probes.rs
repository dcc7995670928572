//! The options that ask for probes.

use rstack_tools::model::probe::{ProbeKind, ProbeMetric};
use rstack_tools::trace::{MAX_PROBES, Request};

const PERCENTS: std::ops::RangeInclusive<f64> = 0.1..=100.0;

#[derive(clap::Args, Clone)]
pub struct ProbeOptions {
    /// Count and time every call of this function: lookup, db::Table::find, 'libc'::malloc (repeatable)
    #[arg(long, value_name = "FUNCTION", help_heading = "Probes")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    trace: Vec<String>,
    /// Count and time system calls, and list the descriptors that stay open. It takes root
    #[arg(long, help_heading = "Probes")]
    syscalls: bool,
    /// Find who writes a global, a member or an address: total, server.state, 0x7f2a10:8 (repeatable)
    #[arg(long, value_name = "EXPR", help_heading = "Probes")]
    watch: Vec<String>,
    /// The share of a thread's time that a probe may take. Beyond it, the probe works in bursts and gives
    /// estimates; with 100 it never does
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = parse_percent)]
    #[arg(help_heading = "Probes")]
    probe_budget: f64,
}

fn parse_percent(text: &str) -> Result<f64, String> {
    match text.strip_suffix('%').unwrap_or(text).parse() {
        Ok(percent) if PERCENTS.contains(&percent) => Ok(percent),
        _ => Err("expected a number from 0.1 to 100".into()),
    }
}

impl ProbeOptions {
    /// The one for system calls comes first.
    pub fn requests(&self) -> Vec<Request> {
        let functions = self.trace.iter().cloned().map(Request::Function);
        let variables = self.watch.iter().cloned().map(Request::Writes);
        let syscalls = self.syscalls.then_some(Request::Syscalls);
        syscalls
            .into_iter()
            .chain(functions)
            .chain(variables)
            .collect()
    }

    pub fn share(&self) -> f64 {
        self.probe_budget / 100.0
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let requests = self.requests();
        if requests.len() > MAX_PROBES || super::check::any_pair(&requests, Request::eq) {
            return Err(format!("give each probe once, and at most {MAX_PROBES}"));
        }
        Ok(())
    }

    pub(super) fn check_metric(&self, metric: ProbeMetric) -> Result<(), String> {
        let (is_given, option) = match metric.kind() {
            ProbeKind::Function => (!self.trace.is_empty(), "--trace"),
            ProbeKind::Syscalls => (self.syscalls, "--syscalls"),
            ProbeKind::Writes => (!self.watch.is_empty(), "--watch"),
        };
        match is_given {
            true => Ok(()),
            false => Err(format!("--metric {} needs {option}", metric.name())),
        }
    }
}
