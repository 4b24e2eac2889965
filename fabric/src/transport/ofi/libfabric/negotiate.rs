//! Finding a provider: ask for the least, take what is offered, and say what was refused.

use std::collections::BTreeSet;
use std::ffi::{CString, c_int};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::ptr::{self, NonNull};

use super::abi::*;
use super::adapters;
use super::library::{Library, text};
use super::quirks::{MultiReceive, Quirks};
use super::slingshot::AuthKey;
use crate::{Error, ErrorKind};

/// The longest packet: just under what `rxm` sends without a rendezvous.
pub const PACKET: usize = 16_000;
/// A buffer for many messages is released when less than this is left of it. It is the default of `rxm`.
pub const LEAST_ROOM: usize = 16 << 10;

/// Where an endpoint is to be.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub provider: String,
    pub domain: Option<String>,
    pub source: Option<SocketAddr>,
    /// On Slingshot, the number that gives it a fixed address on its adapter.
    pub process_id: Option<u16>,
}

/// One thing to ask of a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hint {
    Datagrams,
    Messages,
    Modes,
    ManualProgress,
    Domain,
    Source,
    RemoteReads,
    ThreadSafety,
    FullQueues,
    MultiReceive,
    LongInjects,
}

const REQUIRED: [(Hint, &str); 6] = [
    (Hint::Datagrams, "reliable datagram endpoints (FI_EP_RDM)"),
    (Hint::Messages, "messages (FI_MSG)"),
    (Hint::Modes, "to do without a mode that caloris lacks"),
    (Hint::ManualProgress, "manual progress (FI_PROGRESS_MANUAL)"),
    (Hint::Domain, "that domain"),
    (Hint::Source, "that address"),
];

const PREFERRED: [(Hint, &str); 3] = [
    (Hint::FullQueues, "FI_RM_ENABLED, so a full queue may end a connection"),
    (Hint::RemoteReads, "FI_RMA, so bulk data travels in messages"),
    (
        Hint::ThreadSafety,
        "FI_THREAD_SAFE, so registering memory holds up progress, and shards take turns",
    ),
];

/// These only make it faster, so a refusal is not reported.
const OPTIONAL: [Hint; 2] = [Hint::MultiReceive, Hint::LongInjects];

/// A list of `fi_info` from the library.
pub struct Info {
    pub library: Library,
    list: NonNull<fi_info>,
    /// The entry of the list that is used.
    chosen: NonNull<fi_info>,
}

// SAFETY: it is plain data on the heap, which only its owner touches.
unsafe impl Send for Info {}

/// What a provider offers and demands.
#[derive(Clone, Debug)]
pub struct Attributes {
    pub provider: String,
    pub quirks: Quirks,
    pub domain: String,
    pub major_version: u32,
    pub can_read: bool,
    pub has_multi_receive: bool,
    pub is_thread_safe: bool,
    pub has_ip_addresses: bool,
    pub inject_size: usize,
    pub max_message: usize,
    pub max_receives: usize,
    pub(super) mr_mode: c_int,
    pub(super) key_size: usize,
    /// The preferences that it refused, each with its consequence.
    pub refused: Vec<&'static str>,
}

impl Attributes {
    /// The provider at the bottom of the stack.
    pub fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    pub fn needs_local_registration(&self) -> bool {
        self.mr_mode & FI_MR_LOCAL != 0
    }

    /// Whether a region is good on only one endpoint.
    pub fn binds_regions(&self) -> bool {
        self.mr_mode & FI_MR_ENDPOINT != 0
    }

    /// Why its domain can have only one endpoint, if that is so.
    pub fn why_one_shard(&self) -> Option<&'static str> {
        if self.binds_regions() {
            Some("it binds each key to one endpoint (FI_MR_ENDPOINT)")
        } else {
            self.quirks.is_shm.then_some("its endpoints in one process can crash each other")
        }
    }
}

