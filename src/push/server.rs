//! One call of Pyroscope's `push.v1.PusherService/Push`, by the Connect protocol over HTTP/1.1.

use super::credentials::Credentials;
use crate::{http, text};
use std::io::Read;
use std::time::Duration;
use ureq::http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use ureq::http::{HeaderMap, HeaderValue, StatusCode};

const METHOD: &str = "/push.v1.PusherService/Push";
const TIMEOUT: Duration = Duration::from_secs(10);
/// How much of a refusal is read, and how much of that is shown.
const MAX_ANSWER_BYTES: u64 = 64 << 10;
const SHOWN_WIDTH: usize = 200;
/// The rules for a tenant's id are those of Pyroscope.
const MAX_TENANT_BYTES: usize = 150;
const TENANT_PUNCTUATION: &[u8] = b"!-_.*'()";

pub struct Server {
    /// It has neither credentials nor a query, so it may be shown.
    base: String,
    headers: HeaderMap,
    credentials: Credentials,
}

pub struct Failure {
    pub cause: String,
    /// What the server has said, ready to follow the cause.
    pub detail: String,
    /// The same request may succeed later.
    pub is_passing: bool,
    pub retry_after: Option<Duration>,
}

impl Failure {
    fn passing(cause: String) -> Failure {
        Failure {
            cause,
            detail: String::new(),
            is_passing: true,
            retry_after: None,
        }
    }
}

impl Server {
    /// Checks all that can be checked without a request. No error repeats the URL.
    pub fn new(
        url: &str,
        tenant: Option<&str>,
        credentials: Credentials,
    ) -> Result<Server, String> {
        if url.contains(['@', '?', '#']) {
            return Err(
                "the URL of --push can have neither credentials nor a query; \
                        use --push-credentials FILE"
                    .into(),
            );
        }
        http::parse(url).map_err(|_| "--push needs a URL such as http://pyroscope:4040")?;
        credentials.read()?;

        let agent = concat!("rtop/", env!("CARGO_PKG_VERSION"));
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/proto"));
        headers.insert(USER_AGENT, HeaderValue::from_static(agent));
        headers.insert("connect-protocol-version", HeaderValue::from_static("1"));
        if let Some(tenant) = tenant {
            headers.insert("x-scope-orgid", tenant_header(tenant)?);
        }

        Ok(Server {
            base: url.trim_end_matches('/').trim_end_matches(METHOD).into(),
            headers,
            credentials,
        })
    }

    pub(super) fn name(&self) -> &str {
        &self.base
    }

    pub(super) fn push(&self, body: &[u8]) -> Result<(), Failure> {
        let secret = self.credentials.read().map_err(Failure::passing)?;
        let mut request = http::Request {
            url: format!("{}{METHOD}", self.base),
            headers: self.headers.clone(),
            max_time: Some(TIMEOUT),
        };
        if let Some(secret) = &secret {
            request.headers.insert(AUTHORIZATION, secret.header.clone());
        }

        let response = http::post(&request, body).map_err(Failure::passing)?;
        let (head, answer) = response.into_parts();
        let header = |name| head.headers.get(name).and_then(|it| it.to_str().ok());

        // A web server with a page for every path answers 200 too.
        let is_page = header(CONTENT_TYPE).is_some_and(|it| it.starts_with("text/html"));
        let detail = match (head.status.is_success(), is_page) {
            (true, false) => return Ok(()),
            (true, true) => ", with a web page".into(),
            (false, _) if is_about_credentials(head.status) => String::new(),
            (false, _) => {
                let said = read_message(answer).unwrap_or_default();
                as_detail(&secret.iter().fold(said, |said, it| it.hide_in(said)))
            }
        };

        let seconds = header(RETRY_AFTER).and_then(|it| it.parse().ok());
        Err(Failure {
            cause: format!("it answers {}", head.status),
            detail,
            is_passing: is_passing(head.status),
            retry_after: seconds.map(Duration::from_secs),
        })
    }
}

fn tenant_header(tenant: &str) -> Result<HeaderValue, String> {
    let is_allowed = |it: u8| it.is_ascii_alphanumeric() || TENANT_PUNCTUATION.contains(&it);
    let is_valid = (1..=MAX_TENANT_BYTES).contains(&tenant.len())
        && tenant.bytes().all(is_allowed)
        && !matches!(tenant, "." | "..");

    let header = HeaderValue::from_str(tenant).ok().filter(|_| is_valid);
    header.ok_or_else(|| {
        format!("a tenant has up to {MAX_TENANT_BYTES} letters, digits and any of !-_.*'()")
    })
}

fn is_passing(status: StatusCode) -> bool {
    status.is_server_error()
        || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
}

/// Such an answer may repeat them, in any form.
fn is_about_credentials(status: StatusCode) -> bool {
    [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status)
}

/// The message of an error as Connect gives it. What a proxy in between has to say is not shown.
fn read_message(answer: ureq::Body) -> Option<String> {
    let reader = answer.into_reader().take(MAX_ANSWER_BYTES);
    let error: serde_json::Value = serde_json::from_reader(reader).ok()?;
    error["message"].as_str().map(str::to_owned)
}

fn as_detail(said: &str) -> String {
    match said.trim() {
        "" => String::new(),
        said => format!(" ({})", text::fit(&text::printable(said), SHOWN_WIDTH)),
    }
}
