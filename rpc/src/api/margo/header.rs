//! What Margo puts before arguments and replies, as of its release 0.14.

use serde::{Serialize, Serializer};

use crate::raw::{Arguments, Payload, Reply};
use crate::{EncodesAs, Error, Result, Value};

/// In place of the id of the call that this one is made for.
const NO_PARENT: u64 = 0xffff;
const HG_SUCCESS: i32 = 0;

struct WithHeader<'a, H, T>(H, &'a T);

impl<H: Serialize, T: Serialize> Serialize for WithHeader<'_, H, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.0, self.1).serialize(serializer)
    }
}

impl<H: Serialize, T: Serialize> EncodesAs<(H, T)> for WithHeader<'_, H, T> {}

/// The engine checks the length as it sends.
fn encode<H: Value, T: Value>(header: H, value: &T) -> Result<Payload> {
    Payload::encode::<(H, T)>(&WithHeader(header, value), isize::MAX as usize)
}

pub(super) fn encode_arguments<A: Value>(arguments: &A) -> Result<Payload> {
    encode(NO_PARENT, arguments)
}

pub(super) fn decode_arguments<A: Value>(bytes: Arguments<'_>) -> Result<A> {
    bytes.decode().map(|(_parent, arguments): (u64, A)| arguments)
}

pub(super) fn encode_reply<R: Value>(reply: &R) -> Result<Payload> {
    encode(HG_SUCCESS, reply)
}

pub(super) fn decode_reply<R: Value>(bytes: Reply) -> Result<R> {
    match bytes.first_chunk().map(|code| i32::from_le_bytes(*code)) {
        Some(HG_SUCCESS) | None => bytes.decode().map(|(_code, reply): (i32, R)| reply),
        // Margo sends one when it cannot start the handler.
        Some(code) => Err(Error::handler(format_args!("Margo answered with `hg_return_t` {code}"))),
    }
}
