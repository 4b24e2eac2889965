"""A server in a second process works out the mean of a 64 MiB array, which it pulls."""

import multiprocessing
from multiprocessing.connection import Connection

import numpy

import caloris


def serve(parent: Connection) -> None:
    engine = caloris.listen("sm", allow_shutdown=True)

    @engine.handler()
    async def mean(request: caloris.AsyncRequest, data: caloris.RemoteBulk) -> float:
        return float((await request.pull(data, numpy.empty(len(data) // 8))).mean())

    parent.send(engine.address)
    engine.serve()


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    numbers = numpy.arange(8 << 20, dtype=float)
    with caloris.connect(ours.recv()) as server, server.engine.expose(numbers) as exposed:
        print(f"the mean of {len(numbers)} numbers is {server.call('mean', exposed)}")
        server.call("caloris.shutdown")
