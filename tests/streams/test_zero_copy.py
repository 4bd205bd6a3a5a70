import subprocess
import sys

import numpy as np
import pytest

import headrace
from tests.support.commands import eventually
from tests.support.tables import numbered, publish

MARK = 0x1122334455667788


def leased_bytes(broker):
    return broker.report()["hot_tier"]["leased_bytes"]


@pytest.mark.parametrize(("transport", "shared"), [("auto", True), ("network", False)])
def test_a_local_batch_is_the_hot_block_itself(start, hot_dir, transport, shared):
    broker = start()
    publish(broker, "t", {"x": np.full(1000, MARK)})
    [batch] = headrace.Stream(broker.address, "t", batch_size=1000, transport=transport)
    pattern = MARK.to_bytes(8, "little")
    [block] = [path for path in hot_dir.glob("*/*.slab") if pattern in path.read_bytes()]
    with block.open("r+b") as file:
        file.seek(block.read_bytes().index(pattern))
        file.write(bytes(8))
    assert (batch["x"][0] == 0) == shared
    assert not (shared and batch["x"].flags.writeable)


def test_a_held_batch_outlives_the_pool_its_topic_and_the_broker(start):
    broker = start(retention_check_interval="20ms")
    publish(broker, "t", numbered(50_000))
    with headrace.Stream(broker.address, "t", batch_size=50_000, transport="local") as stream:
        [held] = stream
    assert leased_bytes(broker) > 0
    for step in ("turn over", "delete", "restart", "stop"):
        if step == "delete":
            headrace.Admin(broker.address).delete_topic("t")
        elif step == "restart":
            broker.kill()
            broker = start()
        publish(broker, "t", numbered(2_000_000, 10**9))  # Four times the pool.
        if step == "stop":
            broker.stop()
        assert np.array_equal(held["id"], np.arange(50_000)), step


def test_a_lease_ends_with_the_last_batch_or_with_its_trainer(start):
    broker = start(retention_check_interval="20ms")
    publish(broker, "t", numbered(1000))
    [batch] = headrace.Stream(broker.address, "t", batch_size=1000)
    assert leased_bytes(broker) > 0
    del batch
    eventually(lambda: leased_bytes(broker) == 0)

    hold = "import headrace, sys; [b] = headrace.Stream(sys.argv[1], 't', batch_size=1000)"
    hold += "; input('\\n')"
    command = [sys.executable, "-c", hold, broker.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        assert leased_bytes(broker) > 0
        trainer.kill()
    eventually(lambda: leased_bytes(broker) == 0)


def test_a_trainer_that_holds_everything_does_not_stop_producers(start):
    broker = start()
    publish(broker, "t", numbered(400_000))
    held = list(headrace.Stream(broker.address, "t", batch_size=1000))
    assert 0 < leased_bytes(broker) <= 4 << 20
    publish(broker, "other", numbered(2_000_000))
    assert np.array_equal(np.concatenate([batch["id"] for batch in held]), np.arange(400_000))


def test_the_local_socket_is_reached_however_deep_its_folder(start, hot_dir):
    broker = start(hot_dir=hot_dir / ("deep" * 40))
    publish(broker, "t", numbered(10))
    [batch] = headrace.Stream(broker.address, "t", batch_size=10, transport="local")
    assert batch["id"].tolist() == list(range(10))


@pytest.mark.parametrize("share", [0.2, 0.9])
def test_rows_chosen_from_large_mapped_tables_equal_the_brokers_copies(start, share):
    broker = start(retention_check_interval="20ms")
    ids = np.arange(3000)
    publish(broker, "t", {"id": ids, "x": np.repeat(ids, 200).reshape(-1, 200)})
    chosen = {"split": ("id", 0, share), "filters": [("id", "!=", 7)], "shuffle": True}

    def epochs(transport):
        with headrace.Stream(
            broker.address, "t", batch_size=100, transport=transport, **chosen
        ) as stream:
            return [batch["x"] for _ in range(3) for batch in stream]

    local, copied = map(np.concatenate, map(epochs, ("local", "network")))
    assert np.array_equal(local, copied)
    assert (local == local[:, :1]).all()
    assert len(local) == 3 * len(set(local[:, 0])) == pytest.approx(9000 * share, rel=0.1)
    eventually(lambda: leased_bytes(broker) == 0)
