"""The engine."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from . import _native
from ._driver import Driver
from ._handler import Handler
from ._peer import Peer
from ._request import Memory

Function = TypeVar("Function", bound=Callable[..., Any])


class Engine:
    """One party in a system of RPCs: it calls peers, serves their calls, and transfers memory.

    It works only while a thread or an event loop waits on it. Threads may share it, but a forked
    child has to make its own.
    """

    def __init__(self, transport: str, /, **settings: object) -> None:
        """One that does not listen, for a transport such as `"sm"` or `"tcp"`; see `listen`."""
        self._driver = _open(transport, False, settings)

    @classmethod
    def _around(cls, driver: Driver) -> Self:
        engine = cls.__new__(cls)
        engine._driver = driver
        return engine

    @property
    def address(self) -> str | None:
        """The address that peers can use, if it listens."""
        return self._driver.native.address()

    @property
    def is_shutting_down(self) -> bool:
        """Whether a shutdown has begun: for a handler that would go on for ever."""
        return self._driver.native.is_shutting_down()

    def peer(self, address: str) -> Peer:
        """The peer at `address`. It blocks only to resolve a host name."""
        return Peer(self._driver, self._driver.native.peer(address))

    def handler(
        self, name: str | None = None, *, provider: int = 0
    ) -> Callable[[Function], Function]:
        """A decorator that serves an RPC with a plain or an `async` function.

        The function's annotations give the RPC's types, and its name is the default for `name`. It
        may take a `request` first, and a channel last. What it raises reaches its caller.
        """
        if callable(name):
            raise TypeError("write `@engine.handler()`, or give the RPC's name")

        def register(function: Function) -> Function:
            handler = Handler(function, name or function.__name__, provider)
            handlers = self._driver.handlers
            handlers.append(handler)
            self._driver.native.handle(handler.rpc, handlers.index(handler), handler.is_coroutine)
            return function

        return register

    def serve(self) -> None:
        """Serves requests on this thread until the engine has shut down.

        Several threads may, for handlers that block. If any handler is `async`, this runs a loop.
        """
        if any(isinstance(it, Handler) and it.is_coroutine for it in self._driver.handlers):
            return asyncio.run(self.serve_async())
        with self._serving() as closed:
            self._driver.wait(closed, serves=True)

    async def serve_async(self) -> None:
        """Like `serve`, on the running loop. Plain handlers run there too, and hold it up."""
        with self._serving() as closed:
            await self._driver.wait_async(closed)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[_native.Operation]:
        self._driver.servers.append(self)
        try:
            yield self._driver.native.serve()
        finally:
            self._driver.servers.remove(self)

    def shutdown(self) -> None:
        """Begins to shut down, and returns at once. Any thread, handler or signal handler may ask.

        New requests are refused, and those under way get the setting `shutdown_timeout` to end.
        """
        self._driver.native.shutdown()

    def close(self) -> None:
        """Shuts down, and blocks until that is done. A handler uses `shutdown` instead."""
        self._driver.wait(self._driver.native.shutdown())

    async def close_async(self) -> None:
        """Like `close`."""
        await self._driver.wait_async(self._driver.native.shutdown())

    def expose(self, memory: object, *, writable: bool = False) -> _native.Exposure:
        """Lets peers pull from anything with the buffer protocol, and push to it if `writable`.

        It has to be contiguous. Until the exposure is closed, it cannot be resized or freed.
        """
        return self._driver.native.expose(memory, writable)

    def buffer(self, size: int) -> _native.Buffer:
        """So many zeroed bytes of the library's, which peers on `sm` read fastest."""
        return self._driver.native.buffer(size)

    def pull(
        self, source: _native.RemoteBulk, into: Memory, *, timeout: float | None = None
    ) -> Memory:
        """Copies all of `source` to the start of `into`, and returns that."""
        self._driver.wait(self._driver.native.pull(source, into, (timeout, None)))
        return into

    async def pull_async(
        self, source: _native.RemoteBulk, into: Memory, *, timeout: float | None = None
    ) -> Memory:
        """Like `pull`."""
        await self._driver.wait_async(self._driver.native.pull(source, into, (timeout, None)))
        return into

    def push(self, to: _native.RemoteBulk, source: object, *, timeout: float | None = None) -> None:
        """Copies all of `source` to the start of `to`."""
        self._driver.wait(self._driver.native.push(to, source, (timeout, None)))

    async def push_async(
        self, to: _native.RemoteBulk, source: object, *, timeout: float | None = None
    ) -> None:
        """Like `push`."""
        await self._driver.wait_async(self._driver.native.push(to, source, (timeout, None)))

    def to_prometheus(self) -> str:
        """Its statistics, as text for a scraper."""
        return self._driver.native.metrics()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    def __repr__(self) -> str:
        return f"<Engine at {self.address}>" if self.address else "<Engine>"


def listen(address: str, /, **settings: object) -> Engine:
    """An engine that listens at `address`, such as `"sm"` or `"tcp://0.0.0.0:7000"`.

    The settings are those of a configuration file. A timeout may also be a number of seconds.
    """
    return Engine._around(_open(address, True, settings))


def connect(address: str, /, **settings: object) -> Peer:
    """The peer at `address`, on a new engine with those settings. It connects on first use."""
    driver = _open(address, False, settings)
    return Peer(driver, driver.native.peer(address), owns_engine=True)


def _open(address: str, listens: bool, settings: dict[str, object]) -> Driver:
    for key, value in settings.items():
        if key.endswith("_timeout") and isinstance(value, int | float):
            settings[key] = None if value == float("inf") else f"{round(value * 1e6)}us"
    return Driver(_native.Engine(address, listens, json.dumps(settings, default=str)))
