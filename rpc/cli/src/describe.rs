//! `caloris describe`.

use std::fmt::Write;

use anyhow::Result;
use caloris::Printable;
use caloris::raw::Description;
use serde_json::json;

/// A type that is longer than this takes several lines.
const LONGEST_LINE: usize = 72;

pub fn as_json(rpcs: &[Description]) -> Result<String> {
    let entry = |rpc: &Description| {
        let Description { name, provider, signature, is_evolving, is_channel, .. } = rpc;
        let mut entry = json!({
            "name": name, "provider": provider, "signature": signature,
            "is_evolving": is_evolving, "is_channel": is_channel
        });
        match rpc.shapes() {
            Ok(shapes) => (entry["arguments"], entry["reply"]) = (json!(shapes.0), json!(shapes.1)),
            Err(why) => entry["no_shapes"] = json!(why.to_string()),
        }
        entry
    };
    Ok(crate::json::line(&Vec::from_iter(rpcs.iter().map(entry)))?)
}

pub fn as_text(rpcs: &[Description]) -> Result<String> {
    let mut text = String::new();
    for rpc in rpcs {
        let evolving = if rpc.is_evolving { ", evolving" } else { "" };
        writeln!(text, "{} (provider {}{evolving})", Printable(&rpc.name), rpc.provider)?;
        match rpc.shapes() {
            Ok((arguments, reply)) => {
                for (label, shape) in [("takes", arguments), ("returns", reply)] {
                    let short = Some(shape.to_string()).filter(|it| it.len() <= LONGEST_LINE);
                    let shape = short.unwrap_or_else(|| format!("{shape:#}"));
                    writeln!(text, "  {label} {}", shape.replace('\n', "\n  "))?;
                }
            }
            Err(why) => writeln!(text, "  {}\n  {why}", Printable(&rpc.signature))?,
        }
    }
    Ok(text)
}
