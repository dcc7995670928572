//! Fetching one URL on a thread of its own, so that a server that hangs can be abandoned.

use crate::sys;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use ureq::tls::{RootCerts, TlsConfig};

const CHUNK_SIZE: usize = 256 << 10;
const MAX_QUEUED_MESSAGES: usize = 4;
const NOT_FOUND: u16 = 404;

/// A transfer sends `Begun`, any number of `Bytes`, and `Ended`. `Missing` can come instead of all
/// that, and `Failed` at any point.
pub enum Message {
    Missing,
    Begun { length: Option<u64> },
    Bytes(Vec<u8>),
    Ended,
    Failed(String),
}

struct Body {
    reader: Box<dyn Read>,
    length: Option<u64>,
}

/// Dropping the receiver abandons the transfer.
pub fn start(url: String, max_time: Duration) -> Receiver<Message> {
    let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_MESSAGES);
    std::thread::spawn(move || {
        if run(&url, max_time, &sender).is_err() {
            log::debug!("a transfer from debuginfod was abandoned");
        }
    });
    receiver
}

/// It fails only if nobody listens any more.
fn run(
    url: &str,
    max_time: Duration,
    sender: &SyncSender<Message>,
) -> Result<(), mpsc::SendError<Message>> {
    let opened = match url.strip_prefix("file://") {
        Some(path) => Ok(open_file(Path::new(path))),
        None => request(url, max_time),
    };
    let mut body = match opened {
        Ok(Some(body)) => body,
        Ok(None) => return sender.send(Message::Missing),
        Err(why) => return sender.send(Message::Failed(why)),
    };
    sender.send(Message::Begun {
        length: body.length,
    })?;

    let mut buffer = vec![0; CHUNK_SIZE];
    loop {
        match body.reader.read(&mut buffer) {
            Ok(0) => return sender.send(Message::Ended),
            Ok(length) => sender.send(Message::Bytes(buffer[..length].to_vec()))?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return sender.send(Message::Failed(sys::reason(&error))),
        }
    }
}

fn open_file(path: &Path) -> Option<Body> {
    let file = sys::fs::open_regular(path)
        .inspect_err(|error| log::debug!("cannot open the file of a file:// server: {error}"))
        .ok()?;
    Some(Body {
        length: file.metadata().ok().map(|metadata| metadata.len()),
        reader: Box::new(file),
    })
}

/// `Ok(None)` means that the server does not have the file.
fn request(url: &str, max_time: Duration) -> Result<Option<Body>, String> {
    sys::own::avoid_name_service_modules();

    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange; its successor is a far larger C build"
    )]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(max_time))
        .build();

    let url = if url.contains("://") {
        url.to_owned()
    } else {
        format!("http://{url}")
    };
    let body = match config.new_agent().get(url).call() {
        Ok(response) => response.into_body(),
        Err(ureq::Error::StatusCode(NOT_FOUND)) => return Ok(None),
        Err(ureq::Error::Io(error)) => return Err(sys::reason(&error)),
        Err(error) => return Err(error.to_string()),
    };
    Ok(Some(Body {
        length: body.content_length(),
        reader: Box::new(body.into_reader()),
    }))
}
