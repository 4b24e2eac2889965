//! Where the shared key comes from.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use caloris_fabric::SharedKey;

use super::{Config, invalid};
use crate::Result;

impl Config {
    /// White space around the secret does not count, since editors and `echo` add it.
    pub(super) fn key(&self) -> Result<Option<SharedKey>> {
        const VARIABLE: &str = "CALORIS_KEY";
        let (source, secret) = match (&self.key_file, std::env::var_os(VARIABLE)) {
            (Some(path), _) => (format!("`key_file` {}", path.display()), read_key(path)),
            (None, Some(secret)) => (VARIABLE.into(), Ok(secret.into_encoded_bytes())),
            (None, None) => return Ok(None),
        };
        let key = secret
            .map_err(invalid)
            .and_then(|secret| SharedKey::new(secret.trim_ascii()).map_err(invalid));
        key.map(Some).map_err(|error| error.during(source))
    }
}

/// It is bounded, in case the path is that of a device.
fn read_key(path: &Path) -> std::io::Result<Vec<u8>> {
    const LONGEST: usize = 64 << 10;
    let mut secret = Vec::new();
    match File::open(path)?.take(LONGEST as u64 + 1).read_to_end(&mut secret)? {
        ..=LONGEST => Ok(secret),
        _ => Err(std::io::Error::other(format!("a key has at most {LONGEST} bytes"))),
    }
}
