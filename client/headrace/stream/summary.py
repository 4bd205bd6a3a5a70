"""How a stream or a dataset shows itself, at a prompt and in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import pyarrow as pa

_MAX_COLUMNS = 20


class Summary(NamedTuple):
    kind: str
    facts: Sequence[str]
    schema: pa.Schema

    def _columns(self) -> list[tuple[str, str]]:
        count = len(self.schema)
        shown = [_describe(self.schema.field(n)) for n in range(min(count, _MAX_COLUMNS))]
        return shown + [("...", f"{count - _MAX_COLUMNS:,} more")] * (count > _MAX_COLUMNS)

    def text(self) -> str:
        columns = ", ".join(f"{name}: {kind}" for name, kind in self._columns())
        return f"<headrace.{self.kind} {', '.join(self.facts)}; {columns or 'no columns'}>"

    def html(self) -> str:
        rows = "".join(
            f"<tr><td>{escape(name)}</td><td>{escape(kind)}</td></tr>"
            for name, kind in self._columns()
        )
        return (
            f"<p><b>headrace.{self.kind}</b> {escape(', '.join(self.facts))}</p>"
            f"<table><tr><th>column</th><th>type</th></tr>{rows}</table>"
        )


def _describe(field: pa.Field) -> tuple[str, str]:
    kind = field.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return field.name, f"{kind.value_type}{kind.shape}"
    return field.name, str(kind)
