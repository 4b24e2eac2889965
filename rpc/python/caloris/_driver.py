"""Waiting on an engine, from a thread or from an event loop, and serving its requests meanwhile."""

import asyncio
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias

from . import _native

Handler: TypeAlias = Callable[["Driver", _native.Request], Coroutine[Any, Any, None] | None]
"""It answers the request, or returns a coroutine that will."""

_POLL_FOR = 100e-6
"""For so many seconds after any work, a loop polls the engine rather than sleeping on it."""


class _Thread(threading.local):
    is_in_handler = False


_thread = _Thread()


class Driver:
    """What all the objects of one engine share."""

    def __init__(self, native: _native.Engine) -> None:
        self.native = native
        self.handlers: list[Handler] = []
        self.servers: list[object] = []
        """One entry for each thread or task that serves."""
        self._loops = weakref.WeakValueDictionary[int, _LoopDriver]()

    def wait(self, operation: _native.Operation, *, serves: bool = False) -> Any:
        """Blocks. If nothing else serves, this thread does, unless it is in a handler already."""
        serves = serves or bool(self.handlers) and not (self.servers or _thread.is_in_handler)
        return self.native.wait(operation, self.run if serves else None)

    def run(self, request: _native.Request) -> Any:
        if request.is_cancelled():
            return request.fail("timed out in the peer's queue", "TimedOut", False)
        was_in_handler, _thread.is_in_handler = _thread.is_in_handler, True
        try:
            return self.handlers[request.handler](self, request)
        finally:
            _thread.is_in_handler = was_in_handler

    async def wait_async(self, operation: _native.Operation) -> Any:
        try:
            loop = asyncio.get_running_loop()
            driver = self._loops.get(id(loop))
            if driver is None:
                driver = self._loops[id(loop)] = _LoopDriver(self, loop)
            return await driver.wait(operation)
        finally:
            operation.cancel()


class _LoopDriver:
    """Drives an engine from one loop, for as long as anything there waits on it."""

    def __init__(self, engine: Driver, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._loop, self._state = engine, loop, engine.native.loop_state()
        self._tokens = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_watching = False
        self._has_next_turn = False
        self._timer: asyncio.TimerHandle | None = None
        self._poll_until = 0.0

    async def wait(self, operation: _native.Operation) -> Any:
        token = next(self._tokens)
        while (result := self._state.poll(operation, token)) is None:
            woken = self._waiting[token] = self._loop.create_future()
            self._poll_until = time.monotonic() + _POLL_FOR
            self._turn_soon()
            try:
                await woken
            finally:
                del self._waiting[token]
                self._turn_soon()
        return result[0]

    def _turn_soon(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if not self._has_next_turn and not self._loop.is_closed():
            self._has_next_turn = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._has_next_turn, self._timer = False, None
        if not self._waiting and not self._tasks:
            self._state.disarm()
            return self._watch(False)
        has_worked, tokens, requests = self._state.turn()
        for token in tokens:
            if (woken := self._waiting.get(token)) is not None and not woken.done():
                woken.set_result(None)
        for request in requests:
            if (coroutine := self._engine.run(request)) is not None:
                self._tasks.add(task := self._loop.create_task(coroutine))
                task.add_done_callback(self._forget)
        if has_worked or tokens:
            self._poll_until = time.monotonic() + _POLL_FOR
        if time.monotonic() < self._poll_until:
            return self._turn_soon()
        self._watch(True)
        if (limit := self._state.arm()) is not None:
            self._timer = self._loop.call_later(limit, self._turn)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._turn_soon()

    def _watch(self, is_wanted: bool) -> None:
        if is_wanted != self._is_watching:
            self._is_watching = is_wanted
            for descriptor in self._state.descriptors():
                if is_wanted:
                    self._loop.add_reader(descriptor, self._turn_soon)
                else:
                    self._loop.remove_reader(descriptor)
