"""What the package does to its process: threads, signals, forks and the exit."""

import asyncio
import concurrent.futures
import multiprocessing
import os
import pathlib
import re
import signal
import subprocess
import sys
import time

import pytest

import caloris

PACKAGE = pathlib.Path(__file__).parents[1]


def status(process, *fields):
    lines = pathlib.Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return [line.split()[1] for line in lines if line.startswith(fields)]


def is_still(process):
    before = status(process, "State", "voluntary", "nonvoluntary")
    time.sleep(0.4)
    return before[0] == "S" and before == status(process, "State", "voluntary", "nonvoluntary")


WAITS = [
    "peer.call('hang', timeout=math.inf)",
    "next(peer.open('add', 1, timeout=math.inf))",
    "asyncio.run(peer.call_async('hang', timeout=math.inf))",
    "caloris.listen('sm').serve()",
]


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_has_no_thread_never_wakes_and_ends_on_ctrl_c(start, address, wait):
    code = f"""
        import asyncio, caloris, math, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        peer = caloris.connect(sys.argv[1])
        try:
            print(peer.call("notes"))
            {wait}
        except KeyboardInterrupt:
            print(peer.call("divide", 6, 2))
    """
    process = start(address, code=code)
    process.stdout.readline()
    assert any(is_still(process) for _ in range(20)) and status(process, "Threads") == ["1"]
    process.send_signal(signal.SIGINT)
    assert process.communicate() == ("3\n", "")


def test_the_interpreter_exits_cleanly_with_calls_in_flight(start, address):
    code = """
        import caloris, sys, threading
        peer, server = caloris.connect(sys.argv[1]), caloris.listen("sm")
        exposure, channel = peer.engine.expose(bytearray(1 << 20)), peer.open("add", 1)
        def busy():
            while True:
                peer.call("sum", exposure)
        for work in [busy, busy, lambda: peer.call("hang"), lambda: next(channel), server.serve]:
            threading.Thread(target=work, daemon=True).start()
        for _ in range(200):
            peer.call("notes")
    """
    for _ in range(5):
        process = start(address, code=code)
        assert (process.communicate(), process.returncode) == (("", ""), 0)


def test_a_forked_child_reads_old_replies_and_makes_its_own_engine(peer, address):
    reply, buffer = peer.call("bytes", 1 << 20), peer.engine.buffer(10)

    def child():
        assert reply == b"\7" * (1 << 20)
        with pytest.raises(caloris.Error) as failure:
            peer.call("bytes", 1)
        assert failure.value.kind == "Forked"
        with pytest.raises(BufferError):
            memoryview(buffer)
        assert caloris.connect(address).call("bytes", 1 << 20) == reply

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0 and peer.call("bytes", 1) == b"\7"


def test_the_manuals_code_runs(tmp_path):
    manual = (PACKAGE.parents[1] / "docs/python.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(blocks) > 4
    (tmp_path / "manual.py").write_text("\n".join(blocks))
    subprocess.run([sys.executable, tmp_path / "manual.py"], check=True)


def test_the_example_runs():
    output = subprocess.check_output([sys.executable, PACKAGE / "examples/mean.py"], text=True)
    assert output == "the mean of 8388608 numbers is 4194303.5\n"


def test_waits_that_have_ended_keep_no_descriptor(serving):
    peer = serving(caloris.listen("sm"))

    async def count_after_calls():
        for _ in range(30):
            with pytest.raises(caloris.UnknownRpc):
                await peer.call_async("absent")
            await asyncio.sleep(0.015)
        return len(os.listdir("/proc/self/fd"))

    first = asyncio.run(count_after_calls())
    assert asyncio.run(count_after_calls()) < first + 5


def test_a_server_goes_on_when_it_is_out_of_descriptors(start):
    code = """
        import caloris, resource
        engine = caloris.listen("sm")
        @engine.handler()
        def limit(count: int) -> None:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, 1024))
        print(engine.address)
        engine.serve()
    """
    with caloris.connect(start(code=code).stdout.readline().strip()) as peer:
        peer.call("limit", 3)
        time.sleep(0.1)
        assert peer.call("limit", 1024) is None


def test_a_handler_cannot_wait_behind_its_own_thread_on_a_channel(address):
    with caloris.listen("sm") as engine, engine.peer(address).open("add", 1) as channel:

        @engine.handler()
        def meddle() -> None:
            try:
                with pytest.raises(RuntimeError, match="waits to receive"):
                    next(channel)
            finally:
                channel.send(2)

        # Only the wait for the value drives the engine, so the handler runs within that.
        with concurrent.futures.ThreadPoolExecutor() as threads:
            call = threads.submit(caloris.connect(engine.address).call, "meddle")
            assert next(channel) == 3 and call.result() is None


def test_a_stopped_server_fails_calls_and_transfers_at_their_deadlines(
    start, rust_program, transport
):
    server = start(rust_program, "serve", transport)
    with caloris.connect(server.stdout.readline().strip()) as peer:
        lent = peer.call("lend", 1 << 20)
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        with pytest.raises(caloris.TimedOut) as raised:
            peer.call("lend", 1, timeout=0.1)
        assert raised.value.may_have_run
        with pytest.raises(caloris.TimedOut):
            peer.engine.push(lent, bytes(1 << 20), timeout=0.1)
        server.send_signal(signal.SIGCONT)
        assert len(peer.call("lend", 1)) == 1
