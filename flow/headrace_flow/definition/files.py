"""Reading a flow's file, and the files of operations that it includes."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from headrace.config import convert_table, read_toml
from headrace.connection.address import DEFAULT_ADDRESS
from headrace.errors import InvalidArgument
from headrace_flow.contents import Scanner
from headrace_flow.definition.code import CodeReader
from headrace_flow.definition.model import Flow, Operation, check_name, unknown
from headrace_flow.definition.steps import read_operation, read_step
from headrace_flow.definition.tables import FlowTable, is_value

DEFAULT_PROJECT = "default"
_EXAMPLE = 'each step is a [step.NAME] table with run = ["python", "train.py"]'


def read_flow(path: Path, scanner: Scanner, published: Callable[[], list[Operation]]) -> Flow:
    """Parse a flow's file and hash its code. Raises `InvalidArgument`.

    The result's `files` and `topics` are empty until `engine/launch.py` resolves the inputs.
    `published` returns the store's operations, and is called only if a step uses one that the flow
    and its includes lack.
    """
    path, table = _open(path)
    operations = _operations(path, table, scanner)
    for included in table.include:
        operations += read_operations(path.parent / included, scanner)
    find = partial(_find, operations, published)
    reader, steps, code = CodeReader(path, scanner), {}, {}
    for name, values in table.step.items():
        steps[name], content = read_step(name, values, reader, find)
        code[steps[name].code] = content
    if not steps:
        raise InvalidArgument(f"{path} has no steps; {_EXAMPLE}")
    return Flow(
        name=table.name or path.stem,
        project=check_name(table.project or DEFAULT_PROJECT, "a project", dots=True),
        file=str(path),
        broker=table.broker or DEFAULT_ADDRESS,
        ttl_ms=table.ttl,
        steps=steps,
        code=code,
    )


def read_operations(path: Path, scanner: Scanner) -> list[Operation]:
    """Return the operations that a file defines. Raises `InvalidArgument`.

    The file may be another flow's. Everything in it but the operations is ignored.
    """
    opened = _open(path, ignore={*FlowTable.__struct_fields__} - {"operation"})
    if not (operations := _operations(*opened, scanner)):
        raise InvalidArgument(f"{path} has no [operation.NAME] table")
    return operations


def _open(path: Path, *, ignore: Collection[str] = ()) -> tuple[Path, FlowTable]:
    values = {k: v for k, v in read_toml(path, example=_EXAMPLE).items() if k not in ignore}
    for kind in ("step", "operation"):
        if not isinstance(tables := values.get(kind, {}), dict):
            raise InvalidArgument(f"{kind!r} in {path} needs a name, as in [{kind}.NAME]")
        for name in (name for name in tables if not isinstance(tables[name], dict)):
            raise InvalidArgument(
                f"{kind} {name!r} is not a table; put its name in single brackets"
            )
    table = convert_table(values, FlowTable, owner=str(path))
    path = path.parent.resolve() / path.name
    if not is_value(str(path)):
        raise InvalidArgument(f"the path {os.fsencode(path)!r} is not UTF-8; rename it")
    return path, table


def _operations(path: Path, table: FlowTable, scanner: Scanner) -> list[Operation]:
    reader = CodeReader(path, scanner)
    return [read_operation(*each, reader) for each in table.operation.items()]


def _find(
    own: Sequence[Operation], published: Callable[[], list[Operation]], wanted: str
) -> Operation:
    """Find the operation `NAME@VERSION`, or the highest version of `NAME`.

    The flow's own operations and its includes are searched before those published in the store.
    """
    known: list[str] = []
    for is_own in (True, False):
        operations = own if is_own else published()
        if found := [each for each in operations if wanted in (each.name, str(each))]:
            best = max(found, key=lambda each: each.version)
            if any(each != best for each in found if each.version == best.version):
                raise InvalidArgument(f"two different operations are {best}; change one's version")
            return best
        known += map(str, operations)
    raise unknown("the flow, with its includes and the store,", "operation", wanted, known)
