//! An engine inside a tokio runtime, with no thread of its own.

use std::time::Duration;

use caloris::{Engine, Rpc};

const DOUBLE: Rpc<u32, u32> = Rpc::new("double");

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let engine = Engine::listen("sm")?;
    // Handlers are polled inside the runtime, so they can await its futures too.
    engine.handle_async(DOUBLE, async |request, number| {
        tokio::time::sleep(Duration::from_millis(1)).await;
        request.sleep(Duration::from_millis(1)).await?;
        Ok(2 * number)
    })?;
    let driven = engine.clone();
    let serving = tokio::spawn(async move { driven.serve_on_tokio().await });

    let myself = engine.peer(engine.address().unwrap_or_default())?;
    let mut number = 1;
    for _ in 0..10 {
        number = myself.call(DOUBLE, &number).await?;
    }
    println!("doubled ten times: {number}");
    engine.shutdown().await?;
    Ok(serving.await??)
}
