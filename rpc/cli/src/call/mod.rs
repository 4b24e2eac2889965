//! `caloris call`.

mod channel;
mod files;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use caloris::raw::{self, Description, Dynamic, Payload, Shape};
use caloris::{Peer, Printable, Provider, Retry};

use self::files::{Files, Stream};
use crate::client::Server;
use crate::json::{self, AsJson};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    server: Server,
    /// The RPC, as `describe` names it
    name: String,
    /// Its arguments. "@PATH" stands for a file's bytes, and for a descriptor a number stands for
    /// so many bytes of room
    #[arg(default_value = "null", allow_negative_numbers = true)]
    json: String,
    /// The provider that serves it
    #[arg(long, default_value_t = 0, value_name = "N")]
    provider: u16,
    /// Save what the server pushes back, or else the bytes in its reply
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

fn find(peer: &Peer, name: &str, provider: Provider) -> Result<Description> {
    let all = crate::client::describe(peer, Some(name))?;
    let providers = Vec::from_iter(all.iter().map(|rpc| rpc.provider.to_string())).join(", ");
    match all.into_iter().find(|rpc| rpc.provider == provider) {
        Some(rpc) => Ok(rpc),
        None if providers.is_empty() => {
            bail!("{peer} has no RPC `{}`; `caloris describe` lists them", Printable(name))
        }
        None => bail!("provider {provider} lacks it; give --provider, as one of {providers}"),
    }
}

fn parse(text: &str) -> Result<Dynamic> {
    // A shell takes the quotes off.
    if text.starts_with('@') {
        return Ok(Dynamic::Str(text.into()));
    }
    let hint = "the arguments are not JSON (a string needs its own quotes, as in '\"text\"')";
    Ok(json::to_dynamic(serde_json::from_str(text).context(hint)?))
}

fn encode(shape: &Shape, value: &Dynamic, files: &mut Files<'_>) -> caloris::Result<Payload> {
    let limit = files.engine.max_value_bytes();
    Payload::encode_dynamic(shape, value.clone(), limit, |shape, part| {
        files.fill(shape, json::fit(shape, part))
    })
}

pub fn call(options: &Options) -> Result<String> {
    let (value, peer) = (parse(&options.json)?, options.server.peer()?);
    let description = find(&peer, &options.name, Provider(options.provider))?;
    let ((takes, returns), engine) = (description.shapes()?, peer.engine());
    let mut files = Files::new(engine, options.save.as_deref())?;
    let call = |arguments| raw::Call::new(&peer, description.rpc(), arguments);
    let arguments = encode(&takes, &value, &mut files);
    if description.is_channel {
        ensure!(options.save.is_none(), "a channel's values are printed, so --save does not apply");
        // The timeout is for the opening, since a watch has no end.
        let policy = Retry::new(1).attempt_timeout(options.server.timeout);
        let halves = call(Ok(arguments?)).timeout(None).retry(policy).open().wait()?;
        return channel::relay(halves, &returns).map(|()| String::new());
    }
    // A stream has its descriptor only once it is known which way it goes.
    let streaming = match files.stream.take() {
        None => None,
        Some(Stream::Upload(file)) => Some(engine.upload(file)),
        Some(Stream::Download(file)) => Some(engine.download(file)),
    };
    let reply = match streaming {
        None => call(Ok(arguments?)).wait()?,
        Some(streaming) => streaming.call_raw(|stream| {
            files.restart_with(stream);
            call(encode(&takes, &value, &mut files))
        })?,
    };
    let mut value = reply.decode_dynamic(&returns)?;
    files.save(&mut value)?;
    Ok(json::line(&AsJson(&value))?)
}
