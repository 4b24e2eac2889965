"""Measures the package beside grpcio and pyzmq, with Python in a process on either side.

A round trip echoes a number. The others carry it as eight plain bytes, which spares them any
encoding. An array is 64 MiB, and lands in an array that the server keeps. Each figure is the best
median of several rounds, in which the systems take turns.
"""

import argparse
import asyncio
import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy

import caloris

SIZE = 64 << 20
GRPC_OPTIONS = [(f"grpc.max_{way}_message_length", -1) for way in ("send", "receive")]

Workloads = dict[str, Callable[[], float]]
"""Each measures for a while, and returns its median in seconds."""


def median_time(once: Callable[[int], int], expected: Callable[[int], int] = int) -> float:
    times: list[float] = []
    end = time.perf_counter() + 1
    while (began := time.perf_counter()) < end or len(times) < 5:
        answer = once(len(times))
        times.append(time.perf_counter() - began)
        assert answer == expected(len(times) - 1)
    return statistics.median(times)


def move_array(send: Callable[[Any], int], array: Any) -> float:
    """`send` returns the sum of every 4,099th byte that has arrived."""
    array[:] = numpy.arange(SIZE, dtype="u4").astype("u1")
    base = checksum(array) - int(array[0])

    def once(number: int) -> int:
        array[0] = number % 256
        return send(array)

    return median_time(once, lambda number: base + number % 256)


def checksum(array: Any) -> int:
    return int(numpy.frombuffer(array, "u1")[::4099].sum())


def serve_caloris(parent: Connection, place: str, _: str) -> None:
    engine, array = caloris.listen(place), numpy.zeros(SIZE, "u1")

    @engine.handler()
    def echo(number: int) -> int:
        return number

    @engine.handler()
    def put(request: caloris.Request, data: caloris.RemoteBulk) -> int:
        return checksum(request.pull(data, array))

    parent.send(engine.address)
    engine.serve()


def call_caloris(address: str) -> Workloads:
    peer = caloris.connect(address)

    def send(array: Any) -> Any:
        with peer.engine.expose(array) as exposed:
            return peer.call("put", exposed)

    async def awaited() -> float:
        times = []
        for number in range(10_000):
            began = time.perf_counter()
            assert await peer.call_async("echo", number) == number
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    return {
        "round trip": lambda: median_time(lambda number: peer.call("echo", number)),
        "awaited round trip": lambda: asyncio.run(awaited()),
        "array": lambda: move_array(send, numpy.empty(SIZE, "u1")),
    }


def serve_grpc(parent: Connection, place: str, folder: str) -> None:
    import grpc

    methods = {
        "echo": grpc.unary_unary_rpc_method_handler(lambda data, _: data),
        "put": grpc.stream_unary_rpc_method_handler(receive_chunks(numpy.zeros(SIZE, "u1"))),
    }
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), options=GRPC_OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", methods)])
    address = f"unix:{folder}/grpc" if place == "sm" else "127.0.0.1:0"
    port = server.add_insecure_port(address)
    server.start()
    parent.send(address if place == "sm" else f"127.0.0.1:{port}")
    server.wait_for_termination()


def receive_chunks(array: Any) -> Callable[[Iterator[bytes], object], bytes]:
    def receive(chunks: Iterator[bytes], _: object) -> bytes:
        start, view = 0, memoryview(array)
        for chunk in chunks:
            view[start : (start := start + len(chunk))] = chunk
        return checksum(array).to_bytes(8)

    return receive


def call_grpc(address: str) -> Workloads:
    import grpc

    channel = grpc.insecure_channel(address, GRPC_OPTIONS)
    echo, put = channel.unary_unary("/bench/echo"), channel.stream_unary("/bench/put")

    def in_chunks(size: int) -> float:
        def send(array: Any) -> int:
            chunks = (array[start : start + size].tobytes() for start in range(0, SIZE, size))
            return int.from_bytes(put(chunks))

        return move_array(send, numpy.empty(SIZE, "u1"))

    return {
        "round trip": lambda: median_time(lambda number: int.from_bytes(echo(number.to_bytes(8)))),
        "array": lambda: min(map(in_chunks, [1 << 20, 4 << 20, SIZE])),
    }


def serve_zeromq(parent: Connection, place: str, folder: str) -> None:
    import zmq

    socket = zmq.Context().socket(zmq.PAIR)
    socket.bind(f"ipc://{folder}/zeromq" if place == "sm" else "tcp://127.0.0.1:*")
    parent.send(socket.getsockopt_string(zmq.LAST_ENDPOINT))
    while True:
        # An empty message announces an array, which is used where ZeroMQ has put it.
        socket.send(socket.recv() or checksum(socket.recv(copy=False).buffer).to_bytes(8))


def call_zeromq(address: str) -> Workloads:
    import zmq

    socket = zmq.Context().socket(zmq.PAIR)
    socket.connect(address)

    def echo(number: int) -> int:
        socket.send(number.to_bytes(8))
        return int.from_bytes(socket.recv())

    def send(array: Any) -> int:
        socket.send_multipart([b"", array], copy=False)
        return int.from_bytes(socket.recv())

    return {
        "round trip": lambda: median_time(echo),
        "array": lambda: move_array(send, numpy.empty(SIZE, "u1")),
    }


@contextlib.contextmanager
def server(serve: Callable[[Connection, str, str], None], place: str) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=serve, args=(theirs, place, folder))
        process.start()
        try:
            yield ours.recv()
        finally:
            process.kill()
            process.join()


def in_rust(program: str, place: str) -> Workloads:
    def array() -> float:
        options = ["--transport", place, "--only", "pull_vec", "--size", str(SIZE), "--json"]
        row = json.loads(subprocess.check_output([program, "run", *options]))
        return float(SIZE / row["gb_per_s"] / 1e9)

    return {"array": array}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rust", metavar="PROGRAM", help="a `caloris-bench` to measure as well")
    options = parser.parse_args()
    systems = {
        "caloris": (serve_caloris, call_caloris),
        "gRPC": (serve_grpc, call_grpc),
        "ZeroMQ": (serve_zeromq, call_zeromq),
    }
    print(f"{len(os.sched_getaffinity(0))} CPUs; on one host the others use a Unix socket")
    for place in ["sm", "tcp://127.0.0.1"]:
        with contextlib.ExitStack() as servers:
            clients = {
                name: call(servers.enter_context(server(serve, place)))
                for name, (serve, call) in systems.items()
            }
            if options.rust:
                clients["caloris in Rust"] = in_rust(options.rust, place)
            times: dict[tuple[str, str], list[float]] = {}
            for _ in range(options.rounds):
                for name, workloads in clients.items():
                    for workload, measure in workloads.items():
                        times.setdefault((workload, name), []).append(measure())
        for (workload, name), seconds in sorted(times.items()):
            best = min(seconds)
            figure = (
                f"{SIZE / best / 1e9:.2f} GB/s" if workload == "array" else f"{best * 1e6:.1f} µs"
            )
            print(f"{place:16} {workload:19} {name:16} {figure:>10}")


if __name__ == "__main__":
    main()
