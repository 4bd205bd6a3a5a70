"""The types of a parsed flow. Each run stores its `Flow`, so that it can be repeated exactly."""

import re
from typing import Any

import msgspec

from headrace.connection.feed import Snapshot
from headrace.errors import InvalidArgument, did_you_mean
from headrace_flow.contents import Artifact, Content

INPUTS, OUTPUTS, METRICS = "in", "out", "metrics.json"
"""The names that are reserved in a step's working folder, beside its code."""
FILE, TOPIC, BEST, ALL, LAST, NEW = "file", "topic", "best", "all", "last", "new"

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
    """`FILE`, `TOPIC`, `BEST`, `ALL` or `LAST`, or empty for another step's output."""
    source: str
    """A file's path, a topic's name, a step's name or, for `LAST`, one of its own outputs."""
    output: str = ""
    since: str = ""
    until: str = ""
    is_new: bool = False
    """For a topic, whether to take only the rows after those that the step last read."""

    @property
    def times(self) -> str:
        bounds = {"since": self.since, "until": self.until}
        return "".join(f" {word} {when}" for word, when in bounds.items() if when)

    def __str__(self) -> str:
        kind, name = (
            NEW if self.is_new else self.kind,
            ".".join(filter(None, (self.source, self.output))),
        )
        return f"{kind}:" * bool(kind) + name + self.times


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
    max_failures: int = 0
    """How many points of the step's sweep may fail without failing the run."""
    cache: bool = True
    ttl_ms: int | None = None
    objective: Objective | None = None
    operation: str | None = None

    @property
    def last_outputs(self) -> list[str]:
        """The step's own outputs that it takes from its last result."""
        return [link.source for link in self.inputs.values() if link.kind == LAST]

    @property
    def continues(self) -> bool:
        """Whether any input depends on the step's last result."""
        return any(link.kind == LAST or link.is_new for link in self.inputs.values())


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
    records: int | None = None
    rows: int | None = None
    """The broker's counts, as in `SnapshotInfo`, or None if unknown.

    The counts are only for display. Compare snapshots by `id`: one run may have counts that
    another run of the same rows lacks.
    """


class LastResult(msgspec.Struct, frozen=True):
    """The run in which a step last had a result, and the outputs of it that the step takes."""

    run: int
    outputs: dict[str, Artifact]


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
    """By `topic_key`."""
    last_results: dict[str, LastResult | None] = {}
    """By name, for each node of a step that `continues`. None means that it starts cold."""

    def topic_key(self, node: str, link: InputSource) -> str:
        """Return what identifies a topic input's rows in this run, such as `clicks since 7d`."""
        return link.source + link.times + f" for {node}" * link.is_new

    def rows_of(self, node: str, link: InputSource) -> TopicSnapshot:
        return self.topics[self.topic_key(node, link)]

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
