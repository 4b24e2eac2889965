"""Channels of values."""

import threading
from typing import Any, Generic, Self, TypeVar

from . import _native, _shapes
from ._driver import Driver

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class _End:
    def __init__(
        self, driver: Driver, native: _native.Channel, build: _shapes.Build = _shapes.as_is
    ) -> None:
        self._driver, self._native, self._build = driver, native, build
        self._waits: set[tuple[str, int]] = set()

    def finish(self) -> None:
        """Tells the handler that it has had all the values. Otherwise its loop raises."""
        self._native.finish()

    def close(self) -> None:
        """Stops sending and receiving. For a caller that cancels the call, unless it has ended."""
        self._native.close()


class Channel(_End, Generic[Received, Sent]):
    """One end of a channel, which blocks. Iterate over it for the values that the other end sends.

    The loop ends with the call, and raises if that has failed. A handler's annotation is in Rust's
    order: what its caller sends, and then what it does.
    """

    def send(self, value: Sent) -> None:
        """Sends a value at once, unless the receiver is too far behind. Then it waits."""
        self._wait("send", self._native.send(value))

    def _wait(self, verb: str, operation: _native.Operation) -> Any:
        # A thread that waits may run a handler, which could never get its turn at the same half.
        key = verb, threading.get_ident()
        if key in self._waits:
            raise RuntimeError(
                f"this handler runs on a thread that waits to {verb} on the same channel;"
                " call `serve` on another thread"
            )
        self._waits.add(key)
        try:
            return self._driver.wait(operation)
        finally:
            self._waits.remove(key)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Received:
        item: tuple[Any] | None = self._wait("receive", self._native.receive())
        if item is None:
            raise StopIteration
        value: Received = self._build(item[0])
        return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncChannel(_End, Generic[Received, Sent]):
    """Like `Channel`, for `await`, `async for` and `async with`."""

    async def send(self, value: Sent) -> None:
        """Sends a value at once, unless the receiver is too far behind. Then it waits."""
        await self._driver.wait_async(self._native.send(value))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Received:
        item: tuple[Any] | None = await self._driver.wait_async(self._native.receive())
        if item is None:
            raise StopAsyncIteration
        value: Received = self._build(item[0])
        return value

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
