"""`Stream` on data that it cannot map: on disk, across a socket, and in object storage.

Each figure is a first epoch of shuffled 32 px images, beside a plain transfer of the same bytes.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import headrace
from headrace.units import MIB
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.seaweed import Seaweed
from headrace_bench.loader import data
from headrace_bench.loader.case import DatasetLocation, Loader, LoaderCase
from headrace_bench.loader.comparison import Comparison, in_turns
from headrace_bench.loader.ours import HeadraceStream
from headrace_bench.loader.trial import first_epoch_rate

_SCALE = 8
"""At full scale the images take 800 MB, which is more than a stream shuffles at once."""
_TOPIC, _UNIT = "images", "samples/s"
_READ_BYTES = 4 * MIB
_DOWNLOADS = 8
_PEER_S = 3.0
_PATIENCE_S = 120.0


def compare_disk(
    peers: Mapping[str, type[Loader]], folder: Path, *, scale: float, turns: int
) -> Iterator[Comparison]:
    """Read four times the hot tier with an empty page cache, as each peer then does its files."""
    columns, case = data.make("32px", scale=_SCALE * scale, folder=None), LoaderCase()
    rows, size_bytes = len(columns["label"]), columns["image"].nbytes
    with Headrace(folder / "broker", hot_size=size_bytes // 4) as broker:
        HeadraceStream.store(columns, place := DatasetLocation(folder, broker.address, _TOPIC))
        broker.wait_until_spilled()
        segments = broker.data_dir / "partitions"
        measures = {
            "ours": _cold(
                segments, partial(first_epoch_rate, HeadraceStream, place, case, _PATIENCE_S)
            ),
            "a plain read": _cold(segments, lambda: rows / _timed(partial(_read_all, segments))),
        }
        for number, (name, loader) in enumerate(peers.items()):
            (files := folder / str(number)).mkdir()
            loader.store(columns, place := DatasetLocation(files, broker.address, ""))
            measures[name] = _cold(files, partial(first_epoch_rate, loader, place, case, _PEER_S))
        del columns
        rates = in_turns(measures, turns)
    ours = rates.pop("ours")
    yield from (Comparison("from a cold disk", _UNIT, ours, *each) for each in rates.items())


def compare_network(folder: Path, *, scale: float, turns: int) -> Iterator[Comparison]:
    """Read the hot tier over loopback."""
    columns = data.make("32px", scale=_SCALE * scale, folder=None)
    images = columns["image"]
    with Headrace(folder / "broker", hot_size=2 * images.nbytes) as broker:
        HeadraceStream.store(columns, place := DatasetLocation(folder, broker.address, _TOPIC))
        broker.wait_until_spilled()
        measures: dict[str, Callable[[], float]] = {
            name: partial(first_epoch_rate, HeadraceStream, place, case, _PATIENCE_S)
            for name, shuffle in (("over the network", True), ("the same, in order", False))
            for case in [LoaderCase(shuffle=shuffle, round_trip_ms=0)]
        }
        measures["plain"] = lambda: len(images) / _timed(partial(_send, images.data.cast("B")))
        rates = in_turns(measures, turns)
    theirs = rates.pop("plain")
    yield from (Comparison(name, _UNIT, rate, "loopback", theirs) for name, rate in rates.items())


def compare_objects(folder: Path, *, scale: float, turns: int) -> Iterator[Comparison]:
    """Read from SeaweedFS on loopback, through an object cache of a twelfth of the data."""
    columns = data.make("32px", scale=_SCALE * scale, folder=None)
    config = {"segment.ms": "500", "remote.storage.enable": "true", "local.retention.ms": "0"}
    with Seaweed(folder / "seaweed") as seaweed:
        settings = {"object_cache": 64 * MIB, "retention_check_interval": "250ms"}
        settings |= seaweed.settings("loader")
        with Headrace(folder / "broker", **settings) as broker:
            admin = headrace.Admin(broker.address)
            admin.create_topic(_TOPIC, config=config | {"hot.policy": "drain"})
            HeadraceStream.store(columns, DatasetLocation(folder, broker.address, _TOPIC))
            broker.wait_until_spilled()
            broker.wait_for(lambda: not admin.describe_topic(_TOPIC).disk_bytes, "evict")
        with Headrace(folder / "broker", **settings) as broker:  # Restart, to empty the hot tier.
            place, rows = DatasetLocation(folder, broker.address, _TOPIC), len(columns["label"])
            measures: dict[str, Callable[[], float]] = {
                "ours": partial(first_epoch_rate, HeadraceStream, place, LoaderCase(), _PATIENCE_S),
                "plain": lambda: rows / _timed(partial(_download_all, seaweed)),
            }
            ours, theirs = in_turns(measures, turns).values()
    yield Comparison("from the object tier", _UNIT, ours, "a parallel download", theirs)


def _timed(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _cold(folder: Path, measure: Callable[[], float]) -> Callable[[], float]:
    """Return a measure that first drops a folder's files from the page cache."""

    def dropping() -> float:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return measure()

    return dropping


def _read_all(folder: Path) -> None:
    buffer = bytearray(_READ_BYTES)
    for path in folder.rglob("*.log"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _send(payload: memoryview) -> None:
    """Send bytes through one TCP connection, to a reader that reuses its buffer."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(sender.sendall, payload)
        buffer, left = bytearray(_READ_BYTES), len(payload)
        while left:
            left -= receiver.recv_into(buffer)


def _download_all(seaweed: Seaweed) -> None:
    store = seaweed.store
    ranges = [
        (each["path"], start, min(start + _READ_BYTES, each["size"]))
        for each in store.list("loader").collect()
        for start in range(0, each["size"], _READ_BYTES)
    ]
    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        list(pool.map(lambda r: len(store.get_range(r[0], start=r[1], end=r[2])), ranges))
