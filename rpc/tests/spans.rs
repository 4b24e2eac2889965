//! The spans that `tracing` gets. Its subscriber is global, so this is the only test in its process.

use std::io::{Read, Seek};
use std::sync::Arc;

use caloris::{Config, Engine, Request, Rpc};

const PUT: Rpc<(), ()> = Rpc::new("put");
const COPY: Rpc<(), ()> = Rpc::new("copy");

#[test]
fn one_id_ties_client_server_and_replica_together() {
    let file = Arc::new(tempfile::tempfile().unwrap());
    tracing_subscriber::fmt().with_ansi(false).with_writer(Arc::clone(&file)).init();
    let config = Config::default().spans(true).progress_thread(true);
    let [client, server, replica] =
        [(); 3].map(|()| Engine::listen_with("sm", config.clone()).unwrap());
    client.on_call_end(|_| tracing::info!("in the client's hook"));
    let copy = |_, ()| {
        tracing::info!("on the replica's pool");
        Ok(())
    };
    replica.handle_on(&replica.thread_pool("disk", 1).unwrap(), COPY, copy).unwrap();
    let disk = server.thread_pool("disk", 1).unwrap();
    let replica_peer = server.peer(replica.address().unwrap()).unwrap();
    let put = async move |request: Request, ()| {
        tracing::info!("at first");
        request.call(&replica_peer, COPY, &()).await?;
        tracing::info!("after an await");
        disk.run(|| tracing::info!("in a job")).await
    };
    server.handle_async(PUT, put).unwrap();
    let peer = client.peer(server.address().unwrap()).unwrap();
    (0..2).for_each(|_| peer.call(PUT, &()).wait().unwrap());
    peer.call(PUT, &()).metadata("trace-id", "mine").wait().unwrap();

    let mut log = String::new();
    (&*file).rewind().and_then(|()| (&*file).read_to_string(&mut log)).unwrap();
    let id = |line: &str| line.split_once("trace_id=")?.1.split_once('}').map(|it| it.0.to_owned());
    let ids = Vec::from_iter(log.lines().map(|line| id(line).expect(&log)));
    assert!(
        ids.len() == 15 && ids.chunks(5).all(|call| call.iter().all(|id| *id == call[0])),
        "{log}"
    );
    assert!(ids[0] != ids[5] && ids[0].len() == 32 && ids[10] == "mine");
    assert!(log.contains("request{rpc=\"copy\" provider=0") && log.contains("call{rpc=\"put\""));
}
