"""Requests for the HTTP routes and the feed. Each starts sound, and then has values spoiled."""

import json
import re
from typing import NamedTuple
from urllib.parse import quote, urlencode

import msgpack
import pyarrow as pa

from headrace_broker.web.routes import ROUTES
from tests.fuzz.mutation import Liar, near_or_far
from tests.fuzz.streams import COLUMNS, ROWS, spoiled, stream_of

TABLE = pa.record_batch({"id": range(ROWS)} | {f"c{n}": each for n, each in enumerate(COLUMNS)})
JSON_ROWS = [
    *({"id": n, "c0": "text", "c1": [1.5], "c2": {"a": [n]}, "c3": None} for n in range(ROWS)),
    {"id": "wrong", "c1": [[None]], "c2": {"b": 1}},
    {"c1": json.loads("[" * 500 + "]" * 500)},
]
_OPERATORS = ["==", "!=", "<", ">=", "in", "not in"]
_TEXTS = ["", " ", ".", "..", "-1", "1e999", "nan", "\0", "é/\n", "%", "*", "9" * 5000, "x" * 300]
_ODD_TYPES = [
    pa.struct([]),
    pa.sparse_union([]),
    pa.dense_union([]),
    pa.binary(0),
    pa.binary(2**31 - 1),
    pa.list_(pa.int8(), 0),
    pa.list_(pa.int64(), 2**31 - 1),
    pa.timestamp("ns", "Nowhere/Land"),
    pa.decimal256(76, -(2**31) + 1),
    pa.decimal32(1, 2**31 - 1),
    pa.decimal32(1, 76),
    pa.decimal128(38, -76),
    pa.month_day_nano_interval(),
    pa.float16(),
    pa.json_(),
]
_WRAPPERS = [
    pa.list_,
    pa.list_view,
    lambda kind: pa.list_(kind, 2),
    lambda kind: pa.struct({"a": kind}),
    lambda kind: pa.map_(pa.string(), kind),
    lambda kind: pa.dictionary(pa.int8(), kind),
    lambda kind: pa.dense_union([pa.field("a", kind)]),
    lambda kind: pa.run_end_encoded(pa.int16(), pa.struct({"a": kind})),
]
_PARAMETERS = {
    "activity": {"seconds": 5},
    "topics": {"summary": "true"},
    "groups": {"summary": "true"},
    "topics/{name}/partitions": {"first": 0, "limit": 10},
    "topics/{name}/records": {"partition": 0},
}


class Request(NamedTuple):
    method: str
    path: str
    body: bytes


def some_request(rng, snapshots):
    """`snapshots` has the topics "tables" and "rows", which no request deletes or writes to."""
    if rng.random() < 0.5:
        method, route = "POST", rng.choice(["feed/manifest", "feed/read"])
    else:
        method, route = rng.choice(list(ROUTES))
    is_feed = route.startswith("feed/")
    name = rng.choice(list(snapshots)) if method == "GET" or is_feed else "scratch"
    path = re.sub(r"\{.*?\}", lambda _: quote(str(_spoil(rng, name))[:2000], safe=""), route)
    if is_feed and method == "POST":
        message = _spoil(rng, _feed_message(rng, route, name, snapshots[name]))
        body = msgpack.packb(message, default=str)  # The default is for integers past 64 bits.
    else:
        body = json.dumps(_spoil(rng, _json_body(rng, method, route)), default=repr).encode()
    if rng.random() < 0.1:
        body = Liar(rng).edited(body)
    elif rng.random() < 0.02:
        body = rng.choice([b"\x81\xa1a" + b"\x91" * 100_000, b'{"a":' + b"[" * 100_000])
    parameters = _spoil(rng, _parameters(rng, method, route))
    query = urlencode(parameters, doseq=True)[:4000] if isinstance(parameters, dict) else "%ff"
    return Request(method, f"/api/v1/{path}?{query}", body)


def _parameters(rng, method, route):
    if route.endswith("/table"):
        columns = rng.sample(TABLE.schema.names, rng.choice([0, 1, 1, 2]))
        return {"format": rng.choice(["arrow", "parquet", "csv", "jsonl"]), "column": columns}
    if (method, route) == ("GET", "topics/{name}/records"):
        values = rng.choice(["whole", "preview"])
        return {"partition": 0, "offset": -1, "limit": 5, "values": values}
    return _PARAMETERS.get(route, {})