fn duplicate(text: &str) -> *mut libc::c_char {
    let text = CString::new(text).unwrap_or_default();
    // SAFETY: it is a C string. `fi_freeinfo` will `free` the copy.
    unsafe { libc::strdup(text.as_ptr()) }
}

impl Info {
    fn new(library: Library, list: NonNull<fi_info>) -> Self {
        Self { library, list, chosen: list }
    }

    fn ask(library: Library, wanted: &Wanted, asked: &[Hint]) -> Option<Self> {
        let has = |hint| asked.contains(&hint);
        let source = wanted.source.filter(|_| has(Hint::Source));
        let name = match (source, wanted.process_id.filter(|_| has(Hint::Source))) {
            (Some(source), _) => [Some(source.ip().to_string()), Some(source.port().to_string())],
            (None, Some(id)) => [wanted.domain.clone(), Some(id.to_string())],
            (None, None) => [None, None],
        };
        let [node, service] = name.map(|text| CString::new(text?).ok());
        let [node, service] =
            [&node, &service].map(|text| text.as_ref().map_or(ptr::null(), |text| text.as_ptr()));
        let mut found = ptr::null_mut();
        // SAFETY: `fi_dupinfo(NULL)` makes zeroed hints with every attribute structure in place.
        unsafe {
            let hints = Self::new(library, NonNull::new((library.dupinfo)(ptr::null()))?);
            let (info, domain) = (&mut *hints.list.as_ptr(), &mut *hints.list.as_ref().domain_attr);
            if !wanted.provider.is_empty() {
                (*info.fabric_attr).prov_name = duplicate(&wanted.provider);
            }
            info.mode =
                if has(Hint::Modes) { FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV } else { u64::MAX };
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            domain.threading = FI_THREAD_DOMAIN;
            for hint in asked {
                match (hint, &wanted.domain, source) {
                    (Hint::Datagrams, ..) => (*info.ep_attr).r#type = FI_EP_RDM,
                    (Hint::Messages, ..) => info.caps |= FI_MSG | FI_SEND | FI_RECV,
                    (Hint::ManualProgress, ..) => {
                        (domain.data_progress, domain.control_progress) =
                            (FI_PROGRESS_MANUAL, FI_PROGRESS_MANUAL);
                    }
                    (Hint::Domain, Some(name), _) => domain.name = duplicate(name),
                    (Hint::Source, _, Some(at)) => {
                        info.addr_format =
                            if at.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 }
                    }
                    (Hint::RemoteReads, ..) => info.caps |= FI_RMA | FI_READ | FI_REMOTE_READ,
                    (Hint::FullQueues, ..) => domain.resource_mgmt = FI_RM_ENABLED,
                    (Hint::ThreadSafety, ..) => domain.threading = FI_THREAD_SAFE,
                    (Hint::MultiReceive, ..) => info.caps |= FI_MULTI_RECV,
                    (Hint::LongInjects, ..) => (*info.tx_attr).inject_size = PACKET,
                    _ => {}
                }
            }
            let flags = if service.is_null() { 0 } else { FI_SOURCE };
            let status =
                (library.getinfo)(library.api_version(), node, service, flags, info, &mut found);
            NonNull::new(found).filter(|_| status == 0).map(|list| Self::new(library, list))
        }
    }

    pub fn negotiate(library: Library, wanted: &Wanted) -> Result<(Self, Attributes), Error> {
        let (required, preferred) = (REQUIRED.map(|it| it.0), PREFERRED.map(|it| it.0));
        let ask = |asked: Vec<Hint>| Some((Self::ask(library, wanted, &asked)?, asked));
        let (first, left) = match ask([&required[..], &preferred].concat()) {
            Some(all) => (all, OPTIONAL.to_vec()),
            None => {
                let least = ask(required.to_vec()).ok_or_else(|| nothing_fits(library, wanted))?;
                (least, [&preferred[..], &OPTIONAL].concat())
            }
        };
        let (mut info, granted) = left.into_iter().fold(first, |best, hint| {
            // What is optional must not lead to another provider than a peer without it would get.
            let is_fair = |(other, _): &(Self, _)| {
                !OPTIONAL.contains(&hint) || names(other.chosen) == names(best.0.chosen)
            };
            ask([&best.1[..], &[hint]].concat()).filter(is_fair).unwrap_or(best)
        });
        info.choose_adapter();
        Ok(info.with_attributes(&granted))
    }

    /// Among the entries that differ from the first only in their adapter.
    fn choose_adapter(&mut self) {
        let (provider, ..) = names(self.list);
        if !Quirks::of(&provider).is_rdma {
            return;
        }
        // SAFETY: each is an entry of the list.
        let entry = |entry: &NonNull<fi_info>| unsafe { entry.as_ref() };
        let all = std::iter::successors(Some(self.list), |it| NonNull::new(entry(it).next));
        let mut entries: Vec<_> = all.filter(|it| names(*it).0 == provider).collect();
        // `verbs` also offers adapters that have no IP address, in a form that peers cannot name.
        let format = entries.iter().map(|it| entry(it).addr_format).find(|it| is_ip(*it));
        entries.retain(|it| format.is_none_or(|format| entry(it).addr_format == format));
        let (fabric, mut seen) = (names(entries[0]).1, BTreeSet::new());
        entries.retain(|it| names(*it).1 == fabric && seen.insert(names(*it).2));
        let folders: Vec<_> = entries.iter().map(|it| device_folder(entry(it))).collect();
        self.chosen = entries[adapters::choose(&folders)];
    }

    fn with_attributes(self, granted: &[Hint]) -> (Self, Attributes) {
        // SAFETY: an entry from `fi_getinfo` has every attribute structure.
        let attrs = unsafe {
            let info = self.chosen.as_ref();
            let provider = text((*info.fabric_attr).prov_name);
            let quirks = Quirks::of(&provider);
            Attributes {
                quirks,
                has_multi_receive: granted.contains(&Hint::MultiReceive)
                    && quirks.multi_receive != MultiReceive::Avoided,
                provider,
                domain: text((*info.domain_attr).name),
                major_version: self.library.version >> 16,
                can_read: granted.contains(&Hint::RemoteReads),
                is_thread_safe: granted.contains(&Hint::ThreadSafety),
                has_ip_addresses: is_ip(info.addr_format),
                inject_size: (*info.tx_attr).inject_size,
                max_message: (*info.ep_attr).max_msg_size,
                max_receives: (*info.rx_attr).size,
                mr_mode: (*info.domain_attr).mr_mode,
                key_size: (*info.domain_attr).mr_key_size,
                refused: PREFERRED
                    .iter()
                    .filter(|(hint, _)| !granted.contains(hint))
                    .map(|(_, what)| *what)
                    .collect(),
            }
        };
        (self, attrs)
    }

    /// Names the endpoint, for a provider whose addresses are strings.
    pub fn set_source(&mut self, name: &str) {
        // SAFETY: the old address is from `malloc` or null, as the new one is.
        unsafe {
            let info = self.chosen.as_mut();
            libc::free(std::mem::replace(&mut info.src_addr, duplicate(name).cast()));
            info.src_addrlen = name.len() + 1;
        }
    }

    /// Lets the system choose the port of the next endpoint, if the addresses have ports.
    pub fn clear_source_port(&mut self) {
        // SAFETY: in these formats the address is a `sockaddr`, whose second `u16` is the port.
        unsafe {
            let info = self.chosen.as_mut();
            if is_ip(info.addr_format) && !info.src_addr.is_null() {
                info.src_addr.cast::<u16>().add(1).write(0);
            }
        }
    }

    pub fn set_auth_key(&mut self, key: AuthKey) {
        // SAFETY: the old key is from `malloc` or null, as the new one is, which has room for it.
        unsafe {
            let domain = &mut *self.chosen.as_mut().domain_attr;
            if let Some(copy) = NonNull::new(libc::calloc(1, size_of::<AuthKey>())) {
                copy.cast().write(key);
                libc::free(std::mem::replace(&mut domain.auth_key, copy.as_ptr()));
                domain.auth_key_size = size_of::<AuthKey>();
            }
        }
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.chosen.as_ptr()
    }
}

