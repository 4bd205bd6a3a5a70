"""A schema on its way to a format's parser, and on its way back."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from headrace.connection.feed import SchemaImport
from headrace.errors import DataError

_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]*")


class Source(NamedTuple):
    """A schema's text, and every schema that it needs, each after those that it needs."""

    text: str
    imports: Sequence[SchemaImport] = ()


class Parsed(NamedTuple):
    """A valid schema, as the registry stores it."""

    text: str
    digest: str
    """A hash that two texts share if they are the same schema. Stored GUIDs depend on it, so a
    change to what is hashed would give known schemas new ids."""
    descriptor: str = ""


def is_descriptor(text: str) -> bool:
    """Say whether a Protobuf schema is a descriptor in base64, rather than source."""
    return bool(_BASE64.fullmatch(text))


def digest_of(canonical: bytes) -> str:
    return hashlib.sha256(canonical).hexdigest()


def load_json(text: str) -> Any:
    """Parse strict JSON. Raises `DataError`."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        document = json.loads(text, parse_constant=refuse)
        dump_json(document).encode()  # A lone surrogate, or a number such as 1e999, fails here.
    except ValueError as error:
        raise DataError(f"it is not JSON ({error}); correct it, or give its true type") from None
    return document


def dump_json(document: object, *, sort_keys: bool = False) -> str:
    return json.dumps(
        document, separators=(",", ":"), ensure_ascii=False, allow_nan=False, sort_keys=sort_keys
    )
