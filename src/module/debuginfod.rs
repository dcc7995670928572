//! A debuginfod client. It shares its cache and its environment variables with gdb and elfutils.

use crate::text;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use ureq::tls::{RootCerts, TlsConfig};

/// Someone is waiting for a stack, so this is far below the 90 s of elfutils.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_MAX_TIME: Duration = Duration::from_secs(600);
const DEFAULT_MAX_SIZE: u64 = 8 << 30;
/// How long "no server has it" is remembered.
const MISS_LIFETIME: Duration = Duration::from_secs(600);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Is told, a line at a time, how a download is going.
pub type Progress = Box<dyn Fn(String) + Send + Sync>;

struct Server {
    url: String,
    /// One that has failed to answer is not asked again, or every module would cost a timeout.
    failed: AtomicBool,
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
        let server = |url: &str| Server {
            url: url.trim_end_matches('/').to_owned(),
            failed: false.into(),
        };
        // Words such as `ima:enforcing` set policy for elfutils.
        let servers: Vec<Server> = urls
            .split_whitespace()
            .filter(|word| !word.starts_with("ima:"))
            .map(server)
            .collect();
        let number = |name| {
            std::env::var(name)
                .ok()?
                .trim()
                .parse::<u32>()
                .ok()
                .filter(|&n| n > 0)
                .map(u64::from)
        };
        (!servers.is_empty()).then(|| Debuginfod {
            servers,
            cache: cache_directory(),
            timeout: number("DEBUGINFOD_TIMEOUT").map_or(DEFAULT_TIMEOUT, Duration::from_secs),
            max_time: number("DEBUGINFOD_MAXTIME").map_or(DEFAULT_MAX_TIME, Duration::from_secs),
            max_size: number("DEBUGINFOD_MAXSIZE").unwrap_or(DEFAULT_MAX_SIZE),
            progress,
            cancelled: false.into(),
        })
    }

    /// Abandons the running download and all later ones. The cache is still used.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// The cached path of the debug file with this build id. `Ok(None)` means that no server has
    /// it.
    pub fn fetch(&self, id: &[u8], label: &str) -> Result<Option<PathBuf>, String> {
        let id = text::hex(id);
        let path = self.cache.join(&id).join("debuginfo");
        match fs::metadata(&path) {
            Ok(cached) if cached.len() > 0 => return Ok(Some(path)),
            // As in elfutils, an empty file records a miss.
            Ok(miss)
                if miss
                    .modified()
                    .is_ok_and(|at| at.elapsed().is_ok_and(|age| age < MISS_LIFETIME)) =>
            {
                return Ok(None);
            }
            _ => {}
        }
        let unwritable = |error| {
            format!(
                "debuginfod: cannot write to {}: {}",
                text::from_path(&self.cache),
                crate::sys::reason(&error)
            )
        };
        fs::create_dir_all(self.cache.join(&id)).map_err(unwritable)?;
        let partial = path.with_extension(format!("{}.{}", std::process::id(), fastrand::u32(..)));
        let (mut failure, mut misses) = (None, 0);
        for server in self
            .servers
            .iter()
            .filter(|server| !server.failed.load(Ordering::Relaxed))
        {
            let file = File::create_new(&partial).map_err(unwritable)?;
            let outcome = self.download(
                format!("{}/buildid/{id}/debuginfo", server.url),
                file,
                label,
            );
            if let Ok(true) = outcome {
                return fs::rename(&partial, &path)
                    .map(|()| Some(path))
                    .map_err(unwritable);
            }
            let _ = fs::remove_file(&partial);
            match outcome {
                Ok(_) => misses += 1,
                Err(why) => {
                    server.failed.store(true, Ordering::Relaxed);
                    failure = Some(format!("debuginfod server {}: {why}", server.url));
                }
            }
        }
        if misses == self.servers.len() {
            let _ = fs::remove_file(&path);
            let _ = File::create_new(&path);
        }
        failure.map_or(Ok(None), Err)
    }

    /// Returns whether the server has the file. The transfer has a thread of its own, so that it
    /// can be abandoned.
    fn download(&self, url: String, mut file: File, label: &str) -> Result<bool, String> {
        let cancelled = || self.cancelled.load(Ordering::Relaxed);
        if cancelled() {
            return Err("the download was cancelled".into());
        }
        let (sender, parts) = mpsc::sync_channel(4);
        let max_time = self.max_time;
        std::thread::spawn(move || {
            transfer(&url, max_time, &sender)
                .map_err(|error| sender.send(Part::Failed(error)))
                .ok()
        });
        let (mut heard, mut reported) = (Instant::now(), Instant::now());
        let (mut received, mut size) = (0, None);
        let megabytes = |bytes: u64| format!("{:.1} MB", bytes as f64 / 1e6);
        loop {
            match parts.recv_timeout(Duration::from_millis(50)) {
                Ok(Part::Missing) => return Ok(false),
                Ok(Part::Failed(why)) => return Err(why),
                Ok(Part::Begun(length)) => {
                    size = length.map(megabytes);
                    (self.progress)(format!(
                        "downloading debug information for {label} ({})",
                        size.as_deref().unwrap_or("size unknown")
                    ));
                }
                Ok(Part::Bytes(bytes)) if bytes.is_empty() => return Ok(received > 0),
                Ok(Part::Bytes(bytes)) => {
                    received += bytes.len() as u64;
                    if received == bytes.len() as u64
                        && !b"\x7fELF".starts_with(&bytes[..bytes.len().min(4)])
                    {
                        return Err("it sent something that is not an ELF file".into());
                    }
                    if received > self.max_size {
                        return Err(format!(
                            "the file is over {} (DEBUGINFOD_MAXSIZE)",
                            megabytes(self.max_size)
                        ));
                    }
                    file.write_all(&bytes).map_err(|error| {
                        format!("cannot store the file: {}", crate::sys::reason(&error))
                    })?;
                    heard = Instant::now();
                }
                Err(mpsc::RecvTimeoutError::Timeout) if heard.elapsed() < self.timeout => {}
                Err(_) => {
                    return Err(format!(
                        "no answer for {} s (DEBUGINFOD_TIMEOUT)",
                        self.timeout.as_secs()
                    ));
                }
            }
            if cancelled() {
                return Err("the download was cancelled".into());
            }
            if reported.elapsed() >= PROGRESS_INTERVAL {
                reported = Instant::now();
                (self.progress)(match &size {
                    Some(size) => format!("{label}: {} of {size}", megabytes(received)),
                    None if received > 0 => format!("{label}: {}", megabytes(received)),
                    None => format!("{label}: waiting for the debuginfod server"),
                });
            }
        }
    }
}

