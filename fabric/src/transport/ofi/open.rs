//! Opening a provider, and telling what it does to the process.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use super::io::Tag;
use super::libfabric::{Info, Port, ProviderDomain, Wanted, survey, with_library};
use super::names::{self, Purpose};
use super::shm;
use crate::address::{Host, OfiRoute, Route};
use crate::memory::Device;
use crate::{Address, Error, ErrorKind, PeerId, Settings, TransportInfo, sys};

/// The length of the file that `shm` makes for an endpoint, with its default settings.
const SHM_FILE: usize = 16 << 20;

/// A provider's domain and first endpoint, open but with no back end around them yet.
pub(crate) struct Provider {
    pub(super) port: Port<Tag>,
    pub info: TransportInfo,
}

impl Provider {
    /// The provider for the first `ofi+` route, if there is one. To dial, one that cannot be
    /// opened gives way to the address's other routes.
    pub fn for_address(
        address: &Address,
        purpose: Purpose,
        settings: &Settings,
        id: PeerId,
    ) -> Result<Option<Self>, Error> {
        let (mut failure, mut has_other) = (None, false);
        for route in &address.routes {
            let Route::Ofi(route) = route else {
                has_other |= address.leads_from_here(route);
                continue;
            };
            match Self::new(route, purpose, settings, id) {
                Err(error) if purpose == Purpose::Dial => failure = failure.or(Some(error)),
                opened => return opened.map(Some),
            }
        }
        match failure {
            Some(error) if !has_other => return Err(error),
            Some(error) => tracing::warn!(%error, "only the address's other routes are used"),
            None => {}
        }
        Ok(None)
    }

    fn new(
        route: &OfiRoute,
        purpose: Purpose,
        settings: &Settings,
        id: PeerId,
    ) -> Result<Self, Error> {
        let wanted = names::wanted(route, purpose)?;
        let opened = with_library(&settings.libfabric, |library| {
            let before = kindred_threads();
            let (mut info, attrs) = Info::negotiate(library, &wanted)?;
            if settings.secrecy && attrs.quirks.is_rdma {
                let why = "`secrecy` cannot be kept on an RDMA adapter, which lets peers read even the buffers of messages; use `tcp`";
                return Err(Error::new(ErrorKind::Unsupported, why));
            }
            if attrs.quirks.is_shm {
                sys::check_file_size(SHM_FILE).map_err(|cause| {
                    Error::os(ErrorKind::Exhausted, "it needs a file of 16 MiB", cause)
                })?;
                let name = match &route.host {
                    Host::Name(name) if purpose == Purpose::Listen => name.clone(),
                    _ => format!("caloris-{}-{id:?}", std::process::id()),
                };
                let name = format!("{}{name}", shm::PREFIX);
                if !shm::is_unused(name.as_bytes()) {
                    return Err(Error::new(
                        ErrorKind::AddressInUse,
                        "`shm` cannot use a name twice in one process",
                    ));
                }
                info.set_source(&name);
            }
            let port = Port::open(ProviderDomain::open(info, attrs)?)?;
            let info =
                describe(&port, library.version, kindred_threads().difference(&before).count());
            Ok(Self { port, info })
        });
        opened.map_err(|error| {
            error.clone().recast(error.kind(), format_args!("cannot open `{route}`"))
        })
    }

    pub fn device(&self) -> Arc<dyn Device> {
        self.port.domain().clone()
    }
}

/// A new thread takes the name of the one that starts it.
fn kindred_threads() -> BTreeSet<OsString> {
    let own = std::fs::read("/proc/thread-self/comm").ok();
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    threads
        .filter(|thread| std::fs::read(thread.path().join("comm")).ok() == own)
        .map(|thread| thread.file_name())
        .collect()
}

/// The spellings that libfabric takes.
fn is_true(setting: &str) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| setting.eq_ignore_ascii_case(word))
}

fn describe(port: &Port<Tag>, version: u32, threads: usize) -> TransportInfo {
    let attrs = port.attrs();
    let mut notes =
        vec![format!("libfabric {}.{}, domain {}", version >> 16, version & 0xffff, attrs.domain)];
    notes.push(format!(
        "injects {} bytes, and reads up to {} MiB at once",
        attrs.inject_size,
        (attrs.max_message >> 20).min(8)
    ));
    notes.extend(attrs.refused.iter().map(|what| format!("it refuses {what}")));
    notes.extend(attrs.why_one_shard().map(|why| format!("it serves one shard, since {why}")));
    if attrs.quirks.is_fragile {
        notes.push("it crashes if it is restarted on a port that its old peers still send to; pick a new one".into());
    }
    let setting = |name| std::env::var(name).unwrap_or_default();
    if attrs.quirks.crashes_on_unread_packets && !is_true(&setting("FI_OFI_RXM_USE_SRX")) {
        let note = "it can crash if a message arrives as a connection closes; FI_OFI_RXM_USE_SRX=1 stops that";
        tracing::warn!(provider = attrs.provider, "{note}");
        notes.push(note.into());
    }
    if attrs.quirks.is_rdma
        && setting("FI_MR_CACHE_MAX_COUNT") != "0"
        && setting("FI_MR_CACHE_MONITOR") != "disabled"
    {
        notes.push("its own registration cache patches libc or starts a thread, and may make keys writable; FI_MR_CACHE_MAX_COUNT=0 stops that at no cost".into());
    } else if threads > 0 {
        notes
            .push("it starts threads even under manual progress, and no setting stops that".into());
    }
    if threads > 0 {
        tracing::warn!(
            provider = attrs.provider,
            threads,
            ?notes,
            "the provider has started threads"
        );
    }
    TransportInfo {
        name: format!("ofi+{}", attrs.provider),
        threads,
        can_sleep: port.wait_fd().is_some(),
        notes,
    }
}

/// Each provider on this host, and why it cannot serve if it cannot.
pub(crate) fn providers(library: &Path) -> Result<Vec<(String, Option<&'static str>)>, Error> {
    with_library(library, |library| Ok(survey(library, &Wanted::default())))
}
