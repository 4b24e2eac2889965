//! The RPCs that every engine knows. The `caloris` command is their client.

use super::raw::{Description, describe};
use crate::{Engine, Error, ErrorKind, Result, Rpc};

/// Returns its argument.
pub const PING: Rpc<u64, u64> = Rpc::new(crate::wire::PING);

/// Returns [`Engine::info`] as JSON, unless [`allow_info`](crate::Config::allow_info) is off.
pub const INFO: Rpc<(), String> = Rpc::new("caloris.info");

/// Tells the types of the RPCs that have a name, or of all, unless
/// [`allow_info`](crate::Config::allow_info) is off.
pub const DESCRIBE: Rpc<Option<String>, Vec<Description>> = Rpc::new("caloris.describe").evolving();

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
        Error::refused(ErrorKind::Denied, format_args!("the peer does not allow it: {setting}"))
    };
    engine.handle(PING.built_in(), |value| value)?;
    let check_info = move |engine: &Engine| match &engine.common().config {
        config if config.secrecy => Err(denied("`secrecy` is on")),
        config if config.allow_info => Ok(()),
        _ => Err(denied("`allow_info` is off")),
    };
    engine.handle_deferred(INFO.built_in(), move |request, (), responder| {
        match check_info(request.engine()) {
            Ok(()) => responder.reply(&request.engine().info().to_json()),
            Err(why) => responder.send(Err(why)),
        }
    })?;
    engine.handle_deferred(
        DESCRIBE.built_in(),
        move |request, name, responder| match check_info(request.engine()) {
            Ok(()) => responder.reply(&describe(request.engine(), name.as_deref())),
            Err(why) => responder.send(Err(why)),
        },
    )?;
    engine.handle_deferred(SHUTDOWN.built_in(), move |request, (), responder| {
        match request.engine() {
            engine if engine.common().config.allow_shutdown => {
                tracing::info!(peer = %request.caller(), "a peer asks for shutdown");
                engine.shutdown();
                responder.reply(&());
            }
            _ => responder.send(Err(denied("`allow_shutdown` is off"))),
        }
    })
}
