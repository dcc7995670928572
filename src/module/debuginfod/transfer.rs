//! Fetching one URL on a thread of its own, so that a server that hangs can be abandoned.

use crate::http::{self, Request};
use crate::sys;
use percent_encoding::percent_decode_str;
use std::io::{self, Read};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use ureq::http::StatusCode;

const CHUNK_SIZE: usize = 256 << 10;
const MAX_QUEUED_MESSAGES: usize = 4;

/// A transfer sends `Begun`, any number of `Bytes`, and `Ended`. `Missing` or `TooLarge` can come
/// instead of all that, and `Failed` at any point.
pub enum Message {
    Missing,
    TooLarge,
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
pub fn start(request: Request) -> Receiver<Message> {
    let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_MESSAGES);
    std::thread::spawn(move || {
        if run(&request, &sender).is_err() {
            log::debug!("a transfer from debuginfod was abandoned");
        }
    });
    receiver
}

/// It fails only if nobody listens any more.
fn run(request: &Request, sender: &SyncSender<Message>) -> Result<(), mpsc::SendError<Message>> {
    let opened = match request.url.strip_prefix("file://") {
        Some(path) => open_file(path).ok_or(Message::Missing),
        None => open_url(request),
    };
    let mut body = match opened {
        Ok(body) => body,
        Err(refusal) => return sender.send(refusal),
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

fn open_file(path: &str) -> Option<Body> {
    let path = percent_decode_str(path).decode_utf8_lossy();
    let file = sys::fs::open_regular(Path::new(&*path))
        .inspect_err(|error| log::debug!("cannot open the file of a file:// server: {error}"))
        .ok()?;
    Some(Body {
        length: file.metadata().ok().map(|metadata| metadata.len()),
        reader: Box::new(file),
    })
}

/// The error is the message that stands for the whole transfer.
fn open_url(request: &Request) -> Result<Body, Message> {
    let response = http::get(request).map_err(Message::Failed)?;
    let body = match response.status() {
        StatusCode::OK => response.into_body(),
        StatusCode::NOT_FOUND => return Err(Message::Missing),
        // This is how a server answers `X-DEBUGINFOD-MAXSIZE`.
        StatusCode::NOT_ACCEPTABLE => return Err(Message::TooLarge),
        status => return Err(Message::Failed(format!("the answer was {status}"))),
    };

    Ok(Body {
        length: body.content_length(),
        reader: Box::new(body.into_reader()),
    })
}
