"""Serving from Python."""

import asyncio
import collections
import concurrent.futures
import subprocess
import threading
import time
from typing import Annotated, Literal, NamedTuple, TypedDict

import numpy
import pytest
from model import Entry, File, Link, Mode

import caloris
from caloris import AsyncChannel, Channel, RemoteBulk, i128, u8, u32, u64


def add_plain_handlers(engine):
    @engine.handler("sum")
    def total(request, data: RemoteBulk) -> u64:
        return request.pull(data, numpy.empty(len(data), "u1")).sum()

    @engine.handler()
    def fill(request: caloris.Request, to: RemoteBulk, byte: u8) -> None:
        request.push(to, bytes([byte]) * len(to))

    @engine.handler()
    def add(base: u32, channel: Channel[u8, u32]):
        for number in channel:
            channel.send(base + number)


def add_async_handlers(engine):
    @engine.handler("sum")
    async def total(request, data: RemoteBulk) -> u64:
        return (await request.pull(data, numpy.empty(len(data), "u1"))).sum()

    @engine.handler()
    async def fill(request: caloris.AsyncRequest, to: RemoteBulk, byte: u8) -> None:
        await request.push(to, bytes([byte]) * len(to))

    @engine.handler()
    async def add(base: u32, channel: AsyncChannel[u8, u32]):
        async for number in channel:
            await channel.send(base + number)


@pytest.mark.parametrize("add_handlers", [add_plain_handlers, add_async_handlers])
def test_a_rust_client_with_the_same_types_is_served(
    transport, serving, rust_program, add_handlers
):
    engine = caloris.listen(transport)
    add_handlers(engine)

    @engine.handler()
    def echo(entry: Entry) -> Entry:
        assert entry.mode is Mode.Write
        assert (entry.parent.kind, entry.parent.parent.kind) == (Link("b"), File())
        return entry

    @engine.handler()
    def divide(a: i128, b: i128) -> Annotated[i128, caloris.Err(str)]:
        if b == 0:
            raise caloris.ReplyError("by zero")
        return a // b

    @engine.handler()
    def fail(how: str) -> None:
        raise caloris.Denied("no") if how == "deny" else KeyError(how)

    @engine.handler()
    def lend(request, size: u64) -> RemoteBulk:
        return request.lend(numpy.full(size, 3, "u1"))

    serving(engine)
    subprocess.run([rust_program, "call", engine.address], check=True)


class Point(NamedTuple):
    x: float
    y: float


class Options(TypedDict):
    order: Literal["up", "down"]
    points: tuple[Point, ...]
    seen: set[caloris.char]


def test_annotations_give_the_shapes_and_the_values(serving):
    engine = caloris.listen("sm")

    @engine.handler(provider=3)
    def first(options: Options, names: dict[Point, str]) -> tuple[Point, str]:
        assert options["seen"] == {"a"} and options["order"] == "up"
        return options["points"][0], names[options["points"][0]]

    peer = serving(engine).at(3)
    options = {"order": "up", "points": [Point(1, 2)], "seen": {"a"}}
    assert peer.call("first", options, {Point(1, 2): "it"}) == ({"x": 1, "y": 2}, "it")
    assert peer.describe()["first"].signature.endswith("-> (Point { x: f64, y: f64 }, String)")


def test_a_handler_that_cannot_be_served_says_why():
    def untyped(path): ...
    def unknown(values: collections.deque): ...
    def mixed(value: int | str): ...
    def many(*values: int): ...
    async def blocking(request: caloris.Request): ...

    engine = caloris.listen("sm")
    for function, says in [
        (untyped, "`path` of `untyped` needs a type"),
        (unknown, "has no shape"),
        (mixed, "a union has to be"),
        (many, "by position"),
        (blocking, "gets `AsyncRequest`"),
    ]:
        with pytest.raises(TypeError, match=says):
            engine.handler()(function)


