//! An engine inside your own `poll` loop, beside a descriptor of your own.

use std::time::Duration;

use caloris::{Engine, Rpc};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const SHOUT: Rpc<String, String> = Rpc::new("shout");

fn main() -> anyhow::Result<()> {
    let engine = Engine::listen("sm")?;
    engine.handle(SHOUT, |text| text.to_uppercase())?;

    // A client, which closes the pipe when it is done.
    let (address, (is_done, pipe)) =
        (engine.address().unwrap_or_default().to_owned(), std::io::pipe()?);
    let client = std::thread::spawn(move || {
        let _pipe = pipe;
        Engine::new(&address)?.peer(&address)?.call(SHOUT, "hello").wait()
    });

    loop {
        // The engine says how long the loop may sleep, and has to hear when it has woken.
        let timeout = engine.prepare_wait().map(Timespec::try_from).transpose()?;
        let mut watched =
            [PollFd::new(&engine, PollFlags::IN), PollFd::new(&is_done, PollFlags::IN)];
        let _ = poll(&mut watched, timeout.as_ref());
        engine.finish_wait();
        engine.progress(Duration::ZERO)?;
        if !watched[1].revents().is_empty() {
            break;
        }
    }
    println!("{}", client.join().expect("the client does not panic")?);
    Ok(())
}
