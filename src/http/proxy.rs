//! Which proxy a URL goes through. elfutils fetches with curl, so the rules are curl's.
//!
//! ureq's own choice ignores the URL's scheme, and would send plain HTTP to `https_proxy`.

use std::net::IpAddr;
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

/// curl's port for a proxy that is given without one, unless it is spoken to with TLS.
const DEFAULT_PORT: u16 = 1080;

/// The proxy for a URL. `variable` reads the environment.
pub fn choose(
    url: &Uri,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>, String> {
    let first_set = |names: &[&'static str]| {
        let value_of = |&name| Some((name, variable(name).filter(|it| !it.is_empty())?));
        names.iter().find_map(value_of)
    };

    if let Some((_, exceptions)) = first_set(&["no_proxy", "NO_PROXY"])
        && is_excepted(url.host().unwrap_or_default(), &exceptions)
    {
        return Ok(None);
    }

    // `HTTP_PROXY` does not count, because a web server sets it from a request's header.
    let chosen = match url.scheme_str() {
        Some("https") => first_set(&["https_proxy", "HTTPS_PROXY"]),
        _ => first_set(&["http_proxy"]),
    };
    let Some((name, value)) = chosen.or_else(|| first_set(&["all_proxy", "ALL_PROXY"])) else {
        return Ok(None);
    };

    // The value may hold a password, so the message does not quote it.
    let proxy = parse(&value).ok_or_else(|| format!("{name} is not the URL of a proxy"))?;
    Ok(Some(proxy))
}

fn parse(text: &str) -> Option<Proxy> {
    let proxy = match text.contains("://") {
        true => Proxy::new(text).ok()?,
        false => Proxy::new(&format!("http://{text}")).ok()?,
    };
    if proxy.protocol() != ProxyProtocol::Http || proxy.uri().port().is_some() {
        return Some(proxy);
    }

    let authority = proxy.uri().authority()?;
    Proxy::new(&format!("http://{authority}:{DEFAULT_PORT}")).ok()
}

/// Whether `no_proxy` lists the host: by name, by a domain above it, or by a range of addresses.
fn is_excepted(host: &str, exceptions: &str) -> bool {
    if exceptions == "*" {
        return true;
    }
    let host = host.trim_matches(['[', ']', '.']).to_ascii_lowercase();
    let address = host.parse::<IpAddr>();

    let entries = exceptions.split([',', ' ', '\t']);
    entries.filter(|it| !it.is_empty()).any(|entry| {
        if let Ok(address) = address {
            return is_in_range(address, entry).unwrap_or(false);
        }
        let domain = entry.trim_matches('.').to_ascii_lowercase();
        let rest = host.strip_suffix(&domain);
        rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    })
}

/// `range` is an address, with or without `/BITS`.
fn is_in_range(address: IpAddr, range: &str) -> Option<bool> {
    let (start, bits) = range.split_once('/').unzip();
    let (difference, width) = match (address, start.unwrap_or(range).parse().ok()?) {
        (IpAddr::V4(one), IpAddr::V4(other)) => ((one.to_bits() ^ other.to_bits()).into(), 32),
        (IpAddr::V6(one), IpAddr::V6(other)) => (one.to_bits() ^ other.to_bits(), 128),
        _ => return None,
    };

    let bits: u32 = bits.map_or(Some(width), |bits| bits.parse().ok())?;
    let ignored = width.checked_sub(bits)?;
    Some(difference.checked_shr(ignored).unwrap_or(0) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `environment` is words of the form `NAME=VALUE`.
    fn chosen(url: &str, environment: &str) -> Result<Option<String>, String> {
        let variable = |name: &str| {
            let mut pairs = environment.split(' ').filter_map(|it| it.split_once('='));
            Some(pairs.find(|pair| pair.0 == name)?.1.to_owned())
        };
        let proxy = choose(&url.parse().unwrap(), variable)?;
        Ok(proxy.map(|it| format!("{}:{}", it.host(), it.port())))
    }

    #[test]
    fn the_scheme_picks_the_variable() {
        for (url, environment, expected) in [
            ("http://s", "https_proxy=a:1 HTTP_PROXY=b:2", None),
            ("https://s", "http_proxy=a:1", None),
            ("http://s", "http_proxy=a:1 all_proxy=b:2", Some("a:1")),
            ("http://s", "http_proxy= ALL_PROXY=b:2", Some("b:2")),
            ("https://s", "HTTPS_PROXY=a:1 https_proxy=b:2", Some("b:2")),
            ("http://s", "http_proxy=http://u:p@a/", Some("a:1080")),
            ("http://s", "http_proxy=https://a", Some("a:443")),
        ] {
            let proxy = chosen(url, environment).unwrap();
            assert_eq!(proxy.as_deref(), expected, "{url} {environment}");
        }
        assert!(chosen("http://s", "http_proxy=gopher://a").is_err());
    }

    #[test]
    fn exceptions_are_domains_and_ranges() {
        for (host, exceptions, expected) in [
            ("files.corp.test", "other, CORP.test", true),
            ("corp.test", ".corp.test", true),
            ("notcorp.test", "corp.test", false),
            ("anything", "*", true),
            ("10.1.2.3", "10.0.0.0/8", true),
            ("11.1.2.3", "10.0.0.0/8,2.3,11.1.2.3/40", false),
            ("[::1]", "::1", true),
            ("[::1]", "::/0", true),
        ] {
            assert_eq!(is_excepted(host, exceptions), expected, "{host}");
        }
    }
}
