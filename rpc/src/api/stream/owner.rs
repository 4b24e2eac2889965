//! The owner's side of a stream: a reader or a writer behind a few buffers.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use futures_channel::mpsc;
use futures_util::Stream;
use parking_lot::Mutex;

use super::{RemoteStream, TURN, Turn};
use crate::node::check_may_block;
use crate::{
    Buffer, Call, Engine, Error, ErrorKind, Exposed, ExposedMut, RemoteBulk, Responder, Result,
    Value, raw,
};

type Asked = (Option<u64>, Responder<RemoteBulk>);

/// An engine's open streams.
#[derive(Default)]
pub(crate) struct Streams(Mutex<HashMap<u64, mpsc::UnboundedSender<Asked>>>);

/// A stream's entry, for as long as it is open.
struct Opened<'a> {
    engine: &'a Engine,
    id: u64,
    turns: mpsc::UnboundedReceiver<Asked>,
}

/// A reader or a writer that a handler will pull from or push to. End it with [`call`](Self::call).
///
/// It is not `Send`: `call` reads or writes on its caller's thread, so any reader or writer will do.
#[must_use = "nothing moves before `call`"]
pub struct Streaming<'a> {
    engine: &'a Engine,
    end: End<'a>,
    buffers: u8,
    buffer_len: usize,
    timeout: Option<Duration>,
    on_progress: Box<dyn FnMut(u64) + 'a>,
    moved: u64,
}

/// With the buffers that are lent, oldest first.
enum End<'a> {
    /// The reader is dropped at its end.
    Source(Option<Box<dyn Read + 'a>>, VecDeque<Exposed<Buffer>>),
    Sink(Box<dyn Write + 'a>, VecDeque<ExposedMut<Buffer>>),
}

impl Engine {
    /// Prepares to let a handler [pull](Engine::pull_chunks) all that `reader` gives.
    pub fn upload<'a>(&'a self, reader: impl Read + 'a) -> Streaming<'a> {
        Streaming::new(self, End::Source(Some(Box::new(reader)), VecDeque::new()))
    }

    /// Prepares to let a handler [push](Engine::push_chunks) any number of bytes to `writer`.
    pub fn download<'a>(&'a self, writer: impl Write + 'a) -> Streaming<'a> {
        Streaming::new(self, End::Sink(Box::new(writer), VecDeque::new()))
    }
}

impl<'a> Opened<'a> {
    fn new(engine: &'a Engine) -> Self {
        // Only an engine's first stream finds the name free.
        let _ = engine.handle_deferred(
            TURN.built_in(),
            |request, Turn { stream, returned }, responder| {
                let owner = request.engine().common().streams.0.lock().get(&stream).cloned();
                match owner {
                    Some(owner) => drop(owner.unbounded_send((returned, responder))),
                    None => responder.fail("the stream has ended"),
                }
            },
        );
        // Whoever knows the id can use the stream, so it cannot be guessed.
        let (id, (sender, turns)) = (RandomState::new().hash_one(()), mpsc::unbounded());
        engine.common().streams.0.lock().insert(id, sender);
        Self { engine, id, turns }
    }
}

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        let _sender = self.engine.common().streams.0.lock().remove(&self.id);
    }
}

enum Happened<R> {
    Asked(Asked),
    Replied(Result<R>),
}

impl<'a> Streaming<'a> {
    fn new(engine: &'a Engine, end: End<'a>) -> Self {
        let timeout = engine.node().settings.call_timeout;
        Self {
            engine,
            end,
            buffers: 4,
            buffer_len: 512 << 10,
            timeout,
            on_progress: Box::new(|_| {}),
            moved: 0,
        }
    }

    /// Sets how many buffers it uses, and their length. The default is 4 of 512 KiB.
    pub fn buffers(mut self, count: u8, len: usize) -> Self {
        (self.buffers, self.buffer_len) = (count.max(1), len.max(1));
        self
    }

