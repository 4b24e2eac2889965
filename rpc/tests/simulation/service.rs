//! What every node serves. Its handlers check their side of the promises.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use caloris::{Buffer, BufferPool, Bytes, Engine, Error, RemoteBulk, Request, Result, Rpc};
use serde::{Deserialize, Serialize};

pub const INLINE: Rpc<Order, Reply> = Rpc::new("inline");
pub const WORK: Rpc<Order, Reply> = Rpc::new("work");
pub const NOTE: Rpc<Order, ()> = Rpc::new("note");
pub const MISSING: Rpc<Order, Reply> = Rpc::new("missing");

/// Every exposure is this long, which is too long to travel inside its descriptor.
pub const LEN: usize = 5000;
const BLANK: u8 = 0xee;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub u32);

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub id: Id,
    pub time: Option<Duration>,
    pub padding: Bytes,
    pub reply_len: usize,
    pub delay: Duration,
    pub task: Task,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Reply,
    Fail,
    Pull(RemoteBulk, Id),
    Push(RemoteBulk, Id),
    Lend,
    Forward(String, Box<Order>),
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub id: Id,
    pub padding: Bytes,
    pub lent: Option<RemoteBulk>,
}

impl Id {
    /// Bytes that tell whose they are, and where in the whole they lie. None is zero.
    pub fn bytes(self, len: usize) -> Vec<u8> {
        let mut bytes =
            [1, 3, 5].map(|step| (self.0 * step % 199) as u8 + step as u8).repeat(len / 3 + 1);
        bytes.truncate(len);
        bytes
    }
}

/// What has happened anywhere. A handler's panic would only fail its call, so it complains here.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Entries>>);

#[derive(Default)]
pub struct Entries {
    pub runs: BTreeMap<Id, u32>,
    pub said_not_to_have_run: Vec<Id>,
    pub endings: Vec<(Id, String)>,
    pub complaints: Vec<String>,
}

impl Ledger {
    pub fn open(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap()
    }

    pub fn require(&self, holds: bool, id: Id, promise: &str) {
        self.open().complaints.extend((!holds).then(|| format!("{id:?} breaks {promise}")));
    }

    pub fn note(&self, id: Id, ending: impl ToString) {
        self.open().endings.push((id, ending.to_string()));
    }

    fn begin(&self, order: &Order) -> Reply {
        let runs = *self.open().runs.entry(order.id).and_modify(|runs| *runs += 1).or_insert(1);
        self.require(runs == 1, order.id, "C1: a handler runs at most once");
        self.require(
            order.padding == order.id.bytes(order.padding.len()),
            order.id,
            "C6: arguments arrive whole",
        );
        Reply { id: order.id, padding: order.id.bytes(order.reply_len).into(), lent: None }
    }

    pub fn end_call(&self, order: &Order, result: &Result<Reply>) {
        let id = order.id;
        match result {
            Ok(reply) => {
                let has_run = self.open().runs.contains_key(&id);
                self.require(has_run && reply.id == id, id, "C2: a reply reaches only its call");
                self.require(
                    reply.padding == id.bytes(order.reply_len),
                    id,
                    "C6: a reply arrives whole",
                );
                self.note(id, "replied");
            }
            Err(error) => self.fail_call(id, error),
        }
    }

    pub fn fail_call(&self, id: Id, error: &Error) {
        let is_named =
            error.to_string().starts_with("call of `") && error.to_string().contains("` on sim://");
        self.require(is_named, id, "C1: an error names the RPC and the peer");
        self.open().said_not_to_have_run.extend((!error.may_have_run()).then_some(id));
        self.note(id, format_args!("{:?}", error.kind()));
    }

    pub async fn pull(&self, pull: caloris::Transfer<'_, Buffer>, id: Id) -> Result<()> {
        match pull.await {
            Ok(buffer) => {
                self.require(
                    *buffer == id.bytes(LEN),
                    id,
                    "B2: a pull gets the bytes that were exposed",
                );
                self.note(id, "pulled");
                Ok(())
            }
            Err(failed) => {
                let (error, buffer) = (failed.error().clone(), failed.released().await);
                let is_wiped = buffer.iter().all(|byte| [0, BLANK].contains(byte));
                self.require(is_wiped, id, "B3: a failed pull zeroes what it had copied");
                self.note(id, format_args!("{:?}", error.kind()));
                Err(error)
            }
        }
    }
}

pub fn blank(mut buffer: Buffer) -> Buffer {
    buffer.fill(BLANK);
    buffer
}

async fn work(request: Request, order: Order, ledger: Ledger, pool: BufferPool) -> Result<Reply> {
    let (mut reply, left) = (ledger.begin(&order), request.time_left());
    let is_in_time = left.is_some() == order.time.is_some()
        && left <= order.time
        && left != Some(Duration::ZERO);
    ledger.require(
        is_in_time,
        order.id,
        "C3: a handler sees the deadline, and is not run after it",
    );
    if !order.delay.is_zero() {
        // Not through the request, so that what follows can come after the caller has given up.
        request.engine().sleep(order.delay).await?;
    }
    match order.task {
        Task::Reply => {}
        Task::Fail => return Err(Error::handler("as ordered")),
        Task::Pull(remote, id) => {
            let buffer = blank(pool.get(LEN).await?);
            ledger.pull(request.engine().pull(&remote, buffer), id).await?;
        }
        Task::Push(remote, id) => {
            request.push(&remote, id.bytes(remote.len() as usize)).await?;
            ledger.note(id, "pushed");
        }
        Task::Lend => {
            let exposed = request.engine().expose(order.id.bytes(LEN))?;
            reply.lent = Some(exposed.remote());
            request.keep(exposed);
        }
        Task::Forward(address, mut next) => {
            next.time = request.time_left();
            let result = request.call(&request.engine().peer(&address)?, WORK, &*next).await;
            ledger.end_call(&next, &result);
        }
    }
    Ok(reply)
}

/// Returns the pool that the handlers pull into.
pub fn register(engine: &Engine, ledger: &Ledger) -> Result<BufferPool> {
    let pool = engine.buffer_pool(&[(2, LEN)])?;
    let ([for_inline, for_note, for_work], buffers) =
        ([(); 3].map(|()| ledger.clone()), pool.clone());
    engine.handle(INLINE, move |order| for_inline.begin(&order))?;
    engine.handle(NOTE, move |order| drop(for_note.begin(&order)))?;
    engine.handle_async(WORK, move |request, order| work(request, order, for_work, buffers))?;
    Ok(pool)
}
