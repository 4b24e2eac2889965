//! Opening a provider, and telling what it does to the process.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use super::io::Tag;
use super::libfabric::{AuthKey, Info, Port, ProviderDomain, Wanted, survey, with_library};
use super::names::{self, Purpose};
use super::notes::describe;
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
        let wanted = names::wanted(route, purpose, settings.adapter.as_deref())?;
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
            if attrs.quirks.is_slingshot {
                let variable = |name: &str| std::env::var(name).ok();
                let key = AuthKey::find(settings.auth_key.as_deref(), &attrs.domain, variable)?;
                key.into_iter().for_each(|key| info.set_auth_key(key));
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

/// Each provider on this host, and why it cannot serve if it cannot.
pub(crate) fn providers(library: &Path) -> Result<Vec<(String, Option<&'static str>)>, Error> {
    with_library(library, |library| Ok(survey(library, &Wanted::default())))
}
