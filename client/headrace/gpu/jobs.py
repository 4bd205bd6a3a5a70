"""Jobs, from a TOML file or the command line."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.errors import InvalidArgument, did_you_mean
from headrace.toml_file import read_toml
from headrace.units import MIB, parse_size

_EXAMPLE = 'each job is a [[job]] table with name, command and gpu_memory = "4GiB"'
_REQUIRED = ("name", "command", "gpu_memory")
_KEYS = (*_REQUIRED, "priority", "env", "image")
_PRIORITIES = {"low": -1, "normal": 0, "high": 1}
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"}


@dataclass(frozen=True)
class Job:
    name: str
    command: tuple[str, ...]
    memory_bytes: int
    priority: int = 0
    """The higher goes first."""
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    image: str | None = None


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


def _job(table: Mapping[str, Any], where: str) -> Job:
    try:
        for key in table:
            if key not in _KEYS:
                fix = did_you_mean(key.lower(), _KEYS) or f"the keys are {', '.join(_KEYS)}"
                raise InvalidArgument(f"{key!r} is not a key; {fix}")
        if missing := [key for key in _REQUIRED if key not in table]:
            raise InvalidArgument(f"it has no {missing[0]}; {_EXAMPLE}")
        return Job(
            _label("name", table["name"]),
            _command(table["command"]),
            _memory(table["gpu_memory"]),
            _priority(table.get("priority", 0)),
            _env(table.get("env", {})),
            _label("image", table["image"]) if "image" in table else None,
        )
    except InvalidArgument as error:
        raise InvalidArgument(f"{where}: {error}") from None


def _label(key: str, value: object) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise InvalidArgument(f"{key} is {value!r}; give one line of text, in quotes")
    return value


def _command(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        if shell := _SHELL_WORDS.intersection(_words(value, keep_quotes=True)):
            raise InvalidArgument(
                f"its command has {min(shell)!r}, but no shell runs it; quote that, or write "
                "sh -c '...'"
            )
        value = _words(value, keep_quotes=False)
    if not (isinstance(value, list) and value and all(map(_is_word, value)) and value[0] != ""):
        raise InvalidArgument(f'command is {value!r}; write it like ["python", "train.py"]')
    return tuple(map(str, value))


def _words(command: str, *, keep_quotes: bool) -> list[str]:
    try:
        return shlex.split(command, posix=not keep_quotes)
    except ValueError as error:
        if keep_quotes:
            return []  # That way of splitting is the stricter, and is only there to give a hint.
        raise InvalidArgument(f"its command cannot be split into words: {error}") from None


def _is_word(value: object) -> bool:
    return type(value) in (str, int, float) and "\0" not in str(value)


def _memory(value: object) -> int:
    try:
        size_bytes = parse_size(str(value))
    except InvalidArgument as error:
        raise InvalidArgument(f"gpu_memory {error}") from None
    if size_bytes < MIB:
        raise InvalidArgument(f'gpu_memory {value!r} is under 1 MiB; give a unit, as in "4GiB"')
    return size_bytes


def _priority(value: object) -> int:
    if isinstance(value, str) and value.lower() in _PRIORITIES:
        return _PRIORITIES[value.lower()]
    if type(value) is not int:
        raise InvalidArgument(f'priority is {value!r}; give a whole number, "low" or "high"')
    return value


def _env(value: object) -> dict[str, str]:
    if not (
        isinstance(value, dict)
        and all(
            key and "=" not in key and _is_word(key) and _is_word(v) for key, v in value.items()
        )
    ):
        raise InvalidArgument(f'env is {value!r}; write it like {{ NAME = "value" }}')
    return {key: str(each) for key, each in value.items()}
