"""Topics that come, change and go, and the records in them. Each `yield` is a restart."""

from headrace_bench.harness.wire import produce_fields
from tests.support.apis import (
    Api,
    commit,
    committed,
    config_of,
    create_topic,
    delete_records,
    set_config,
)
from tests.support.records import batch_of, list_offset

TIME_MS = 1_700_000_000_000
SETTINGS = [
    ("cleanup.policy", "compact"),
    ("cleanup.policy", "delete"),
    ("cleanup.policy", "sometimes"),
    ("max.message.bytes", "100"),
    ("max.message.bytes", "-1"),
    ("message.timestamp.before.max.ms", "1000"),
    ("min.insync.replicas", "2"),
    ("min.insync.replicas", "0"),
    ("min.cleanable.dirty.ratio", "1.5"),
    ("retention.ms", "-1"),
    ("retention.ms", "soon"),
    ("retention.sm", "1"),
    ("segment.bytes", "10"),
    ("unclean.leader.election.enable", "true"),
]


def topics(side):
    for _ in range(2):
        for _ in range(70):
            name = f"{side.name}-{side.rng.choice('aaab')}"
            steps, weights = zip(*_STEPS.items(), strict=True)
            side.rng.choices(steps, weights)[0](side, name, side.rng.choice([0, 0, 0, 0, 1, 3]))
        yield


def _create(side, name, _):
    rng = side.rng
    config = dict(rng.sample(SETTINGS, rng.choice([0, 0, 0, 1])))
    with side.quietly():
        answer = create_topic(
            side, name, rng.choice([1, 2, 2, 0]), config, validate_only=rng.random() < 0.1
        )
    side.note(f"create {name} {config}", (answer.error_code, answer.num_partitions))
    side.settle()


def _delete(side, name, _):
    # Or Kafka 4.4 may give a topic of the same name this one's settings.
    resource = {"resource_type": 2, "resource_name": name, "configs": []}
    side.call(Api.AlterConfigs, 2, resources=[resource], validate_only=False)
    side.settle()
    side.call(Api.DeleteTopics, side.rng.choice([1, 5]), topic_names=(name,))
    side.settle()


def _grow(side, name, _):
    topic = {"name": name, "count": side.rng.choice([1, 2, 3, 4]), "assignments": None}
    side.call(
        Api.CreatePartitions,
        side.rng.randrange(4),
        topics=[topic],
        validate_only=side.rng.random() < 0.2,
    )
    side.settle()


def _configure(side, name, _):
    key, value = side.rng.choice(SETTINGS)
    if side.rng.random() < 0.2:
        resource = {
            "resource_type": 2,
            "resource_name": name,
            "configs": [{"name": key, "value": value}],
        }
        side.call(Api.AlterConfigs, 2, resources=[resource], validate_only=False)
    else:
        set_config(side, name, key, value, operation=side.rng.choice([0, 0, 0, 1, 2]))
    side.settle()
    with side.quietly():
        own = {key: c.value for key, c in config_of(side, name).items() if c.config_source == 1}
    side.note("own settings", own)


def _produce(side, name, partition):
    rng = side.rng
    values = [rng.randbytes(rng.choice([1, 60])) for _ in range(rng.randint(1, 3))]
    keys = [rng.randbytes(8) for _ in values] if rng.random() < 0.7 else None
    batch = batch_of(*values, keys=keys, timestamp=TIME_MS + rng.randrange(10))
    with side.quietly():
        answer = side.call(
            Api.Produce, rng.randint(3, 11), **produce_fields(name, partition, batch)
        )
    answer = answer.responses[0].partition_responses[0]
    side.note(f"produce {name} {partition}", (answer.error_code, answer.base_offset))


def _fetch(side, name, _):
    side.read(name, side.rng.randrange(-1, 8), version=side.rng.randint(4, 12))


def _list_offsets(side, name, _):
    timestamp = side.rng.choice([-1, -2, -2, TIME_MS + side.rng.randrange(11)])
    list_offset(side, name, timestamp, version=side.rng.randint(2, 7))


def _delete_records(side, name, partition):
    delete_records(side, name, side.rng.choice([-1, -2, 0, 1, 2, 5, 99]), partition)


def _metadata(side, name, _):
    fields = {"allow_auto_topic_creation": False, "include_topic_authorized_operations": False}
    fields["include_cluster_authorized_operations"] = False
    side.call(
        Api.Metadata, side.rng.randint(4, 12), topics=[{"name": name, "topic_id": None}], **fields
    )


def _offsets(side, name, partition):
    committed(side, side.name, name, partition)
    commit(
        side,
        side.name,
        name,
        side.rng.randrange(9),
        partition=partition,
        version=side.rng.randint(2, 9),
    )


_STEPS = {
    _create: 5,
    _delete: 1,
    _grow: 1,
    _configure: 3,
    _produce: 10,
    _fetch: 5,
    _list_offsets: 5,
    _delete_records: 2,
    _metadata: 1,
    _offsets: 3,
}


def tools(side):
    """What operators' tools ask. It has no seed."""
    create_topic(side, "__not_internal", version=4)
    with side.quietly():
        create_topic(side, side.name)
        commit(side, side.name, side.name, 0)
    side.settle()
    with side.quietly():
        config = config_of(side, side.name)
    ours_or_changed = ("durability", "hot.policy", "retention.ms", "segment.ms")
    for name in sorted(config.keys() - ours_or_changed):
        side.note(name, (config[name].value, config[name].config_type))
    side.call(Api.DescribeCluster, 1, include_cluster_authorized_operations=True)
    side.call(Api.DescribeCluster, 1, include_cluster_authorized_operations=False, endpoint_type=2)
    side.call(Api.ListPartitionReassignments, 0, topics=None)
    anything = {"resource_name_filter": None, "principal_filter": None, "host_filter": None}
    side.call(
        Api.DescribeAcls, 3, resource_type_filter=1, operation=1, permission_type=1, **anything
    )
    asked = {"include_topic_authorized_operations": True, "allow_auto_topic_creation": False}
    side.call(Api.Metadata, 12, topics=[{"name": side.name, "topic_id": None}], **asked)
    side.call(
        Api.Produce, 9, **produce_fields("__consumer_offsets", 0, batch_of(b"x", timestamp=1))
    )
    side.call(Api.Produce, 9, **produce_fields(side.name, 0, batch_of(b"x", timestamp=TIME_MS)))
    for epoch, current in [(0, 0), (0, -1), (1, 0), (-1, 0), (0, 1)]:
        partitions = [{"partition": 0, "leader_epoch": epoch, "current_leader_epoch": current}]
        side.call(
            Api.OffsetForLeaderEpoch, 4, topics=[{"topic": side.name, "partitions": partitions}]
        )
    side.ignored = {"log_dir", "total_bytes", "usable_bytes"}
    side.call(Api.DescribeLogDirs, 4, topics=[{"topic": side.name, "partitions": (0, 1)}])
    yield
