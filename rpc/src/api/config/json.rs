//! Settings as JSON, with errors that say what to change.

use std::path::Path;

use jsonc_parser::errors::ParseError;
use jsonc_parser::{ParseOptions, parse_to_serde_value};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::{Config, ThreadPoolConfig, invalid, margo};
use crate::{Error, Printable, Result};

pub(super) const NOT_AN_OBJECT: &str = "the settings have to be a JSON object, in braces";

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path)?;
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) || bytes.contains(&0) {
        return Err(invalid("the file seems to be UTF-16; save it as UTF-8"));
    }
    Ok(bytes)
}

/// An error names the file.
fn with_text<T>(path: &Path, interpret: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let not_utf8 = |cause| invalid(format_args!("the file is not UTF-8: {cause}"));
    read(path)
        .and_then(|bytes| String::from_utf8(bytes).map_err(not_utf8))
        .and_then(|text| interpret(&text))
        .map_err(|error: Error| error.during(path.display()))
}

/// Reads JSON that may have comments and trailing commas. Empty text is null.
pub(super) fn parse(text: &str) -> Result<Value> {
    let text = text.trim_start_matches('\u{feff}');
    deserialize(text).map_err(|cause| {
        let hint = match text.get(cause.range().start..).and_then(|rest| rest.chars().next()) {
            Some('#') => "; a comment starts with `//`",
            Some('“' | '”' | '„' | '‘' | '’') => "; JSON needs plain double quotes",
            _ => "",
        };
        invalid(format_args!("this is not JSON: {cause}{hint}"))
    })
}

fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T, ParseError> {
    let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
    parse_to_serde_value(text.trim_start_matches('\u{feff}'), &options)
}

/// A `Config` whose errors name the key.
struct Keyed(Config);

impl<'de> Deserialize<'de> for Keyed {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        serde_path_to_error::deserialize(from).map(Self).map_err(|error| {
            match error.path().to_string().as_str() {
                "." => D::Error::custom(error.inner()),
                path => D::Error::custom(format_args!("`{path}`: {}", error.inner())),
            }
        })
    }
}

/// `"5M"` is a valid duration, but whoever writes it probably means minutes.
fn warn_of_months(given: &Map<String, Value>) {
    for (key, value) in given.iter().filter(|(key, _)| key.ends_with("_timeout")) {
        if let Some(text) =
            value.as_str().filter(|text| text.contains('M') || text.contains("month"))
        {
            tracing::warn!("`{key}` is in months: \"{}\"; minutes are `m`", Printable(text));
        }
    }
}

/// `known` is a value that has every key.
fn check_keys(
    given: &Map<String, Value>,
    known: &impl serde::Serialize,
    within: &str,
) -> Result<()> {
    let Ok(Value::Object(known)) = serde_json::to_value(known) else { return Ok(()) };
    let Some(unknown) = given.keys().find(|key| !known.contains_key(*key)) else { return Ok(()) };
    let likeness =
        |key: &&String| (strsim::jaro_winkler(key, &unknown.to_lowercase()) * 1e6) as u32;
    let nearest = known.keys().max_by_key(likeness).map_or("", String::as_str);
    Err(invalid(format_args!(
        "unknown key `{within}{}`; did you mean `{nearest}`?",
        unknown.escape_debug()
    )))
}

impl Config {
    /// Reads settings from JSON, which may have comments and trailing commas. Each key is a setter's
    /// name, and each may be left out. What is valid but doubtful gets a warning through `tracing`.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::unchecked(text).and_then(|config| config.check_file().map(|()| config))
    }

    /// The keys are known, but the values may not go together.
    fn unchecked(text: &str) -> Result<Self> {
        let given = match parse(text)? {
            Value::Object(given) => given,
            Value::Null => return Err(invalid("it is empty, and `{}` gives the defaults")),
            _ => return Err(invalid(NOT_AN_OBJECT)),
        };
        if let Some(key) = given.keys().find(|key| margo::is_margo_key(key)) {
            return Err(invalid(format_args!(
                "`{key}` is a key of Margo's; convert the file with `caloris config --from-margo`"
            )));
        }
        check_keys(&given, &Self::default(), "")?;
        for (name, pool) in
            given.get("thread_pools").and_then(Value::as_object).into_iter().flatten()
        {
            pool.as_object().map_or(Ok(()), |pool| {
                check_keys(pool, &ThreadPoolConfig::default(), &format!("thread_pools.{name}."))
            })?;
        }
        // From the text, so that a key that is given twice is noticed.
        let Keyed(config) = deserialize(text).map_err(|error| invalid(error.kind()))?;
        warn_of_months(&given);
        Ok(config)
    }

    /// Reads settings from a JSON file. Blocks.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        with_text(path.as_ref(), Self::from_json)
    }

    /// Takes the settings that a JSON file has, and keeps the others as they are. Blocks.
    pub fn overridden_by(self, path: impl AsRef<Path>) -> Result<Self> {
        with_text(path.as_ref(), |text| {
            let as_json = |config| serde_json::to_value(config).map_err(invalid);
            let (mut merged, file) = (as_json(&self)?, as_json(&Self::unchecked(text)?)?);
            for key in parse(text)?.as_object().into_iter().flat_map(Map::keys) {
                merged[key] = file[key].clone();
            }
            let merged: Self = serde_json::from_value(merged).map_err(invalid)?;
            merged.check_file()?;
            Ok(Self { spawner: self.spawner, network: self.network, ..merged })
        })
    }

    /// Every setting, as JSON that [`Config::from_json`] reads again.
    ///
    /// # Panics
    /// If a path is not UTF-8, which no engine accepts.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has only strings for keys")
    }
}
