//! `caloris-fabric` by itself: a message each way, and sleeping by the wait contract.

use anyhow::{Context, Result};
use caloris_fabric::{Endpoint, Event, Events, Settings, Time, Wait};

/// Drives an endpoint until `react` has a result.
fn drive<T>(
    endpoint: &mut Endpoint,
    mut react: impl FnMut(&mut Endpoint, Event<'_>) -> Result<Option<T>>,
) -> Result<T> {
    let mut events = Events::new();
    loop {
        endpoint.poll(Time::now(), &mut events);
        for event in events.iter() {
            if let Some(result) = react(endpoint, event)? {
                return Ok(result);
            }
        }
        if let Wait::Until(deadline) = endpoint.prepare_wait(Time::now()) {
            endpoint.bell().sleep(deadline.left(Time::now()));
        }
        endpoint.finish_wait();
    }
}

fn main() -> Result<()> {
    let mut server = Endpoint::listen(&"sm".parse()?, Settings::default())?;
    let address = server.address().context("a listener has an address")?.clone();
    let echo = std::thread::spawn(move || {
        drive(&mut server, |server, event| match event {
            Event::Message(link, bytes) => {
                Ok(server.send(link, &[b"echo: ", bytes]).map(|()| None)?)
            }
            Event::Closed(..) => Ok(Some(())),
            _ => Ok(None),
        })
    });

    let mut client = Endpoint::new(&address, Settings::default())?;
    client.connect(&address, Time::now())?;
    let answer = drive(&mut client, |client, event| match event {
        Event::Opened(link, _) => Ok(client.send(link, &[b"hello"]).map(|()| None)?),
        Event::Message(_, bytes) => Ok(Some(String::from_utf8(bytes.to_vec())?)),
        Event::Closed(_, why) => Err(why.clone().into()),
        _ => Ok(None),
    })?;
    println!("{answer}");
    drop(client);
    echo.join().expect("the server does not panic")
}
