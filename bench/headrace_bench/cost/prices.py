"""Reading a price file, and the measured rates that it asks for."""

import json
import statistics
from collections.abc import Callable, Mapping
from math import inf
from pathlib import Path
from typing import Any

from headrace.errors import InvalidArgument, did_you_mean
from headrace.toml_file import read_toml
from headrace.units import parse_duration_ms, parse_rate, parse_size
from headrace_bench.cost.model import System

PAFKA, FOR_RESULTS = (Path(__file__).with_name(name) for name in ("pafka.toml", "measured.toml"))
_EXAMPLE = "write [system.NAME], and under it lines like server_dollars = 10000"
_SCENARIOS = {"broker_rate": "1 MiB batches", "disk_rate": "until on disk"}
_REQUIRED = ("server_dollars", "disk_rate", "disk_size", "network")


def _dollars(text: str) -> float:
    try:
        if 0 <= float(text) < inf:
            return float(text)
    except ValueError:
        pass
    raise InvalidArgument(f"{text!r} is not a price; write it like 10000")


_PARSERS: dict[str, Callable[[str], float]] = {
    "server_dollars": _dollars,
    "hot_dollars_per_gb": _dollars,
    "broker_rate": parse_rate,
    "disk_rate": parse_rate,
    "network": parse_rate,
    "hot_size": parse_size,
    "disk_size": parse_size,
    "max_unsynced": lambda text: parse_duration_ms(text) / 1000,
}


def read_systems(prices: Path, results: Path | None) -> list[System]:
    document = read_toml(prices, example=_EXAMPLE)
    tables = document.get("system")
    if document.keys() != {"system"} or not (isinstance(tables, dict) and tables):
        raise InvalidArgument(f"{prices} must hold systems and nothing else; {_EXAMPLE}")
    systems = []
    for name, table in tables.items():
        try:
            systems.append(_system(name, table, results))
        except InvalidArgument as error:
            raise InvalidArgument(f"system {name!r} in {prices}: {error}") from None
    if results and not any("measured" in table for table in tables.values()):
        raise InvalidArgument(f'nothing in {prices} uses {results}; add measured = "Headrace"')
    return systems


def _system(name: str, table: object, results: Path | None) -> System:
    if not isinstance(table, dict):
        raise InvalidArgument(f"it is not a section; {_EXAMPLE}")
    stated = {key: value for key, value in table.items() if key not in ("quoted", "measured")}
    quoted = table.get("quoted", [])
    if not (isinstance(quoted, list) and set(map(str, quoted)) <= stated.keys()):
        raise InvalidArgument('quoted must list figures that it gives, like ["server_dollars"]')
    figures = _measured(str(table["measured"]), results) if "measured" in table else {}
    sources = dict.fromkeys(figures, "measured")
    for key, value in stated.items():
        if key not in _PARSERS:
            fix = did_you_mean(key, _PARSERS) or f"use {', '.join(_PARSERS)}"
            raise InvalidArgument(f"{key!r} is not a figure; {fix}")
        figures[key] = _PARSERS[key](str(value))
        sources[key] = "quoted" if key in quoted else "assumed"
    if missing := [key for key in _REQUIRED if not figures.get(key)]:
        raise InvalidArgument(f"it needs {' and '.join(missing)}, above zero")
    return System(name=name, sources=sources, **figures)


def _measured(contender: str, results: Path | None) -> dict[str, float]:
    if results is None:
        raise InvalidArgument("it is to be measured; give --results")
    try:
        found: Mapping[str, Any] = {
            each["name"]: each["entries"] for each in json.loads(results.read_bytes())["scenarios"]
        }
        return {
            figure: statistics.median(found[scenario][contender]["runs"]["mb_per_s"]) * 1e6
            for figure, scenario in _SCENARIOS.items()
        }
    except OSError as error:
        raise InvalidArgument(f"cannot read {results}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise InvalidArgument(
            f"{results} has no burst and sustained rate of {contender!r}; "
            "save it with `headrace bench broker --json`"
        ) from None
