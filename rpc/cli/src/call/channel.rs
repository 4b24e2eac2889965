//! Calling an RPC that is a channel: a line of JSON for each value.

use std::io::Write;

use anyhow::{Context, Result};
use caloris::raw::{self, Payload, Shape};

use crate::json::{self, AsJson};

/// Sends the lines of stdin, unless nothing goes that way, and prints each value as it comes.
pub fn relay((sender, mut receiver): (raw::Sender, raw::Receiver), both: &Shape) -> Result<()> {
    let (up, down) = both.channel_parts().context("the peer's shape is not that of a channel")?;
    let (failure, failures) = std::sync::mpsc::channel();
    if *up != Shape::Unit {
        let up = up.clone();
        std::thread::spawn(move || {
            let mut sender = sender;
            // It is reported before the sender is dropped, which fails the call.
            send_lines(&mut sender, &up).or_else(|why| failure.send(why))
        });
    }
    loop {
        let item = receiver.wait_recv();
        failures.try_recv().map_or(Ok(()), Err)?;
        let Some(item) = item? else { return Ok(()) };
        std::io::stdout()
            .write_all(json::line(&AsJson(&item.decode_dynamic(down)?))?.as_bytes())?;
    }
}

fn send_lines(sender: &mut raw::Sender, shape: &Shape) -> Result<()> {
    let encode = |line: std::io::Result<String>, limit| -> Result<_> {
        let value = json::to_dynamic(serde_json::from_str(&line?)?);
        Ok(Payload::encode_dynamic(shape, value, limit, |shape, it| Ok(json::fit(shape, it)))?)
    };
    for (index, line) in std::io::stdin().lines().enumerate() {
        if line.as_ref().is_ok_and(|line| line.trim().is_empty()) {
            continue;
        }
        let value = encode(line, sender.max_value_bytes());
        sender.enqueue(value.with_context(|| format!("line {} of the input", index + 1))?)?;
        // The receiver tells why the handler takes no more.
        if sender.wait_flush().is_err() {
            return Ok(());
        }
    }
    sender.finish();
    Ok(())
}
