"""Broker configs that change while the broker runs."""

import pytest

import headrace
from headrace_bench.harness.wire import WireConnection
from headrace_broker.errors import Code
from tests.support.apis import Api, config_of, create_topic, ms, set_config
from tests.support.commands import eventually
from tests.support.records import batch_of, list_offset, produce

BROKER = 4


def configure(wire, name, value, scope=""):
    return set_config(wire, scope, name, value, operation=int(value is None), kind=BROKER)


def test_a_topic_default_reaches_existing_topics_below_their_own_settings(start):
    with WireConnection(start().address) as wire:
        create_topic(wire, "usual")
        create_topic(wire, "own", config={"max.message.bytes": 5000})

        def codes():
            return [produce(wire, t, batch_of(bytes(2000))).error_code for t in ("usual", "own")]

        assert not configure(wire, "message.max.bytes", "1000")
        assert codes() == [Code.MESSAGE_TOO_LARGE, 0]
        assert not configure(wire, "message.max.bytes", "3000", scope="0")
        assert codes() == [0, 0]
        entry = config_of(wire, "0", BROKER)["message.max.bytes"]
        assert (entry.value, entry.config_source, entry.read_only) == ("3000", 2, False)
        assert not configure(wire, "message.max.bytes", None, scope="0")
        assert codes() == [Code.MESSAGE_TOO_LARGE, 0]


def test_a_stored_retention_holds_from_the_first_moment_of_a_restart(start):
    broker = start(segment_size="1KiB")
    with WireConnection(broker.address) as wire:
        configure(wire, "log.retention.ms", "-1")
        for name, config in (("kept", {}), ("witness", {"retention.ms": 1})):
            create_topic(wire, name, config=config)
            for _ in range(3):
                produce(wire, name, batch_of(bytes(2000)))
    broker.stop()
    with WireConnection(
        start(retention_time="1ms", retention_check_interval="10ms").address
    ) as wire:
        eventually(lambda: list_offset(wire, "witness", -2).offset)
        assert list_offset(wire, "kept", -2).offset == 0


def test_limits_and_the_log_level_change(start):
    with WireConnection((broker := start()).address) as wire:
        protocols = {"protocol_type": "other", "protocols": [{"name": "p", "metadata": b""}]}

        def join(group):
            fields = {"group_id": group, "member_id": "", "session_timeout": ms(1000)}
            return wire.call(Api.JoinGroup, 0, **fields, **protocols).error_code

        assert join("a") == Code.INVALID_SESSION_TIMEOUT
        configure(wire, "group.min.session.timeout.ms", "1000")
        configure(wire, "max.groups", "1")
        assert (join("a"), join("b")) == (0, Code.POLICY_VIOLATION)
        configure(wire, "num.partitions", "3")
        configure(wire, "log.level", "warning")
        assert create_topic(wire, "quiet", -1).num_partitions == 3
        assert "quiet" not in broker.log
        configure(wire, "max.connections", "1")
        with pytest.raises(ConnectionError), WireConnection(broker.address) as other:
            other.call(Api.ApiVersions, 0)


@pytest.mark.parametrize(
    ("name", "value", "scope"),
    [
        ("log.retention.sm", "1", ""),
        ("group.min.session.timeout.ms", "9999999", ""),
        ("num.partitions", "0", ""),
        ("min.insync.replicas", "2", "0"),
        ("num.partitions", "2", "7"),
    ],
)
def test_a_bad_change_is_refused(wire, name, value, scope):
    assert configure(wire, name, value, scope) == Code.INVALID_REQUEST
    assert config_of(wire, "", BROKER) == {}


def test_a_stored_retention_binds_new_table_topics(start):
    with WireConnection((broker := start()).address) as wire:
        configure(wire, "log.retention.ms", "3600000")
        with headrace.Producer(broker.address) as producer:
            producer.send_table("rows", {"x": [1]})
        assert config_of(wire, "rows")["retention.ms"].value == "3600000"
