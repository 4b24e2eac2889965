"""What a handler knows of its call."""

from typing import TypeVar

from . import _native
from ._driver import Driver
from ._peer import Peer

Memory = TypeVar("Memory")
"""Anything with the buffer protocol, such as an array, a `bytearray` or an `mmap`."""


class _Request:
    def __init__(self, driver: Driver, native: _native.Request) -> None:
        self._driver, self._native = driver, native

    @property
    def caller(self) -> Peer:
        """The caller, which can be called back even if it does not listen."""
        return Peer(self._driver, _native.Peer.of(self._native))

    @property
    def metadata(self) -> dict[str, str]:
        """What the caller has sent along."""
        return self._native.metadata()

    @property
    def time_left(self) -> float | None:
        """The seconds until the caller's deadline, if it has one."""
        return self._native.time_left()

    @property
    def is_cancelled(self) -> bool:
        """Whether the caller has given up, timed out or gone, as far as the engine has heard."""
        return self._native.is_cancelled()

    def lend(self, memory: object, *, writable: bool = False) -> _native.RemoteBulk:
        """Exposes memory for the reply, until the caller has dropped the descriptor or has gone."""
        exposure = self._driver.native.expose(memory, writable)
        self._native.keep(exposure)
        return exposure.remote

    def _pull(self, source: _native.RemoteBulk, into: object) -> _native.Operation:
        return self._driver.native.pull(source, into, (None, self._native))

    def _push(self, to: _native.RemoteBulk, source: object) -> _native.Operation:
        return self._driver.native.push(to, source, (None, self._native))


class Request(_Request):
    """The call that a plain handler is serving. Its transfers end with it, and block."""

    def pull(self, source: _native.RemoteBulk, into: Memory) -> Memory:
        """Copies all of `source` to the start of `into`, and returns that."""
        self._driver.wait(self._pull(source, into))
        return into

    def push(self, to: _native.RemoteBulk, source: object) -> None:
        """Copies all of `source` to the start of `to`."""
        self._driver.wait(self._push(to, source))


class AsyncRequest(_Request):
    """The call that an `async` handler is serving. Its transfers end with it, and are awaited."""

    async def pull(self, source: _native.RemoteBulk, into: Memory) -> Memory:
        """Copies all of `source` to the start of `into`, and returns that."""
        await self._driver.wait_async(self._pull(source, into))
        return into

    async def push(self, to: _native.RemoteBulk, source: object) -> None:
        """Copies all of `source` to the start of `to`."""
        await self._driver.wait_async(self._push(to, source))

    async def cancelled(self) -> None:
        """Returns once the request `is_cancelled`. The handler itself is never stopped half-way."""
        await self._driver.wait_async(self._native.cancelled())
