//! What the listing cannot show: auto traits, and what macros write. This file stops compiling if
//! any of it is lost.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use caloris::*;

macro_rules! implement {
    ($bounds:path: $($kind:ty),* $(,)?) => {
        const _: () = {
            const fn check<T: $bounds>() {}
            $(check::<$kind>();)*
        };
    };
}

trait Shareable: Send + Sync + Unpin {}
impl<T: Send + Sync + Unpin> Shareable for T {}

trait Movable: Send + Unpin {}
impl<T: Send + Unpin> Movable for T {}

implement!(Shareable:
    Buffer, BufferPool, Bytes, Call<'static, u8>, Config, Engine, EngineGroup, Error, Exposed<Buffer>,
    ExposedMut<Buffer>, GetBuffer, Hook, Info, MemoryError<Buffer>, Peer, PendingCall<u8>,
    PendingTransfer<Buffer>, PullChunks, PushChunks, RemoteBulk, RemoteStream, Request, Responder<u8>,
    Rpc<*const u8, *const u8>, SharedBuffer, Shutdown, Sleep, ThreadPool, Transfer<'static, Buffer>,
    sim::Network, caloris_bulk::Bulk, caloris_bulk::BufferPool, caloris_bulk::Transfer<Buffer>,
    caloris_fabric::Bell, caloris_fabric::Domain, caloris_fabric::Error, caloris_fabric::Exposure,
    caloris_fabric::Settings,
);

implement!(Shareable:
    Opening<u8, u8>, RawMemory, Receiver<u8>, Retry, Selected<Buffer>, Sender<u8>, margo::PendingCall<u8>,
    raw::Call<'static>, raw::Description, raw::Dynamic, raw::Opening, raw::Payload, raw::PendingCall,
    raw::Receiver, raw::Reply, raw::Responder, raw::Rpc, raw::Sender, raw::Shape,
);

implement!(Movable:
    CallSet<u8, u8>, Registering<Buffer, Buffer>, caloris_bulk::Registering<Buffer>,
    caloris_fabric::Endpoint, caloris_fabric::Events,
);

trait Settings: Clone + Debug + Default + Value {}
impl<T: Clone + Debug + Default + Value> Settings for T {}

implement!(Settings: Config);
implement!(Into<Bytes>:
    Vec<u8>, Box<[u8]>, String, &'static [u8], &'static str, bytes::Bytes, Buffer,
);
implement!(Into<SharedBuffer>: Vec<u8>, Box<[u8]>, Arc<[u8]>, Bytes, Buffer);
implement!(MemoryMut:
    Vec<u8>, Vec<u16>, Vec<u32>, Vec<u64>, Vec<u128>, Vec<usize>, Vec<f32>, Vec<f64>,
    Vec<i8>, Vec<i16>, Vec<i32>, Vec<i64>, Vec<i128>, Vec<isize>,
);

const _: fn(Config, Duration, bool, usize) -> Config = |config, span, flag, count| {
    let config = config.call_timeout(span).call_timeout(None).stall_timeout(span);
    let config = config.greeting_timeout(span).silence_timeout(span).shutdown_timeout(span);
    let config =
        config.wait_strategy(WaitStrategy::Spin).progress_thread(flag).progress_cpus([count]);
    let config = config.auto_sm(flag).ip_subnet("").key_file("").libfabric("").pin(flag);
    let config = config.allow_other_users(flag).allow_shutdown(flag).allow_info(flag);
    let config = config.secrecy(flag).statistics(flag).max_depth(0u32).max_peers(count);
    let config = config.max_value_bytes(count).max_queued_bytes(count).max_buffered_bytes(count);
    config.window_bytes(count).cache_bytes(count).cache_entries(count).recycled_bytes(count)
};

const _: fn(Config, bool, usize) -> Config = |config, flag, count| {
    config.shards(count).spans(flag).call_statistics(flag).adapter("").auth_key("")
};
