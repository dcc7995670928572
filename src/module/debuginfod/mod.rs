//! A debuginfod client. It shares its cache and its environment variables with gdb and elfutils.
//!
//! A server's URL may hold credentials, so the log knows a server only by its position in the list.

mod settings;
mod transfer;
mod wanted;

use crate::http::Request;
use crate::{sys, text};
use settings::Settings;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};
use transfer::Message;
use wanted::Wanted;

/// A server has to send this much, or the whole file, within `DEBUGINFOD_TIMEOUT`.
const FIRST_BYTES: u64 = 100 << 10;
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
    TooLarge,
}

pub struct Debuginfod {
    servers: Vec<Server>,
    settings: Settings,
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

        Some(Debuginfod {
            servers,
            settings: Settings::from_environment(),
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
        self.get(&Wanted::debug_file(id, label, self.settings.max_size))
    }

    /// As [`Debuginfod::fetch`], for a source file of that build with at most `max_size` bytes.
    pub fn fetch_source(
        &self,
        id: &[u8],
        path: &str,
        max_size: u64,
    ) -> Result<Option<PathBuf>, String> {
        let max_size = max_size.min(self.settings.max_size.unwrap_or(u64::MAX));
        match Wanted::source(id, path, max_size) {
            Some(wanted) => self.get(&wanted),
            None => Ok(None),
        }
    }

    fn get(&self, wanted: &Wanted) -> Result<Option<PathBuf>, String> {
        let directory = self.settings.cache.join(&wanted.build_id);
        let path = directory.join(&wanted.cached_name);

        // As in elfutils, an empty file records a miss.
        match fs::metadata(&path) {
            Ok(cached) if cached.len() > 0 => return Ok(Some(path)),
            Ok(miss) if is_younger(&miss, self.settings.miss_lifetime) => {
                let label = &wanted.label;
                log::debug!("not asking debuginfod for {label}: it was missing a short while ago");
                return Ok(None);
            }
            _ => {}
        }

        // Without its token, a server may call every file missing, and we would remember that.
        if let Err(why) = &self.settings.headers {
            return Err(format!("debuginfod was not asked: {why}"));
        }
        fs::create_dir_all(directory).map_err(|error| self.unwritable(&error))?;
        self.ask_servers(wanted, path)
    }

    /// Downloads the file to `path` from the first server that has it.
    fn ask_servers(&self, wanted: &Wanted, path: PathBuf) -> Result<Option<PathBuf>, String> {
        let partial = format!("partial.{}.{}", std::process::id(), fastrand::u32(..));
        let partial = path.with_file_name(partial);
        let label = &wanted.label;
        let mut failure = None;
        let mut misses = 0;

        for (number, server) in (1..).zip(&self.servers) {
            if server.failed.load(Ordering::Relaxed) {
                continue;
            }

            let mut answer = self.download(server, wanted, self.create(&partial)?);
            for _ in 0..self.settings.retries {
                if answer.is_err() {
                    log::debug!("asking debuginfod server {number} for {label} again");
                    answer = self.download(server, wanted, self.create(&partial)?);
                }
            }

            match answer {
                Ok(Answer::Downloaded) => {
                    log::debug!("debuginfod server {number} has sent the file for {label}");
                    fs::rename(&partial, &path).map_err(|error| self.unwritable(&error))?;
                    return Ok(Some(path));
                }
                Ok(Answer::Missing) => {
                    log::debug!("debuginfod server {number} has no file for {label}");
                    misses += 1;
                }
                Ok(Answer::TooLarge) => {
                    let limit = wanted.max_size.map_or("the limit".into(), megabytes);
                    failure = Some(format!(
                        "debuginfod: the file is over {limit} (DEBUGINFOD_MAXSIZE)"
                    ));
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

    /// A new, empty file in the cache.
    fn create(&self, path: &Path) -> Result<File, String> {
        remove(path);
        File::create_new(path).map_err(|error| self.unwritable(&error))
    }

    fn unwritable(&self, error: &io::Error) -> String {
        let cache = text::from_path(&self.settings.cache);
        format!(
            "debuginfod: cannot write to {cache}: {}",
            sys::reason(error)
        )
    }

    fn request(&self, server: &Server, wanted: &Wanted) -> Request {
        let mut headers = self.settings.headers.clone().unwrap_or_default();
        if let Some(max_size) = wanted.max_size {
            headers.insert("x-debuginfod-maxsize", max_size.min(i64::MAX as u64).into());
        }

        Request {
            url: format!(
                "{}/buildid/{}/{}",
                server.url, wanted.build_id, wanted.url_tail
            ),
            headers,
            max_time: self.settings.max_time,
        }
    }

    fn download(&self, server: &Server, wanted: &Wanted, mut file: File) -> Result<Answer, String> {
        self.check_not_cancelled()?;
        let messages = transfer::start(self.request(server, wanted));
        let is_too_large = |size| wanted.max_size.is_some_and(|limit| size > limit);

        let mut last_progress = Instant::now();
        let mut last_reported = Instant::now();
        let mut received = 0;
        let mut size = None;
        loop {
            match messages.recv_timeout(POLL_INTERVAL) {
                Ok(Message::Missing) => return Ok(Answer::Missing),
                Ok(Message::TooLarge) => return Ok(Answer::TooLarge),
                Ok(Message::Failed(why)) => return Err(why),
                Ok(Message::Begun { length }) if length.is_some_and(is_too_large) => {
                    return Ok(Answer::TooLarge);
                }
                Ok(Message::Begun { length }) => {
                    size = length;
                    let size = size.map_or_else(|| "size unknown".to_owned(), megabytes);
                    (self.progress)(format!("downloading {} ({size})", wanted.description()));
                }
                Ok(Message::Bytes(bytes)) => {
                    if received == 0 {
                        wanted.check_start(&bytes)?;
                    }
                    received += bytes.len() as u64;
                    if is_too_large(received) {
                        return Ok(Answer::TooLarge);
                    }

                    file.write_all(&bytes).map_err(|error| {
                        format!("cannot store the file: {}", sys::reason(&error))
                    })?;
                    if received >= FIRST_BYTES {
                        last_progress = Instant::now();
                    }
                }
                Ok(Message::Ended) if received == 0 => return Ok(Answer::Missing),
                Ok(Message::Ended) => return Ok(Answer::Downloaded),
                Err(RecvTimeoutError::Timeout) => self.check_not_timed_out(last_progress)?,
                Err(RecvTimeoutError::Disconnected) => return Err("the transfer broke off".into()),
            }

            self.check_not_cancelled()?;
            if last_reported.elapsed() >= PROGRESS_INTERVAL {
                last_reported = Instant::now();
                (self.progress)(progress_line(&wanted.label, received, size));
            }
        }
    }

    fn check_not_timed_out(&self, last_progress: Instant) -> Result<(), String> {
        match self.settings.timeout {
            Some(timeout) if last_progress.elapsed() >= timeout => {
                let seconds = timeout.as_secs();
                Err(format!("no answer for {seconds} s (DEBUGINFOD_TIMEOUT)"))
            }
            _ => Ok(()),
        }
    }

    fn check_not_cancelled(&self) -> Result<(), String> {
        if self.cancelled.load(Ordering::Relaxed) {
            return Err("the download was cancelled".into());
        }
        Ok(())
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

fn is_younger(miss: &Metadata, lifetime: Duration) -> bool {
    let age = miss.modified().ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age < lifetime)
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
