"""ApiVersions 0-4, and the table of the APIs and versions that the broker serves."""

import re

from headrace_broker.errors import Code
from headrace_broker.kafka.apis import (
    add_offsets_to_txn,
    add_partitions_to_txn,
    alter_client_quotas,
    alter_configs,
    alter_partition_reassignments,
    alter_user_scram_credentials,
    consumer_group_describe,
    consumer_group_heartbeat,
    create_acls,
    create_partitions,
    create_topics,
    delete_acls,
    delete_groups,
    delete_records,
    delete_topics,
    describe_acls,
    describe_client_quotas,
    describe_cluster,
    describe_configs,
    describe_groups,
    describe_log_dirs,
    describe_producers,
    describe_transactions,
    describe_user_scram_credentials,
    elect_leaders,
    end_txn,
    fetch,
    find_coordinator,
    heartbeat,
    incremental_alter_configs,
    init_producer_id,
    join_group,
    leave_group,
    list_config_resources,
    list_groups,
    list_offsets,
    list_partition_reassignments,
    list_transactions,
    metadata,
    offset_commit,
    offset_delete,
    offset_fetch,
    offset_for_leader_epoch,
    produce,
    sasl_authenticate,
    sasl_handshake,
    sync_group,
    txn_offset_commit,
)
from headrace_broker.kafka.changes import audited
from headrace_broker.kafka.messages import Api, Body, Fields, Request, encode_response
from headrace_broker.node import Node

_LIBRDKAFKA = re.compile("rdkafka|confluent-kafka", re.IGNORECASE)
"""Matches librdkafka and its bindings, such as rust-rdkafka and confluent-kafka-go."""
_LEVELS = ("min_version", "max_version", "min_version_level", "max_version_level")
_FEATURES = [
    {"name": name} | dict.fromkeys(_LEVELS, 1)
    for name in ("eligible.leader.replicas.version", "group.version", "transaction.version")
]
"""Kafka's feature levels (KIP-584) that match what is served. None can be changed."""


async def handle(node: Node, request: Request) -> Body:
    software = (getattr(request.body, f"client_software_{of}", "") for of in ("name", "version"))
    request.peer.is_librdkafka |= any(map(_LIBRDKAFKA.search, software))
    listed = [_listing(produce.KEY, produce.LISTED_VERSIONS)]
    listed += [_listing(api.key, api.versions) for api in SERVED.values()]
    return request.respond(
        error_code=Code.NONE,
        api_keys=listed,
        supported_features=_FEATURES,
        finalized_features=_FEATURES,
        finalized_features_epoch=0,
    )


def refuse_version() -> Body:
    """Answer a too-new ApiVersions request in version 0, which every client can read."""
    fields = {"error_code": Code.UNSUPPORTED_VERSION, "api_keys": [_listing(API.key, API.versions)]}
    return [encode_response(API.key, 0, fields)]


def _listing(key: int, versions: range) -> Fields:
    return {"api_key": key, "min_version": versions[0], "max_version": versions[-1]}


API = Api(18, range(5), handle, allows_unauthenticated=True)

_MODULES = (
    add_offsets_to_txn,
    add_partitions_to_txn,
    alter_client_quotas,
    alter_configs,
    alter_partition_reassignments,
    alter_user_scram_credentials,
    consumer_group_describe,
    consumer_group_heartbeat,
    create_acls,
    create_partitions,
    create_topics,
    delete_acls,
    delete_groups,
    delete_records,
    delete_topics,
    describe_acls,
    describe_client_quotas,
    describe_cluster,
    describe_configs,
    describe_groups,
    describe_log_dirs,
    describe_producers,
    describe_transactions,
    describe_user_scram_credentials,
    elect_leaders,
    end_txn,
    fetch,
    find_coordinator,
    heartbeat,
    incremental_alter_configs,
    init_producer_id,
    join_group,
    leave_group,
    list_config_resources,
    list_groups,
    list_offsets,
    list_partition_reassignments,
    list_transactions,
    metadata,
    offset_commit,
    offset_delete,
    offset_fetch,
    offset_for_leader_epoch,
    sasl_authenticate,
    sasl_handshake,
    sync_group,
    txn_offset_commit,
)
SERVED: dict[int, Api] = {
    api.key: audited(api) for api in sorted([API, *(each.API for each in _MODULES)])
}
"""Every API by its key, except Produce, which a connection calls directly."""
