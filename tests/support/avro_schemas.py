"""Random Avro schemas, later versions of them, and values, with fastavro as the reference."""

import copy
import datetime as dt
import io
import itertools
import json
import uuid
from decimal import Decimal

import fastavro
import numpy as np

from headrace.connection.feed import WriterSchema
from tests.support.bodies import some_float, some_integer, some_text

_PROMOTIONS = {"int": ["long", "double"], "long": ["double"], "float": ["double"]}
_PROMOTIONS |= {"string": ["bytes"]}
_PLAIN = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"]
_LOGICAL = {
    "date": "int",
    "time-millis": "int",
    "time-micros": "long",
    "timestamp-millis": "long",
    "timestamp-micros": "long",
    "local-timestamp-millis": "long",
    "local-timestamp-micros": "long",
    "uuid": "string",
    "something-else": "long",
}
_DEFAULTS = [
    ("long", -5),
    ("string", "é"),
    (["null", "int"], None),
    (["double", "null"], 0.5),
    ({"type": "array", "items": "boolean"}, [True, False]),
    ({"type": "map", "values": "int"}, {"k": 1}),
]


def writer_schema(schema, id_="1", imports=()):
    return WriterSchema(id_, json.dumps(schema), tuple(imports))


def encode(schema, value):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, value)
    return out.getvalue()


def reference(writer, reader, body):
    """Return what fastavro reads. Raises if it cannot, or if bytes are left over."""
    source = io.BytesIO(body)
    value = fastavro.schemaless_reader(source, writer, reader)
    assert source.tell() == len(body)
    return _as_text(value)


def _as_text(value):
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return str(value) if isinstance(value, uuid.UUID) else value


def _kind(schema):
    return (
        "union" if isinstance(schema, list) else schema if type(schema) is str else schema["type"]
    )


def _branch_name(schema):
    return schema["name"] if isinstance(schema, dict) and "name" in schema else _kind(schema)


def as_fastavro(schema, value):
    """Give a decoded value fastavro's shape: a union is its branch, and an empty record a dict."""
    if value is None:
        return None
    match _kind(schema):
        case "union":
            branches = [each for each in schema if each != "null"]
            if len(branches) == 1:
                return as_fastavro(branches[0], value)
            (branch,) = (each for each in branches if value[_branch_name(each)] is not None)
            return as_fastavro(branch, value[_branch_name(branch)])
        case "record":
            return {f["name"]: as_fastavro(f["type"], value[f["name"]]) for f in schema["fields"]}
        case "array":
            return [as_fastavro(schema["items"], item) for item in value]
        case "map":
            return {key: as_fastavro(schema["values"], item) for key, item in value.items()}
    return value


