//! Who we tell the server that we are. No message has any part of the secret.

use crate::{sys, text};
use base64::prelude::{BASE64_STANDARD, Engine};
use std::io::Read;
use std::path::{Path, PathBuf};
use ureq::http::HeaderValue;

/// It holds what the file of `--push-credentials` would.
pub const CREDENTIALS_VARIABLE: &str = "RTOP_PUSH_CREDENTIALS";
const MAX_FILE_BYTES: u64 = 16 << 10;

/// Where the secret is. It is one line: `USER:PASSWORD`, or else a token.
pub enum Credentials {
    /// The file is read for each request, so that the secret can be replaced.
    File(PathBuf),
    Environment,
}

pub struct Secret {
    pub header: HeaderValue,
    /// The forms in which a server might repeat it.
    forms: [String; 2],
}

impl Credentials {
    /// `None` if there are none.
    pub(super) fn read(&self) -> Result<Option<Secret>, String> {
        let (source, secret) = match self {
            Credentials::File(path) => (text::from_path(path), read_file(path)),
            Credentials::Environment => match std::env::var_os(CREDENTIALS_VARIABLE) {
                Some(value) if !value.is_empty() => (
                    CREDENTIALS_VARIABLE.into(),
                    Ok(value.to_string_lossy().into_owned()),
                ),
                _ => return Ok(None),
            },
        };

        let secret = secret.and_then(|text| Secret::parse(text.trim()));
        let explain = |why| format!("cannot use the credentials in {source}: {why}");
        secret.map(Some).map_err(explain)
    }
}

fn read_file(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    sys::fs::open_regular(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| sys::reason(&error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("the file is larger than 16 KiB".into());
    }

    // The decoder heeds a byte order mark, be it UTF-8's or UTF-16's.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

impl Secret {
    fn parse(line: &str) -> Result<Secret, String> {
        const EXPECTED: &str = "expected one line of UTF-8 with USER:PASSWORD or a token";
        let is_odd = |it: char| it.is_control() || it == char::REPLACEMENT_CHARACTER;
        if line.is_empty() || line.contains(is_odd) {
            return Err(EXPECTED.into());
        }

        let (scheme, plain, sent) = match line.split_once(':') {
            // Some services take a key in the place of the user.
            Some((key, "")) => ("Basic", key, BASE64_STANDARD.encode(line)),
            Some((_, password)) => ("Basic", password, BASE64_STANDARD.encode(line)),
            None if line.bytes().all(|it| it.is_ascii_graphic()) => ("Bearer", line, line.into()),
            None => return Err(EXPECTED.into()),
        };
        let mut header = HeaderValue::try_from(format!("{scheme} {sent}")).map_err(|_| EXPECTED)?;
        header.set_sensitive(true);
        Ok(Secret {
            header,
            forms: [sent, plain.into()],
        })
    }

    /// A server's answer without the secret.
    pub fn hide_in(&self, answer: String) -> String {
        let forms = self.forms.iter().filter(|form| !form.is_empty());
        forms.fold(answer, |answer, form| answer.replace(form, "[hidden]"))
    }
}
