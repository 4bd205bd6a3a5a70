"""A bad archive is refused in one line, and leaves nothing behind."""

import asyncio
import gzip
import io
import random
import tarfile
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

from headrace.errors import Error
from headrace_broker.admin.backup import archive
from headrace_broker.app.data_folder import open_metadata
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.backup.restore import restore_folder
from headrace_broker.tools.verify.survey import survey_folder
from tests.faults.simulator.clock import PROMPT_THREADS
from tests.support.commands import fails

SAMPLE = Path(__file__).with_name("formats") / "1/backup.tar"
GOOD = SAMPLE.read_bytes()


def restore(data, folder):
    return restore_folder(io.BytesIO(data), FolderLayout(folder), of="b.tar")


def repacked(edit, **fields):
    """Return an archive of other files, with checksums to match."""
    files = {}
    manifest = archive.unpack(io.BytesIO(GOOD), lambda n, _, data: files.update({n: data}), of="")
    files = edit(files)
    sizes = {name: len(data) for name, data in files.items()}
    manifest = msgspec.structs.replace(manifest, files=sizes, **fields)

    async def read(name, position, size_bytes):
        return files[name][position:][:size_bytes]

    async def pack():
        return b"".join([each async for each in archive.pack(manifest, read, PROMPT_THREADS.work)])

    return asyncio.run(pack())


def with_a_link():
    packed = io.BytesIO()
    with tarfile.open(SAMPLE) as good, tarfile.open(fileobj=packed, mode="w") as bad:
        for info in good:
            file = good.extractfile(info)
            if info.name.endswith(".log"):
                info.type, info.linkname, info.size = tarfile.SYMTYPE, "../../outside", 0
            bad.addfile(info, file)
    return packed.getvalue()


def with_newer_metadata(files):
    image = files["metadata.db"]
    return files | {"metadata.db": image[:60] + (2).to_bytes(4) + image[64:]}


BAD = {
    "empty": (lambda: b"", "not a whole Headrace backup"),
    "text": (lambda: b"name,age\n" * 200, "not a whole Headrace backup"),
    "cut short": (lambda: GOOD[:50_000], "not a whole Headrace backup"),
    "no checksums": (lambda: GOOD[: GOOD.index(b"SHA256SUMS")], "ends before SHA256SUMS"),
    "a flip": (lambda: GOOD.replace(b"only in", b"nnly in"), r"-1/0+\.log fails its checksum"),
    "a link": (with_a_link, "in the place of partitions/"),
    "a path that climbs": (lambda: repacked(lambda f: f | {"../outside": b"x"}), "no file of"),
    "no metadata": (lambda: repacked(lambda files: {}), "has no metadata.db"),
    "bad metadata": (lambda: repacked(lambda f: f | {"metadata.db": b"x" * 999}), "its metadata"),
    "newer": (lambda: repacked(dict, version=2), "b.tar has format version 2"),
    "newer metadata": (lambda: repacked(with_newer_metadata), "metadata.db has format version 2"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_archive_is_refused(case, tmp_path):
    make, message = BAD[case]
    for folder in (tmp_path, tmp_path / "new/data"):
        with pytest.raises(Error, match=message):
            restore(make(), folder)
        assert list(tmp_path.iterdir()) == []


def test_any_harm_is_refused_or_makes_no_difference(fault_seed, tmp_path, tally):
    rng, packed = random.Random(fault_seed), gzip.compress(GOOD)

    def unpacked(data):
        written = []
        return archive.unpack(io.BytesIO(data), lambda *call: written.append(call), of=""), written

    truth = unpacked(packed)
    for _ in range(100):
        data = rng.choice([GOOD, packed])
        at, size = rng.randrange(len(data)), rng.choice([1, 1, 100])
        rest = rng.choice([b"", data[at:], data[at + size :], data[at + size :]])
        with suppress(Error):
            assert unpacked(data[:at] + rng.randbytes(size) + rest) == truth
    tally(archives=100)


def test_damage_that_was_backed_up_costs_nothing_after_it(tmp_path):
    def harm(files):
        return {name: data.replace(b"aborted", b"ABORTED") for name, data in files.items()}

    restore(repacked(harm), tmp_path)
    [finding] = survey_folder(FolderLayout(tmp_path)).damage
    assert (finding.topic, finding.start_offset, finding.end_offset) == ("transactions", 0, 1)


def test_no_broker_starts_on_a_restore_that_was_killed(tmp_path, monkeypatch):
    rename = LocalDisk.rename

    def before_the_last_step(disk, source, target):
        with pytest.raises(Error, match=r"metadata\.db is missing"):
            open_metadata(disk, FolderLayout(tmp_path))
        rename(disk, source, target)

    monkeypatch.setattr(LocalDisk, "rename", before_the_last_step)
    restore(GOOD, tmp_path)


def test_the_command_wants_a_file_and_an_empty_folder(tmp_path):
    assert "No such file" in fails("restore", tmp_path / "b.tar", tmp_path / "data")
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not empty" in fails("restore", SAMPLE, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
