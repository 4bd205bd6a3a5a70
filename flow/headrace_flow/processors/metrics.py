"""A step's `metrics.json`: an object of numbers, or several, of which the later win."""

import json
from collections.abc import Callable
from pathlib import Path

from headrace.units import MIB

_MAX_BYTES = 64 * MIB
_MAX_METRICS = 1000


def read_metrics(path: Path, warn: Callable[[str], None]) -> dict[str, float | None]:
    """A fault here is only warned of, since the step's outputs may have taken hours."""
    found: dict[str, object] = {}
    try:
        if path.is_file():
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(_MAX_BYTES).strip()
            position, decoder = 0, json.JSONDecoder()
            while position < len(text):
                if text[position].isspace():
                    position += 1
                    continue
                values, position = decoder.raw_decode(text, position)
                if not isinstance(values, dict):
                    raise ValueError('it must hold objects like {"loss": 0.25}')
                found |= values
    except (OSError, ValueError, RecursionError) as error:
        warn(f"cannot read all of {path.name}: {error}")
    metrics: dict[str, float | None] = {}
    for name, value in found.items():
        if not (isinstance(value, int | float) and name.isprintable()):
            warn(f"the metric {name!r} is left out: it needs a printable name, and a number")
        elif len(metrics) == _MAX_METRICS:
            warn(f"only the first {_MAX_METRICS:,} metrics are kept")
            break
        else:
            metrics[name] = float(value) if abs(value) < 1e308 else None  # Or NaN.
    return metrics
