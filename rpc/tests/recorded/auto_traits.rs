//! `Send`, `Sync` and `Unpin` follow from private fields, so the listing cannot show them. This file
//! stops compiling if one is lost.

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

implement!(Movable:
    CallSet<u8, u8>, Registering<Buffer, Buffer>, caloris_bulk::Registering<Buffer>,
    caloris_fabric::Endpoint, caloris_fabric::Events,
);