fn is_ip(format: u32) -> bool {
    matches!(format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6)
}

/// Those of the provider, the fabric and the domain of an entry in a list that is alive.
fn names(entry: NonNull<fi_info>) -> (String, String, String) {
    // SAFETY: an entry has these structures, and their names are null or C strings.
    unsafe {
        let (fabric, domain) = (&*entry.as_ref().fabric_attr, &*entry.as_ref().domain_attr);
        (text(fabric.prov_name), text(fabric.name), text(domain.name))
    }
}

/// Where sysfs describes an entry's adapter. `verbs` tells its PCI address only since 2.4.
fn device_folder(entry: &fi_info) -> Option<PathBuf> {
    // SAFETY: each pointer is null or part of the entry.
    let (bus, name) = unsafe {
        let nic = entry.nic.as_ref()?;
        (nic.bus_attr.as_ref(), nic.device_attr.as_ref().map(|device| text(device.name)))
    };
    let folder = match bus.filter(|bus| bus.bus_type == FI_BUS_PCI).map(|bus| &bus.attr) {
        Some(fi_pci_attr { domain_id: domain, bus_id: bus, device_id: device, function_id }) => {
            format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.{function_id:x}")
        }
        None => format!("/sys/class/infiniband/{}/device", name?),
    };
    Some(folder.into())
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list is the library's, and nothing refers to it any more.
        unsafe { (self.library.freeinfo)(self.list.as_ptr()) };
    }
}

