"""Proves that one JSON Schema, the reader, accepts every value that another, the writer, does.

The check is sound and incomplete: what it passes is compatible, and it says so when it cannot tell.

A schema is a conjunction of keywords. So each of the reader's keywords must be proved, while any of
the writer's may be ignored, which only lets the writer allow more. The writer is split into
*cases*: one for each choice among its `anyOf`s and `oneOf`s, and then for each listed value or each
kind of value. A keyword of the reader is proved for a case if it does not apply to that kind, or
the writer has the very same keyword, or a rule below shows it. There is no rule for `not`, `if`,
`pattern`, `format` and the rarer keywords, so those may be dropped, but neither added nor changed.

Recursive schemas are compared by assuming that a pair which is being compared is compatible. That
holds because the assumption is used only for a part of the value, and values are finite.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

TYPES = {
    **{name: {name} for name in ("null", "boolean", "integer", "string", "array", "object")},
    "number": {"integer", "fraction"},
}
"""The kinds of value that each `type` allows. The kinds do not overlap."""
REMOTE = "a $ref to a URL"
"""A keyword that stands for a schema which the registry does not have."""

_KINDS = sorted(set().union(*TYPES.values()))
_APPLIES_TO = {
    keyword: TYPES[type]
    for type, keywords in {
        "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
        "string": "minLength maxLength pattern contentEncoding contentMediaType",
        "array": "minItems maxItems uniqueItems items prefixItems contains minContains maxContains "
        "unevaluatedItems",
        "object": "minProperties maxProperties required properties patternProperties propertyNames "
        "additionalProperties dependentRequired dependentSchemas unevaluatedProperties",
    }.items()
    for keyword in keywords.split()
}
_GROUPS = (
    ("properties", "patternProperties", "additionalProperties"),
    ("prefixItems", "items"),
    ("contains", "minContains", "maxContains"),
    ("if", "then", "else"),
)
"""Keywords whose meanings depend on each other."""
_GROUP_OF = {keyword: group for group in _GROUPS for keyword in group}
_DYNAMIC = {"$dynamicRef", "$recursiveRef"}
"""Keywords whose meaning depends on the path by which a validator reached them."""
_MAX_CASES = 1000
_MAX_STEPS = 500_000
_OPEN_FIX = (
    "the writer does not list this property, and so allows any value in it; use "
    '"additionalProperties": false from the first version on, or the policy LENIENT'
)


@dataclass(eq=False)
class Subschema:
    """A schema, with only the keywords that constrain values. Its subschemas are nodes too."""

    keywords: dict[str, Any]
    is_doubtful: bool = False
    """Whether it has keywords beside a `$ref` and no draft, so that only some validators apply
    them."""


ANYTHING, NOTHING = Subschema({}), Subschema({"enum": []})


class _Case(NamedTuple):
    """Some of a writer's values: those of one kind that all of `nodes` accept."""

    nodes: tuple[Subschema, ...]
    kind: str
    value: tuple[Any, ...] = ()
    """The case's only value, if it has just one."""

    def given(self, keyword: str) -> list[Any]:
        trusted = (each for each in self.nodes if not each.is_doubtful)
        return [each.keywords[keyword] for each in trusted if keyword in each.keywords]


class _TooComplex(Exception):
    """The schemas have more cases than the check will go through."""


def problems(*, reader: Subschema, writer: Subschema, is_lenient: bool) -> list[str]:
    """Return why the reader may refuse a value of the writer's.

    With `is_lenient`, objects are taken to have only the properties that the writer lists.
    """
    try:
        return _Prover(is_lenient=is_lenient).part([writer], reader, "$")
    except _TooComplex:
        return ["the registry cannot prove anything of schemas with this many alternatives"]


