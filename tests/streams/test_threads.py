"""No thread of a stream outlives its closing, or the interpreter."""

import subprocess
import sys
import threading

import pytest

import headrace
from tests.support.clusters import paused
from tests.support.tables import numbered, publish

LEAVES_ITS_LOOP = """
import atexit, sys, threading, time
atexit.register(lambda: print(threading.active_count()))  # The first registered runs last.
import headrace, headrace.stream.transports as transports

stream = headrace.Stream(*sys.argv[1:], batch_size=8, shuffle=True, shuffle_memory="4KiB")
is_ending = threading.Event()  # A thread that is letting go of its blocks is slow about it.
transports.LocalTransport.close = lambda _: is_ending.set() or time.sleep(0.5)
for batch in stream:
    break
is_ending.wait(5)  # No thread closes a connection that was busy when the loop ended.
"""


@pytest.mark.parametrize("transport", ["local", "network"])
@pytest.mark.parametrize("follow", [False, True])
def test_closing_ends_every_thread_even_if_the_broker_is_frozen(start, transport, follow):
    publish(broker := start(), "t", numbered(20_000), block_size="2KiB")
    before = set(threading.enumerate())
    options = {"batch_size": 8, "shuffle": True, "shuffle_memory": "4KiB", "transform": dict}
    stream = headrace.Stream(broker.address, "t", transport=transport, follow=follow, **options)
    next(iter(stream))
    next(running := iter(stream))
    with paused(broker):
        stream.close()
    assert set(threading.enumerate()) <= before
    with pytest.raises(headrace.Error, match="closed"):
        next(running)


def test_exiting_without_closing_waits_for_every_thread(broker, topic):
    publish(broker, topic, numbered(2000), block_size="2KiB")
    command = [sys.executable, "-c", LEAVES_ITS_LOOP, broker.address, topic]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
