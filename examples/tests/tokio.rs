//! An engine that a tokio runtime serves, beside plain threads that wait.

use std::thread;
use std::time::Duration;

use caloris::{Engine, ErrorKind, Peer, Rpc};

const NAP: Rpc<(), bool> = Rpc::new("nap");

/// An engine whose handler uses a tokio timer, and tells whether it runs on this thread.
fn engine() -> (Engine, Peer) {
    let (engine, home) = (Engine::listen("sm").unwrap(), thread::current().id());
    let nap = async move |_, ()| {
        let was_at_home = thread::current().id() == home;
        tokio::time::sleep(Duration::from_millis(1)).await;
        Ok(was_at_home && thread::current().id() == home)
    };
    engine.handle_async(NAP, nap).unwrap();
    let myself = engine.peer(engine.address().unwrap()).unwrap();
    (engine, myself)
}

async fn serve(engine: &Engine) -> tokio::task::JoinHandle<caloris::Result<()>> {
    let served = engine.clone();
    let serving = tokio::spawn(async move { served.serve_on_tokio().await });
    engine.sleep(Duration::from_millis(1)).await.unwrap();
    serving
}

#[tokio::test]
async fn handlers_stay_in_the_runtime_while_a_plain_thread_waits() {
    let (engine, myself) = engine();
    let (serving, (done, is_done)) = (serve(&engine).await, futures::channel::oneshot::channel());
    thread::spawn(move || done.send((0..20).all(|_| myself.call(NAP, &()).wait().unwrap())));
    assert!(is_done.await.unwrap());
    engine.shutdown().await.unwrap();
    serving.await.unwrap().unwrap();
}

#[test]
fn waits_end_while_the_runtime_stands_still_and_after_it_has_gone() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (engine, myself) = engine();
    let ping = || myself.call(caloris::builtin::PING, &1);
    let _serving = runtime.block_on(async { [serve(&engine).await] });
    assert_eq!(ping().wait().unwrap(), 1, "the runtime's own thread drives");
    thread::scope(|scope| {
        let late = scope.spawn(|| ping().timeout(Duration::from_millis(20)).wait());
        assert_eq!(late.join().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
        let patient = scope.spawn(|| ping().wait());
        thread::sleep(Duration::from_millis(20));
        drop(runtime);
        assert_eq!(patient.join().unwrap().unwrap(), 1);
    });
}
