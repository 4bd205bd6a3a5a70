"""Taking values from a TOML table, with errors that say where the fault is."""

import json
import math
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from headrace.errors import InvalidArgument
from headrace.units import parse_duration_ms, parse_size
from headrace_flow.definition.model import unknown

_MAX_WHOLE = 2**62


class Table:
    """Every method raises `InvalidArgument`."""

    def __init__(self, owner: str, values: object, keys: Collection[str]) -> None:
        if not isinstance(values, dict):
            raise InvalidArgument(f"{owner} is not a table; put its name in single brackets")
        for key in values.keys() - set(keys):
            raise unknown(owner, "setting", key, keys)
        self.owner = owner
        self._values: dict[str, Any] = values

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise InvalidArgument(f"{key} of {self.owner} is {self._values[key]!r}; give {wanted}")

    def text(self, key: str) -> str | None:
        if key in self and not (_is_text(self._values[key]) and self._values[key]):
            self.refuse(key, "text in quotes")
        return self._values.get(key)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._values.get(key, default), bool):
            self.refuse(key, "true or false")
        return value

    def whole(self, key: str, default: int) -> int:
        value = self._values.get(key, default)
        if type(value) is not int or not 0 <= value < _MAX_WHOLE:
            self.refuse(key, "a whole number, from 0")
        return value

    def amount(self, key: str, default: float) -> float:
        value = self._values.get(key, default)
        if key in self and not (type(value) in (int, float) and 0 < value < _MAX_WHOLE):
            self.refuse(key, "a number above 0")
        return float(value)

    def size_bytes(self, key: str, default: int) -> int:
        return self._with_unit(key, parse_size, 'a size, like "4GiB"') or default

    def duration_ms(self, key: str, default: int | None) -> int | None:
        if type(self._values.get(key)) in (int, float):
            return min(math.ceil(1000 * self.amount(key, 0)), _MAX_WHOLE)
        return self._with_unit(key, parse_duration_ms, 'seconds, or a time like "2h"') or default

    def words(self, key: str, example: str) -> tuple[str, ...]:
        value = self._values.get(key, [])
        if not (isinstance(value, list) and all(map(_is_text, value))):
            self.refuse(key, f"a list of words in quotes, like {example}")
        return tuple(value)

    def texts(self, key: str, example: str) -> dict[str, str]:
        return self._mapping(key, _is_text, example)

    def values(self, key: str, example: str) -> dict[str, Any]:
        return self._mapping(key, is_value, example)

    def lists(self, key: str, example: str) -> dict[str, list[Any]]:
        return self._mapping(key, lambda v: isinstance(v, list) and is_value(v), example)

    def tables(self, key: str) -> dict[str, object]:
        if not isinstance(value := self._values.get(key, {}), dict):
            raise InvalidArgument(f"{key!r} in {self.owner} needs a name, as in [{key}.NAME]")
        return value

    def _mapping(self, key: str, is_right: Callable[[Any], bool], example: str) -> dict[str, Any]:
        value = self._values.get(key, {})
        if not (isinstance(value, dict) and all(map(is_right, value.values()))):
            self.refuse(key, f"a table like {example}")
        return value

    def _with_unit(self, key: str, parse: Callable[[str], int], wanted: str) -> int | None:
        if key not in self:
            return None
        try:
            amount = parse(str(self._values[key]))
        except InvalidArgument:
            amount = 0
        if not 0 < amount < _MAX_WHOLE:
            self.refuse(key, wanted)
        return amount


def is_value(value: object) -> bool:
    """Say whether it can be a parameter: a run stores it as JSON, and a command gets it as text."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        return False
    return not isinstance(value, str) or _is_text(value)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value
