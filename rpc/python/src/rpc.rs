//! An RPC with its shapes.

use std::sync::Arc;

use caloris::raw::{self, Description, Shape};
use caloris::{PeerId, Provider};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::error::OrRaise;

#[pyclass(frozen)]
pub struct Rpc {
    pub raw: raw::Rpc,
    pub takes: Arc<Shape>,
    pub returns: Arc<Shape>,
    pub is_channel: bool,
    pub origin: Origin,
}

/// Where its shapes have come from.
#[derive(Clone, Copy)]
pub enum Origin {
    Annotations,
    /// With the peer's id then, unless the connection had ended already.
    Peer(Option<PeerId>),
}

impl Rpc {
    pub fn described(description: &Description, peer: Option<PeerId>) -> caloris::Result<Self> {
        let (takes, returns) = description.shapes()?;
        let (raw, is_channel) = (description.rpc(), description.is_channel);
        let (takes, returns) = (takes.into(), returns.into());
        Ok(Self { raw, takes, returns, is_channel, origin: Origin::Peer(peer) })
    }
}

#[pymethods]
impl Rpc {
    /// The shapes are JSON.
    #[new]
    fn new(
        name: &str,
        provider: u16,
        takes: &str,
        returns: &str,
        is_channel: bool,
    ) -> PyResult<Self> {
        let parse = |json| {
            serde_json::from_str::<Shape>(json)
                .map_err(|why| PyTypeError::new_err(format!("the types of `{name}`: {why}")))
        };
        let (takes, returns) = (parse(takes)?, parse(returns)?);
        let raw = raw::Rpc::new(name).at(Provider(provider)).checked(&takes, &returns);
        Ok(Self {
            raw,
            takes: takes.into(),
            returns: returns.into(),
            is_channel,
            origin: Origin::Annotations,
        })
    }

    /// Whether its reply is a Rust `Result`.
    #[getter]
    fn returns_result(&self) -> bool {
        let Shape::Enum(variants) = self.returns.unnamed() else { return false };
        variants.iter().map(|variant| &variant.name).eq(["Ok", "Err"])
    }

    #[getter]
    pub fn signature(&self) -> String {
        format!("{} -> {}", self.takes, self.returns)
    }
}

/// As JSON.
#[pyfunction]
pub fn remote_bulk_shape(py: Python<'_>) -> PyResult<String> {
    Ok(serde_json::json!(Shape::of::<caloris::RemoteBulk>().or_raise(py)?).to_string())
}
