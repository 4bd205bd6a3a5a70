"""Kafka's APIs by name, and the requests that many tests send."""

import dataclasses
from datetime import timedelta
from enum import IntEnum

from headrace.records.batch import TRANSACTIONAL_BIT
from tests.support.records import batch_of, produce


class Api(IntEnum):
    Produce = 0
    Fetch = 1
    ListOffsets = 2
    Metadata = 3
    OffsetCommit = 8
    OffsetFetch = 9
    FindCoordinator = 10
    JoinGroup = 11
    Heartbeat = 12
    LeaveGroup = 13
    SyncGroup = 14
    DescribeGroups = 15
    ListGroups = 16
    SaslHandshake = 17
    ApiVersions = 18
    CreateTopics = 19
    DeleteTopics = 20
    DeleteRecords = 21
    InitProducerId = 22
    OffsetForLeaderEpoch = 23
    AddPartitionsToTxn = 24
    AddOffsetsToTxn = 25
    EndTxn = 26
    TxnOffsetCommit = 28
    DescribeAcls = 29
    CreateAcls = 30
    DeleteAcls = 31
    DescribeConfigs = 32
    AlterConfigs = 33
    DescribeLogDirs = 35
    SaslAuthenticate = 36
    CreatePartitions = 37
    DeleteGroups = 42
    ElectLeaders = 43
    IncrementalAlterConfigs = 44
    AlterPartitionReassignments = 45
    ListPartitionReassignments = 46
    OffsetDelete = 47
    DescribeClientQuotas = 48
    AlterClientQuotas = 49
    DescribeUserScramCredentials = 50
    AlterUserScramCredentials = 51
    DescribeCluster = 60
    DescribeProducers = 61
    DescribeTransactions = 65
    ListTransactions = 66
    ConsumerGroupHeartbeat = 68
    ConsumerGroupDescribe = 69
    ListConfigResources = 74


def ms(count):
    return timedelta(milliseconds=count)


def error_codes(answer):
    """Yield every code in an answer, however deep it lies."""
    if isinstance(answer, tuple):
        for each in answer:
            yield from error_codes(each)
    elif dataclasses.is_dataclass(answer):
        for field in dataclasses.fields(answer):
            each = getattr(answer, field.name)
            yield from [each] if field.name.endswith("error_code") else error_codes(each)


def create_topic(wire, name, partitions=1, config=(), *, version=7, factor=1, **fields):
    configs = [{"name": key, "value": str(value)} for key, value in dict(config).items()]
    wanted = {"name": name, "num_partitions": partitions, "replication_factor": factor}
    topic = wanted | {"assignments": [], "configs": configs}
    return wire.call(Api.CreateTopics, version, topics=[topic], **fields).topics[0]


def set_config(wire, topic, name, value, *, operation=0, validate_only=False, kind=2):
    """With a `kind` of 4, `topic` is a broker's id, or empty for the cluster."""
    configs = [{"name": name, "config_operation": operation, "value": value}]
    resources = [{"resource_type": kind, "resource_name": topic, "configs": configs}]
    fields = {"resources": resources, "validate_only": validate_only}
    return wire.call(Api.IncrementalAlterConfigs, 1, **fields).responses[0].error_code


def quota_entry(entity, **values):
    """An entry of AlterClientQuotas. A name of None is the default, and such a value removes."""
    return {
        "entity": [{"entity_type": kind, "entity_name": name} for kind, name in entity.items()],
        "ops": [{"key": k, "value": float(v or 0), "remove": v is None} for k, v in values.items()],
    }


def set_quota(wire, entity, **values):
    entries = [quota_entry(entity, **values)]
    answer = wire.call(Api.AlterClientQuotas, 1, entries=entries, validate_only=False)
    return answer.entries[0].error_code


def config_of(wire, topic, kind=2):
    resources = [{"resource_type": kind, "resource_name": topic, "configuration_keys": None}]
    return {
        c.name: c for c in wire.call(Api.DescribeConfigs, 4, resources=resources).results[0].configs
    }


