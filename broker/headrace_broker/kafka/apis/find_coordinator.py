"""FindCoordinator 0-4. The answer is always this broker.

Groups and transactions are not served, and a client learns that from ApiVersions as soon as it has
found its coordinator. Without this API, librdkafka sends lz4 uncompressed, and its consumers take
45 s to close.
"""

from headrace_broker.cluster.node import Node
from headrace_broker.errors import Code
from headrace_broker.kafka.messages import Api, Body, Request


async def handle(node: Node, request: Request) -> Body:
    found = {
        "error_code": Code.NONE,
        "error_message": None,
        "node_id": node.id,
        "host": node.advertised_host(request.local_host),
        "port": node.settings.port,
    }
    keys = getattr(request.body, "coordinator_keys", ())
    return request.respond(**found, coordinators=[found | {"key": key} for key in keys])


API = Api(10, range(5), handle)
