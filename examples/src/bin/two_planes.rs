//! Control and data on separate engines, each with its own thread. They share no lock, so control
//! answers even while the data plane is stuck.

use std::sync::{Arc, Barrier};

use caloris::{Engine, RemoteBulk, Rpc};

const DATA_ADDRESS: Rpc<(), String> = Rpc::new("data_address");
const WRITE: Rpc<RemoteBulk, usize> = Rpc::new("write");

fn main() -> anyhow::Result<()> {
    let (control, data) = (Engine::listen("sm")?, Engine::listen("sm")?);
    let data_address = data.address().unwrap_or_default().to_owned();
    control.handle(DATA_ADDRESS, move |()| data_address.clone())?;
    let jam = Arc::new(Barrier::new(2));
    let jammed = Arc::clone(&jam);
    data.handle_async(WRITE, async move |request, from| {
        let buffer = request.pull(&from, request.engine().buffer(from.len() as usize)?).await?;
        // A real handler must not block its thread. This one does, until it is let go.
        jammed.wait();
        jammed.wait();
        Ok(buffer.len())
    })?;
    control.start_progress_thread()?;
    data.start_progress_thread()?;

    let client = Engine::new("sm")?;
    client.start_progress_thread()?;
    let control_peer = client.peer(control.address().unwrap_or_default())?;
    let data_peer = client.peer(&control_peer.call(DATA_ADDRESS, &()).wait()?)?;
    let exposed = client.expose(client.buffer(8 << 20)?)?;
    let writing = data_peer.call(WRITE, &exposed.remote()).start()?;
    jam.wait();
    control_peer.call(DATA_ADDRESS, &()).wait()?;
    println!("control answered while data was stuck");
    jam.wait();
    println!("{} bytes written", writing.wait()?);
    Ok(())
}
