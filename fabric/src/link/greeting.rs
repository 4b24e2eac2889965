//! How a link opens: each side sends the preamble, then the dialler greets and the listener answers.

use bytes::{Buf, BufMut};

use crate::{Address, Credentials, Error, ErrorKind, PeerId};

const MAGIC: &[u8; 8] = b"caloris\0";
/// The newest and the oldest wire version that this code speaks.
const VERSION: u16 = 1;
const OLDEST_VERSION: u16 = 1;
const PREAMBLE: usize = 12;
pub(crate) const MAX_HELLO: usize = 1024;

/// What is known of the peer of an open link.
#[derive(Debug)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Which life of which endpoint it is.
    pub id: PeerId,
    /// Where it listens, if it does.
    pub address: Option<Address>,
    /// Names it for people: an address, or else where it came from.
    pub label: String,
    /// Who runs it, as the kernel says. Only on `sm`.
    pub credentials: Option<Credentials>,
    /// Its [`Settings::hello`](crate::Settings::hello).
    pub hello: Vec<u8>,
    /// The features that both sides have announced.
    #[doc(hidden)]
    pub features: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Dialler = 0,
    Listener = 1,
}

impl Role {
    pub fn other(self) -> Self {
        match self {
            Self::Dialler => Self::Listener,
            Self::Listener => Self::Dialler,
        }
    }
}

/// TCP can connect a socket to itself when nobody listens on a local port.
pub(super) fn met_itself() -> Error {
    Error::new(ErrorKind::Unreachable, "nobody listens there")
}

/// What an endpoint says of itself.
#[derive(Clone, Debug)]
pub(crate) struct Greeting {
    pub id: PeerId,
    pub address: Option<Address>,
    pub hello: Vec<u8>,
    pub features: u64,
}

pub(super) fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &OLDEST_VERSION.to_le_bytes()].concat()
}

/// The preamble's length, or `None` if it has not all arrived.
pub(super) fn check_preamble(bytes: &[u8]) -> Result<Option<usize>, Error> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        let start = bytes[..bytes.len().min(16)].escape_ascii();
        let message = format_args!("the peer does not speak caloris: it began with \"{start}\"");
        return Err(Error::new(ErrorKind::Protocol, message));
    }
    let Some(mut versions) = bytes.get(MAGIC.len()..PREAMBLE) else { return Ok(None) };
    let (newest, oldest) = (versions.get_u16_le(), versions.get_u16_le());
    if newest < OLDEST_VERSION || oldest > VERSION {
        let message = format_args!(
            "the peer speaks wire versions {oldest} to {newest}, and this side {OLDEST_VERSION} to {VERSION}"
        );
        return Err(Error::new(ErrorKind::Protocol, message));
    }
    Ok(Some(PREAMBLE))
}

impl Greeting {
    pub(super) fn encode(&self, role: Role) -> Vec<u8> {
        let address = self.address.as_ref().map(Address::to_string).unwrap_or_default();
        let mut out = vec![role as u8];
        out.put_u64_le(self.id.0);
        for field in [address.as_bytes(), &self.hello] {
            out.put_u16_le(field.len() as u16);
            out.put_slice(field);
        }
        if self.features != 0 {
            out.put_u64_le(self.features);
        }
        out
    }

    /// Bytes after the known fields are ignored, so that the greeting can grow.
    pub(super) fn decode(mut body: &[u8], own_role: Role) -> Result<Self, Error> {
        let malformed = || Error::protocol("its greeting is malformed");
        if body.try_get_u8().map_err(|_| malformed())? == own_role as u8 {
            return Err(met_itself());
        }
        let id = PeerId(body.try_get_u64_le().map_err(|_| malformed())?);
        let mut field = || {
            let len = body.try_get_u16_le().ok()?;
            body.split_off(..usize::from(len)).filter(|field| field.len() <= MAX_HELLO)
        };
        let (address, hello) = field().zip(field()).ok_or_else(malformed)?;
        let address = str::from_utf8(address).ok().and_then(|text| Address::of_peer(text).ok());
        Ok(Self {
            id,
            address,
            hello: hello.to_vec(),
            features: body.try_get_u64_le().unwrap_or(0),
        })
    }
}