def _json_body(rng, method, route):
    if route.startswith("cluster/"):
        return {"brokers": [7], "dry_run": True}
    if route.endswith("/offsets"):
        return {"topic": "rows", "partition": 0} | rng.choice([{"to": 1}, {"time_ms": 1}])
    if "snapshots" in route:
        return {"pinned": True}
    name = rng.choice(["retention.ms", "segment.bytes", "min.cleanable.dirty.ratio"])
    change = {"partitions": 2, "replication_factor": 1, "config": {name: 1 << 20}}
    if method == "PATCH":
        return dict(rng.sample(sorted(change.items()), 2))
    return change | {"name": "scratch"}


def _feed_message(rng, route, name, snapshot):
    token, ranges = "0" * 32, [[0, 0, 1 if name == "tables" else len(JSON_ROWS)]]
    counts = ("pid", "rank", "world_size", "epoch", "step", "rows", "waited_ms", "elapsed_ms")
    match route.removeprefix("feed/"):
        case "manifest":
            return {"snapshot": snapshot, "query": _query(rng, name)}
        case "read":
            read = {"topic_id": snapshot["topic_id"], "ranges": ranges, "snapshot": snapshot}
            return read | {"query": _query(rng, name)}
        case "lag":
            backlog = {"ends": snapshot["ends"], "oldest_offsets": snapshot["starts"], "rows": 1}
            return {"topic_id": snapshot["topic_id"], "backlog": backlog}
        case "progress":
            labels = {"job": "j", "host": "h", "transport": "local"}
            return {"token": token, "topic": name} | labels | dict.fromkeys(counts, 1)
        case "follow":  # The wait is left out of the spoiling, or each such case would take 10 s.
            link = {"chain": "c", "number": 0, "after": snapshot, "give_up": True}
            return link | {"wait_ms": _Fixed(0)}
    return {"token": token, "topic": name, "name": "s", "snapshot": snapshot, "naming": True}


class _Fixed(int):
    pass


def _query(rng, name):
    names = rng.sample(TABLE.schema.names[: None if name == "tables" else 5], rng.randint(1, 3))
    fields = {n: TABLE[n].type if rng.random() < 0.6 else some_type(rng) for n in names}
    if rng.random() < 0.3:
        fields["absent"] = some_type(rng)
    conditions = [_condition(rng, column) for column in rng.sample(sorted(fields), 1)]
    schema = pa.schema(fields).serialize().to_pybytes()
    decoding = {
        "format": rng.choice(["json", "json", "msgpack"]),
        "schema": rng.choice([b"", schema]),
    }
    return {
        "schema": schema,
        "metadata": rng.choice([[], [], ["key", "headers"]]),
        "columns": rng.choice([None, names[:1], list(fields)]),
        "filters": rng.choice([[], [conditions], [conditions, conditions]]),
        "decode": None if name == "tables" else decoding,
        "skip_bad": rng.random() < 0.7,
    }


def some_type(rng):
    kind = rng.choice(rng.choice([_ODD_TYPES, TABLE.schema.types]))
    for _ in range(rng.choice([0, 0, 1, 2])):
        kind = rng.choice(_WRAPPERS)(kind)
    return kind


def _condition(rng, column):
    is_fitting = column != "absent" and rng.random() < 0.7
    values = TABLE[column] if is_fitting else rng.choice(COLUMNS)
    block = stream_of(pa.record_batch({"": values.slice(0, rng.choice([0, 1, 1, ROWS]))}))
    return [column, rng.choice(_OPERATORS), spoiled(rng, block) if rng.random() < 0.1 else block]


def _spoil(rng, value):
    """Return the value, or half of the time a copy in which one part is changed."""
    return _change(rng, value) if rng.random() < 0.5 else value


def _change(rng, value):
    if isinstance(value, _Fixed):
        return value
    if value and isinstance(value, dict | list) and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        (changed := value.copy())[key] = _change(rng, value[key])
        return changed
    if rng.random() < 0.15:
        return rng.choice([None, True, -1, 0.5, "x", [], {}, [[]], b"\xff"])
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([near_or_far(rng, value), 2**64 - 1, 10**30])
        case str():
            return rng.choice([*_TEXTS, value * 20_000])
        case bytes():
            return Liar(rng).edited(value)
        case list():
            return value * rng.choice([0, 2, 1000, 12_000])
    return {}
