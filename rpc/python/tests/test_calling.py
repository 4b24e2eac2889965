"""Calling a Rust server."""

import asyncio
import concurrent.futures
import math
import pickle

import numpy
import pytest
from model import Device, Entry, File, Link, Mode

import caloris

PLAIN = {
    "path": "é",
    "size": 2**64 - 1,
    "mode": "Write",
    "kind": {"Device": {"major": 8, "minor": 1}},
    "weights": [0.5],
    "tags": {"a": (-1, True)},
    "data": b"\0" * 100_000,
    "parent": None,
}


def test_plain_values_and_dataclasses_travel(peer):
    assert peer.call("echo", PLAIN) == PLAIN
    for kind, plain in [
        (File(), "File"),
        (Link("b"), {"Link": "b"}),
        (Device(8, 1), PLAIN["kind"]),
    ]:
        entry = Entry(**{**PLAIN, "mode": Mode.Write, "kind": kind, "parent": PLAIN})
        assert peer.call("echo", entry) == {**PLAIN, "kind": plain, "parent": PLAIN}


def test_arrays_and_their_scalars_are_values(peer):
    numbers = numpy.arange(6.0)
    for array in [
        numbers,
        numbers.astype(">f8"),
        numbers.astype("i2"),
        numbers[::-1],
        list(numbers),
    ]:
        assert peer.call("total", array) == 15
    assert peer.call("bytes", numpy.int32(2)) == b"\7\7"
    assert peer.call("echo", {**PLAIN, "data": bytearray(b"ab")})["data"] == b"ab"


def test_a_result_is_returned_or_raised(peer):
    assert peer.call("divide", -(2**100), 2) == -(2**99)
    with pytest.raises(caloris.ReplyError) as failure:
        peer.call("divide", 1, 0)
    assert pickle.loads(pickle.dumps(failure.value)).value == "by zero"


def holds_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"size": -1}, "at `size`: expected `u64`"),
        ({"size": 2**200}, "at `size`"),
        ({"size": True}, "at `size`"),
        ({"weights": [1, "2"]}, r"at `weights\[1\]`"),
        ({"kind": "Pipe"}, "no variant `Pipe`"),
        ({"parent": {"path": "a"}}, "at `parent`: the field `size` is missing"),
        ({"pth": "a"}, "no field `pth`"),
        ({"tags": {"a": object()}}, "at `tags.a`: a `object` cannot be sent"),
        ({"path": "\ud800"}, "at `path`"),
        ({"weights": holds_itself()}, "nests too deeply"),
    ],
)
def test_a_wrong_value_names_the_field_and_sends_nothing(peer, change, says):
    with pytest.raises(TypeError, match=says) as failure:
        peer.call("echo", {**PLAIN, **change})
    assert not failure.value.may_have_run and "`echo`" in str(failure.value)


def test_providers_metadata_and_one_way_calls(peer):
    assert [peer.at(provider).call("which") for provider in (1, 2)] == [1, 2]
    with pytest.raises(caloris.UnknownRpc, match=r"these have it: \[1, 2\]"):
        peer.call("which")
    assert peer.with_metadata({"token": "a"}).call("token") == "a"
    assert peer.with_metadata({"token": "a"}).call("token", metadata={"token": "b"}) == "b"
    with pytest.raises(PermissionError):
        peer.call("token")
    peer.notify("note", 5)
    assert peer.call("notes", timeout=math.inf) == 5
    assert peer.describe()["total"].signature == "Vec<f64> -> f64"


def test_a_time_out_is_a_timeout_error(peer):
    peer.call("notes")
    with pytest.raises(TimeoutError, match="`hang`") as failure:
        peer.call("hang", timeout=0.5)
    error = pickle.loads(pickle.dumps(failure.value))
    assert isinstance(error, caloris.TimedOut) and error.may_have_run


def test_a_peer_works_again_after_a_restart_or_new_types(start, rust_program, transport):
    server = start(rust_program, "serve", transport)
    address = server.stdout.readline().strip()
    peer = caloris.connect(address)
    assert peer.call("total", [1, 2, 4]) == 7
    peer.call("upgrade")
    assert peer.call("total", [1, 2, 4]) == 3
    server.kill()
    server.wait()
    with pytest.raises(ConnectionError):
        peer.call("total", [])
    with pytest.raises(ConnectionError, match="asking for `total`") as failure:
        peer.call("total", [])
    assert not failure.value.may_have_run and not peer.is_connected
    start(rust_program, "serve", address).stdout.readline()
    assert peer.call("total", [0.5]) == 0.5


def test_a_channel_blocks(peer):
    with peer.open("add", 100) as channel:
        channel.send(1)
        assert next(channel) == 101
        with pytest.raises(caloris.TypeMismatch, match="`u8`"):
            channel.send(256)
        for number in range(3):
            channel.send(number)
        channel.finish()
        assert list(channel) == [100, 101, 102]


def test_closing_a_channel_ends_another_threads_wait(peer):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        with peer.open("add", 0) as channel:
            waiting = threads.submit(list, channel)
            peer.call("notes")
        assert waiting.exception().kind == "Cancelled"


def test_threads_share_a_peer(peer):
    def calls(base):
        return all(peer.call("divide", base + step, 1) == base + step for step in range(300))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(calls, range(0, 8000, 1000)))


def test_asyncio_calls_notifies_opens_and_cancels(peer):
    async def main():
        quotients = [peer.call_async("divide", number, 1) for number in range(200)]
        assert await asyncio.gather(*quotients) == list(range(200))
        async with await peer.open_async("add", 1) as channel:
            await channel.send(2)
            await asyncio.sleep(0.05)
            channel.finish()
            assert [value async for value in channel] == [3]
        with pytest.raises(caloris.TimedOut):
            await peer.call_async("hang", timeout=0.2)
        before = await peer.call_async("notes")
        task = asyncio.create_task(peer.call_async("hang", timeout=math.inf))
        await peer.call_async("notes")
        task.cancel()
        await peer.notify_async("note", 100)
        while await peer.call_async("notes") < before + 101:
            pass

    for _ in range(2):
        asyncio.run(main())


def test_a_client_is_called_back_while_it_waits(peer):
    @peer.engine.handler()
    def double(number: int) -> int:
        return 2 * number

    assert peer.call("call_back", 4) == asyncio.run(peer.call_async("call_back", 4)) == 8
