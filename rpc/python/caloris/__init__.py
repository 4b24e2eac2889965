"""Typed RPCs and bulk transfer for HPC data services.

    with caloris.connect("tcp://node7:7000") as files:
        print(files.call("stat", {"path": "/a"}, timeout=2))

It starts no thread: an engine works while one of your threads, or your event loop, waits on it.
"""

from . import _native
from ._channel import AsyncChannel, Channel
from ._engine import Engine, connect, listen
from ._errors import (
    ConnectionFailed,
    Denied,
    Error,
    HandlerError,
    ReplyError,
    TimedOut,
    TypeMismatch,
    Unavailable,
    UnknownRpc,
)
from ._native import Buffer, Exposure, RemoteBulk
from ._peer import Description, Peer
from ._request import AsyncRequest, Request
from ._shapes import Err, char, f32, f64, i8, i16, i32, i64, i128, u8, u16, u32, u64, u128

__version__: str = _native.VERSION

__all__ = [
    "AsyncChannel", "AsyncRequest", "Buffer", "Channel", "ConnectionFailed", "Denied",
    "Description", "Engine", "Err", "Error", "Exposure", "HandlerError", "Peer", "RemoteBulk",
    "ReplyError", "Request", "TimedOut", "TypeMismatch", "Unavailable", "UnknownRpc", "char",
    "connect", "f32", "f64", "i8", "i16", "i32", "i64", "i128", "listen", "u8", "u16", "u32", "u64",
    "u128",
]  # fmt: skip

# Tracebacks, `help` and pickles then give the names that users know.
for _name in __all__:
    if getattr(globals()[_name], "__module__", "").startswith("caloris._"):
        globals()[_name].__module__ = __name__
