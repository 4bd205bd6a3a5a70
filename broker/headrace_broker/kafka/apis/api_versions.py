"""ApiVersions 0-4, and the table of what is served. Nothing is listed unless it works."""

from headrace_broker.cluster.node import Node
from headrace_broker.errors import Code
from headrace_broker.kafka.apis import (
    create_topics,
    delete_topics,
    describe_configs,
    fetch,
    find_coordinator,
    init_producer_id,
    list_offsets,
    metadata,
    produce,
)
from headrace_broker.kafka.messages import Api, Body, Fields, Request, encode_response


async def handle(node: Node, request: Request) -> Body:
    listed = [_listing(produce.KEY, produce.LISTED_VERSIONS)]
    listed += [_listing(api.key, api.versions) for api in SERVED.values()]
    return request.respond(error_code=Code.NONE, api_keys=listed)


def refuse_version() -> Body:
    """Answer a client that is newer than this broker, in the one version that all can read."""
    fields = {"error_code": Code.UNSUPPORTED_VERSION, "api_keys": [_listing(API.key, API.versions)]}
    return [encode_response(API.key, 0, fields)]


def _listing(key: int, versions: range) -> Fields:
    return {"api_key": key, "min_version": versions[0], "max_version": versions[-1]}


API = Api(18, range(5), handle)

SERVED = {
    api.key: api
    for api in (
        fetch.API,
        list_offsets.API,
        metadata.API,
        find_coordinator.API,
        API,
        create_topics.API,
        delete_topics.API,
        init_producer_id.API,
        describe_configs.API,
    )
}
"""Every API but Produce, which connections run without a task."""
