"""A request for every API, about a topic, a group and a transactional id that share one name.

Those that destroy come last, so that a walk by someone who is allowed finds them all there.
"""

from datetime import timedelta

from headrace_bench.harness.wire import produce_fields
from headrace_broker.access.acls import Op, Resource
from headrace_broker.kafka.apis import produce
from headrace_broker.kafka.apis.api_versions import SERVED
from tests.support.access import acl
from tests.support.apis import Api, ms, offsets_field, quota_entry
from tests.support.records import batch_of, fetch_fields

VERSIONS = {Api.Produce: produce.VERSIONS} | {Api(key): api.versions for key, api in SERVED.items()}
FOR_STRANGERS = {Api.ApiVersions, Api.SaslHandshake, Api.SaslAuthenticate}
DENIALS = {29, 30, 31, 53}


def requests_about(name, topic_id):
    """Each has the fields of all its versions."""

    def topics(**fields):
        partitions = [{"partition_index": 0, "partition": 0, **fields}]
        return {"topics": [{"name": name, "topic": name, "partitions": partitions}]}

    named = {"topics": [{"name": name, "topic_id": None}]}
    indexed = {"topics": [{"name": name, "partition_indexes": (0,)}]}
    member = {"group_id": name, "member_id": "m", "generation_id": 1}
    offsets = {"group_id": name, "member_id": "", "topics": offsets_field(name, 0)}
    producer = {"transactional_id": name, "producer_id": 0, "producer_epoch": 0}
    adding = producer | {"topics": [{"name": name, "partitions": (0,)}]}
    setting = {"name": "retention.ms", "value": "-1", "config_operation": 0}
    resource = {"resource_type": 2, "resource_name": name, "configuration_keys": None}
    altering = {"resources": [resource | {"configs": [setting]}], "validate_only": False}
    asking = {"include_authorized_operations": False}
    protocols = {"protocol_type": "other", "protocols": [{"name": "p", "metadata": b""}]}
    new = {"num_partitions": 1, "replication_factor": 1, "assignments": [], "configs": []}
    acls = dict.fromkeys(["resource_name_filter", "host_filter"]) | {
        "resource_type_filter": 1,
        "pattern_type_filter": 1,
        "principal_filter": "User:nobody",
        "operation": 1,
        "permission_type": 1,
    }
    return {
        Api.Produce: produce_fields(name, 0, batch_of(b"intruder")),
        Api.Fetch: fetch_fields(name, {0: 0}, topic_id=topic_id),
        Api.ListOffsets: {"replica_id": -1, "isolation_level": 0, **topics(timestamp=-1)},
        Api.OffsetForLeaderEpoch: topics(leader_epoch=0),
        Api.Metadata: named
        | {f"include_{of}_authorized_operations": False for of in ("topic", "cluster")},
        Api.FindCoordinator: {"key": name, "key_type": 0, "coordinator_keys": (name,)},
        Api.OffsetCommit: offsets,
        Api.OffsetFetch: {"group_id": name, **indexed, "groups": [{"group_id": name, **indexed}]},
        Api.JoinGroup: member | protocols | {"session_timeout": ms(10_000)},
        Api.SyncGroup: member | {"assignments": [], "protocol_type": "other", "protocol_name": "p"},
        Api.Heartbeat: member,
        Api.LeaveGroup: member | {"members": [member]},
        Api.DescribeGroups: {"groups": (name,), **asking},
        Api.ListGroups: {},
        Api.ConsumerGroupHeartbeat: member
        | {"member_epoch": 5, "subscribed_topic_names": (name,), "topic_partitions": None},
        Api.ConsumerGroupDescribe: {"group_ids": (name,), **asking},
        Api.InitProducerId: {"transactional_id": name, "transaction_timeout": timedelta(minutes=1)},
        Api.AddPartitionsToTxn: {f"v3_and_below_{key}": value for key, value in adding.items()},
        Api.AddOffsetsToTxn: producer | {"group_id": name},
        Api.TxnOffsetCommit: producer | offsets,
        Api.EndTxn: producer | {"committed": False},
        Api.DescribeProducers: indexed,
        Api.DescribeTransactions: {"transactional_ids": (name,)},
        Api.ListTransactions: {},
        Api.DescribeConfigs: {"resources": [resource]},
        Api.AlterConfigs: altering,
        Api.IncrementalAlterConfigs: altering,
        Api.ListConfigResources: {"resource_types": (2,)},
        Api.DescribeLogDirs: {"topics": [{"topic": name, "partitions": (0,)}]},
        Api.DescribeCluster: {
            "include_cluster_authorized_operations": False,
            "include_fenced_brokers": False,
        },
        Api.ListPartitionReassignments: {"topics": None},
        Api.AlterPartitionReassignments: topics(replicas=(0,)),
        Api.ElectLeaders: {
            "election_type": 0,
            "topic_partitions": [{"topic": name, "partitions": (0,)}],
        },
        Api.DescribeAcls: acls,
        Api.CreateAcls: {"creations": [acl("nobody", Op.READ, Resource.TOPIC, "nothing")]},
        Api.DeleteAcls: {"filters": [acls]},
        Api.DescribeClientQuotas: {"components": [], "strict": False},
        Api.AlterClientQuotas: {
            "entries": [quota_entry({"user": "nobody"}, producer_byte_rate=None)],
            "validate_only": False,
        },
        Api.DescribeUserScramCredentials: {"users": [{"name": "nobody"}]},
        Api.AlterUserScramCredentials: {
            "deletions": [{"name": "nobody", "mechanism": 1}],
            "upsertions": [],
        },
        Api.CreateTopics: {"topics": [{"name": name, **new}]},
        Api.CreatePartitions: {
            "topics": [{"name": name, "count": 2, "assignments": None}],
            "validate_only": False,
        },
        Api.DeleteRecords: topics(offset=1),
        Api.OffsetDelete: {"group_id": name, **topics()},
        Api.DeleteGroups: {"groups_names": (name,)},
        Api.DeleteTopics: {"topic_names": (name,), **named},
    }
