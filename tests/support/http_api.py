"""Calling the HTTP API. Every answer is held to the OpenAPI document, field for field."""

import json
import re
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

import yaml
from jsonschema import Draft202012Validator

from headrace_broker.web import openapi
from tests.support.access import ask


@cache
def document():
    return yaml.safe_load(Path(openapi.__file__).with_suffix(".yaml").read_text())


def _closed(part):
    """Return it with no field allowed that it does not name."""
    if isinstance(part, list):
        return list(map(_closed, part))
    if not isinstance(part, dict):
        return part
    closing = {"type": "object", "additionalProperties": False} if "properties" in part else {}
    return closing | {key: _closed(value) for key, value in part.items()}


def _check(method, path, status, answer):
    [item] = [
        v
        for k, v in document()["paths"].items()
        if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", k), path)
    ]
    responses = item[method.lower()]["responses"]
    response = responses[str(status)] if status < 400 else responses["default"]
    if "$ref" in response:
        response = document()["components"]["responses"][response["$ref"].rpartition("/")[2]]
    schema = response["content"]["application/json"]["schema"]
    Draft202012Validator(_closed(schema | {"components": document()["components"]})).validate(
        answer
    )


def call(broker, method, route, body=None, *, status=200, headers=(), **query):
    path = f"/api/v1/{route}"
    body = body if isinstance(body, bytes | None) else json.dumps(body)
    found, text = ask(broker, method, f"{path}?{urlencode(query, doseq=True)}", body, headers)
    assert found == status, text
    _check(method, path, status, answer := json.loads(text))
    return answer


def get(broker, route, **options):
    return call(broker, "GET", route, **options)