def test_an_exception_reaches_the_caller_and_the_server_goes_on(serving, caplog):
    engine = caloris.listen("sm")

    @engine.handler()
    async def misbehave(request, how: str) -> u8:
        if how == "nested":
            await request.caller.call_async("missing", within=request)
        if how == "busy":
            raise caloris.Unavailable("later")
        return {"fits": 1, "wide": 256}[how]

    peer = serving(engine)
    for how, says in [("key", "KeyError: 'key'"), ("wide", "`u8`"), ("nested", "no RPC `missing`")]:
        with pytest.raises(caloris.HandlerError, match=says) as failure:
            peer.call("misbehave", how)
        assert failure.value.may_have_run
    with pytest.raises(caloris.Unavailable, match="later") as failure:
        peer.call("misbehave", "busy")
    assert not failure.value.may_have_run
    assert peer.call("misbehave", "fits") == 1 and len(caplog.records) == 3


def test_a_handler_sees_its_deadline_metadata_and_cancellation(serving):
    engine, is_cancelled = caloris.listen("sm"), threading.Event()

    @engine.handler()
    def tell(request) -> tuple[float | None, dict[str, str]]:
        return request.time_left, request.metadata

    @engine.handler()
    async def linger(request, channel: AsyncChannel[None, None]):
        await request.cancelled()
        is_cancelled.set()

    peer = serving(engine)
    left, metadata = peer.call("tell", timeout=50, metadata={"a": "b"})
    assert 0 < left < 50 and metadata == {"a": "b"}
    peer.open("linger").close()
    while not is_cancelled.is_set():
        peer.call("tell")


def test_several_threads_serve_handlers_that_block(serving):
    engine, barrier = caloris.listen("sm"), threading.Barrier(3)

    @engine.handler()
    def meet() -> int:
        return barrier.wait()

    peer = serving(engine, threads=3)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(lambda _: peer.call("meet"), range(3))) == [0, 1, 2]


def test_a_server_that_keeps_its_types_back_can_be_declared(serving):
    engine = caloris.listen("sm", allow_info=False, shutdown_timeout=0.5)

    @engine.handler()
    def negate(number: caloris.i16) -> caloris.i16:
        return -number

    peer = serving(engine)
    with pytest.raises(caloris.Denied, match="allow_info"):
        peer.call("negate", 1)
    peer.declare("negate", arguments=[int], reply=int)
    with pytest.raises(caloris.TypeMismatch, match="i16"):
        peer.call("negate", 1)
    peer.declare("negate", arguments=[caloris.i16], reply=caloris.i16)
    assert peer.call("negate", 1) == -1


def test_one_loop_runs_a_server_and_its_client_until_a_handler_shuts_it_down(transport):
    async def main():
        engine = caloris.listen(transport)

        @engine.handler()
        async def stop() -> bool:
            engine.shutdown()
            await asyncio.sleep(0.01)
            return engine.is_shutting_down

        async with caloris.connect(engine.address) as peer:
            assert await asyncio.gather(engine.serve_async(), peer.call_async("stop")) == [
                None,
                True,
            ]

    asyncio.run(main())


def test_a_handler_that_raises_is_not_run_again_unless_it_refused(serving):
    engine, runs = caloris.listen("sm"), []

    @engine.handler()
    def fail(name: str) -> None:
        runs.append(name)
        raise getattr(caloris, name)("no")

    peer = serving(engine)
    names = ["TypeMismatch", "TimedOut", "HandlerError", "Denied", "Unavailable"]
    for name in names:
        with pytest.raises(getattr(caloris, name)) as raised:
            peer.call("fail", name)
        assert raised.value.may_have_run == (name not in ("Denied", "Unavailable"))
    assert runs == names


def test_a_loop_does_not_run_a_request_that_has_expired_behind_another():
    runs = []

    async def main():
        async with caloris.listen("sm") as engine:

            @engine.handler()
            def hold(request, seconds: float) -> None:
                runs.append(request.time_left)
                time.sleep(seconds)

            peer = engine.peer(engine.address)
            await peer.call_async("hold", 0)
            calls = [peer.call_async("hold", 0.3, timeout=0.2) for _ in range(4)]
            await asyncio.gather(*calls, return_exceptions=True)

    asyncio.run(main())
    assert len(runs) <= 2
