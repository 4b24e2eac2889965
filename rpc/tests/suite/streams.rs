//! Any number of bytes through a few buffers.

use std::io::{self, Read, Write};
use std::time::Duration;

use caloris::{
    BufferPool, Bytes, Config, Engine, ErrorKind, Remote, RemoteBulk, RemoteStream, Request,
    Result, Rpc,
};
use futures::FutureExt;

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    a_range_of_any_length_goes_through_a_few_buffers,
    a_reader_and_a_writer_stream_with_progress,
    many_streams_share_a_pool_of_any_size,
    either_side_of_a_stream_can_fail,
    a_reader_or_writer_may_pause_for_longer_than_a_transfer_may_stall,
);

const PULL: Rpc<RemoteBulk, Bytes> = Rpc::new("pull");
const PUSH: Rpc<(RemoteBulk, usize), ()> = Rpc::new("push");
const UPLOAD: Rpc<RemoteStream, Bytes> = Rpc::new("upload");
const DOWNLOAD: Rpc<(RemoteStream, usize), ()> = Rpc::new("download");
const LENGTHS: [usize; 8] = [0, 1, 9_999, 10_000, 25_000, 25_001, 100_000, 1_234_567];

async fn gather(request: Request, from: impl Remote, pool: BufferPool) -> Result<Bytes> {
    let (mut chunks, mut all) = (request.pull_chunks(&from, &pool), Vec::new());
    while let Some(chunk) = chunks.next().await? {
        all.extend_from_slice(&chunk);
    }
    Ok(all.into())
}

async fn scatter(request: Request, to: impl Remote, len: usize, pool: BufferPool) -> Result<()> {
    let (mut chunks, bytes) = (request.push_chunks(&to, &pool), noise(len));
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let mut chunk = chunks.buffer(rest.len() as u64).await?;
        rest.read_exact(&mut chunk)?;
        chunks.push(chunk).await?;
    }
    chunks.finish().await
}

fn serve_chunks(engine: &Engine, buffers: usize) -> BufferPool {
    let pool = engine.buffer_pool(&[(buffers, 10_000)]).unwrap();
    let [a, b, c, d] = [(); 4].map(|()| pool.clone());
    engine.handle_async(PULL, move |request, from| gather(request, from, a)).unwrap();
    engine.handle_async(UPLOAD, move |request, from| gather(request, from, b)).unwrap();
    engine.handle_async(PUSH, move |request, (to, len)| scatter(request, to, len, c)).unwrap();
    engine.handle_async(DOWNLOAD, move |request, (to, len)| scatter(request, to, len, d)).unwrap();
    pool
}

fn a_range_of_any_length_goes_through_a_few_buffers(backend: Backend) {
    let server = Server::new(&backend);
    let (_pool, (engine, peer)) = (serve_chunks(&server, 3), server.client());
    for len in LENGTHS {
        let exposed = engine.expose_mut(vec![0u8; len]).unwrap();
        peer.call(PUSH, &(exposed.remote(), len)).wait().unwrap();
        assert!(peer.call(PULL, &exposed.remote()).wait().unwrap() == noise(len));
        fails(
            peer.call(PUSH, &(exposed.remote(), len + 1)).wait(),
            ErrorKind::Handler,
            &["past the end"],
        );
    }
}

fn a_reader_and_a_writer_stream_with_progress(backend: Backend) {
    let server = Server::new(&backend);
    let (_pool, (engine, peer)) = (serve_chunks(&server, 3), server.client());
    for (len, buffers) in LENGTHS.into_iter().flat_map(|len| [(len, 1), (len, 3)]) {
        let expected: Vec<_> =
            (1..=len.div_ceil(25_000)).map(|turn| len.min(turn * 25_000) as u64).collect();
        let (bytes, mut seen, mut written) = (noise(len), Vec::new(), Vec::new());
        let (front, back) = bytes.split_at(len / 3);
        let upload = engine
            .upload(front.chain(back))
            .buffers(buffers, 25_000)
            .on_progress(|moved| seen.push(moved));
        assert!(upload.call(|stream| peer.call(UPLOAD, &stream)).unwrap() == bytes);
        assert_eq!(std::mem::take(&mut seen), expected);
        let download = engine
            .download(&mut written)
            .buffers(buffers, 25_000)
            .on_progress(|moved| seen.push(moved));
        download.call(|stream| peer.call(DOWNLOAD, &(stream, len))).unwrap();
        assert!(written == bytes && seen == expected);
    }
}

