//! One HTTP request, through its proxy and its redirects.
//!
//! Redirects are followed here and not by ureq, because each may need another proxy, and because the
//! user's headers must not go to another server.

mod proxy;

use crate::sys;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::sync::Arc;
use std::time::Duration;
use ureq::http::header::{HOST, LOCATION, PROXY_AUTHORIZATION};
use ureq::http::request::Builder;
use ureq::http::{HeaderMap, Method, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport,
};
use ureq::{Agent, Body, Proxy, ProxyProtocol};

const MAX_REDIRECTS: usize = 10;

pub struct Request {
    pub url: String,
    pub headers: HeaderMap,
    pub max_time: Option<Duration>,
}

/// The first answer that is no redirect, whatever its status.
pub fn get(request: &Request) -> Result<Response<Body>, String> {
    let first = match request.url.contains("://") {
        true => parse(&request.url)?,
        false => parse(&format!("http://{}", request.url))?,
    };
    let no_headers = HeaderMap::new();

    let mut url = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        let is_same_server = origin(&url) == origin(&first);
        let headers = if is_same_server {
            &request.headers
        } else {
            &no_headers
        };
        let response = send(&url, headers, None, request.max_time)?;

        let location = response.headers().get(LOCATION);
        match location.and_then(|it| it.to_str().ok()) {
            Some(location) if response.status().is_redirection() => {
                url = parse(&resolve(&url, location))?;
            }
            _ => return Ok(response),
        }
    }
    Err("it redirects too often".into())
}

/// The answer, whatever its status. A redirect is not followed.
pub fn post(request: &Request, body: &[u8]) -> Result<Response<Body>, String> {
    let url = parse(&request.url)?;
    send(&url, &request.headers, Some(body), request.max_time)
}

pub fn parse(url: &str) -> Result<Uri, String> {
    let url = url.parse::<Uri>().map_err(|error| error.to_string())?;
    match (url.scheme_str(), url.host()) {
        (Some("http" | "https"), Some(_)) => Ok(url),
        _ => Err("the URL is neither HTTP nor HTTPS".into()),
    }
}

/// The `user:password@` of a URL, which may be empty, and the `host:port` after it.
fn split_authority(url: &Uri) -> (&str, &str) {
    let authority = url.authority().map_or("", |it| it.as_str());
    authority.split_at(authority.rfind('@').map_or(0, |at| at + 1))
}

fn origin(url: &Uri) -> String {
    let scheme = url.scheme_str().unwrap_or_default();
    format!("{scheme}://{}", split_authority(url).1)
}

/// The URL that a `Location` header stands for.
fn resolve(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |it| it.as_str());
    let first_part = location.split(['/', '?']).next().unwrap_or_default();

    if first_part.ends_with(':') {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        let (directory, _) = base.path().rsplit_once('/').unwrap_or_default();
        format!("{scheme}://{authority}{directory}/{location}")
    }
}

/// A request with a body is a POST.
fn send(
    url: &Uri,
    headers: &HeaderMap,
    body: Option<&[u8]>,
    max_time: Option<Duration>,
) -> Result<Response<Body>, String> {
    sys::own::avoid_name_service_modules();

    let proxy = proxy::choose(url, |name| std::env::var(name).ok())?;
    let has_proxy = proxy.is_some();
    let forwards = |proxy: &Proxy| {
        url.scheme_str() == Some("http")
            && matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https)
    };

    let (agent, mut request) = match proxy {
        Some(proxy) if forwards(&proxy) => forwarded(url, &proxy, max_time),
        proxy => (config(proxy, max_time).new_agent(), Builder::new().uri(url)),
    };
    if let Some(all) = request.headers_mut() {
        all.extend(headers.clone());
    }

    let response = match body {
        Some(body) => request
            .method(Method::POST)
            .body(body)
            .map(|it| agent.run(it)),
        None => request.body(()).map(|it| agent.run(it)),
    };
    response
        .map_err(ureq::Error::from)
        .flatten()
        .map_err(|error| {
            let why = match error {
                ureq::Error::Io(error) => sys::reason(&error),
                error => error.to_string(),
            };
            if has_proxy {
                why + " (through a proxy)"
            } else {
                why
            }
        })
}

fn config(proxy: Option<Proxy>, max_time: Option<Duration>) -> ureq::config::Config {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange; its successor is a far larger C build"
    )]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));

    Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy)
        .timeout_global(max_time)
        .max_redirects(0)
        .http_status_as_error(false)
        .build()
}

/// A request that asks the proxy itself for the whole URL. ureq would open a tunnel, which most
/// proxies allow only to port 443.
fn forwarded(url: &Uri, proxy: &Proxy, max_time: Option<Duration>) -> (Agent, Builder) {
    let connector = DefaultConnector::default().chain(WholeUrls(origin(url)));
    let agent = Agent::with_parts(
        config(None, max_time),
        connector,
        DefaultResolver::default(),
    );

    // ureq makes the server's `Authorization` from the credentials in the URL.
    let (credentials, server) = split_authority(url);
    let scheme = proxy.uri().scheme_str().unwrap_or("http");
    let (host, port) = (proxy.host(), proxy.port());
    let path = url.path_and_query().map_or("/", |it| it.as_str());
    let request = Builder::new().uri(format!("{scheme}://{credentials}{host}:{port}{path}"));
    let request = request.header(HOST, server);

    let Some(user) = proxy.username() else {
        return (agent, request);
    };
    let password = proxy.password().unwrap_or_default();
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let request = request.header(PROXY_AUTHORIZATION, format!("Basic {encoded}"));
    (agent, request)
}

/// Makes connections whose request names this origin before its path.
#[derive(Debug)]
struct WholeUrls(String);

impl<T: Transport> Connector<T> for WholeUrls {
    type Out = WholeUrl<T>;

    fn connect(
        &self,
        _: &ConnectionDetails,
        inner: Option<T>,
    ) -> Result<Option<WholeUrl<T>>, ureq::Error> {
        let origin = Some(self.0.clone());
        Ok(inner.map(|inner| WholeUrl { inner, origin }))
    }
}

#[derive(Debug)]
struct WholeUrl<T> {
    inner: T,
    /// This is taken when the request's first line is sent.
    origin: Option<String>,
}

impl<T: Transport> Transport for WholeUrl<T> {
    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        let Some(origin) = self.origin.take() else {
            return self.inner.transmit_output(amount, timeout);
        };
        let output = self.inner.buffers().output();
        let length = amount + origin.len();
        let after_method = memchr::memchr(b'/', &output[..amount]);
        let Some(after_method) = after_method.filter(|_| length <= output.len()) else {
            return Err(std::io::Error::other("the request cannot be given to a proxy").into());
        };

        let path_start = after_method + origin.len();
        output.copy_within(after_method..amount, path_start);
        output[after_method..path_start].copy_from_slice(origin.as_bytes());
        self.inner.transmit_output(length, timeout)
    }

    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.inner.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}
