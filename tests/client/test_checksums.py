"""Compressed files load, and a file that fails any checksum that its format has is refused."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import headrace
from tests.support.commands import fails, succeeds
from tests.support.files import read

CODECS = {
    "gzip": gzip.compress,
    "bzip2 -1": partial(bz2.compress, compresslevel=1),
    "xz": lzma.compress,
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
}


def flipped(data, position):
    data = bytearray(data)
    data[position] ^= 1
    return bytes(data)


def tar_of(*names):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 4
            archive.addfile(member, io.BytesIO(b"text"))
    return data.getvalue()


@pytest.mark.parametrize("codec", CODECS)
def test_every_stream_of_a_compressed_file_is_read_and_verified(tmp_path, codec):
    path, first, second = tmp_path / "in", CODECS[codec](b"a\n1\n"), CODECS[codec](b"2\n")
    path.write_bytes(first + second)
    assert read(path).to_pydict() == {"a": [1, 2]}
    checksum = {"gzip": -6, "bzip2 -1": 11, "xz": -24, "zstd": -2}[codec]
    for damaged in (flipped(second, checksum), second[:-3]):
        path.write_bytes(first + damaged)
        with pytest.raises(headrace.DataError, match="cannot read"):
            read(path)


def test_contents_and_not_names_say_what_a_file_is(tmp_path):
    (tmp_path / "in.csv.gz").write_text("PARENT\n1\n")
    assert read(tmp_path / "in.csv.gz").to_pydict() == {"PARENT": [1]}


def test_a_parquet_page_with_a_wrong_checksum_writes_nothing(broker, topic, tmp_path):
    path, at = tmp_path / "in.parquet", ("--broker", broker.address)
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    pq.write_table(pa.table({"x": ["right", "value"]}), path, **options)
    succeeds("load", topic, path, *at)
    succeeds("export", topic, exported := tmp_path / "out.parquet", *at)
    for each in (path, exported):
        each.write_bytes(flipped(data := each.read_bytes(), data.index(b"value")))
        assert "checksum is wrong" in fails("load", f"{topic}-2", each, *at)
    with pytest.raises(headrace.TopicNotFound):
        headrace.Admin(broker.address).describe_topic(f"{topic}-2")


def test_a_tar_file_is_read_to_its_very_end(tmp_path):
    path, data = tmp_path / "in", tar_of("1.txt", "2.txt")
    path.write_bytes(data + tar_of("3.txt"))
    assert read(path)["__key__"].to_pylist() == ["1", "2", "3"]
    for damaged in (
        flipped(data, 1024),
        data[:1024],
        data[:1100],
        flipped(gzip.compress(data), -6),
    ):
        path.write_bytes(damaged)
        with pytest.raises(headrace.DataError, match="cannot read"):
            read(path)


@pytest.mark.parametrize("member", ["rows.csv", "cat/a.png"])
def test_a_damaged_zip_member_writes_nothing(broker, topic, tmp_path, member):
    with zipfile.ZipFile(path := tmp_path / "in.zip", "w") as archive:
        archive.writestr(member, "a\nvalue\n")
    path.write_bytes(path.read_bytes().replace(b"value", b"other"))
    assert "Bad CRC-32" in fails("load", topic, path, "--broker", broker.address)
    with pytest.raises(headrace.TopicNotFound):
        headrace.Admin(broker.address).describe_topic(topic)
