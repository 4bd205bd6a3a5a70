"""The limits on how many things there may be, and the many that must fit."""

import resource

import pytest

import headrace
from headrace_bench.harness.wire import FETCH, PRODUCE, WireConnection
from tests.support.apis import Api, Transactor, commit, create_topic, error_codes, ms
from tests.support.records import batch_of, fetch_fields, values_in
from tests.support.tables import numbered, publish
from tests.support.usage import descriptors, private_mib


def test_what_is_over_a_limit_is_refused_by_name_and_the_rest_go_on(start):
    limits = ("max_groups", "max_group_size", "max_transactional_ids", "max_snapshots")
    broker = start(**dict.fromkeys(limits, 2))
    publish(broker, "t", numbered(1))
    admin = headrace.Admin(broker.address)
    with WireConnection(broker.address) as wire:
        joining = {"member_epoch": 0, "rebalance_timeout": ms(60_000), "topic_partitions": []}
        joining |= {"group_id": "a", "subscribed_topic_names": ("t",)}
        joins = [wire.call(Api.ConsumerGroupHeartbeat, 1, member_id=m, **joining) for m in "xyz"]
        assert [each.error_code for each in joins] == [0, 0, 81]
        assert [bool(commit(wire, group, "t", 0)) for group in "bcb"] == [False, True, False]
        admin.delete_group("b")
        assert commit(wire, "c", "t", 0) == 0
        assert [bool(Transactor(wire, id).init()) for id in "abca"] == [False, False, True, False]
        assert "50,000" in create_topic(wire, "many", 50_000).error_message.replace(
            "50000", "50,000"
        )
    for name in "aba":
        admin.create_snapshot("t", name)
    with pytest.raises(headrace.Error, match="max_snapshots"):
        admin.create_snapshot("t", "c")
    streams = [headrace.Stream(broker.address, "t", batch_size=1) for _ in range(2)]
    with pytest.raises(headrace.Error, match="max_snapshots"):
        headrace.Stream(broker.address, "t", batch_size=1)
    for stream in streams:
        stream.close()
    headrace.Stream(broker.address, "t", batch_size=1).close()
    assert all(name in broker.log for name in ("max_groups", "max_transactional_ids"))


def test_5000_active_partitions_fit_256_mib_and_512_descriptors(start, hot_dir, tally):
    count, rounds, most_files = 5000, 8, 0
    # Its files are in memory too, since making and removing so many takes some disks minutes.
    settings = {"hot_size": "256MiB", "data_dir": hot_dir / "data"}
    broker = start(**settings)
    resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (512, 512))

    def value(index, round):
        return f"{index}:{round}".encode().ljust(10_000)

    with WireConnection(broker.address) as wire:
        wire.create_topic("t", count)
        for round in range(rounds):
            for first in range(0, count, 500):
                data = [
                    {"index": index, "records": bytes(batch_of(value(index, round)))}
                    for index in range(first, first + 500)
                ]
                topics = [{"name": "t", "partition_data": data}]
                assert not any(error_codes(wire.call(PRODUCE, 9, acks=-1, topic_data=topics)))
                most_files = max(most_files, descriptors(broker))
    assert broker.report()["hot_tier"]["allocated_bytes"] <= 256 << 20
    assert "WARNING" not in broker.log.partition("is ready")[2]
    tally(partitions=count, descriptors=most_files, MiB=int(private_mib(broker)))
    broker.kill()

    with WireConnection(start(**settings).address) as wire:
        for first in range(0, count, 50):
            wanted = fetch_fields("t", dict.fromkeys(range(first, first + 50), 0))
            for each in wire.call(FETCH, 12, **wanted).responses[0].partitions:
                assert values_in(each.records) == [
                    value(each.partition_index, r) for r in range(rounds)
                ]
