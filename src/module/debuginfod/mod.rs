//! A debuginfod client. It shares its cache and its environment variables with gdb and elfutils.
//!
//! A server's URL may hold credentials, so the log knows a server only by its position in the list.

mod transfer;

use crate::{sys, text};
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};
use transfer::Message;

/// Someone is waiting for a stack, so this is far below the 90 s of elfutils.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_MAX_TIME: Duration = Duration::from_secs(600);
const DEFAULT_MAX_SIZE: u64 = 8 << 30;
/// How long "no server has it" is remembered.
const MISS_LIFETIME: Duration = Duration::from_secs(600);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// How often a download that is waiting checks whether it has been cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A function that is told, a line at a time, how a download is going.
pub type Progress = Box<dyn Fn(String) + Send + Sync>;

struct Server {
    url: String,
    /// One that has failed to answer is not asked again, or every module would cost a timeout.
    failed: AtomicBool,
}

/// What a server that works has to say.
enum Answer {
    Downloaded,
    Missing,
}

pub struct Debuginfod {
    servers: Vec<Server>,
    cache: PathBuf,
    /// How long a server may stay silent.
    timeout: Duration,
    max_time: Duration,
    max_size: u64,
    progress: Progress,
    cancelled: AtomicBool,
}

impl Debuginfod {
    /// `None` unless `DEBUGINFOD_URLS` names a server.
    pub fn from_environment(progress: Progress) -> Option<Debuginfod> {
        let urls = std::env::var("DEBUGINFOD_URLS").ok()?;

        // Words such as `ima:enforcing` set policy for elfutils.
        let urls = urls
            .split_whitespace()
            .filter(|word| !word.starts_with("ima:"));
        let server = |url: &str| Server {
            url: url.trim_end_matches('/').to_owned(),
            failed: false.into(),
        };
        let servers: Vec<Server> = urls.map(server).collect();
        if servers.is_empty() {
            return None;
        }

        let seconds = |name| positive_variable(name).map(Duration::from_secs);
        Some(Debuginfod {
            servers,
            cache: cache_directory(),
            timeout: seconds("DEBUGINFOD_TIMEOUT").unwrap_or(DEFAULT_TIMEOUT),
            max_time: seconds("DEBUGINFOD_MAXTIME").unwrap_or(DEFAULT_MAX_TIME),
            max_size: positive_variable("DEBUGINFOD_MAXSIZE").unwrap_or(DEFAULT_MAX_SIZE),
            progress,
            cancelled: false.into(),
        })
    }

    /// Abandons the running download and all later ones. The cache is still used.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// The cached path of the debug file with this build id. `Ok(None)` means that no server has
    /// it. `label` names the module to the user.
    pub fn fetch(&self, id: &[u8], label: &str) -> Result<Option<PathBuf>, String> {
        let id = text::hex(id);
        let directory = self.cache.join(&id);
        let path = directory.join("debuginfo");

        // As in elfutils, an empty file records a miss.
        match fs::metadata(&path) {
            Ok(cached) if cached.len() > 0 => return Ok(Some(path)),
            Ok(miss) if is_recent(&miss) => {
                log::debug!("not asking debuginfod for {label}: it was missing a short while ago");
                return Ok(None);
            }
            _ => {}
        }

        fs::create_dir_all(directory).map_err(|error| self.unwritable(&error))?;
        self.ask_servers(&id, label, path)
    }

    /// Downloads the file to `path` from the first server that has it.
    fn ask_servers(&self, id: &str, label: &str, path: PathBuf) -> Result<Option<PathBuf>, String> {
        let partial = path.with_extension(format!("{}.{}", std::process::id(), fastrand::u32(..)));
        let mut failure = None;
        let mut misses = 0;

        for (number, server) in (1..).zip(&self.servers) {
            if server.failed.load(Ordering::Relaxed) {
                continue;
            }

            let file = File::create_new(&partial).map_err(|error| self.unwritable(&error))?;
            let url = format!("{}/buildid/{id}/debuginfo", server.url);
            match self.download(url, file, label) {
                Ok(Answer::Downloaded) => {
                    log::debug!("debuginfod server {number} has sent the file for {label}");
                    fs::rename(&partial, &path).map_err(|error| self.unwritable(&error))?;
                    return Ok(Some(path));
                }
                Ok(Answer::Missing) => {
                    log::debug!("debuginfod server {number} has no file for {label}");
                    misses += 1;
                }
                Err(why) => {
                    let message = format!("debuginfod server {}: {why}", server.url);
                    let message = without_credentials(&message, &server.url);
                    log::debug!("{message}");
                    server.failed.store(true, Ordering::Relaxed);
                    failure = Some(message);
                }
            }
            remove(&partial);
        }

        if misses == self.servers.len() {
            record_miss(&path);
        }
        match failure {
            Some(warning) => Err(warning),
            None => Ok(None),
        }
    }