class _Prover:
    """One comparison of a reader with a writer. Its methods return or yield the problems."""

    def __init__(self, *, is_lenient: bool) -> None:
        self._is_lenient = is_lenient
        self._steps = 0
        self._assumed: dict[tuple[Subschema, ...], None] = {}
        """The comparisons that are under way or have succeeded, in the order that they began."""

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise _TooComplex

    def part(self, writers: Sequence[Subschema], reader: Subschema, path: str) -> list[str]:
        """Compare the schemas of the whole value, or of a part. All of `writers` apply to it."""
        key = (reader, *dict.fromkeys(writers))
        if not reader.keywords or key in self._assumed or any(_same(w, reader) for w in writers):
            return []
        count, self._assumed[key] = len(self._assumed), None
        found = [each for case in self._cases(key[1:]) for each in self._fit(case, reader, path)]
        # Forget whatever was proved on the assumption that has just failed.
        while found and len(self._assumed) > count:
            self._assumed.popitem()
        return list(dict.fromkeys(found))

    def _choices(self, nodes: Sequence[Subschema]) -> list[tuple[Subschema, ...]]:
        """Return lists of nodes, such that a value that all `nodes` accept fits all of one list."""
        choices: list[tuple[Subschema, ...]] = [()]
        for node in nodes:
            self._step()
            keywords = {} if node.is_doubtful else node.keywords
            inner = [*keywords.get("allOf", ()), *filter(None, [node.keywords.get("$ref")])]
            factors: list[list[tuple[Subschema, ...]]] = [choices, [(node,)], self._choices(inner)]
            for branches in (keywords[key] for key in ("anyOf", "oneOf") if key in keywords):
                factors.append([each for branch in branches for each in self._choices([branch])])
            if math.prod(map(len, factors)) > _MAX_CASES:
                raise _TooComplex
            choices = [sum(each, ()) for each in product(*factors)]
        return choices

    def _cases(self, writers: Sequence[Subschema]) -> Iterator[_Case]:
        for nodes in self._choices(writers):
            case, kinds = _Case(nodes, ""), set(_KINDS)
            for type in case.given("type"):
                kinds &= _kinds_of(type)
            if not (lists := [*case.given("enum"), *([each] for each in case.given("const"))]):
                yield from (_Case(nodes, kind) for kind in _KINDS if kind in kinds)
                continue
            allowed = [set(map(_comparable, each)) for each in lists]
            for value in lists[0]:
                if _kind_of(value) in kinds and all(_comparable(value) in each for each in allowed):
                    yield _Case((*nodes, _bounds_of(value)), _kind_of(value), (value,))

    def _fit(self, case: _Case, reader: Subschema, path: str) -> Iterator[str]:
        self._step()
        trusted = [each for each in case.nodes if not each.is_doubtful]
        if any(_same(each, reader) for each in case.nodes):
            return
        applicable = (k for k in reader.keywords if case.kind in _APPLIES_TO.get(k, _KINDS))
        for group in dict.fromkeys(_GROUP_OF.get(keyword, (keyword,)) for keyword in applicable):
            wanted = _only(reader, group)
            # `unevaluated...` depends on all the other keywords, so only a whole node can match.
            is_alone = not group[0].startswith("unevaluated")
            if not (is_alone and any(_same(_only(each, group), wanted) for each in trusted)):
                yield from self._rule(case, group[0], wanted.keywords, path)

    def _rule(self, case: _Case, key: str, reader: dict[str, Any], path: str) -> Iterator[str]:
        wanted: Any = reader.get(key)
        if key in ("$ref", "allOf"):
            for each in [wanted] if key == "$ref" else wanted:
                yield from self._fit(case, each, path)
        elif key in ("anyOf", "oneOf"):
            yield from self._branches(case, key, wanted, path)
        elif key == "properties":
            yield from self._properties(case, reader, path)
        elif key == "prefixItems":
            yield from self._items(case, reader, path)
        elif key == "required":
            known = {name for names in case.given("required") for name in names}
            for name in (each for each in wanted if each not in known):
                yield f"{path}.{name} is required, and may be missing"
        elif problem := _simple_problem(case, key, wanted):
            yield f"{path} {problem}"

    def _branches(
        self, case: _Case, key: str, branches: list[Subschema], path: str
    ) -> Iterator[str]:
        possible = [each for each in branches if not self._excludes(case, each)]
        if key == "oneOf" and len(possible) > 1:
            yield f"the registry cannot prove that {path} fits only one branch of its oneOf"
            return
        found = []
        for branch in possible:
            if not (found := list(self._fit(case, branch, path))):
                return
        yield from found or [f"{path} may be {_describe(case)}, which fits no branch of its {key}"]

    def _excludes(self, case: _Case, reader: Subschema) -> bool:
        """Say whether the reader surely refuses the whole case, by its kind or by a property that
        tells the branches apart."""
        for other in (each for each in self._cases([reader]) if _may_overlap(case, each)):
            names = {name for each in (case, other) for n in each.given("required") for name in n}
            if case.kind != "object" or not any(self._differ(case, other, n) for n in names):
                return False
        return True

    def _differ(self, one: _Case, other: _Case, name: str) -> bool:
        """Say whether two cases of objects have no value of a property in common."""
        ours, theirs = (list(self._cases(_property(each, name))) for each in (one, other))
        return not any(_may_overlap(a, b) for a, b in product(ours, theirs))

    def _properties(self, case: _Case, reader: dict[str, Any], path: str) -> Iterator[str]:
        listed = {name: None for each in case.given("properties") for name in each}
        listed |= {name: None for each in case.given("required") for name in each}
        read, patterns = reader.get("properties", {}), reader.get("patternProperties", {})
        rest = reader.get("additionalProperties", ANYTHING)
        has_others = case.given("patternProperties") or case.given("additionalProperties")
        is_closed = self._is_lenient and bool(listed) and not (case.value or has_others)
        for name in {**listed, **read}:
            writers = _property(case, name)
            if name in listed or writers:
                yield from self.part(writers, read.get(name, rest), f"{path}.{name}")
            elif not is_closed and self.part([], read[name], ""):
                yield f"{path}.{name} may not fit: {_OPEN_FIX}"
        # Patterns are never matched against names, so any name is taken to match a new pattern.
        for pattern, wanted in patterns.items():
            where = f"{path}.(matching {pattern})"
            if same := [
                each[pattern] for each in case.given("patternProperties") if pattern in each
            ]:
                yield from self.part(same, wanted, where)
                continue
            for name in listed:
                if self.part(_property(case, name), wanted, ""):
                    yield f"the registry cannot prove that {path}.{name} fits pattern {pattern}"
            yield from () if is_closed else self._unlisted(case, wanted, {}, where)
        yield from () if is_closed else self._unlisted(case, rest, patterns, f"{path}.*")

    def _unlisted(
        self, case: _Case, reader: Subschema, skipped: dict[str, Subschema], path: str
    ) -> list[str]:
        """Compare the properties that the writer does not list, but for those of some patterns."""
        attempts = []
        for node in (each for each in case.nodes if not each.is_doubtful):
            patterns = node.keywords.get("patternProperties", {})
            writers = [each for pattern, each in patterns.items() if pattern not in skipped]
            writers.append(node.keywords.get("additionalProperties", ANYTHING))
            attempts.append(
                [found for each in writers for found in self.part([each], reader, path)]
            )
        return min(attempts, key=len) if attempts else self.part([], reader, path)

    def _items(self, case: _Case, reader: dict[str, Any], path: str) -> Iterator[str]:
        writers = [each.keywords for each in case.nodes if not each.is_doubtful]
        last = max(len(each.get("prefixItems", ())) for each in (reader, *writers))
        for index in range(last + 1):
            if all(index < limit for limit in case.given("maxItems")):
                where = f"{path}[{'*' if index == last else index}]"
                yield from self.part(
                    [_item(w, index) for w in writers], _item(reader, index), where
                )


