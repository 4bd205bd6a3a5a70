"""Works out how much of a topic's data a change of its settings would delete."""

from collections.abc import Mapping

import msgspec

from headrace.connection.feed import Snapshot
from headrace.units import format_size
from headrace_broker.clock import now_ms
from headrace_broker.errors import ApiError
from headrace_broker.feed.counts import PATIENT_S
from headrace_broker.feed.service import Feed
from headrace_broker.log import retention
from headrace_broker.log.config import UNLIMITED, LogConfig
from headrace_broker.log.partition import Partition
from headrace_broker.metadata.leader_router import LeaderRpc, LedPartitions, parts_of
from headrace_broker.metadata.topic_config import log_config
from headrace_broker.metadata.topics import Topic

_SUSPICIOUS_MS = 60_000
"""A retention below this, unless it is in whole seconds, was probably meant in another unit."""


class Deletion(msgspec.Struct):
    """What a change would delete, as the HTTP API shows it. An unknown figure is None."""

    records: int | None = 0
    rows: int | None = None
    size_bytes: int | None = 0
    held_bytes: int | None = 0
    """How much of that stays for as long as snapshots and open streams hold it."""
    warning: str | None = None
    """The same in words, with what compaction may remove. None if nothing would go."""


class _PartitionDeletion(msgspec.Struct, array_like=True):
    start_offset: int
    end_offset: int
    size_bytes: int
    held_bytes: int
    kept_bytes: int


_MEASURE = LeaderRpc[dict[str, str], _PartitionDeletion](
    "measure-deletion", dict[str, str], _PartitionDeletion
)


async def preview(feed: Feed, topic: Topic, config: Mapping[str, str]) -> Deletion:
    """Return what would go if `config`, a complete set of settings, replaced the topic's."""
    old, new = log_config(topic.config), log_config(config)
    compacts = new.compact and (
        not old.compact or new.min_compaction_lag_ms < old.min_compaction_lag_ms
    )
    limits = (old.retention_ms, new.retention_ms), (old.retention_bytes, new.retention_bytes)
    if not (compacts or any(_is_tighter(*each) for each in limits)):
        return Deletion()
    try:
        found = await feed.leaders.ask(_MEASURE, parts_of(topic), dict(config))
    except ApiError as error:
        warning = f"This may delete records of {topic.name!r}. How many is unknown: {error}."
        return Deletion(None, None, None, None, warning)
    deletion, sentences = Deletion(), []
    if size_bytes := sum(each.size_bytes for each in found):
        starts, ends = zip(*((each.start_offset, each.end_offset) for each in found), strict=True)
        doomed = Snapshot(topic.id, starts, ends)
        contents = await feed.counter.of_snapshot(topic, doomed, timeout_s=PATIENT_S)
        held_bytes = sum(each.held_bytes for each in found)
        deletion = Deletion(contents.records, contents.table_rows, size_bytes, held_bytes)
        sentences += _in_words(topic, deletion, new, offsets=sum(ends) - sum(starts))
    if compacts and (kept_bytes := sum(each.kept_bytes for each in found)):
        sentences.append(
            f"Compaction deletes all but the last record of each key in {topic.name!r}, "
            f"which may be most of {format_size(kept_bytes)}."
        )
    deletion.warning = " ".join(sentences) or None
    return deletion


def _is_tighter(old_limit: int, new_limit: int) -> bool:
    return new_limit != UNLIMITED and (old_limit == UNLIMITED or new_limit < old_limit)


def _in_words(topic: Topic, deletion: Deletion, config: LogConfig, *, offsets: int) -> list[str]:
    if deletion.rows is not None:
        amount = f"{deletion.rows:,} row(s)"
    elif deletion.records is not None:
        amount = f"{deletion.records:,} record(s)"
    else:
        amount = f"up to {offsets:,} record(s)"
    size = format_size(deletion.size_bytes or 0)
    sentences = [f"This deletes {amount} of {topic.name!r}, {size} in all, for good."]
    if deletion.held_bytes:
        held = format_size(deletion.held_bytes)
        sentences.append(f"{held} of that stays until snapshots and open streams release it.")
    if 0 < config.retention_ms < _SUSPICIOUS_MS and config.retention_ms % 1000:
        sentences.append(f"The retention is {config.retention_ms:,} ms; for days, write 7d.")
    return sentences


def register_handlers(feed: Feed) -> None:
    feed.leaders.register_handler(_MEASURE, _measure)


async def _measure(led: LedPartitions, config: dict[str, str]) -> list[_PartitionDeletion]:
    new = log_config(config)
    return [_deletion_in(partition, new) for _, partition in led]


def _deletion_in(partition: Partition, config: LogConfig) -> _PartitionDeletion:
    start, held_offset = partition.log_start_offset, partition.held_offset
    unwanted = retention.unwanted(partition.segments, config, now_ms=now_ms())
    doomed = [each.summary for each in unwanted if each.summary.end_offset > start]
    held = [each for each in doomed if held_offset is not None and each.end_offset > held_offset]
    return _PartitionDeletion(
        start,
        min(doomed[-1].end_offset, partition.last_stable_offset) if doomed else start,
        sum(each.size_bytes for each in doomed),
        sum(each.size_bytes for each in held),
        sum(each.summary.size_bytes for each in partition.segments[len(unwanted) :]),
    )