enum Part {
    Missing,
    Begun(Option<u64>),
    /// Empty at the end.
    Bytes(Vec<u8>),
    Failed(String),
}

fn transfer(url: &str, max_time: Duration, parts: &mpsc::SyncSender<Part>) -> Result<(), String> {
    let send = |part| parts.send(part).map_err(|_| String::new());
    let (mut body, length): (Box<dyn Read>, _) = if let Some(path) = url.strip_prefix("file://") {
        let Ok(file) = crate::sys::fs::open_regular(Path::new(path)) else {
            return send(Part::Missing);
        };
        let length = file.metadata().ok().map(|metadata| metadata.len());
        (Box::new(file), length)
    } else {
        crate::sys::own::avoid_name_service_modules();

        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange; its successor is a far larger C build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let agent = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(max_time))
            .build();
        let url = if url.contains("://") {
            url.to_owned()
        } else {
            format!("http://{url}")
        };
        let body = match agent.new_agent().get(url).call() {
            Ok(response) => response.into_body(),
            Err(ureq::Error::StatusCode(404)) => return send(Part::Missing),
            Err(ureq::Error::Io(error)) => return Err(crate::sys::reason(&error)),
            Err(error) => return Err(error.to_string()),
        };
        let length = body.content_length();
        (Box::new(body.into_reader()), length)
    };
    send(Part::Begun(length))?;
    let mut buffer = vec![0; 256 << 10];
    loop {
        match body.read(&mut buffer) {
            Ok(0) => return send(Part::Bytes(Vec::new())),
            Ok(length) => send(Part::Bytes(buffer[..length].to_vec()))?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(crate::sys::reason(&error)),
        }
    }
}

fn cache_directory() -> PathBuf {
    let variable = |name| {
        std::env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let home = std::env::home_dir().unwrap_or_default();
    variable("DEBUGINFOD_CACHE_PATH")
        .or_else(|| Some(home.join(".debuginfod_client_cache")).filter(|old| old.is_dir()))
        .unwrap_or_else(|| {
            variable("XDG_CACHE_HOME")
                .unwrap_or_else(|| home.join(".cache"))
                .join("debuginfod_client")
        })
}
