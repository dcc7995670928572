//! What the environment and the cache's control files ask of a debuginfod client, as
//! debuginfod-client-config(7) describes them.

use crate::{sys, text};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;
use ureq::http::{HeaderMap, HeaderName, HeaderValue};

/// Someone is waiting for a stack, so this is far below the 90 s of elfutils.
const DEFAULT_TIMEOUT: u64 = 10;
const DEFAULT_MAX_TIME: u64 = 600;
const DEFAULT_MAX_SIZE: u64 = 8 << 30;
const DEFAULT_MISS_LIFETIME: u64 = 600;
const MAX_RETRIES: u64 = 100;
/// The most bytes that are read of the file of headers, or of a control file.
const MAX_FILE: u64 = 64 << 10;

/// A limit that is `None` has been turned off.
pub struct Settings {
    pub cache: PathBuf,
    /// How long a server may take to get going, and how long it may stay silent.
    pub timeout: Option<Duration>,
    pub max_time: Option<Duration>,
    pub max_size: Option<u64>,
    /// How many more times a request is made after it has failed.
    pub retries: u64,
    /// How long "no server has it" is remembered.
    pub miss_lifetime: Duration,
    /// The error is a warning for the user.
    pub headers: Result<HeaderMap, String>,
}

impl Settings {
    pub fn from_environment() -> Settings {
        let cache = cache_directory();
        let miss_lifetime = read_small(&cache.join("cache_miss_s")).ok();
        let miss_lifetime = miss_lifetime.as_deref().and_then(number);

        Settings {
            timeout: limit("DEBUGINFOD_TIMEOUT", DEFAULT_TIMEOUT).map(seconds),
            max_time: limit("DEBUGINFOD_MAXTIME", DEFAULT_MAX_TIME).map(seconds),
            max_size: limit("DEBUGINFOD_MAXSIZE", DEFAULT_MAX_SIZE),
            retries: limit("DEBUGINFOD_RETRY_LIMIT", 0).map_or(0, |it| it.min(MAX_RETRIES)),
            miss_lifetime: seconds(miss_lifetime.unwrap_or(DEFAULT_MISS_LIFETIME)),
            headers: headers(),
            cache,
        }
    }
}

/// A longer time would overflow when it is added to the clock.
fn seconds(count: u64) -> Duration {
    Duration::from_secs(count.min(u32::MAX.into()))
}

/// A negative number counts as 0.
fn number(text: &str) -> Option<u64> {
    let number: i128 = text.trim().parse().ok()?;
    Some(number.clamp(0, u64::MAX.into()) as u64)
}

/// The value of an environment variable, in which 0 stands for no limit.
fn limit(name: &str, default: u64) -> Option<u64> {
    let parse = |text: String| {
        let number = number(&text);
        if number.is_none() {
            log::debug!("ignoring {name}: it is not a whole number");
        }
        number
    };

    let value = std::env::var(name).ok().and_then(parse);
    Some(value.unwrap_or(default)).filter(|&limit| limit > 0)
}

fn path_variable(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

fn read_small(path: &Path) -> std::io::Result<String> {
    let mut text = String::new();
    let file = sys::fs::open_regular(path)?;
    file.take(MAX_FILE).read_to_string(&mut text)?;
    Ok(text)
}

/// Headers usually hold a token, so no message quotes a line.
fn headers() -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    let Some(path) = path_variable("DEBUGINFOD_HEADERS_FILE") else {
        return Ok(headers);
    };
    let complaint = |why| format!("DEBUGINFOD_HEADERS_FILE {}: {why}", text::from_path(&path));
    let text = read_small(&path).map_err(|error| complaint(sys::reason(&error)))?;

    for (number, line) in (1..).zip(text.lines()) {
        if line.trim().is_empty() {
            continue;
        }
        let added = header(line).and_then(|(name, value)| headers.try_append(name, value).ok());
        if added.is_none() {
            return Err(complaint(format!("line {number} is not `Name: value`")));
        }
    }
    Ok(headers)
}

fn header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}

fn cache_directory() -> PathBuf {
    if let Some(chosen) = path_variable("DEBUGINFOD_CACHE_PATH") {
        return chosen;
    }

    // Early releases of elfutils kept the cache here, and later ones go on using it.
    let home = std::env::home_dir().unwrap_or_default();
    let old = home.join(".debuginfod_client_cache");
    if old.is_dir() {
        return old;
    }

    sys::own::cache_directory().join("debuginfod_client")
}