class Generator:
    def __init__(self, rng, *, uuids=True):
        self._rng, self._numbers = rng, itertools.count()
        self._logical = [each for each in _LOGICAL if uuids or each != "uuid"]

    def record(self, depth=0):
        count = self._rng.randint(0, 4) if depth else self._rng.randint(1, 8)
        fields = [{"name": self._name("f"), "type": self._type(depth + 1)} for _ in range(count)]
        return {"type": "record", "name": self._name("R"), "fields": fields}

    def _name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def _type(self, depth, *, unions=True):
        rng = self._rng
        kinds = ["plain", "plain", "logical", "decimal", "enum", "fixed"]
        if depth < 4:
            kinds += ["record", "array", "map", *["optional", "union"] * unions]
        match rng.choice(kinds):
            case "plain":
                return rng.choice(_PLAIN)
            case "logical":
                name = rng.choice(self._logical)
                return {"type": _LOGICAL[name], "logicalType": name}
            case "decimal":
                digits = rng.choice([1, 9, 38, 39, 76])
                fixed = {"type": "fixed", "name": self._name("D"), "size": 33}
                decimal = {"logicalType": "decimal", "precision": digits}
                return rng.choice([{"type": "bytes"}, fixed]) | decimal | {"scale": digits // 3}
            case "enum":
                return {"type": "enum", "name": self._name("E"), "symbols": ["A", "B", "C"]}
            case "fixed":
                return {"type": "fixed", "name": self._name("X"), "size": rng.choice([1, 5])}
            case "record":
                return self.record(depth)
            case "array":
                return {"type": "array", "items": self._type(depth + 1)}
            case "map":
                return {"type": "map", "values": self._type(depth + 1)}
            case kind:
                return self._union(depth, 1 if kind == "optional" else 4)

    def _union(self, depth, size):
        # fastavro takes an earlier promotion over a branch's own type, so no two may be promotable.
        alike = dict.fromkeys(["int", "long", "float"], "double") | {"string": "bytes"}
        branches = {"null": "null"} if size == 1 or self._rng.random() < 0.5 else {}
        for branch in (self._type(depth + 1, unions=False) for _ in range(size)):
            branches[alike.get(_branch_name(branch), _branch_name(branch))] = branch
        return self._rng.sample(list(branches.values()), len(branches))

    def evolve(self, schema):
        """Return a later version, which Avro can resolve this one against."""
        rng, schema = self._rng, copy.copy(schema)
        match _kind(schema):
            case "union":
                return [self.evolve(each) for each in rng.sample(schema, len(schema))]
            case "record":
                fields = [
                    self._evolve_field(each) for each in schema["fields"] if rng.random() < 0.9
                ]
                for kind, default in rng.sample(_DEFAULTS, rng.randint(not fields, 2)):
                    fields.append({"name": self._name("f"), "type": kind, "default": default})
                schema["fields"] = rng.sample(fields, len(fields))
            case "array":
                schema["items"] = self.evolve(schema["items"])
            case "map":
                schema["values"] = self.evolve(schema["values"])
            case "enum" if rng.random() < 0.5:
                symbols = [self._name("S"), *rng.sample(schema["symbols"], 2)]
                schema |= {"symbols": symbols, "default": symbols[0]}
            case kind if schema == kind and kind in _PROMOTIONS and rng.random() < 0.3:
                return rng.choice(_PROMOTIONS[kind])
        return schema

    def _evolve_field(self, field):
        # A default must stay a value of its type, and of a union's first branch.
        field = field | {
            "type": field["type"] if "default" in field else self.evolve(field["type"])
        }
        if self._rng.random() < 0.15:
            aliases = [field["name"], *field.get("aliases", ())]
            field |= {"name": self._name("f"), "aliases": aliases}
        if self._rng.random() < 0.15 and _kind(field["type"]) not in ("union", "null"):
            field["type"] = [field["type"], "null"]
        return field

    def value(self, schema):
        rng = self._rng
        match schema.get("logicalType") if isinstance(schema, dict) else None:
            case "date":
                return dt.date.fromordinal(rng.randint(1, dt.date.max.toordinal()))
            case "time-millis" | "time-micros" as name:
                return rng.randrange(86_400 * (1000 if name == "time-millis" else 10**6))
            case str(name) if "timestamp" in name:
                return rng.randint(-(10**13), 10**14)
            case "uuid":
                return uuid.UUID(int=rng.getrandbits(128))
            case "decimal":
                most = 10 ** rng.randint(1, schema["precision"]) - 1
                return Decimal(
                    f"{rng.choice([most, -most, rng.randint(0, most)])}e-{schema['scale']}"
                )
        match _kind(schema):
            case "union":
                branch = rng.choice(schema)
                return _branch_name(branch), self.value(branch)
            case "record":
                return {each["name"]: self.value(each["type"]) for each in schema["fields"]}
            case "array":
                return [self.value(schema["items"]) for _ in range(rng.choice([0, 1, 3]))]
            case "map":
                return {
                    some_text(rng): self.value(schema["values"]) for _ in range(rng.randrange(4))
                }
            case "enum":
                return rng.choice(schema["symbols"])
            case "fixed":
                return rng.randbytes(schema["size"])
            case "bytes":
                return rng.randbytes(rng.randrange(5))
            case "string":
                return some_text(rng)
            case "boolean":
                return rng.random() < 0.5
            case "int" | "long" as kind:
                return some_integer(rng, 32 if kind == "int" else 64)
            case "float" | "double" as kind:
                return float(np.float32(some_float(rng))) if kind == "float" else some_float(rng)
        return None