fn many_streams_share_a_pool_of_any_size(backend: Backend) {
    for buffers in [1, 5] {
        let server = Server::new(&backend);
        let pool = serve_chunks(&server, buffers);
        let client = || {
            let ((engine, peer), mut bytes) = (server.client(), Vec::new());
            engine
                .download(&mut bytes)
                .call(|stream| peer.call(DOWNLOAD, &(stream, 700_000)))
                .unwrap();
            assert!(
                engine.upload(&bytes[..]).call(|stream| peer.call(UPLOAD, &stream)).unwrap()
                    == noise(700_000)
            );
        };
        std::thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(client))));
        assert_eq!(pool.statistics()[0].free, buffers);
    }
}

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("bad sector"))
    }
}

fn either_side_of_a_stream_can_fail(backend: Backend) {
    let server = Server::new(&backend);
    let (pool, _gate, (engine, peer)) =
        (serve_chunks(&server, 2), Gate::on(&server), server.client());
    let unreadable = engine
        .upload(io::repeat(1).take(3 << 20).chain(Broken))
        .call(|stream| peer.call(UPLOAD, &stream));
    fails(unreadable, ErrorKind::Io, &["`upload`", "reading the stream: bad sector"]);
    let too_long =
        engine.download(&mut [0; 100][..]).call(|stream| peer.call(DOWNLOAD, &(stream, 5 << 20)));
    fails(too_long, ErrorKind::Io, &["writing the stream"]);
    fails(
        engine.upload(io::repeat(1)).call(|_| peer.call(Rpc::<(), ()>::new("nothing"), &())),
        ErrorKind::UnknownRpc,
        &[],
    );
    fails(
        engine.upload(io::repeat(1)).timeout(ms(20)).call(|_| peer.call(GATED, &1)),
        ErrorKind::TimedOut,
        &["no progress for 20ms"],
    );
    drive_until(&engine, || pool.statistics()[0].free == 2);
}

#[test]
fn chunks_are_pulled_ahead_within_the_window_while_one_is_in_use() {
    let sim = Sim::new();
    let (pool, exposed) = (
        sim.server.buffer_pool(&[(8, 10_000)]).unwrap(),
        sim.client.expose(noise(200_000)).unwrap(),
    );
    let mut chunks = sim.server.pull_chunks(&exposed.remote(), &pool).window(3);
    assert!(chunks.next().now_or_never().is_none());
    let in_use = sim.finish(chunks.next()).unwrap().unwrap();
    sim.settle();
    assert!(*in_use == exposed[..10_000] && pool.statistics()[0].free == 4);
    let source = exposed.take_back();
    for chunk in source.chunks(10_000).skip(1).take(3) {
        assert!(
            *chunks.next().now_or_never().expect("it was pulled ahead").unwrap().unwrap() == *chunk
        );
    }
    for _never_skips_the_gap in 0..2 {
        fails(sim.finish(chunks.next()), ErrorKind::Revoked, &[]);
    }
}

#[test]
fn a_cancelled_call_gives_its_buffers_and_its_place_in_line_back() {
    let sim = Sim::new();
    let (pool, exposed) =
        (serve_chunks(&sim.server, 1), sim.client.expose(noise(200_000)).unwrap());
    let calls = [(); 2].map(|()| sim.peer.call(PULL, &exposed.remote()).start().unwrap());
    settle(&[&sim.server]);
    assert_eq!((pool.statistics()[0].free, pool.statistics()[0].waiting), (0, 1));
    drop(calls);
    settle(&[&sim.server]);
    assert_eq!((pool.statistics()[0].free, pool.statistics()[0].waiting), (1, 0));
}

#[test]
fn an_upload_that_is_under_way_outlasts_the_start_of_a_shutdown() {
    const MEASURE: Rpc<RemoteStream, usize> = Rpc::new("measure");
    let server = Server::new(&Backend::real("sm").unwrap());
    let buffers = server.buffer_pool(&[(2, 256 << 10)]).unwrap();
    let measure = async move |request: caloris::Request, stream| {
        let (mut chunks, mut total) = (request.pull_chunks(&stream, &buffers), 0);
        while let Some(chunk) = chunks.next().await? {
            total += chunk.len();
        }
        Ok(total)
    };
    server.handle_async(MEASURE, measure).unwrap();
    let (engine, peer) = server.client();
    let upload = engine.upload(std::io::Read::take(std::io::repeat(7), 20 << 20));
    let upload = upload.on_progress(|_| drop(engine.shutdown()));
    assert_eq!(upload.call(|stream| peer.call(MEASURE, &stream)).unwrap(), 20 << 20);
}

/// Pauses before its nth use, for each n that `when` picks.
struct Pausing<T> {
    inner: T,
    uses: usize,
    when: fn(usize) -> bool,
    pause: Duration,
}

impl<T> Pausing<T> {
    fn new(inner: T, pause: Duration, when: fn(usize) -> bool) -> Self {
        Self { inner, uses: 0, when, pause }
    }

    fn after_pause(&mut self) -> &mut T {
        self.uses += 1;
        if (self.when)(self.uses) {
            std::thread::sleep(self.pause);
        }
        &mut self.inner
    }
}

