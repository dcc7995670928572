//! The debuginfod client follows its manual, and uses proxies as curl does.

use crate::debug_files::{assert_found, stripped};
use crate::harness::*;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A server or a proxy that keeps the head of each request, in lower case.
struct Mock {
    address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `answer` is given the number of the request, from 0.
    fn start(answer: impl Fn(usize) -> Vec<u8> + Send + 'static) -> Mock {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let requests = Arc::new(Mutex::new(Vec::new()));

        let seen = Arc::clone(&requests);
        std::thread::spawn(move || {
            for (number, mut client) in listener.incoming().flatten().enumerate() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                seen.lock().unwrap().push(head.join("\n").to_lowercase());
                let _ = client.write_all(&answer(number));
            }
        });
        Mock { address, requests }
    }

    fn with_file() -> Mock {
        Mock::start(|_| debug_file())
    }

    fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The requests since the last call, with an empty line after each.
    fn take_requests(&self) -> String {
        let requests = std::mem::take(&mut *self.requests.lock().unwrap());
        requests.iter().map(|head| format!("{head}\n\n")).collect()
    }
}

fn status(line: &str) -> Vec<u8> {
    format!("HTTP/1.1 {line}\r\nContent-Length: 0\r\n\r\n").into()
}

fn debug_file() -> Vec<u8> {
    let file = std::fs::read(stripped().with_file_name("away/fixture.debug")).unwrap();
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", file.len());
    [head.into_bytes(), file].concat()
}

fn dump_with_cache(urls: &str, cache: &Path, environment: &[(&str, &str)]) -> Output {
    let target = start(stripped(), "").settled(1);

    let mut tool = command(RSTACK);
    tool.env_clear().envs(environment.iter().copied());
    tool.env("DEBUGINFOD_URLS", urls)
        .env("DEBUGINFOD_CACHE_PATH", cache);
    run(tool.args(["-vv", "-j", &target.to_string()])).ok()
}

fn dump_with(urls: &str, environment: &[(&str, &str)]) -> Output {
    dump_with_cache(urls, scratch().path(), environment)
}

#[test]
fn the_users_headers_go_to_the_server_and_nowhere_else() {
    let storage = Mock::with_file();
    let elsewhere = format!("302 Found\r\nLocation: {}/blob", storage.url());
    let server = Mock::start(move |number| match number {
        0 => status("307 Moved\r\nLocation: /moved"),
        _ => status(&elsewhere),
    });
    let directory = scratch();
    shell(
        directory.path(),
        "printf 'X-Token: sesame\\n  \\nX-Team:a:b\\n' > good; echo sesame > bad",
    );
    let with_file = |name| {
        let path = directory.path().join(name);
        dump_with(
            &server.url(),
            &[("DEBUGINFOD_HEADERS_FILE", path.to_str().unwrap())],
        )
    };

    let output = with_file("good");
    assert!(!output.stderr.contains("sesame"));
    assert_found(output);
    let requests = server.take_requests();
    let (first, second) = requests.split_once("get /moved ").unwrap();
    assert_has(first, "\nx-team: a:b\n");
    assert_has(second, "\nx-token: sesame\n");
    assert!(!storage.take_requests().contains("sesame"));

    let messages = with_file("bad").stderr;
    assert_has(&messages, "line 1 is not `Name: value`");
    assert!(!messages.contains("sesame") && server.take_requests().is_empty());
}

#[test]
fn a_timeout_of_zero_outwaits_the_default() {
    const LONGER_THAN_DEFAULT: Duration = Duration::from_secs(11);

    let server = Mock::start(|number| {
        if number == 0 {
            std::thread::sleep(LONGER_THAN_DEFAULT);
        }
        debug_file()
    });
    assert_found(dump_with(&server.url(), &[("DEBUGINFOD_TIMEOUT", "0")]));
}

#[test]
fn sizes_may_be_large_or_unlimited() {
    let server = Mock::with_file();
    let with_limit = |limit| {
        let huge = "99999999999999999999";
        dump_with(
            &server.url(),
            &[("DEBUGINFOD_MAXSIZE", limit), ("DEBUGINFOD_MAXTIME", huge)],
        )
    };

    assert_found(with_limit("50000000000"));
    assert_has(
        &server.take_requests(),
        "x-debuginfod-maxsize: 50000000000\n",
    );

    assert_found(with_limit("0"));
    assert!(!server.take_requests().contains("maxsize"));

    let refused = with_limit("100");
    assert_has(&refused.stderr, "(DEBUGINFOD_MAXSIZE)");
    assert!(!refused.stdout.contains("folded_in"));
}

#[test]
fn a_failure_is_retried_on_request() {
    let flaky = || {
        Mock::start(|number| match number {
            0 | 1 => status("503 Busy"),
            _ => debug_file(),
        })
    };

    assert_has(&dump_with(&flaky().url(), &[]).stderr, "the answer was 503");
    assert_found(dump_with(
        &flaky().url(),
        &[("DEBUGINFOD_RETRY_LIMIT", "2")],
    ));
}

#[test]
fn a_miss_is_remembered_as_long_as_the_cache_says() {
    let server = Mock::start(|_| status("404 Not Found"));
    let cache = scratch();
    let is_asked = || {
        dump_with_cache(&server.url(), cache.path(), &[]);
        !server.take_requests().is_empty()
    };

    assert!(is_asked());
    assert!(!is_asked());
    shell(cache.path(), "echo 0 > cache_miss_s");
    assert!(is_asked());
}

#[test]
fn plain_http_is_forwarded_by_its_own_proxy() {
    let (server, proxy) = (Mock::with_file(), Mock::with_file());
    let with_password = format!("http://ann:p%40ss@{}", proxy.address);

    let url = format!("http://bob:word@{}", server.address);
    let output = dump_with(&url, &[("http_proxy", &with_password)]);
    assert!(!output.stderr.contains("p%40ss"));
    assert_found(output);
    let requests = proxy.take_requests();
    assert!(
        requests.starts_with(&format!("get {}/buildid/", server.url())),
        "{requests}"
    );
    for header in [
        &format!("host: {}", server.address),
        "proxy-authorization: Basic YW5uOnBAc3M=",
        "authorization: Basic Ym9iOndvcmQ=",
    ] {
        assert_has(&requests, &format!("\n{}\n", header.to_lowercase()));
    }
    assert_eq!(server.take_requests(), "");

    for environment in [
        [
            ("https_proxy", &*with_password),
            ("HTTP_PROXY", &with_password),
        ],
        [("all_proxy", &with_password), ("no_proxy", "127.0.0.0/8")],
    ] {
        assert_found(dump_with(&server.url(), &environment));
        assert_eq!(proxy.take_requests(), "", "{environment:?}");
    }
}

#[test]
fn https_is_tunnelled() {
    let server = Mock::with_file();
    let proxy = Mock::start(|_| status("403 Forbidden"));

    let url = format!("https://{}", server.address);
    let output = dump_with(&url, &[("HTTPS_PROXY", &proxy.address)]);
    assert_has(&output.stderr, "(through a proxy)");
    assert_has(
        &proxy.take_requests(),
        &format!("connect {} ", server.address),
    );
    assert_eq!(server.take_requests(), "");
}
