"""Parses the jobs of `headrace share`, from a TOML file or the command line."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from headrace.config import Rule, Size, Text, VariableName, convert_table, read_toml
from headrace.errors import InvalidArgument
from headrace.units import MIB

_EXAMPLE = 'each job is a [[job]] table with name, command and gpu_memory = "4GiB"'
_PRIORITIES = {"low": -1, "normal": 0, "high": 1}
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"}


def _words(command: object) -> list[str]:
    if not isinstance(command, str):
        return [str(word) for word in msgspec.convert(command, list[_Word])]
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InvalidArgument(f"it cannot be split into words: {error}") from None
    unquoted: list[str] = []
    # Split again keeping the quotes, to find unquoted shell operators. This mode is stricter and
    # only serves that check, so its errors are ignored.
    with suppress(ValueError):
        unquoted = shlex.split(command, posix=False)
    for word in sorted(_SHELL_WORDS.intersection(unquoted)):
        raise InvalidArgument(f"no shell reads its {word!r}; quote that, or write sh -c '...'")
    return words


def _variables(env: object) -> dict[str, str]:
    return {name: str(value) for name, value in msgspec.convert(env, dict[str, _Word]).items()}


def _priority(value: object) -> object:
    return _PRIORITIES.get(str(value).lower(), value)


_Word = str | int | float
_LABEL = Rule("one line of text, in quotes", check=lambda text: text.strip() and text.isprintable())
_COMMAND = Rule('words like ["python", "train.py"]', parse=_words, check=lambda w: w and w[0])
_MEMORY = Rule('1 MiB or more, and give a unit, as in "4GiB"')
_ENV = Rule('a table like { NAME = "value" }', parse=_variables)


class Job(msgspec.Struct, frozen=True):
    """One trainer to run: its command, and the GPU memory that it may use."""

    name: Annotated[str, _LABEL]
    command: Annotated[tuple[Text, ...], _COMMAND]
    memory_bytes: Annotated[Size, msgspec.Meta(ge=MIB), _MEMORY] = msgspec.field(name="gpu_memory")
    priority: Annotated[int, Rule('a whole number, "low" or "high"', parse=_priority)] = 0
    """Jobs of higher priority start first."""
    env: Annotated[dict[VariableName, Text], _ENV] = {}
    image: Annotated[str, _LABEL] | None = None

    def __hash__(self) -> int:
        return hash(self.name)  # msgspec would hash every field, and `env` is a dict.


def gather_jobs(file: Path | None, commands: Sequence[str], sizes: Sequence[str]) -> list[Job]:
    """Return a file's jobs, and then one for each command. Raises `InvalidArgument`."""
    jobs = _read_jobs(file) if file else []
    if len(sizes) not in ((1, len(commands)) if commands else (0,)):
        raise InvalidArgument("give one --gpu-memory for every --job, or one for them all")
    for number, command in enumerate(commands):
        size = sizes[number % len(sizes)]
        table = {"name": f"job-{number + 1}", "command": command, "gpu_memory": size}
        jobs.append(_job(table, f"--job {command!r}"))
    if not jobs:
        raise InvalidArgument(f"there are no jobs; give --job COMMAND, or a file where {_EXAMPLE}")
    name, count = Counter(job.name for job in jobs).most_common(1)[0]
    if count > 1:
        raise InvalidArgument(f"{count} jobs are named {name!r}; give each a name of its own")
    return jobs


def _read_jobs(path: Path) -> list[Job]:
    document = read_toml(path, example=_EXAMPLE)
    tables = document.pop("job", [])
    if document:
        raise InvalidArgument(f"{next(iter(document))!r} in {path} is not a job; {_EXAMPLE}")
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InvalidArgument(f"'job' in {path} needs double brackets; {_EXAMPLE}")
    return [
        _job(table, f"job {table.get('name', number)!r} in {path}")
        for number, table in enumerate(tables, start=1)
    ]


def _job(table: Mapping[str, object], where: str) -> Job:
    try:
        return convert_table(table, Job)
    except InvalidArgument as error:
        raise InvalidArgument(f"{where}: {error}") from None
