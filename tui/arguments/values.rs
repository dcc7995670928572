//! The values of options that only rtop has, and how they are written.

use clap::ValueEnum;
use rstack_tools::export::Format;
use std::ops::RangeInclusive;
use std::path::PathBuf;

const RATES_HZ: RangeInclusive<f64> = 0.01..=1e6;

/// One `--export`.
#[derive(Clone)]
pub struct Export {
    pub format: Format,
    /// `None` stands for the format's default path.
    pub path: Option<PathBuf>,
}

/// Parses `FORMAT[=PATH]`.
pub fn parse_export(text: &str) -> Result<Export, String> {
    let (name, path) = match text.split_once('=') {
        Some((name, path)) => (name, Some(path)),
        None => (text, None),
    };

    let ignore_case = true;
    let Ok(format) = Format::from_str(name, ignore_case) else {
        return Err(format!("the formats are {}", format_names().join(", ")));
    };
    if path == Some("") {
        return Err("the path after = is empty".into());
    }

    Ok(Export {
        format,
        path: path.map(PathBuf::from),
    })
}

fn format_names() -> Vec<String> {
    let formats = Format::value_variants().iter();
    formats
        .filter_map(Format::to_possible_value)
        .map(|value| value.get_name().to_owned())
        .collect()
}

pub fn parse_rate(text: &str) -> Result<f64, String> {
    match text.parse() {
        Ok(rate) if RATES_HZ.contains(&rate) => Ok(rate),
        _ => Err("expected a number from 0.01 to 1000000".into()),
    }
}

pub fn parse_byte(text: &str) -> Result<u8, String> {
    let byte = match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let byte = byte.ok().filter(|&byte| byte != 0);
    byte.ok_or("expected a number from 1 to 255, such as 165 or 0xa5".into())
}