    /// Limits the time without progress, in place of the call's own timeout. The default is the
    /// engine's `call_timeout`.
    ///
    /// The reader or writer may pause for that long. But a handler whose pool has others waiting
    /// gives the stream up after its `stall_timeout`, and on `ofi+` after its `silence_timeout`.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = timeout.into();
        self
    }

    /// Tells `report` how many bytes have been moved in all, after each buffer.
    pub fn on_progress(mut self, report: impl FnMut(u64) + 'a) -> Self {
        self.on_progress = Box::new(report);
        self
    }

    /// Makes the call that `with` builds around the stream's descriptor, and serves the stream on
    /// this thread until the call ends. It blocks as [`Call::wait`] does.
    ///
    /// If the reader or writer fails, the call is cancelled and that error is returned.
    pub fn call<'p, R: Value>(self, with: impl FnOnce(RemoteStream) -> Call<'p, R>) -> Result<R> {
        self.serve(|stream| with(stream).raw, |reply| reply.decode())
    }

    /// Like [`call`](Self::call), with a name and bytes; see [`raw`].
    pub fn call_raw<'p>(
        self,
        with: impl FnOnce(RemoteStream) -> raw::Call<'p>,
    ) -> Result<raw::Reply> {
        self.serve(with, Ok)
    }

    fn serve<'p, R>(
        mut self,
        with: impl FnOnce(RemoteStream) -> raw::Call<'p>,
        read: fn(raw::Reply) -> Result<R>,
    ) -> Result<R> {
        check_may_block()?;
        let mut opened = Opened::new(self.engine);
        let address = self.engine.node().address.clone().unwrap_or_default();
        let remote = RemoteStream {
            owner: self.engine.id().to_bits(),
            address,
            stream: opened.id,
            buffers: self.buffers,
            patience: self
                .timeout
                .and_then(|span| span.as_nanos().try_into().ok())
                .unwrap_or(u64::MAX),
            extra: Default::default(),
        };
        let call = with(remote).timeout(None);
        call.peer().for_this_thread().resolve_if_unconnected();
        let mut call = call.into_future();
        loop {
            let mut patience = self.engine.sleep(self.timeout.unwrap_or(Duration::MAX));
            let happened = poll_fn(|cx| {
                // Turns come first: the last of them report progress.
                if let Poll::Ready(Some(asked)) = Pin::new(&mut opened.turns).poll_next(cx) {
                    return Poll::Ready(Happened::Asked(asked));
                }
                if let Poll::Ready(reply) = call.poll_and(cx, read) {
                    return Poll::Ready(Happened::Replied(reply));
                }
                let stalled = || {
                    format!(
                        "the stream made no progress for {:?}",
                        self.timeout.unwrap_or_default()
                    )
                };
                let why = ready!(Pin::new(&mut patience).poll(cx))
                    .err()
                    .unwrap_or_else(|| Error::new(ErrorKind::TimedOut, stalled()));
                Poll::Ready(Happened::Replied(Err(call.blame(why.ran(true)))))
            });
            let happened = self.engine.block_on(happened)?;
            match happened {
                Happened::Asked((returned, responder)) => {
                    responder.reply(&self.turn(returned).map_err(|why| call.blame(why.ran(true)))?)
                }
                Happened::Replied(reply) => {
                    return reply.and_then(|reply| self.flush().map(|()| reply));
                }
            }
        }
    }

    /// Deals with a buffer that comes back, and lends the next.
    fn turn(&mut self, returned: Option<u64>) -> Result<RemoteBulk> {
        let lent = match &self.end {
            End::Source(_, lent) => lent.len(),
            End::Sink(_, lent) => lent.len(),
        };
        let buffer = match returned {
            Some(len) if len <= self.buffer_len as u64 && lent > 0 => {
                match self.take_back(len as usize)? {
                    whole if whole.len() == self.buffer_len => whole,
                    _ => self.engine.buffer(self.buffer_len)?,
                }
            }
            None if lent < self.buffers.into() => self.engine.buffer(self.buffer_len)?,
            _ => {
                return Err(Error::new(
                    ErrorKind::Protocol,
                    "the stream was used twice, or out of turn",
                ));
            }
        };
        match &mut self.end {
            End::Source(reader, lent) => {
                // The holder sees progress only in whole buffers, so a slow reader's go out early.
                let filled = fill(reader, buffer, self.timeout.map(|timeout| timeout / 10))
                    .map_err(|error| Error::from(error).during("reading the stream"))?;
                Ok(lent.push_back_mut(self.engine.expose(filled)?).remote())
            }
            End::Sink(_, lent) => Ok(lent.push_back_mut(self.engine.expose_mut(buffer)?).remote()),
        }
    }

    fn take_back(&mut self, len: usize) -> Result<Buffer> {
        let buffer = match &mut self.end {
            End::Source(_, lent) => lent.pop_front().expect("the caller checked").take_back(),
            End::Sink(writer, lent) => {
                let buffer = lent.pop_front().expect("the caller checked").take_back()?;
                writer.write_all(&buffer[..len]).map_err(write_failed)?;
                buffer
            }
        };
        self.moved += len as u64;
        (self.on_progress)(self.moved);
        Ok(buffer)
    }

    fn flush(&mut self) -> Result<()> {
        match &mut self.end {
            End::Source(..) => Ok(()),
            End::Sink(writer, _) => writer.flush().map_err(write_failed),
        }
    }
}

fn write_failed(error: io::Error) -> Error {
    Error::from(error).during("writing the stream").ran(true)
}

/// The buffer comes back short at the reader's end or after `limit`, and empty only at the end.
fn fill(
    reader: &mut Option<Box<dyn Read + '_>>,
    mut buffer: Buffer,
    limit: Option<Duration>,
) -> io::Result<Buffer> {
    let (mut len, started) = (0, Instant::now());
    while let Some(source) = reader.as_mut().filter(|_| len < buffer.len())
        && (len == 0 || limit.is_none_or(|limit| started.elapsed() < limit))
    {
        match source.read(&mut buffer[len..]) {
            Ok(0) => *reader = None,
            Ok(read) => len += read,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    buffer.truncate(len);
    Ok(buffer)
}

impl fmt::Debug for Streaming<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streaming").field("moved", &self.moved).finish_non_exhaustive()
    }
}