    fn unwritable(&self, error: &io::Error) -> String {
        let cache = text::from_path(&self.cache);
        format!(
            "debuginfod: cannot write to {cache}: {}",
            sys::reason(error)
        )
    }

    fn download(&self, url: String, mut file: File, label: &str) -> Result<Answer, String> {
        self.check_not_cancelled()?;
        let messages = transfer::start(url, self.max_time);

        let mut last_heard = Instant::now();
        let mut last_reported = Instant::now();
        let mut received = 0;
        let mut size = None;
        loop {
            match messages.recv_timeout(POLL_INTERVAL) {
                Ok(Message::Missing) => return Ok(Answer::Missing),
                Ok(Message::Failed(why)) => return Err(why),
                Ok(Message::Begun { length }) => {
                    size = length;
                    let size = size.map_or_else(|| "size unknown".to_owned(), megabytes);
                    (self.progress)(format!(
                        "downloading debug information for {label} ({size})"
                    ));
                }
                Ok(Message::Bytes(bytes)) => {
                    self.store(&bytes, received, &mut file)?;
                    received += bytes.len() as u64;
                    last_heard = Instant::now();
                }
                Ok(Message::Ended) if received == 0 => return Ok(Answer::Missing),
                Ok(Message::Ended) => return Ok(Answer::Downloaded),
                Err(RecvTimeoutError::Timeout) if last_heard.elapsed() < self.timeout => {}
                Err(_) => {
                    let seconds = self.timeout.as_secs();
                    return Err(format!("no answer for {seconds} s (DEBUGINFOD_TIMEOUT)"));
                }
            }

            self.check_not_cancelled()?;
            if last_reported.elapsed() >= PROGRESS_INTERVAL {
                last_reported = Instant::now();
                (self.progress)(progress_line(label, received, size));
            }
        }
    }

    fn check_not_cancelled(&self) -> Result<(), String> {
        if self.cancelled.load(Ordering::Relaxed) {
            return Err("the download was cancelled".into());
        }
        Ok(())
    }

    /// Appends `bytes` to the file, which has `stored` bytes so far.
    fn store(&self, bytes: &[u8], stored: u64, file: &mut File) -> Result<(), String> {
        const MAGIC: [u8; 4] = object::elf::ELFMAG;

        if stored == 0 && !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
            return Err("it sent something that is not an ELF file".into());
        }
        if stored + bytes.len() as u64 > self.max_size {
            let limit = megabytes(self.max_size);
            return Err(format!("the file is over {limit} (DEBUGINFOD_MAXSIZE)"));
        }

        file.write_all(bytes)
            .map_err(|error| format!("cannot store the file: {}", sys::reason(&error)))
    }
}

fn progress_line(label: &str, received: u64, size: Option<u64>) -> String {
    match size {
        Some(size) => format!("{label}: {} of {}", megabytes(received), megabytes(size)),
        None if received > 0 => format!("{label}: {}", megabytes(received)),
        None => format!("{label}: waiting for the debuginfod server"),
    }
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

/// A message ends up in logs and in recordings, so it must not quote the `user:password@` of a URL.
fn without_credentials(message: &str, url: &str) -> String {
    let after_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    match after_scheme.rfind('@') {
        Some(end) => message.replace(&after_scheme[..=end], ""),
        None => message.to_owned(),
    }
}

fn is_recent(miss: &Metadata) -> bool {
    let age = miss.modified().ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age < MISS_LIFETIME)
}

fn record_miss(path: &Path) {
    remove(path);
    if let Err(error) = File::create_new(path) {
        log::debug!("cannot create {}: {error}", text::from_path(path));
    }
}

fn remove(path: &Path) {
    if let Err(error) = fs::remove_file(path)
        && error.kind() != io::ErrorKind::NotFound
    {
        log::debug!("cannot remove {}: {error}", text::from_path(path));
    }
}

/// The value of an environment variable, if it is a number above 0.
fn positive_variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    match text.trim().parse::<u32>() {
        Ok(number) if number > 0 => Some(number.into()),
        _ => {
            log::debug!("ignoring {name}: it is not a number from 1 to {}", u32::MAX);
            None
        }
    }
}

fn cache_directory() -> PathBuf {
    let variable = |name| {
        let value = std::env::var_os(name).filter(|value| !value.is_empty());
        value.map(PathBuf::from)
    };
    if let Some(chosen) = variable("DEBUGINFOD_CACHE_PATH") {
        return chosen;
    }

    // Early releases of elfutils kept the cache here, and later ones go on using it.
    let home = std::env::home_dir().unwrap_or_default();
    let old = home.join(".debuginfod_client_cache");
    if old.is_dir() {
        return old;
    }

    let caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache"));
    caches.join("debuginfod_client")
}
