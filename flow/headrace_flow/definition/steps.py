"""The `[step.NAME]` and `[operation.NAME]` tables."""

from collections.abc import Callable

from msgspec.structs import replace

from headrace.errors import InvalidArgument
from headrace.names import check_topic_name
from headrace.units import MIB
from headrace_flow.contents import Content
from headrace_flow.definition import placeholders
from headrace_flow.definition.code import CodeReader
from headrace_flow.definition.model import (
    ALL,
    BEST,
    FILE,
    TOPIC,
    Link,
    Needs,
    Objective,
    Operation,
    Step,
    check_name,
    unknown,
)
from headrace_flow.definition.tables import Table

_PROGRAM = ("run", "code", "out")
_HANDLING = ("cpu", "memory", "gpu_memory", "timeout", "retries", "cache", "ttl")
_SHARED = (*_PROGRAM, "in", "param", "env", *_HANDLING, "minimize", "maximize")
_LINKS = '"topic:NAME", "file:PATH" or "STEP.OUTPUT"'


def read_step(
    name: str, values: object, code: CodeReader, find: Callable[[str], Operation]
) -> tuple[Step, Content]:
    """Raises `InvalidArgument`."""
    table = Table(f"step {check_name(name, 'a step')!r}", values, (*_SHARED, "use", "grid"))
    written = table.texts("in", '{ rows = "topic:flights" }')
    inputs = {check_name(k, "an input"): _link(table.owner, k, v) for k, v in written.items()}
    grid = table.lists("grid", "{ rate = [0.1, 0.01] }")
    params = {k: v[0] for k, v in grid.items() if v} | _params(table)
    if used := table.text("use"):
        operation = find(used)
        _check_use(table, operation, inputs, [*params, *grid])
        step, content = replace(operation.step, operation=str(operation)), operation.code
    else:
        step, content = _program(table, code)
    step = replace(_settings(table, step), inputs=inputs, params=step.params | params, grid=grid)
    for key in step.params:
        check_name(key, "a parameter")
    placeholders.check(table.owner, step)
    return step, content


def read_operation(name: str, values: object, code: CodeReader) -> Operation:
    """Raises `InvalidArgument`."""
    table = Table(f"operation {check_name(name, 'an operation')!r}", values, (*_SHARED, "version"))
    step, content = _program(table, code)
    inputs = {check_name(each, "an input"): Link(TOPIC, "") for each in table.words("in", '["x"]')}
    step = replace(_settings(table, step), inputs=inputs, params=_params(table))
    placeholders.check(table.owner, step)
    return Operation(name, table.whole("version", 1), step, content)


def _params(table: Table) -> dict[str, object]:
    return table.values("param", '{ rate = 0.1, since = "2013-01-01" }')


def _program(table: Table, code: CodeReader) -> tuple[Step, Content]:
    run = table.words("run", '["python", "train.py"], since no shell splits it')
    if not (run and run[0]):
        raise InvalidArgument(f'{table.owner} has no command; add run = ["python", "train.py"]')
    outputs = table.words("out", '["model"]')
    if len({check_name(name, "an output", dots=True) for name in outputs}) < len(outputs):
        table.refuse("out", "each name once")
    content = code.read(table.owner, table.words("code", '["train.py"]'), run)
    return Step(run=run, code=content.id, outputs=outputs), content


def _settings(table: Table, usual: Step) -> Step:
    needs = Needs(
        table.amount("cpu", usual.needs.cpus),
        table.size_bytes("memory", usual.needs.memory_bytes),
        table.size_bytes("gpu_memory", usual.needs.gpu_memory_bytes),
    )
    for key, size_bytes in {
        "memory": needs.memory_bytes,
        "gpu_memory": needs.gpu_memory_bytes,
    }.items():
        if 0 < size_bytes < MIB:
            table.refuse(key, 'a size with its unit, like "4GiB"')
    env = table.texts("env", '{ SEED = "1" }')
    if any(not name or {"=", "\0"} & set(name) for name in env):
        table.refuse("env", "names without '='")
    least, most = table.text("minimize"), table.text("maximize")
    if least and most:
        raise InvalidArgument(f"{table.owner} has both minimize and maximize; keep one")
    return replace(
        usual,
        env=usual.env | env,
        needs=needs,
        timeout_ms=table.duration_ms("timeout", usual.timeout_ms),
        retries=table.whole("retries", usual.retries),
        cache=table.flag("cache", usual.cache),
        ttl_ms=table.duration_ms("ttl", usual.ttl_ms),
        objective=Objective(metric, bool(most)) if (metric := least or most) else usual.objective,
    )


def _check_use(table: Table, used: Operation, inputs: dict[str, Link], params: list[str]) -> None:
    owner = f"{used}, which {table.owner} uses,"
    for key in filter(table.__contains__, _PROGRAM):
        raise InvalidArgument(f"{owner} has a {key} of its own; leave that out of the step")
    for name in inputs.keys() - used.step.inputs.keys():
        raise unknown(owner, "input", name, used.step.inputs)
    for name in used.step.inputs.keys() - inputs.keys():
        raise InvalidArgument(f"{owner} needs the input {name!r}; add it to the step's `in`")
    for name in set(params) - used.step.params.keys():
        raise unknown(owner, "parameter", name, used.step.params)


def _link(owner: str, name: str, text: str) -> Link:
    kind, _, rest = text.partition(":") if ":" in text else ("", "", text)
    step, _, output = rest.partition(".")
    if kind == TOPIC:
        check_topic_name(rest)
    if kind in (FILE, TOPIC) and rest:
        return Link(kind, rest)
    if kind in ("", BEST, ALL) and step and output:
        return Link(kind, step, output)
    raise InvalidArgument(f"input {name!r} of {owner} is {text!r}; give {_LINKS}")