def _item(keywords: dict[str, Any], index: int) -> Subschema:
    prefix = keywords.get("prefixItems", ())
    item: Subschema = prefix[index] if index < len(prefix) else keywords.get("items", ANYTHING)
    return item


def _property(case: _Case, name: str) -> list[Subschema]:
    """Return schemas that a property's value is sure to fit."""
    found = []
    for keywords in (each.keywords for each in case.nodes if not each.is_doubtful):
        if name in keywords.get("properties", ()):
            found.append(keywords["properties"][name])
        elif "additionalProperties" in keywords and not keywords.get("patternProperties"):
            found.append(keywords["additionalProperties"])
    return found


def _simple_problem(case: _Case, key: str, wanted: Any) -> str | None:
    """Apply the rule of a keyword that holds no schema."""
    if key == "type":
        holds = case.kind in _kinds_of(wanted)
        return None if holds else f"may be {_describe(case)}, which its type does not allow"
    if key in ("enum", "const"):
        values = case.value or {"null": (None,), "boolean": (True, False)}.get(case.kind)
        allowed = set(map(_comparable, wanted if key == "enum" else [wanted]))
        if values and allowed.issuperset(map(_comparable, values)):
            return None
        return f"may be {_describe(case)}, which its {key} lacks" if allowed else "is not allowed"
    if key.endswith(("inimum", "aximum")):
        holds = _is_within(case, key, wanted)
    elif key.startswith("min"):
        holds = max(case.given(key), default=0) >= wanted
    elif key.startswith("max"):
        holds = min(case.given(key), default=math.inf) <= wanted
    elif key == "multipleOf":
        steps = [*case.given(key), *case.value, *[1] * (case.kind == "integer")]
        holds = any(Fraction(str(step)) % Fraction(str(wanted)) == 0 for step in steps)
    elif key == "uniqueItems":
        holds = not wanted
    else:
        return f"has a new or changed {key}, of which the registry cannot prove anything"
    return None if holds else f"may break its {key} of {wanted}"


