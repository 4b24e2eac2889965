"""Exposing, pulling and pushing Python's memory."""

import asyncio
import gc
import mmap
import weakref

import numpy
import pytest

import caloris

SIZE = 1 << 20

KINDS = {
    "array": lambda _: numpy.zeros((SIZE // 64, 8)),
    "bytearray": lambda _: bytearray(SIZE),
    "memoryview": lambda _: memoryview(bytearray(2 * SIZE))[7 : SIZE + 7],
    "mmap": lambda _: mmap.mmap(-1, SIZE),
    "library": lambda engine: engine.buffer(SIZE),
    "library array": lambda engine: numpy.frombuffer(engine.buffer(2 * SIZE))[SIZE // 8 :],
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_buffer_is_exposed_pulled_into_and_pushed_from(peer, kind):
    engine = peer.engine
    memory = KINDS[kind](engine)
    with engine.expose(memory, writable=True) as exposed:
        peer.call("fill", exposed, 2)
    assert bytes(memory) == b"\2" * SIZE
    with engine.expose(memory) as exposed:
        assert peer.call("sum", exposed) == 2 * SIZE
        assert peer.call("sum", exposed.remote[-5000:]) == 10_000
        with pytest.raises(caloris.HandlerError):
            peer.call("fill", exposed, 9)
    lent = peer.call("lend", SIZE)
    engine.push(lent[:10], bytes(10))
    assert engine.pull(lent, memory) is memory and bytes(memory) == bytes(10) + b"\3" * (SIZE - 10)
    memoryview(memory).cast("B")[0] = 50
    engine.push(lent, memory)
    assert engine.pull(lent[:2], bytearray(2)) == b"2\0"


def test_an_exposure_is_the_memory_itself_until_it_is_closed(peer):
    array = numpy.zeros(SIZE, "u1")
    with peer.engine.expose(array) as exposed:
        array[5] = 9
        assert peer.call("sum", exposed) == 9
    with pytest.raises(caloris.HandlerError, match="revoked"):
        peer.call("sum", exposed)


def test_what_is_exposed_cannot_be_resized_freed_or_collected(peer):
    growing, mapped, array = bytearray(SIZE), mmap.mmap(-1, SIZE), numpy.zeros(SIZE, "u1")
    view, orphan = memoryview(bytearray(SIZE)), numpy.zeros(SIZE, "u1")
    all = [
        peer.engine.expose(it, writable=True) for it in (growing, mapped, array[1:], view, orphan)
    ]
    for attack in [
        growing.clear,
        mapped.close,
        lambda: mapped.resize(1),
        lambda: array.resize(1, refcheck=False),
    ]:
        with pytest.raises((BufferError, ValueError)):
            attack()
    view.release()
    orphan = weakref.ref(orphan)
    gc.collect()
    for exposure in all:
        peer.call("fill", exposure, 1)
        exposure.close()
    growing.clear()
    mapped.close()
    assert orphan() is None


def test_a_mapped_file_that_is_cut_short_fails_its_transfer(peer, tmp_path):
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(SIZE)
        array = numpy.memmap(file)
        with pytest.raises(caloris.Error), peer.engine.expose(array, writable=True) as exposed:
            file.truncate(0)
            peer.call("fill", exposed, 1)
    assert peer.call("notes") == 0


def test_memory_that_cannot_be_used_gets_a_clear_error(peer):
    engine, frozen = peer.engine, numpy.ones(9000, "u1")
    frozen.flags.writeable = False
    assert peer.call("sum", engine.expose(frozen)) == 9000
    assert peer.call("sum", engine.expose(numpy.array(3, "u1"))) == 3
    assert peer.call("sum", engine.expose(b"")) == 0
    lent = peer.call("lend", 8)
    for memory, says in [
        (frozen, "read-only"),
        (b"12345678", "read-only"),
        (numpy.zeros((4, 4)).T, "not contiguous"),
        (numpy.zeros(9)[::2], "not contiguous"),
        (numpy.zeros(9, object), "Python objects"),
        (numpy.zeros(9, [("a", "i4"), ("b", "O")]), "Python objects"),
    ]:
        with pytest.raises(ValueError, match=says):
            engine.pull(lent, memory)
    with pytest.raises(caloris.Error, match="pull"):
        engine.pull(lent, bytearray(7))
    with pytest.raises(TypeError, match="bytes-like"):
        engine.expose([1, 2])


def test_the_base_of_an_exposed_array_cannot_be_closed(peer):
    mapped = mmap.mmap(-1, SIZE)
    exposed = peer.engine.expose(numpy.ndarray(SIZE, "u1", buffer=mapped), writable=True)
    with exposed, pytest.raises(BufferError):
        mapped.close()
    mapped.close()


@pytest.mark.parametrize("kind", KINDS)
def test_short_memory_is_read_when_it_is_pulled(peer, kind):
    memory = memoryview(KINDS[kind](peer.engine)).cast("B")[:100]
    with peer.engine.expose(memory) as exposed:
        memory[5] = 9
        assert peer.call("sum", exposed) == 9


@pytest.mark.parametrize("kind", ["array", "mmap"])
def test_a_pull_that_is_given_up_leaves_none_of_its_bytes(transport, kind):
    size = 64 * SIZE
    memory = numpy.frombuffer(mmap.mmap(-1, size) if kind == "mmap" else bytearray(size), "u1")

    async def pull_a_part():
        async with caloris.listen(transport) as owner, caloris.Engine(transport) as engine:
            exposed = owner.expose(b"\1" * size)
            serving = asyncio.create_task(owner.serve_async())
            pull = asyncio.create_task(engine.pull_async(exposed.remote, memory))
            while not memory[0]:
                await asyncio.sleep(0)
            assert pull.cancel()
            await asyncio.wait([pull])
        await serving

    asyncio.run(pull_a_part())
    assert not memory.any()
