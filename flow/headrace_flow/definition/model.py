"""The types of a parsed flow. Each run stores its `Flow`, so that it can be repeated exactly."""

import re
from typing import Any

import msgspec

from headrace.connection.feed import Snapshot
from headrace.errors import InvalidArgument, did_you_mean
from headrace_flow.contents import Artifact, Content

INPUTS, OUTPUTS, METRICS = "in", "out", "metrics.json"
"""The names that are reserved in a step's working folder, beside its code."""
FILE, TOPIC, BEST, ALL = "file", "topic", "best", "all"

_NAME = re.compile(r"\w[\w-]{0,99}")
_DOTTED_NAME = re.compile(r"\w[\w.-]{0,99}")


class Resources(msgspec.Struct, frozen=True, omit_defaults=True):
    """The resources reserved for a step. Zero means no reservation and no limit."""

    cpus: float = 0
    memory_bytes: int = 0
    gpu_memory_bytes: int = 0


class Objective(msgspec.Struct, frozen=True):
    """The metric by which a sweep's nodes are ranked."""

    metric: str
    maximize: bool


class InputSource(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an input comes from."""

    kind: str
    """`FILE`, `TOPIC`, `BEST` or `ALL`, or empty for a step's output."""
    source: str
    """A file's path, a topic's name or a step's name, according to `kind`."""
    output: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:" * bool(self.kind) + ".".join(
            filter(None, (self.source, self.output))
        )


class Step(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One step of a flow, with any operation that it uses merged in, and its grid not expanded."""

    run: tuple[str, ...] = ()
    code: str = ""
    """The id of the `Content` that holds the step's code, and a key of `Flow.code`."""
    inputs: dict[str, InputSource] = {}
    outputs: tuple[str, ...] = ()
    params: dict[str, Any] = {}
    grid: dict[str, list[Any]] = {}
    env: dict[str, str] = {}
    needs: Resources = Resources()
    timeout_ms: int | None = None
    retries: int = 0
    cache: bool = True
    ttl_ms: int | None = None
    objective: Objective | None = None
    operation: str | None = None


class Operation(msgspec.Struct, frozen=True):
    """A named, versioned step that flows can share. Its inputs have names but no real sources."""

    name: str
    version: int
    step: Step
    code: Content

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


class TopicSnapshot(msgspec.Struct, frozen=True):
    """A topic input, fixed to a snapshot: one range of offsets in each partition."""

    topic: str
    name: str
    """The snapshot's name on the broker."""
    snapshot: Snapshot
    id: str
    """The hash that stands for these rows in cache keys."""


class Flow(msgspec.Struct, frozen=True, kw_only=True):
    """A flow's steps, with the exact code, input files and topic snapshots that they use."""

    name: str
    project: str
    file: str
    broker: str
    ttl_ms: int | None
    steps: dict[str, Step]
    code: dict[str, Content]
    files: dict[str, Artifact] = {}
    """The input files, by their paths as written. Filled in at launch, as is `topics`."""
    topics: dict[str, TopicSnapshot] = {}

    @property
    def needs_gpus(self) -> bool:
        return any(step.needs.gpu_memory_bytes for step in self.steps.values())

    def sources(self, kind: str) -> list[str]:
        """Return the distinct sources of all inputs of one kind, such as the topics' names."""
        links = (link for step in self.steps.values() for link in step.inputs.values())
        return list(dict.fromkeys(link.source for link in links if link.kind == kind))


def check_name(name: str, what: str, *, dots: bool = False) -> str:
    if not (_DOTTED_NAME if dots else _NAME).fullmatch(name):
        marks = "'.', '_' and '-'" if dots else "'_' and '-'"
        raise InvalidArgument(
            f"{name!r} cannot name {what}; use up to 100 letters, digits, {marks}"
        )
    return name


def unknown(owner: str, what: str, name: str, known: Any) -> InvalidArgument:
    """Return the error for an unknown name, which suggests a near match or lists the known ones."""
    names = list(known)
    listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
    fix = did_you_mean(name, names) or (f"it has {listed}" if names else "it has none")
    return InvalidArgument(f"{owner} has no {what} {name!r}; {fix}")
