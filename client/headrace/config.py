"""Reading settings and job files: `msgspec.convert`, with errors that give the cause and the fix.

A schema is a class that declares each field once, as in
`hot_size: Annotated[Size, Meta(ge=4 * MIB)] | Auto = None`. A union's first member is the type that
users write. Every function raises `InvalidArgument`.
"""

import codecs
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from headrace.errors import InvalidArgument, did_you_mean
from headrace.units import format_size, parse_duration_ms, parse_size

S = TypeVar("S", bound=msgspec.Struct)

LARGEST = 2**62
"""A setting's whole number lies from 0 to this, unless its `Meta` gives `ge` or `le`."""


@dataclass(frozen=True, eq=False)
class Rule:
    """Metadata for an `Annotated` field: how to parse, check and describe its value."""

    wanted: str | None = None  # Describes a good value, in the error for a bad one.
    parse: Callable[[Any], object] | None = None  # Runs before msgspec checks the value.
    check: Callable[[Any], object] | None = None  # Runs after, and must return a true value.
    # The rest are for `convert_settings` alone.
    words: Mapping[str, object] | None = None  # Texts that stand for values, in any case.
    show: Callable[[int], str] | None = None  # Writes a bound with its unit.
    secret: bool | None = None  # The error leaves the text out, and says "write it {wanted}".


Auto = Annotated[None, Rule(words={"auto": None})]
Off = Annotated[None, Rule(words={"off": None})]
Size = Annotated[int, Rule(parse=lambda value: parse_size(str(value)), show=format_size)]
Duration = Annotated[int, Rule(parse=parse_duration_ms, show="{}ms".format)]
Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\0]*\Z")]
VariableName = Annotated[str, msgspec.Meta(pattern=r"\A[^=\0]+\Z")]


def read_toml(path: Path, *, example: str) -> dict[str, Any]:
    """Parse a TOML file. `example` is added to a syntax error, to show what is expected."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path} is not valid TOML: {error}; {example}") from error


def convert_table(table: Mapping[str, object], schema: type[S], *, owner: str | None = None) -> S:
    """Convert a TOML table, whose values have their types already. `owner` names it in errors."""
    fields, values = {each.encode_name: each for each in msgspec.structs.fields(schema)}, {}
    for key in (key for key in table if key not in fields):
        raise InvalidArgument(f"{owner or 'it'} has no setting {key!r}; {_suggest(key, fields)}")
    for key, field in fields.items():
        kind, label = _Kind(field.type), f"{key} of {owner}" if owner else key
        if key in table:
            try:
                values[field.name] = kind.convert(kind.parse(table[key]))
            except InvalidArgument as error:
                raise InvalidArgument(f"{label}: {error}") from None
            except (msgspec.ValidationError, ValueError):
                raise InvalidArgument(f"{label} is {table[key]!r}; give {kind.wanted}") from None
        elif field.required:
            raise InvalidArgument(f"{owner or 'it'} has no {key}; give {kind.wanted}")
    return schema(**values)


def convert_settings(given: Mapping[str, object], schema: type, *, source: str) -> dict[str, Any]:
    """Convert the given settings, which may be any subset of a schema's fields.

    Each value is parsed from text, with commas between a list's items. `source` names where the
    settings came from, for errors.
    """
    kinds, values = schema.__annotations__, {}
    for key, value in given.items():
        name = key.strip().replace("-", "_")
        item = _Kind(kinds.get(name)).item
        if isinstance(value, dict) or (isinstance(value, list) and not item):
            raise InvalidArgument(
                f"{key!r} in {source} is a section or a list; write each setting as name = value, "
                "with no sections"
            )
        if name not in kinds:
            raise InvalidArgument(f"{key!r} in {source} is not a setting; {_suggest(name, kinds)}")
        try:
            if isinstance(value, list) and item is Path:  # A path may have a comma.
                values[name] = tuple(_parse_path(str(each)) for each in value)
            else:
                text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
                values[name] = _Kind(kinds[name]).read(text.strip())
        except InvalidArgument as error:
            raise InvalidArgument(f"{name} in {source}: {error}") from None
    return values


class _Kind:
    """A field's parsed annotation. If two `Rule`s or `Meta`s set one attribute, the later wins."""

    def __init__(self, annotation: Any) -> None:
        is_union = get_origin(annotation) in (Union, UnionType)
        self.type, *others = get_args(annotation) if is_union else [annotation]
        base, *notes = get_args(self.type) if get_origin(self.type) is Annotated else [self.type]
        self.item = get_args(base)[0] if get_origin(base) in (tuple, frozenset) else None
        if not any(isinstance(each, Rule) for each in notes):
            notes.append(_usual_rule(base))
        self._notes = [*notes, *(n for each in others for n in getattr(each, "__metadata__", ()))]
        self.wanted, self.parse = self._note("wanted"), self._note("parse", lambda value: value)

    def _note(self, name: str, default: object = None) -> Any:
        values = (getattr(each, name, None) for each in reversed(self._notes))
        return next((value for value in values if value is not None), default)

    def convert(self, value: object) -> Any:
        """Validate a parsed value. The caller rewords any `ValidationError` or `ValueError`."""
        value = msgspec.convert(value, self.type)
        if (check := self._note("check")) and not check(value):
            raise ValueError
        return value

    def read(self, text: str) -> Any:
        """Convert a setting's text."""
        if text.lower() in (words := self._note("words", {})):
            return words[text.lower()]
        try:
            items = filter(None, map(str.strip, text.split(",")))
            value = self.parse([*map(_Kind(self.item).read, items)] if self.item else text)
            if isinstance(value, int):  # msgspec's error would not say the bound in its unit.
                show = self._note("show", str)
                if value < (least := self._note("ge", 0)):
                    raise InvalidArgument(f"{text} is too small; use at least {show(least)}")
                if value > (most := self._note("le", LARGEST)):
                    raise InvalidArgument(f"{text} is too large; use at most {show(most)}")
            return self.convert(value)
        except InvalidArgument:
            raise
        except (msgspec.ValidationError, ValueError):
            cause = "write it" if self._note("secret") else f"{text!r} is not"
            raise InvalidArgument(f"{cause} {self.wanted}") from None


def _usual_rule(base: Any) -> Rule | None:
    """Return how text is read for a field that has no rule of its own."""
    if get_origin(base) is Literal:
        return Rule(f"a choice; use {' or '.join(get_args(base))}", parse=str.lower)
    truths = {"true": True, "1": True, "false": False, "0": False}
    return {
        bool: Rule("a choice; use true or false", words=truths),
        int: Rule("a whole number", parse=int),
        str: Rule(parse=parse_name),
        Path: Rule(parse=_parse_path),
    }.get(base)


def parse_name(text: str) -> str:
    if not text or "\0" in text:
        raise InvalidArgument(f"{text!r} is not a name; give one, or leave the setting out")
    return text


def _parse_path(text: str) -> Path:
    try:
        return Path(parse_name(text)).expanduser()
    except RuntimeError:
        raise InvalidArgument(f"{text!r} is in no user's home; write the path in full") from None


def _suggest(key: str, known: Collection[str]) -> str:
    return did_you_mean(key.lower(), known) or f"the settings are {', '.join(known)}"
