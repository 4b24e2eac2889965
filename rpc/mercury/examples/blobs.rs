//! A Rust daemon for C clients that are written for Margo. It keeps blobs by name, in memory.
//!
//! It prints its address, and serves until a client asks it to shut down. `blobs_client.c` is one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use caloris::{Bytes, Engine, Error, margo};
use serde::{Deserialize, Serialize};

/// `MERCURY_GEN_PROC(blob_in_t, ((hg_const_string_t)(name))((hg_bulk_t)(bulk)))`
#[derive(Serialize, Deserialize)]
struct Blob {
    name: Option<String>,
    bulk: Option<margo::Bulk>,
}

/// Both reply with the number of bytes that they have moved.
const PUT: margo::Rpc<Blob, u64> = margo::Rpc::new("blob_put");
const GET: margo::Rpc<Blob, u64> = margo::Rpc::new("blob_get");

const LONGEST_BLOB: u64 = 1 << 30;

impl Blob {
    fn parts(self) -> caloris::Result<(String, margo::Bulk)> {
        self.name.zip(self.bulk).ok_or_else(|| Error::handler("the name or the handle is null"))
    }
}

fn main() -> caloris::Result<()> {
    let engine = Engine::listen(&std::env::args().nth(1).unwrap_or("sm".into()))?;
    let blobs = Arc::new(Mutex::new(HashMap::<String, Bytes>::new()));

    let store = Arc::clone(&blobs);
    PUT.handle_async(&engine, async move |request, blob| {
        let (name, bulk) = blob.parts()?;
        if bulk.len() > LONGEST_BLOB {
            return Err(Error::handler(format_args!("a blob has at most {LONGEST_BLOB} bytes")));
        }
        let buffer = request.pull(&bulk, request.engine().buffer(bulk.len() as usize)?).await?;
        store.lock().expect("nothing panics under it").insert(name, buffer.into());
        Ok(bulk.len())
    })?;

    GET.handle_async(&engine, async move |request, blob| {
        let (name, bulk) = blob.parts()?;
        let found = blobs.lock().expect("nothing panics under it").get(&name).cloned();
        let bytes =
            found.ok_or_else(|| Error::handler(format_args!("there is no blob {name:?}")))?;
        Ok(request.push(&bulk, bytes).await?.len() as u64)
    })?;

    margo::SHUTDOWN.handle_async(&engine, async |request, ()| {
        request.engine().shutdown();
        Ok(0)
    })?;

    println!("{}", engine.address().expect("it listens"));
    engine.serve()
}
