//! A strict stand-in for a Pyroscope server, with the default limits of a real one.
//!
//! It shares no types with the program.

use prost::Message;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Instant, UNIX_EPOCH};

const BURST_BYTES: usize = 2_000_000;
const MAX_SAMPLES: usize = 16_000;
const MAX_DEPTH: usize = 1000;
const MAX_LABELS: usize = 30;

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<RawProfileSeries>,
}

#[derive(Message)]
struct RawProfileSeries {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<LabelPair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawSample>,
}

#[derive(Message)]
struct LabelPair {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes = "vec", tag = "1")]
    raw_profile: Vec<u8>,
}

/// What the limits are about in a pprof profile.
#[derive(Message)]
struct Pprof {
    #[prost(message, repeated, tag = "2")]
    sample: Vec<PprofSample>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
}

#[derive(Message)]
struct PprofSample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
}

/// A profile that has been accepted.
#[derive(Clone)]
pub struct Stored {
    pub labels: BTreeMap<String, String>,
    pub compressed: Vec<u8>,
    pub start_ns: i64,
    pub length_ns: i64,
    pub total: f64,
}

#[derive(Clone)]
pub struct Request {
    pub at: Instant,
    pub target: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

#[derive(Default)]
pub struct State {
    pub requests: Vec<Request>,
    pub stored: Vec<Stored>,
    /// What a real server would have refused.
    pub faults: Vec<String>,
    /// The next requests get these answers, the last first. An empty one is never given.
    pub answers: Vec<String>,
    seen: BTreeSet<(BTreeMap<String, String>, i64)>,
}

pub struct Pyroscope {
    pub url: String,
    state: Arc<Mutex<State>>,
}

pub fn answer(status: &str, headers: &str, body: &str) -> String {
    let length = body.len();
    format!(
        "HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n{body}"
    )
}

impl Pyroscope {
    /// The first requests get these answers.
    pub fn start(answers: &[String]) -> Pyroscope {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State {
            answers: answers.iter().rev().cloned().collect(),
            ..State::default()
        }));
        let server = Pyroscope {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::clone(&state),
        };

        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read_request(&stream) else {
                    continue;
                };
                match state.lock().unwrap().take(request).as_bytes() {
                    [] => unanswered.push(stream),
                    answer => _ = stream.write_all(answer),
                }
            }
        });
        server
    }

    /// It fails if any request has been faulty.
    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        let state = self.state.lock().unwrap();
        assert_eq!(state.faults, [""; 0]);
        state
    }

    /// The profiles of a series, the oldest first.
    pub fn series(&self, name: &str) -> Vec<Stored> {
        let mut stored = self.state().stored.clone();
        stored.retain(|profile| profile.labels["__name__"] == name);
        stored
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let mut lines = reader.by_ref().lines().map_while(Result::ok);
    let target = lines.next()?;

    let mut headers = BTreeMap::new();
    for line in lines.take_while(|line| !line.is_empty()) {
        let (name, value) = line.split_once(": ")?;
        headers.insert(name.to_lowercase(), value.to_owned());
    }
    let mut body = vec![0; headers.get("content-length")?.parse().ok()?];
    reader.read_exact(&mut body).ok()?;
    Some(Request {
        at: Instant::now(),
        target,
        headers,
        body,
    })
}

fn require(holds: bool, what: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| what.to_owned())
}

impl State {
    fn take(&mut self, request: Request) -> String {
        self.requests.push(request.clone());
        if let Some(answer) = self.answers.pop() {
            return answer;
        }

        match self.store(&request) {
            Ok(()) => answer("200 OK", "Content-Type: application/proto\r\n", ""),
            Err(fault) => {
                self.faults.push(fault);
                answer("400 Bad Request", "", "")
            }
        }
    }

    fn store(&mut self, request: &Request) -> Result<(), String> {
        let target = &request.target;
        require(
            target.starts_with("POST ") && target.ends_with("/push.v1.PusherService/Push HTTP/1.1"),
            target,
        )?;
        require(
            request.headers["content-type"] == "application/proto",
            "the content type",
        )?;
        self.store_body(&request.body)
    }

    pub fn store_body(&mut self, body: &[u8]) -> Result<(), String> {
        let push = PushRequest::decode(body).map_err(|error| error.to_string())?;
        require(!push.series.is_empty(), "no profiles")?;

        let mut bytes = 0;
        for series in push.series {
            let labels = check_labels(series.labels)?;
            for RawSample { raw_profile } in series.samples {
                bytes += self.store_profile(&labels, raw_profile)?;
            }
        }
        require(
            bytes <= BURST_BYTES,
            "more than the rate limit ever lets through",
        )
    }

    /// Returns its size before compression.
    fn store_profile(
        &mut self,
        labels: &BTreeMap<String, String>,
        compressed: Vec<u8>,
    ) -> Result<usize, String> {
        let mut bytes = Vec::new();
        let expanded = flate2::read::GzDecoder::new(&compressed[..]).read_to_end(&mut bytes);
        expanded.map_err(|error| error.to_string())?;
        let pprof = Pprof::decode(&bytes[..]).map_err(|error| error.to_string())?;

        let age = UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 - pprof.time_nanos / 1_000_000_000;
        require((-600..3600).contains(&age), "the time")?;
        require(
            self.seen.insert((labels.clone(), pprof.time_nanos)),
            "a replica",
        )?;
        require(
            (1..=MAX_SAMPLES).contains(&pprof.sample.len()),
            "the number of samples",
        )?;
        require(
            pprof
                .sample
                .iter()
                .all(|it| it.location_id.len() <= MAX_DEPTH),
            "the depth",
        )?;

        self.stored.push(Stored {
            labels: labels.clone(),
            compressed,
            start_ns: pprof.time_nanos,
            length_ns: pprof.duration_nanos,
            total: pprof.sample.iter().map(|it| it.value[0] as f64).sum(),
        });
        Ok(bytes.len())
    }
}

fn check_labels(pairs: Vec<LabelPair>) -> Result<BTreeMap<String, String>, String> {
    let is_name = regex::Regex::new("^[a-zA-Z_][a-zA-Z0-9_]*$").unwrap();
    let mut labels = BTreeMap::new();
    for LabelPair { name, value } in pairs {
        require(is_name.is_match(&name) && name.len() <= 1024, &name)?;
        require((1..=2048).contains(&value.len()), "the length of a value")?;
        require(labels.insert(name, value).is_none(), "a label twice")?;
    }

    require(labels.len() <= MAX_LABELS, "the number of labels")?;
    require(
        labels
            .get("__name__")
            .is_some_and(|it| is_name.is_match(it)),
        "__name__",
    )?;
    require(labels.contains_key("service_name"), "service_name")?;
    Ok(labels)
}
