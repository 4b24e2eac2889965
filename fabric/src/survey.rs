//! Which transports work on this host.

use crate::transport::ofi;
use crate::{Endpoint, Error, ErrorKind, Settings, TransportInfo};

/// Opens each transport and provider on this host in turn, and tells how that went. Blocks.
pub fn survey(settings: &Settings) -> Vec<(String, Result<TransportInfo, Error>)> {
    let open = |name: &str| {
        Ok(Endpoint::listen(&name.parse()?, settings.clone())?.transports()[0].clone())
    };
    let mut all = vec![("sm".to_owned(), open("sm")), ("tcp".to_owned(), open("tcp://127.0.0.1"))];
    match ofi::providers(&settings.libfabric) {
        Ok(providers) => all.extend(providers.into_iter().map(|(provider, refused)| {
            let name = format!("ofi+{provider}");
            let is_software =
                ["tcp", "udp", "sockets", "net"].iter().any(|core| provider.starts_with(core));
            let local = if is_software { format!("{name}://127.0.0.1") } else { name.clone() };
            let refusal =
                |what| Err(Error::new(ErrorKind::Unsupported, format_args!("it refuses {what}")));
            let result = refused.map_or_else(|| open(&local), refusal);
            (name, result)
        })),
        Err(missing) => all.push(("ofi".into(), Err(missing))),
    }
    all
}
