"""The real filesystem, where it takes another path for speed."""

import mmap
import os
import random
from pathlib import Path

import pytest

from headrace.units import KIB, MIB
from headrace_broker.errors import SyncFailed
from headrace_broker.tiers import _file_io, disk, file_io_twin
from headrace_broker.tiers.device import FileWrite
from headrace_broker.tiers.disk import LocalDisk

DATA = random.Random(0).randbytes(3 * MIB + 5)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").write_bytes(DATA)
    return path


@pytest.mark.parametrize("position", [0, 4095, MIB + 1, 3 * MIB - 7, len(DATA), 4 * MIB + 9])
@pytest.mark.parametrize("size", [10, 700 * KIB, MIB + 32 * KIB, 2 * MIB])
def test_a_read_past_the_cache_gives_the_same_bytes(path, position, size):
    assert LocalDisk().read_once(path, position, size) == DATA[position : position + size]


def test_a_buffer_is_not_reused_while_any_part_of_it_is_held(path):
    disk, starts = LocalDisk(), range(0, 2 * MIB, 100_000)
    held = [disk.read_once(path, start, MIB)[5:50] for start in starts]
    assert held == [DATA[start + 5 : start + 50] for start in starts]


@pytest.fixture(params=[_file_io, file_io_twin], ids=["C", "twin"])
def each_module(request, monkeypatch):
    monkeypatch.setattr(disk, "write_files", request.param.write_files)
    monkeypatch.setattr(disk, "sync_files", request.param.sync_files)


@pytest.mark.usefixtures("each_module")
@pytest.mark.parametrize("seed", range(15))
def test_parts_of_any_size_and_alignment_land_in_order_in_every_file(tmp_path, seed):
    rng, memory = random.Random(seed), memoryview(mmap.mmap(-1, len(DATA)))
    memory[:] = DATA
    writes, sizes = [], [0, 3, 4096, 100_001, 512 * KIB, MIB + 128 * KIB, 2 * MIB + 1]
    for name in "abc":
        parts = []
        position = end = rng.choice([0, 1, 4095, 8192])
        for size in [1, *rng.choices(sizes, k=6)]:
            start = rng.choice([end % 4096, rng.randrange(4096)])
            parts.append(memory[start : start + size])
            end += size
        writes.append(FileWrite(tmp_path / name, position, parts, is_bulk=rng.random() < 0.8))
    LocalDisk().write_each(writes)
    LocalDisk().sync_each([tmp_path, *(each.path for each in writes)])
    for path, position, parts, _ in writes:
        assert path.read_bytes() == bytes(position) + b"".join(parts)


@pytest.mark.usefixtures("each_module")
@pytest.mark.parametrize("place", range(8))
def test_one_failure_among_many_files_is_raised_as_its_own_kind(tmp_path, path, place):
    paths, parts = [tmp_path / str(number) for number in range(7)], [memoryview(DATA)]
    paths.insert(place, tmp_path / "absent/file")
    with pytest.raises(FileNotFoundError, match="absent"):
        LocalDisk().write_each([FileWrite(each, 0, parts, is_bulk=True) for each in paths])
    with pytest.raises(FileNotFoundError, match="absent"):
        LocalDisk().sync_each([path if each.parent.exists() else each for each in paths])
    paths = [path] * 7 + [tmp_path / "absent"]
    paths.insert(place, Path(os.devnull))  # Which cannot be synced.
    with pytest.raises(SyncFailed, match="cannot sync /dev/null"):
        LocalDisk().sync_each(paths)


@pytest.mark.parametrize("most_bytes", [7, 1500, MIB])
def test_thousands_of_parts_land_in_order_through_short_writes(tmp_path, monkeypatch, most_bytes):
    def short(fd, parts, position):
        return os.pwrite(fd, b"".join(parts)[:most_bytes], position)

    monkeypatch.setattr(os, "pwritev", short)
    parts = [memoryview(DATA)[at : at + 10] for at in range(0, 25_000, 10)]
    LocalDisk().write(path := tmp_path / "file", 3, parts)
    assert path.read_bytes() == bytes(3) + DATA[:25_000]
