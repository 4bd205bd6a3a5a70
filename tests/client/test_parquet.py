"""Parquet as Spark, Hive and pandas write it."""

import base64
import datetime
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

import headrace
from tests.support.files import read


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def test_hive_folders_give_columns_that_lose_nothing(tmp_path):
    first = write(tmp_path / "year=2024/zip=007/city=a%2Fb/part.parquet", x=[1, 2])
    write(tmp_path / "year=__HIVE_DEFAULT_PARTITION__/zip=12/city=NA/part.parquet", x=[3])
    write(tmp_path / "_temporary/0/part.parquet", x=[4])
    (tmp_path / "_SUCCESS").touch()
    assert read(tmp_path).to_pydict() == {
        "x": [1, 2, 3],
        "year": [2024, 2024, None],
        "zip": ["007", "007", "12"],
        "city": ["a/b", "a/b", "NA"],
    }
    assert read(first, columns=["year"]).to_pydict() == {"year": [2024, 2024]}
    assert read(tmp_path, types={"year": "string"})["year"][0].as_py() == "2024"


def test_a_partitioned_file_may_be_csv_or_have_the_column_itself(tmp_path):
    write(tmp_path / "day=2024-01-31/n=1/a.parquet", n=[1])
    (tmp_path / "day=2024-01-31/n=1/b.csv").write_text("x\ny\n")
    day = datetime.date(2024, 1, 31)
    assert read(tmp_path).to_pydict() == {"n": [1, 1], "day": [day, day], "x": [None, "y"]}


@pytest.mark.parametrize(("folder", "cause"), [("test", "'test'"), ("_delta_log", "Delta table")])
def test_a_folder_that_is_not_one_table_is_refused(tmp_path, folder, cause):
    write(tmp_path / "a.parquet", x=[1])
    write(tmp_path / folder / "b.parquet", x=[2])
    with pytest.raises(headrace.DataError, match=cause):
        read(tmp_path)


class ClearKeys(encryption.KmsClient):
    def __init__(self, config):
        super().__init__()

    def wrap_key(self, key, name):
        return base64.b64encode(key)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_an_encrypted_file_is_refused_as_such(tmp_path, plaintext_footer):
    config = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["x"]}, plaintext_footer=plaintext_footer
    )
    properties = encryption.CryptoFactory(ClearKeys).file_encryption_properties(
        encryption.KmsConnectionConfig(), config
    )
    pq.write_table(pa.table({"x": [1]}), tmp_path / "in", encryption_properties=properties)
    with pytest.raises(headrace.DataError, match="is an encrypted Parquet file"):
        read(tmp_path / "in")


def write_int96(path, array):
    options = {"compression": "none", "use_dictionary": False, "store_schema": False}
    pq.write_table(pa.table({"t": array}), path, use_deprecated_int96_timestamps=True, **options)
    return path


def test_int96_times_never_wrap_or_lose_digits(tmp_path):
    last = datetime.datetime(9999, 12, 31, 1, 2, 3, 4)
    far = write_int96(tmp_path / "far", pa.array([last, None]))
    nested = write_int96(tmp_path / "nested", pa.array([[{"at": last}]]))
    fine = write_int96(tmp_path / "fine", pa.array([1, -1], pa.timestamp("ns")))
    assert read(far)["t"].to_pylist() == [last, None]
    assert read(nested)["t"].to_pylist() == [[{"at": last}]]
    assert read(fine)["t"].cast(pa.int64()).to_pylist() == [1, -1]
    with pytest.raises(headrace.DataError, match="INT96 times in nanoseconds"):
        read(far, fine)


def test_an_int96_day_is_signed_as_spark_writes_it(tmp_path):
    path = write_int96(tmp_path / "in", pa.array([0, None], pa.timestamp("us")))
    epoch, earlier = struct.pack("<qi", 0, 2_440_588), struct.pack("<qi", -5000, -3)
    path.write_bytes(path.read_bytes().replace(epoch, earlier))
    expected = (-3 - 2_440_588) * 86_400_000_000 - 5
    assert read(path)["t"].cast(pa.int64()).to_pylist() == [expected, None]


def test_a_row_group_with_fewer_rows_than_it_claims_is_refused(tmp_path):
    path = write(tmp_path / "in", x=["a"] * 37)
    data = path.read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    # In Thrift, the next field as an i64, and twice its value.
    path.write_bytes(data[:footer] + data[footer:].replace(bytes([0x16, 74]), bytes([0x16, 80])))
    assert pq.read_metadata(path).row_group(0).num_rows == 40
    with pytest.raises(headrace.DataError):
        read(path)


def test_two_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([[1], [2]], names=["x", "x"]), tmp_path / "a")
    with pytest.raises(headrace.DataError, match="2 columns named 'x'"):
        read(tmp_path / "a", write(tmp_path / "b", x=[3]))
