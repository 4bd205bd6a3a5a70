"""Twenty minutes of everything at once, after which memory and descriptors are where they were."""

import os
import socket
import threading
import uuid
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from itertools import count, islice
from statistics import median

import pytest

import headrace
from tests.support.access import GUARDED, ROOT, add_root, ask, basic, logged_in, new_user
from tests.support.apis import Transactor
from tests.support.records import batch_of, produce
from tests.support.tables import numbered
from tests.support.usage import descriptors, private_mib

SAMPLES = 240
RETAINED = {"retention.bytes": 200 << 20, "segment.bytes": 16 << 20}
COMPACTED = {"cleanup.policy": "compact", "segment.bytes": 1 << 20}


def records(broker):
    with headrace.Producer(broker.address, credentials=ROOT, compression="lz4") as producer:
        for number in count():
            for key in range(500):
                producer.send(
                    "keyed" if key % 10 == 0 else "events", os.urandom(1000), key=str(key)
                )
            producer.flush()
            yield number


def transactions(broker):
    with logged_in(broker.address, ROOT) as wire:
        producer = Transactor(wire, "soak")
        for number in count():
            yield producer.write("events", b"x" * 100, commit=number % 3 > 0, partition=number % 8)


def tables(broker):
    with headrace.Producer(broker.address, credentials=ROOT) as producer:
        while True:
            producer.send_table("tables", numbered(50_000))
            yield producer.flush()


def consumers(broker):
    """Members come and go, in a group that lasts and in groups that expire."""
    for number in count():
        options = {"group": "lasting" if number % 2 else uuid.uuid4().hex, "idle_timeout": 5}
        with headrace.Consumer(broker.address, "events", credentials=ROOT, **options) as consumer:
            yield sum(1 for _ in islice(consumer, 5000))


def trainers(broker):
    for number in count():
        options = {"transport": "local" if number % 2 else "network", "shuffle": number % 3 == 0}
        options |= {"filters": [("id", ">", number)] if number % 5 == 0 else None}
        with headrace.Stream(
            broker.address, "tables", batch_size=50_000, credentials=ROOT, **options
        ) as stream:
            yield sum(1 for _ in islice(stream, 20))


def operators(broker):
    admin = headrace.Admin(broker.address, credentials=ROOT)
    while True:
        with logged_in(broker.address, ROOT) as wire:
            wire.create_topic(topic := uuid.uuid4().hex, 4)
            assert produce(wire, topic, batch_of(b"a")).error_code == 0
            new_user(wire, "visitor")
        admin.create_snapshot(topic, "s")
        admin.list_groups()
        yield admin.delete_topic(topic)


def strangers(broker):
    while True:
        assert ask(broker, "GET", "/api/v1/topics", headers=basic("root", "wrong"))[0] == 401
        for port in (broker.port, broker.http_port):
            with socket.create_connection(("127.0.0.1", port)) as it, suppress(ConnectionError):
                it.sendall((1000).to_bytes(4) + os.urandom(500))
        yield


LOADS = [records, transactions, tables, consumers, trainers, operators, strangers]


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_memory_and_descriptors_stay_flat(start, tmp_path, tally, pytestconfig):
    if pytestconfig.option.markexpr != "soak":
        pytest.skip("this is for `make soak`")
    add_root(tmp_path / "broker")
    broker = start(hot_size="128MiB", offset_retention="30s", **GUARDED)
    admin, stop = headrace.Admin(broker.address, credentials=ROOT), threading.Event()
    admin.create_topic("events", partitions=8, config=RETAINED | {"retention.bytes": 16 << 20})
    admin.create_topic("tables", config=RETAINED)
    admin.create_topic("keyed", config=COMPACTED)

    def run(load):
        with closing(load(broker)) as steps:
            return next(number for number, _ in enumerate(steps, 1) if stop.wait(0.1))

    samples, interval_s = [], float(os.environ.get("SOAK_MINUTES", 20)) * 60 / SAMPLES
    with ThreadPoolExecutor(len(LOADS)) as pool:
        runs = [pool.submit(run, load) for load in LOADS]
        try:
            while len(samples) < SAMPLES and not wait(runs, interval_s, FIRST_EXCEPTION).done:
                samples.append((private_mib(broker), descriptors(broker)))
        finally:
            stop.set()
    tally(
        **{
            f"rounds of {load.__name__}": run.result()
            for load, run in zip(LOADS, runs, strict=True)
        }
    )
    quarters = [samples[start : start + SAMPLES // 4] for start in range(0, SAMPLES, SAMPLES // 4)]
    memory, files = ([median(each[n] for each in quarter) for quarter in quarters] for n in (0, 1))
    tally(**{f"MiB in quarter {n}": round(it) for n, it in enumerate(memory, 1)})
    tally(**{f"descriptors in quarter {n}": round(it) for n, it in enumerate(files, 1)})
    assert memory[3] <= 1.1 * memory[1], memory
    assert files[3] <= files[1] + 10, files
    assert broker.stop() == 0
    assert "Traceback" not in broker.log