def delete_records(wire, topic, offset, partition=0):
    topics = [{"name": topic, "partitions": [{"partition_index": partition, "offset": offset}]}]
    return wire.call(Api.DeleteRecords, 2, topics=topics).topics[0].partitions[0]


def offsets_field(topic, offset, partition=0, metadata=""):
    partitions = [
        {"partition_index": partition, "committed_offset": offset, "committed_metadata": metadata}
    ]
    return [{"name": topic, "partitions": partitions}]


def commit(wire, group, topic, offset, *, partition=0, metadata="", version=9, **fields):
    fields = {"member_id": "", "topics": offsets_field(topic, offset, partition, metadata)} | fields
    answer = wire.call(Api.OffsetCommit, version, group_id=group, **fields)
    return answer.topics[0].partitions[0].error_code


def committed(wire, group, topic, partition=0, **fields):
    topics = [{"name": topic, "partition_indexes": (partition,)}]
    answer = wire.call(Api.OffsetFetch, 7, group_id=group, topics=topics, **fields)
    return answer.topics[0].partitions[0]


class Transactor:
    """A transactional producer, one request at a time. Each method returns the error code."""

    def __init__(self, wire, id, timeout_ms=60_000):
        self.wire, self.id, self.timeout_ms = wire, id, timeout_ms
        self.producer_id = self.epoch = -1
        self.sequences = {}

    @property
    def identity(self):
        return {
            "transactional_id": self.id,
            "producer_id": self.producer_id,
            "producer_epoch": self.epoch,
        }

    def init(self, *, bump=False, version=4):
        fields = self.identity if bump else {"transactional_id": self.id}
        answer = self.wire.call(
            Api.InitProducerId, version, transaction_timeout=ms(self.timeout_ms), **fields
        )
        if not answer.error_code:
            self.producer_id, self.epoch, self.sequences = (
                answer.producer_id,
                answer.producer_epoch,
                {},
            )
        return answer.error_code

    def add(self, topic, *partitions, version=3):
        fields = self.identity | {"topics": [{"name": topic, "partitions": partitions or (0,)}]}
        answer = self.wire.call(
            Api.AddPartitionsToTxn, version, **{f"v3_and_below_{k}": v for k, v in fields.items()}
        )
        return answer.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code

    def send(self, topic, *values, partition=0, **options):
        sequence = self.sequences.get((topic, partition), 0)
        producer = {"producer_id": self.producer_id, "producer_epoch": self.epoch}
        batch = batch_of(
            *values, attributes=TRANSACTIONAL_BIT, base_sequence=sequence, **producer, **options
        )
        answer = produce(self.wire, topic, batch, partition=partition, transactional_id=self.id)
        self.sequences[topic, partition] = sequence + len(values) * (not answer.error_code)
        return answer.error_code

    def add_offsets(self, group, *, version=3):
        return self.wire.call(
            Api.AddOffsetsToTxn, version, group_id=group, **self.identity
        ).error_code

    def send_offset(self, group, topic, offset, **member):
        fields = {"group_id": group, "topics": offsets_field(topic, offset), **member}
        answer = self.wire.call(Api.TxnOffsetCommit, 3, **self.identity, **fields)
        return answer.topics[0].partitions[0].error_code

    def end(self, commit, *, version=3):
        return self.wire.call(Api.EndTxn, version, committed=commit, **self.identity).error_code

    def state(self):
        listed = self.wire.call(Api.ListTransactions, 0).transaction_states
        return next((e.transaction_state for e in listed if e.transactional_id == self.id), None)

    def describe(self):
        """Not while its state is Empty: kio cannot read a start time of -1."""
        answer = self.wire.call(Api.DescribeTransactions, 0, transactional_ids=(self.id,))
        return answer.transaction_states[0]

    def write(self, topic, *values, commit=True, **options):
        """A whole transaction, which stays open if `commit` is None."""
        assert self.epoch >= 0 or not self.init()
        assert not self.add(topic, options.get("partition", 0))
        assert not self.send(topic, *values, **options)
        assert commit is None or not self.end(commit)
