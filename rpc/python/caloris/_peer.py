"""Calling a peer."""

from __future__ import annotations

import copy
import dataclasses
import json
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from . import _native, _shapes
from ._channel import AsyncChannel, Channel
from ._driver import Driver
from ._errors import Error, ReplyError, TypeMismatch, from_native

if TYPE_CHECKING:
    from ._engine import Engine
    from ._request import AsyncRequest, Request

_Options: TypeAlias = tuple[float | None, Mapping[str, str] | None, _native.Request | None]
_Given: TypeAlias = "tuple[float | None, Mapping[str, str] | None, Request | AsyncRequest | None]"
_Start: TypeAlias = Callable[[_native.Peer, _native.Rpc, object, _Options], _native.Operation]
_Steps: TypeAlias = Generator[_native.Operation, Any, Any]
"""It yields what to wait for, and is sent the result. So blocking and async calls share it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """One RPC of a peer."""

    signature: str | None
    """Its types as Rust would write them. One that has none cannot be called; trying says why."""

    is_channel: bool
    """Whether it is used through `open`."""


class Peer:
    """Another engine. It connects on first use, and again after that one has restarted.

    It asks the peer for an RPC's types when it first calls it. Threads and tasks may share it.

    All the ways to call take the RPC's name and its arguments, and these keywords:

    - `timeout` is in seconds, and `math.inf` is no limit. The default is the engine's setting.
    - `metadata` travels with the call.
    - `within` is a request whose deadline, cancellation and metadata the call inherits.
    """

    def __init__(self, driver: Driver, native: _native.Peer, *, owns_engine: bool = False) -> None:
        self._driver, self._native, self._owns_engine = driver, native, owns_engine
        self._provider = 0
        self._rpcs: dict[tuple[int, str], _native.Rpc] = {}

    @property
    def engine(self) -> Engine:
        """The engine that its calls go through."""
        from ._engine import Engine

        return Engine._around(self._driver)

    @property
    def is_connected(self) -> bool:
        """Whether a connection to it is open, as far as this side knows."""
        return self._native.is_connected()

    def at(self, provider: int) -> Self:
        """The same peer, whose calls go to that provider: one instance of a service."""
        other = copy.copy(self)
        other._provider = provider
        return other

    def with_metadata(self, metadata: Mapping[str, str]) -> Self:
        """The same peer, whose calls all have this metadata too."""
        other = copy.copy(self)
        for key, value in metadata.items():
            other._native = other._native.with_metadata(key, value)
        return other

    def call(
        self,
        name: str,
        /,
        *arguments: object,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        within: Request | AsyncRequest | None = None,
    ) -> Any:
        """Calls an RPC, and returns its reply. If that is the `Err` of a `Result`, it raises."""
        options = timeout, metadata, within
        return self._block(self._steps(_native.Peer.call, name, arguments, options, True))

    async def call_async(
        self,
        name: str,
        /,
        *arguments: object,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        within: Request | AsyncRequest | None = None,
    ) -> Any:
        """Like `call`. Cancelling the task cancels the call."""
        options = timeout, metadata, within
        return await self._await(self._steps(_native.Peer.call, name, arguments, options, False))

    def notify(
        self,
        name: str,
        /,
        *arguments: object,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        within: Request | AsyncRequest | None = None,
    ) -> None:
        """Makes a one-way call, which ends once it is sent. `close` waits until it has run."""
        options = timeout, metadata, within
        self._block(self._steps(_native.Peer.notify, name, arguments, options, True))

    async def notify_async(
        self,
        name: str,
        /,
        *arguments: object,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        within: Request | AsyncRequest | None = None,
    ) -> None:
        """Like `notify`."""
        options = timeout, metadata, within
        await self._await(self._steps(_native.Peer.notify, name, arguments, options, False))

    def open(
        self,
        name: str,
        /,
        *arguments: object,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        within: Request | AsyncRequest | None = None,
    ) -> Channel[Any, Any]:
        """Opens an RPC that is a channel. The timeout is that of the whole channel."""
        options = timeout, metadata, within
        steps = self._steps(_native.Peer.open, name, arguments, options, True)
        return Channel(self._driver, self._block(steps))

    async def open_async(
        self,
        name: str,
        /,
        *arguments: object,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        within: Request | AsyncRequest | None = None,
    ) -> AsyncChannel[Any, Any]:
        """Like `open`."""
        options = timeout, metadata, within
        steps = self._steps(_native.Peer.open, name, arguments, options, False)
        return AsyncChannel(self._driver, await self._await(steps))

    def describe(self, *, timeout: float | None = None) -> dict[str, Description]:
        """The RPCs of its provider, by name."""
        found = self._driver.wait(self._native.describe(None, (timeout, None, None)))
        return {
            name: Description(
                signature=None if isinstance(rpc, Error) else rpc.signature, is_channel=is_channel
            )
            for name, provider, is_channel, rpc in found
            if provider == self._provider
        }

    def declare(self, name: str, /, *, arguments: Sequence[Any], reply: Any) -> None:
        """Gives an RPC's types as annotations, for a peer that does not allow asking for them."""
        shapes = _shapes.of_parameters(arguments).shape, _shapes.of_reply(reply).shape
        rpc = _native.Rpc(name, self._provider, json.dumps(shapes[0]), json.dumps(shapes[1]), False)
        self._rpcs[self._provider, name] = rpc

    def _steps(
        self, start: _Start, name: str, arguments: tuple[Any, ...], given: _Given, blocks: bool
    ) -> _Steps:
        timeout, metadata, within = given
        options: _Options = timeout, metadata, within._native if within else None
        value = arguments[0] if len(arguments) == 1 else arguments
        rpc = self._rpcs.get((self._provider, name))
        began = time.monotonic()
        if rpc is None or not self._native.still_has(rpc):
            if blocks and not self.is_connected:
                self._native.resolve_again()
            rpc = yield from self._look_up(name, options)
            options = _after(began, options)
        operation = start(self._native, rpc, value, options)
        try:
            reply = yield operation
        except TypeMismatch as error:
            if error.may_have_run:
                raise
            # The handler has not run, and may have been replaced since it was described.
            try:
                rpc = yield from self._look_up(name, _after(began, options))
            except Error:
                raise error from None
            reply = yield start(self._native, rpc, value, _after(began, options))
        if reply is None or not rpc.returns_result:
            return reply
        # A variant that holds nothing is only its name.
        ((variant, contents),) = [(reply, None)] if isinstance(reply, str) else reply.items()
        if variant == "Ok":
            return contents
        failure = ReplyError(contents)
        failure._is_users = False
        raise failure

    def _look_up(
        self, name: str, options: _Options
    ) -> Generator[_native.Operation, Any, _native.Rpc]:
        try:
            described = yield self._native.describe(name, options)
            found = {place: rpc for _, place, _, rpc in described}
        except Error as error:
            cause = str(error).replace("call of `caloris.describe`", f"asking for `{name}`", 1)
            raise from_native(error.kind, cause.split(" (the handler ")[0], False) from None
        rpc: _native.Rpc | Error | None = found.get(self._provider)
        if rpc is None:
            others = f"; `at` chooses a provider, and these have it: {list(found)}" if found else ""
            lacks = f"{self._native} has no RPC `{name}` in provider {self._provider}{others}"
            raise from_native("UnknownRpc", lacks, False)
        if isinstance(rpc, Error):
            raise rpc
        self._rpcs[self._provider, name] = rpc
        return rpc

    def _block(self, steps: _Steps) -> Any:
        try:
            operation = next(steps)
            while True:
                try:
                    result = self._driver.wait(operation)
                except Error as error:
                    operation = steps.throw(error)
                else:
                    operation = steps.send(result)
        except StopIteration as end:
            return end.value

    async def _await(self, steps: _Steps) -> Any:
        try:
            operation = next(steps)
            while True:
                try:
                    result = await self._driver.wait_async(operation)
                except Error as error:
                    operation = steps.throw(error)
                else:
                    operation = steps.send(result)
        except StopIteration as end:
            return end.value

    def close(self) -> None:
        """Closes its engine if `connect` has made that, and otherwise does nothing."""
        if self._owns_engine:
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._owns_engine:
            await self.engine.close_async()

    def __str__(self) -> str:
        return str(self._native)

    def __repr__(self) -> str:
        return f"<Peer {self}>"


def _after(began: float, options: _Options) -> _Options:
    timeout, metadata, within = options
    return None if timeout is None else timeout - (time.monotonic() - began), metadata, within
