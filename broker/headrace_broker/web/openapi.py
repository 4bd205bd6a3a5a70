"""The route that serves `openapi.yaml`, as JSON."""

from functools import cache
from pathlib import Path
from typing import Any

from aiohttp import web

from headrace_broker.admin.reports import VERSION
from headrace_broker.web.calls import HttpCall


async def document(call: HttpCall) -> web.StreamResponse:
    return await call.json(await call.node.storage.threads.work(_load))


@cache
def _load() -> Any:
    import yaml

    loaded = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    loaded["info"]["version"] = VERSION
    return loaded
