"""What `headrace verify` finds, and what a repair is to do about it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from headrace_broker.log.recovery import FoundSegment
from headrace_broker.tools.verify.crc_repair import Correction
from headrace_broker.tools.verify.gaps import Gap, Mended


class RepairAction(StrEnum):
    """What a repair would do about one finding."""

    MEND = "mend"
    """Fix the damage, losing nothing."""
    DROP = "drop"
    """Give up what the damaged bytes held, and keep the rest."""
    NONE = "none"
    """Nothing: the operator must act, and until then `--repair` changes nothing."""


@dataclass(frozen=True, kw_only=True)
class DamageReport:
    """One finding: what is wrong, where it is, and what a repair would do."""

    problem: str
    remedy: RepairAction
    file: Path
    position: int = 0
    size_bytes: int | None = None
    """The size of the damage, or None for the rest of the file."""
    topic: str | None = None
    partition: int | None = None
    start_offset: int | None = None
    end_offset: int | None = None

    def __str__(self) -> str:
        place = [] if self.topic is None else [f"topic {self.topic}, partition {self.partition}"]
        if self.start_offset is not None and self.end_offset:
            first, last = self.start_offset, self.end_offset - 1
            if first <= last:
                place.append(f"offset {first}" if first == last else f"offsets {first} to {last}")
        if str(self.file) not in self.problem:
            place.append(
                f"{self.file} at byte {self.position}" if self.position else f"{self.file}"
            )
        return f"{', '.join(place)}: {self.problem}".removeprefix(": ")


class Rewrite(NamedTuple):
    """A segment that a repair must rewrite, and what replaces each damaged range, in order."""

    segment: FoundSegment
    patches: list[Mended | Gap]


class Evicted(NamedTuple):
    """A segment that only object storage has. `receipt` is the path of its `.remote` file."""

    topic: str | None
    receipt: Path
    segment: FoundSegment


@dataclass
class VerifyReport:
    """The result of surveying a data folder: the findings, the repair plan and some totals."""

    damage: list[DamageReport] = field(default_factory=list)
    torn: list[DamageReport] = field(default_factory=list)
    """Torn writes, which an unclean stop explains. They were never durable, and start-up discards
    them."""
    corrections: list[Correction] = field(default_factory=list)
    """Flipped bits outside the segments, which a repair corrects before it runs recovery."""
    rewrites: list[Rewrite] = field(default_factory=list)
    discards: list[Path] = field(default_factory=list)
    """Damaged files that the broker can do without, and that a repair removes."""
    evicted: list[Evicted] = field(default_factory=list)
    """The segments that only object storage has. `records` and `size_bytes` leave them out."""
    objects_checked: bool = False
    stopped_cleanly: bool = True
    partitions: int = 0
    records: int = 0
    size_bytes: int = 0

    @classmethod
    def combined(cls, surveys: Collection["VerifyReport"]) -> "VerifyReport":
        """Merge the findings and totals of several shards, leaving out their repair plans."""
        return cls(
            damage=[finding for each in surveys for finding in each.damage],
            torn=[finding for each in surveys for finding in each.torn],
            evicted=[segment for each in surveys for segment in each.evicted],
            objects_checked=all(each.objects_checked for each in surveys),
            stopped_cleanly=all(each.stopped_cleanly for each in surveys),
            # Every shard has a log, if only an empty one, for every partition.
            partitions=max(each.partitions for each in surveys),
            records=sum(each.records for each in surveys),
            size_bytes=sum(each.size_bytes for each in surveys),
        )

    @property
    def evicted_bytes(self) -> int:
        return sum(each.segment.summary.size_bytes for each in self.evicted)

    def add_unless_torn(self, finding: DamageReport) -> None:
        """Add a finding as damage after a clean stop, and as a torn write after an unclean one."""
        (self.damage if self.stopped_cleanly else self.torn).append(finding)
