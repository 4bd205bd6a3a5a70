"""Reads and writes trace files, in Chrome's trace event format, which Perfetto opens.

`traceEvents` is for viewers, and holds each rank's events in turn. `otherData.headrace` has the
format's version, the ranks' records, and how many of the events belong to each rank. Ranks that
share a file rewrite it in turn under `flock`, each with an atomic rename.
"""

import fcntl
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import psutil

from headrace.errors import DataError, Error, InvalidArgument
from headrace.profiling.records import RankProfile
from headrace.profiling.trace_events import events_of

T = TypeVar("T")

VERSION = 1


class _Version(msgspec.Struct):
    version: int


class _HeadraceData(_Version):
    ranks: list[RankProfile]
    event_counts: list[int]


class _OtherData(msgspec.Struct, Generic[T]):
    headrace: T


class _TraceFile(msgspec.Struct, Generic[T], rename="camel"):
    trace_events: list[msgspec.Raw]
    other_data: _OtherData[T]


def writable(path: str | os.PathLike[str]) -> Path:
    """Check and resolve a trace's path, so that a bad one fails before hours of training."""
    target = Path(path).absolute()
    try:
        if os.fspath(path).endswith(os.sep):
            target.mkdir(parents=True, exist_ok=True)
        elif not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgument(f"cannot write a trace to {path}: {error.strerror}") from error
    if target.exists() and not (target.is_dir() or target.is_file()):
        raise InvalidArgument(f"cannot write a trace to {path}: it is not a file or a folder")
    if not os.access(target if target.is_dir() else target.parent, os.W_OK):
        raise InvalidArgument(f"cannot write a trace to {path}: its folder is read-only")
    return target.resolve()


def save(path: Path, rank: RankProfile) -> None:
    """Write one rank's profile, keeping what the job's other ranks have written to the file."""
    if path.is_dir():
        path /= f"rank-{rank.rank}.json"
    events = [msgspec.Raw(msgspec.json.encode(event)) for event in events_of(rank)]
    draft = path.with_name(f".{path.name}.{socket.gethostname()}.{os.getpid()}")
    try:
        with _locked(path):
            parts = sorted([*_peers(path, rank), (rank, events)], key=lambda part: part[0].rank)
            ours = _HeadraceData(
                VERSION, [each for each, _ in parts], [len(each) for _, each in parts]
            )
            file = _TraceFile([event for _, each in parts for event in each], _OtherData(ours))
            draft.write_bytes(msgspec.json.encode(file))
            draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise Error(f"cannot write the trace {path}: {error.strerror}") from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    while True:
        with path.open("ab") as file:
            with suppress(OSError):  # Some network filesystems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                # The lock's previous holder may have renamed a new file over the one we opened.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield
                    return
            finally:
                # Unlock explicitly: a worker forked meanwhile would keep the lock past our close.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)


def _peers(path: Path, ours: RankProfile) -> Iterator[tuple[RankProfile, list[msgspec.Raw]]]:
    """Yield the other ranks saved since this process began. Older ones are from another run."""
    if ours.world_size == 1:
        return
    began_ns = psutil.Process().create_time() * 1e9
    with suppress(msgspec.DecodeError):
        file = msgspec.json.decode(path.read_bytes(), type=_TraceFile[_HeadraceData])
        events, found = iter(file.trace_events), file.other_data.headrace
        for rank, count in zip(found.ranks, found.event_counts, strict=False):
            its_events = list(islice(events, count))
            same_job = rank.world_size == ours.world_size and rank.saved + rank.clock_ns > began_ns
            if same_job and rank.rank != ours.rank:
                yield rank, its_events


def load(paths: Iterable[Path]) -> list[RankProfile]:
    """Return the ranks of one job, in order, from traces and folders of them."""
    found: dict[int, tuple[RankProfile, Path]] = {}
    for path in dict.fromkeys(file for given in paths for file in _files(given)):
        for rank in _read(path):
            if rank.rank in found:
                raise InvalidArgument(
                    f"{found[rank.rank][1]} and {path} both hold rank {rank.rank}; "
                    "give the traces of one job"
                )
            found[rank.rank] = rank, path
    ranks = [found[number][0] for number in sorted(found)]
    if len(sizes := sorted({rank.world_size for rank in ranks})) > 1:
        raise InvalidArgument(
            f"these traces are of jobs with {sizes[0]} and {sizes[-1]} ranks; give those of one"
        )
    return ranks


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(path.glob("*.json")):
        return files
    raise InvalidArgument(f"{path} has no .json files; give a trace, or a folder of them")


def _read(path: Path) -> list[RankProfile]:
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_TraceFile[_Version]).other_data.headrace.version
        if version > VERSION:
            raise DataError(
                f"{path} is a trace of version {version}; read it with a newer Headrace"
            )
        return msgspec.json.decode(data, type=_TraceFile[_HeadraceData]).other_data.headrace.ranks
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(
            f"{path} is not a whole Headrace trace ({error}); make one with headrace.profile"
        ) from error
