//! The RPCs that every engine knows. The `caloris` command is their client.

use crate::{Engine, Error, ErrorKind, Result, Rpc};

/// Returns its argument.
pub const PING: Rpc<u64, u64> = Rpc::new(crate::wire::PING);

/// Returns [`Engine::info`] as JSON, unless [`allow_info`](crate::Config::allow_info) is off.
pub const INFO: Rpc<(), String> = Rpc::new("caloris.info");

/// Shuts the engine down, if [`allow_shutdown`](crate::Config::allow_shutdown) is on.
pub const SHUTDOWN: Rpc<(), ()> = Rpc::new("caloris.shutdown");

/// Asks what kind of service a provider is. A provider that wants to say handles this itself.
pub const IDENTITY: Rpc<(), String> = Rpc::new("caloris.identity");

pub(crate) const STREAM_TURN: &str = "caloris.stream.turn";

/// Later versions may add built-in RPCs, so a user can take or remove none of their names.
pub(crate) fn is_reserved(name: &str) -> bool {
    name.starts_with("caloris.") && name != IDENTITY.name()
}

pub(crate) fn register(engine: &Engine) -> Result<()> {
    let denied = |setting| {
        Error::new(ErrorKind::Denied, format_args!("the peer does not allow it: {setting}"))
    };
    engine.handle(PING.built_in(), |value| value)?;
    engine.handle_deferred(INFO.built_in(), move |request, (), responder| {
        match request.engine() {
            engine if engine.common().config.secrecy => responder.refuse(denied("`secrecy` is on")),
            engine if engine.common().config.allow_info => {
                responder.reply(&engine.info().to_json())
            }
            _ => responder.refuse(denied("`allow_info` is off")),
        }
    })?;
    engine.handle_deferred(SHUTDOWN.built_in(), move |request, (), responder| {
        match request.engine() {
            engine if engine.common().config.allow_shutdown => {
                tracing::info!(peer = %request.caller(), "a peer asks for shutdown");
                engine.shutdown();
                responder.reply(&());
            }
            _ => responder.refuse(denied("`allow_shutdown` is off")),
        }
    })
}