def _is_within(case: _Case, key: str, limit: float) -> bool:
    """Say whether all of a case's numbers respect one of the four bounds."""
    sign, end = (1, "Maximum") if key.endswith("aximum") else (-1, "Minimum")
    inclusive = [sign * each for each in case.given(end.lower())]
    exclusive = [sign * each for each in case.given(f"exclusive{end}")]
    if case.kind == "integer":
        inclusive = [*map(math.floor, inclusive), *(math.ceil(each) - 1 for each in exclusive)]
    limit *= sign
    is_reachable = not key.startswith("exclusive")
    return any(each <= limit for each in exclusive) or any(
        each < limit or (each == limit and is_reachable) for each in inclusive
    )


def _bounds_of(value: Any) -> Subschema:
    """Return a schema that says of one value what the rules can use."""
    if isinstance(value, str):
        return Subschema({"minLength": len(value), "maxLength": len(value)})
    return Subschema({"minimum": value, "maximum": value} if type(value) in (int, float) else {})


def _kinds_of(type: str | list[str]) -> set[str]:
    return set().union(*(TYPES[each] for each in ([type] if isinstance(type, str) else type)))


def _kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    kinds = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def _describe(case: _Case) -> str:
    if case.value:
        return json.dumps(case.value[0])
    return {"null": "null", "fraction": "a number"}.get(case.kind) or (
        f"{'an' if case.kind[0] in 'aio' else 'a'} {case.kind}"
    )


def _may_overlap(one: _Case, other: _Case) -> bool:
    values = {_comparable(each) for each in (*one.value, *other.value)}
    return one.kind == other.kind and len(values) < 2


def _comparable(value: Any) -> object:
    """Return a hashable form of a JSON value, in which 1 equals 1.0 and differs from true."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(each)) for key, each in value.items())
    if isinstance(value, list):
        return "array", *map(_comparable, value)
    return isinstance(value, bool), value


def _only(node: Subschema, keywords: Sequence[str]) -> Subschema:
    return Subschema({key: node.keywords[key] for key in keywords if key in node.keywords})


def _same(one: Subschema, other: Subschema) -> bool:
    """Say whether two schemas have the same keywords, all the way down and through any `$ref`."""
    pending: list[tuple[Any, Any]] = [(one, other)]
    seen: set[tuple[Subschema, Subschema]] = set()
    while pending:
        left, right = pending.pop()
        if isinstance(left, Subschema) and isinstance(right, Subschema):
            if left.is_doubtful != right.is_doubtful or not _DYNAMIC.isdisjoint(left.keywords):
                return False
            if (left, right) not in seen:
                seen.add((left, right))
                pending.append((left.keywords, right.keywords))
        elif isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
            pending += [(left[key], right[key]) for key in left]
        elif isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
            pending += zip(left, right, strict=True)
        elif isinstance(left, dict | list) or _comparable(left) != _comparable(right):
            return False
    return True
