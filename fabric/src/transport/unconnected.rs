//! The back end of a link that pauses between two attempts to connect. Nothing moves on it.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::{Capabilities, Origin, Polling, Transport};
use crate::address::Route;
use crate::{Error, LinkId};

const NO_ROUTE: &str = "no route is of this kind";

#[derive(Default)]
pub(super) struct Unconnected;

impl Transport for Unconnected {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            polling: Polling::Needless,
            batch_bytes: usize::MAX,
            max_eager_push: u64::MAX,
            trusted_for: Duration::ZERO,
        }
    }

    fn listen(&mut self, _: &Route) -> Result<Route, Error> {
        unreachable!("{NO_ROUTE}")
    }

    fn listener(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn dial(&mut self, _: LinkId, _: &Route) -> Result<Origin, Error> {
        unreachable!("{NO_ROUTE}")
    }

    fn accept(&mut self, _: LinkId) -> Result<Option<Origin>, Error> {
        Ok(None)
    }

    fn close(&mut self, _: LinkId) {}

    fn read(&mut self, _: LinkId, _: &mut [u8]) -> Result<usize, Error> {
        Ok(0)
    }

    fn write(&mut self, _: LinkId, _: &[IoSlice<'_>]) -> Result<usize, Error> {
        Ok(0)
    }

    fn is_broken(&mut self, _: LinkId) -> bool {
        false
    }

    fn arm(&mut self, _: LinkId, _writing: bool) -> bool {
        true
    }
}
