//! Settings as JSON, with errors that say what to change.

use std::path::Path;

use serde_json::{Map, Value};

use super::{Config, ThreadPoolConfig, invalid, margo};
use crate::{Error, Result};

/// The text of a file as people save it.
pub(super) fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path)?;
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) || bytes.contains(&0) {
        return Err(invalid("the file seems to be UTF-16; save it as UTF-8"));
    }
    String::from_utf8(bytes)
        .map_err(|cause| invalid(format_args!("the file is not UTF-8: {cause}")))
}

pub(super) fn object(text: &str) -> Result<Map<String, Value>> {
    match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(invalid("the settings have to be a JSON object, in braces")),
        Err(cause) => {
            let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
            let hint = match line.as_bytes().get(cause.column().saturating_sub(1)) {
                _ if text.trim_start_matches('\u{feff}').trim().is_empty() => {
                    "; it is empty, and `{}` gives the defaults"
                }
                Some(b'/' | b'#') => "; JSON has no comments",
                Some(b'\'' | 0xe2) => "; JSON needs plain double quotes",
                _ => "",
            };
            Err(invalid(format_args!("this is not JSON: {cause}{hint}")))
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
    /// Reads settings from JSON. Each key is a setter's name, and each may be left out.
    pub fn from_json(text: &str) -> Result<Self> {
        let given = object(text)?;
        if let Some(key) = given.keys().find(|key| margo::KEYS.contains(&key.as_str())) {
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
        let parser = &mut serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
        let config: Self = serde_path_to_error::deserialize(parser).map_err(|error| match error
            .path()
            .to_string()
        {
            path if path == "." => invalid(error.inner()),
            path => invalid(format_args!("`{path}`: {}", error.inner())),
        })?;
        config.check().map(|()| config)
    }

    /// Reads settings from a JSON file. Blocks.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read(path)
            .and_then(|text| Self::from_json(&text))
            .map_err(|error: Error| error.during(path.display()))
    }

    /// Every setting, as JSON that [`Config::from_json`] reads again.
    ///
    /// # Panics
    /// If a path is not UTF-8, which no engine accepts.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has only strings for keys")
    }
}
