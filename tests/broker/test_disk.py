"""The real filesystem, where it takes another path for speed."""

import mmap
import os
import random

import pytest

from headrace.units import KIB, MIB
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


@pytest.mark.parametrize("seed", range(20))
def test_bulk_parts_of_any_size_and_alignment_land_in_order(tmp_path, seed):
    rng, memory = random.Random(seed), memoryview(mmap.mmap(-1, len(DATA)))
    memory[:] = DATA
    parts = []
    position = end = rng.choice([0, 1, 4095, 8192])
    for size in rng.choices([0, 3, 4096, 100_001, 512 * KIB, MIB + 128 * KIB, 2 * MIB + 1], k=8):
        start = rng.choice([end % 4096, rng.randrange(4096)])
        parts.append(memory[start : start + size])
        end += size
    LocalDisk().write_bulk(path := tmp_path / "file", position, parts)
    assert path.read_bytes() == bytes(position) + b"".join(parts)


@pytest.mark.parametrize("most_bytes", [7, 1500, MIB])
def test_thousands_of_parts_land_in_order_through_short_writes(tmp_path, monkeypatch, most_bytes):
    def short(fd, parts, position):
        return os.pwrite(fd, b"".join(parts)[:most_bytes], position)

    monkeypatch.setattr(os, "pwritev", short)
    parts = [memoryview(DATA)[at : at + 10] for at in range(0, 25_000, 10)]
    LocalDisk().write(path := tmp_path / "file", 3, parts)
    assert path.read_bytes() == bytes(3) + DATA[:25_000]
