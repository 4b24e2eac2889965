import contextlib
import faulthandler
import os
import subprocess
import sys
import textwrap
import threading

import pytest

import caloris


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(180, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=["sm", "tcp://127.0.0.1"])
def transport(request):
    return request.param


@pytest.fixture
def rust_program():
    return os.environ["CALORIS_TEST_PEER"]


@pytest.fixture
def start():
    """Starts a process, or Python on some code. It is killed when the test ends."""
    with contextlib.ExitStack() as stack:

        def start(*command, code=None):
            if code:
                command = sys.executable, "-u", "-c", textwrap.dedent(code), *command
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def address(start, rust_program, transport):
    """That of a Rust server."""
    return start(rust_program, "serve", transport).stdout.readline().strip()


@pytest.fixture
def peer(address):
    with caloris.connect(address) as peer:
        yield peer


@pytest.fixture
def serving():
    """Has threads serve an engine until the test ends, and returns it as a peer."""
    with contextlib.ExitStack() as stack:

        def serving(engine, threads=1):
            for _ in range(threads):
                thread = threading.Thread(target=engine.serve)
                thread.start()
                stack.callback(thread.join)
            stack.callback(engine.shutdown)
            return stack.enter_context(caloris.connect(engine.address))

        yield serving
