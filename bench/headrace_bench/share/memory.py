"""How much memory a topic's data takes, as more trainers on the host read it. Linux only."""

import multiprocessing
from contextlib import ExitStack
from multiprocessing.connection import Connection

import psutil

import headrace
from headrace_bench.harness.headrace import Headrace

_SLAB = ".slab"
_WARM_UP = "warm-up"


def data_memory_bytes(broker: Headrace, topic: str, trainers: int) -> int:
    """Return how much the trainers' summed PSS grows when each maps all of a topic.

    PSS divides a shared page among the processes that map it. The broker's share of the hot-tier
    pages is added, so that each page counts once and in full.
    """
    with headrace.Producer(broker.address) as producer:
        producer.send_table(_WARM_UP, {"x": [1]})
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pipes, processes = [], []
        for _ in range(trainers):
            ours, theirs = context.Pipe()
            child = context.Process(target=_read, args=(theirs, broker.address, topic))
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
            theirs.close()
            pipes.append(ours)
            processes.append(psutil.Process(child.pid))
        sums = []
        for _ in ("opened", "read"):
            for pipe in pipes:
                pipe.recv()
            sums.append(sum(process.memory_full_info().pss for process in processes))
            mapped = [m for each in processes for m in each.memory_maps() if m.path.endswith(_SLAB)]
            for pipe in pipes:
                pipe.send(None)
    brokers_part = sum(each.pss for each in mapped) // trainers
    return int(sums[1] - sums[0] + brokers_part)


def _read(pipe: Connection, address: str, topic: str) -> None:
    stream = headrace.Stream(address, topic, batch_size=4096, transport="local")
    # Read another topic first, so that code loaded on first use does not count as data.
    list(headrace.Stream(address, _WARM_UP, batch_size=4096))
    pipe.send(None)
    pipe.recv()
    for _ in range(2):  # From its second epoch a stream keeps its blocks mapped.
        for batch in stream:
            for values in batch.values():
                values.max()
    pipe.send(None)
    pipe.recv()
    pipe.recv()