/// Each provider on this host, with the first requirement that it refuses.
pub fn survey(library: Library, wanted: &Wanted) -> Vec<(String, Option<&'static str>)> {
    let mut names = BTreeSet::new();
    let mut all = ptr::null_mut();
    // SAFETY: without hints it lists everything, in a list that is walked before it is freed.
    unsafe {
        (library.getinfo)(
            library.api_version(),
            ptr::null(),
            ptr::null(),
            0,
            ptr::null(),
            &mut all,
        );
        let _owned = NonNull::new(all).map(|list| Info::new(library, list));
        for info in std::iter::successors(all.as_ref(), |info| info.next.as_ref()) {
            names.insert(text((*info.fabric_attr).prov_name));
        }
    }
    let asked = REQUIRED.map(|(hint, _)| hint);
    let verdict = |provider: String| {
        let wanted = Wanted { provider, ..wanted.clone() };
        let refused =
            (0..asked.len()).find(|last| Info::ask(library, &wanted, &asked[..=*last]).is_none());
        (wanted.provider, refused.map(|index| REQUIRED[index].1))
    };
    names.into_iter().map(verdict).collect()
}

fn nothing_fits(library: Library, wanted: &Wanted) -> Error {
    // `verbs` binds the port as it looks for a match.
    let on_any_port =
        Wanted { source: wanted.source.map(|at| SocketAddr::new(at.ip(), 0)), ..wanted.clone() };
    if on_any_port.source != wanted.source
        && Info::ask(library, &on_any_port, &REQUIRED.map(|(hint, _)| hint)).is_some()
    {
        return Error::new(ErrorKind::AddressInUse, "the port is already in use");
    }
    let verdicts = survey(library, wanted).into_iter().map(|(provider, refused)| match refused {
        Some(what) => format!("`{provider}` refuses {what}"),
        None => format!("`{provider}` would do"),
    });
    let (major, minor, verdicts) =
        (library.version >> 16, library.version & 0xffff, verdicts.collect::<Vec<_>>().join(", "));
    let message = format!(
        "libfabric {major}.{minor} has no provider `{}` that fits. Of those on this host, {verdicts}",
        wanted.provider
    );
    Error::new(ErrorKind::Unsupported, message)
}
