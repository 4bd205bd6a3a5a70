"""Overrides of a flow's parameters, grids, objectives and broker, from the CLI or the API."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace.errors import InvalidArgument
from headrace_flow.definition.model import Flow, Objective, Step, unknown
from headrace_flow.definition.placeholders import as_text
from headrace_flow.definition.tables import is_value


class Changes(msgspec.Struct, frozen=True, kw_only=True):
    """The overrides for one run, with values as the text that the user typed.

    Parameters are named `STEP.PARAM`, and the metric to minimise or maximise `STEP.METRIC`.
    """

    params: Mapping[str, str] = {}
    grid: Mapping[str, str] = {}
    """The values to sweep for each parameter, separated by commas or as a JSON list."""
    minimize: str | None = None
    maximize: str | None = None
    broker: str | None = None
    cold: bool = False
    """Whether steps that take `last:` and `new:` inputs start again, as on their first run."""


def changed(flow: Flow, changes: Changes) -> Flow:
    """Return the flow with the overrides applied. Raises `InvalidArgument`."""
    steps = dict(flow.steps)
    for key in changes.params.keys() & changes.grid.keys():
        raise InvalidArgument(f"{key} has both a value and a grid; give one")
    for key, text in changes.params.items():
        name, param = _parameter(steps, key)
        step = steps[name]
        grid = {other: values for other, values in step.grid.items() if other != param}
        params = step.params | {param: _value(step, param, key, text)}
        steps[name] = replace(step, params=params, grid=grid)
    for key, texts in changes.grid.items():
        name, param = _parameter(steps, key)
        values = [_value(steps[name], param, key, text) for text in _items(texts)]
        steps[name] = replace(steps[name], grid=steps[name].grid | {param: values})
    for objective, maximize in ((changes.minimize, False), (changes.maximize, True)):
        if objective is not None:
            name, metric = _split(steps, objective, "METRIC")
            steps[name] = replace(steps[name], objective=Objective(metric, maximize))
    return replace(flow, steps=steps, broker=changes.broker or flow.broker)


def _items(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(text), list):
            return [as_text(value) for value in values]
    return [each.strip() for each in text.split(",")] if text else []


def _split(steps: Mapping[str, Step], key: str, form: str) -> tuple[str, str]:
    name, _, rest = key.partition(".")
    if not rest:
        raise InvalidArgument(f"{key!r} names no step; write it as STEP.{form}")
    if name not in steps:
        raise unknown("the flow", "step", name, steps)
    return name, rest


def _parameter(steps: Mapping[str, Step], key: str) -> tuple[str, str]:
    name, param = _split(steps, key, "PARAM")
    if param not in steps[name].params:
        raise unknown(f"step {name!r}", "parameter", param, steps[name].params)
    return name, param


def _value(step: Step, param: str, key: str, text: str) -> Any:
    """Parse an override, which must be of the same kind as the default or a grid value.

    If the flow already has an equal value, that value is returned. So `1` becomes the flow's `1.0`,
    and the step keeps its cache key.
    """
    known = [step.params[param], *step.grid.get(param, ())]
    kinds = {_kind(each) for each in known}
    for each in known:
        if as_text(each) == text:
            return each
    for parse in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            if is_value(value := parse(text)) and _kind(value) in kinds - {"text"}:
                return next((k for k in known if k == value and _kind(k) == _kind(value)), value)
    if "text" in kinds and is_value(text):
        return text
    raise InvalidArgument(f"{key} cannot be {text!r}; give {' or '.join(sorted(kinds))}")


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    return "text" if isinstance(value, str) else "a list or a table, as JSON"