impl<T: Read> Read for Pausing<T> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into.len().min(25_000);
        self.after_pause().read(&mut into[..len])
    }
}

impl<T: Write> Write for Pausing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.after_pause().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn a_reader_or_writer_may_pause_for_longer_than_a_transfer_may_stall(backend: Backend) {
    let server = Server::with(&backend, Config::default().stall_timeout(ms(100)));
    let (_pool, (engine, peer)) = (serve_chunks(&server, 8), server.client());
    let (bytes, mut written) = (noise(300_000), Vec::new());
    let reader = Pausing::new(&bytes[..], ms(400), |uses| uses == 3);
    let upload = engine.upload(reader).buffers(4, 25_000);
    assert!(upload.call(|stream| peer.call(UPLOAD, &stream)).unwrap() == bytes);
    let writer = Pausing::new(&mut written, ms(400), |uses| uses == 2);
    let download = engine.download(writer).buffers(4, 25_000);
    download.call(|stream| peer.call(DOWNLOAD, &(stream, bytes.len()))).unwrap();
    assert!(written == bytes);
}

#[test]
fn pauses_that_add_up_to_more_than_the_timeout_do_not_end_a_stream() {
    let server = Server::new(&Backend::real("tcp://127.0.0.1").unwrap());
    let (_pool, (engine, peer)) = (serve_chunks(&server, 8), server.client());
    let bytes = noise(400_000);
    let upload = engine.upload(Pausing::new(&bytes[..], ms(200), |_| true)).timeout(ms(2000));
    assert!(upload.call(|stream| peer.call(UPLOAD, &stream)).unwrap() == bytes);
    // All eight buffers are pushed at once, and written after the handler has finished.
    let mut written = Vec::new();
    let download = engine.download(Pausing::new(&mut written, ms(400), |_| true));
    let download = download.buffers(8, 50_000).timeout(ms(2000));
    download.call(|stream| peer.call(DOWNLOAD, &(stream, bytes.len()))).unwrap();
    assert!(written == bytes);
}

/// A reader that calls something, and then ends.
struct Calling<'a>(Option<&'a dyn Fn()>);
impl Read for Calling<'_> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().inspect(|meanwhile| meanwhile());
        Ok(0)
    }
}

#[test]
fn a_paused_stream_ends_at_its_timeout_or_when_others_need_its_buffers() {
    // There is no budget to replace a buffer.
    let config =
        Config::default().stall_timeout(ms(100)).max_value_bytes(9000).max_buffered_bytes(9000);
    let server = Server::with(&Backend::real("tcp://127.0.0.1").unwrap(), config);
    let (pool, (engine, peer)) = (serve_chunks(&server, 1), server.client());
    let free = || pool.statistics()[0].free;
    let upload = |timeout, meanwhile: &dyn Fn()| {
        let reader = io::repeat(1).take(10_000).chain(Calling(Some(meanwhile)));
        let upload = engine.upload(reader).buffers(2, 10_000).timeout(timeout);
        upload.call(|stream| peer.call(UPLOAD, &stream))
    };
    let until_given_up = || [0, 1].into_iter().for_each(|count| eventually(|| free() == count));
    fails(upload(Some(ms(1000)), &until_given_up), ErrorKind::Handler, &["no progress for 1s"]);
    let get_the_buffer = || {
        eventually(|| free() == 0);
        pool.get(1).timeout(ms(60_000)).wait().unwrap();
    };
    fails(upload(None, &get_the_buffer), ErrorKind::Handler, &["others wait for the buffers"]);
}

#[test]
fn a_paused_stream_gives_up_its_worker_when_another_client_needs_it() {
    const DRAIN: Rpc<RemoteStream, ()> = Rpc::new("drain");
    let config = Config::default().stall_timeout(ms(100));
    let server = Server::with(&Backend::real("tcp://127.0.0.1").unwrap(), config);
    let (pool, workers) =
        (server.buffer_pool(&[(4, 100)]).unwrap(), server.thread_pool("pool", 1).unwrap());
    let drain = move |request: Request, stream| {
        request.engine().block_on(request.pull_chunks(&stream, &pool).next())?.map(drop)
    };
    server.handle_on(&workers, DRAIN, drain).unwrap();
    server.handle_on(&workers, GATED, |_, value| Ok(value)).unwrap();
    let ((engine, peer), (_other, other)) = (server.client(), server.client());
    let meanwhile = || assert_eq!(other.call(GATED, &1).wait().unwrap(), 1);
    let upload = engine.upload(Calling(Some(&meanwhile))).timeout(None);
    fails(upload.call(|stream| peer.call(DRAIN, &stream)), ErrorKind::Handler, &["for the thread"]);
}
