"""Every other format that `headrace load` reads and `headrace export` writes."""

import gzip
import io
import json
import shutil
import tarfile

import mmap_ninja
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.files.csv_dialect import CsvOptions
from headrace.files.inputs import open_inputs
from tests.support.commands import fails, succeeds
from tests.support.files import read
from tests.support.tables import numbered, publish, read_table

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)


def tensors(column):
    return column.combine_chunks().to_numpy_ndarray()


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda t: t.encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
        lambda t: gzip.compress(t.encode()),
    ],
)
def test_json_lines_widen_and_gain_fields_late_in_the_file(tmp_path, encode):
    text = '{"n": 1, "at": {"x": 1}}\r\n' * 200_000 + '\n{"n": 1.5, "at": {"y": "é"}, "new": [NaN]}'
    (tmp_path / "in").write_bytes(encode(text))
    table = read(tmp_path / "in")
    assert table.slice(0, 1).to_pylist() == [{"n": 1.0, "at": {"x": 1, "y": None}, "new": None}]
    assert (table.num_rows, table["at"][-1].as_py()) == (200_001, {"x": None, "y": "é"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"// notes", "notes"),
        (b'[\n{"a": 1},\n2]', "line 3 of .* an object"),
        (b'[{"a": 1}, {"a": 2}', "at the end"),
        (b'[{"a": 1} {"a": 2}]', "Expecting ','"),
        (b'{\n"a": 1,\n}', "line [23] of"),
    ],
)
def test_what_is_not_json_objects_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "in.jsonl").write_bytes(text)
    with pytest.raises(headrace.DataError, match=cause):
        read(tmp_path / "in.jsonl")


ROWS = [{"a": 1, "b": "é]},"}, {"a": 2, "b": None}]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\r".join(map(json.dumps, ROWS)),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        *(pd.DataFrame(ROWS).to_json(orient=each) for each in (None, "index", "split", "records")),
        pd.DataFrame(ROWS).to_json(indent=2),
        pd.DataFrame(ROWS).to_json(orient="table", index=False),
    ],
)
def test_json_arrays_and_frames_from_pandas_are_rows(tmp_path, text):
    (tmp_path / "in.json").write_text(text)
    assert read(tmp_path / "in.json").to_pylist() == ROWS


def test_a_json_array_may_be_longer_than_a_chunk_and_so_may_its_objects(tmp_path):
    rows = [{"n": n, "text": "é" * (5_000_000 if n == 7 else 1000)} for n in range(3000)]
    (tmp_path / "in").write_text(json.dumps(rows, ensure_ascii=False), "utf-8")
    assert read(tmp_path / "in").to_pylist() == rows


@pytest.mark.parametrize("orient", ["columns", "index"])
@pytest.mark.parametrize("index", [[7, 3], ["x", "y"]])
def test_an_index_from_pandas_that_says_something_is_kept(tmp_path, index, orient):
    columns = {"a": [1, 2], "b": [0.5, 1.0]}
    pd.DataFrame(columns, index).to_json(tmp_path / "in.json", orient=orient)
    assert read(tmp_path / "in.json").to_pydict() == {"index": index} | columns


@pytest.mark.parametrize(
    ("name", "orient"), [("a", "columns"), ("a", "index"), ("2024", "columns")]
)
def test_a_frame_that_could_be_transposed_is_refused_until_its_orient_is_given(
    tmp_path, name, orient
):
    pd.DataFrame({name: [1, 2]}, ["x", "y"]).to_json(tmp_path / "in.json", orient=orient)
    with pytest.raises(headrace.DataError, match="a column or a row; give --orient"):
        read(tmp_path / "in.json")
    assert read(tmp_path / "in.json", orient=orient).to_pydict() == {
        "index": ["x", "y"],
        name: [1, 2],
    }


def test_dates_in_json_stay_text_until_they_are_given_a_type(tmp_path):
    row = {"day": "2024-01-31", "at": "2024-01-31T00:00:00.000", "ms": 1_706_659_200_000}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    assert read(tmp_path).to_pylist() == [row]
    table = read(tmp_path, types={"day": "date32", "at": "timestamp[ms]", "ms": "timestamp[ms]"})
    at = pd.Timestamp("2024-01-31")
    assert table.to_pylist() == [{"day": at.date(), "at": at, "ms": at}]


def test_partitions_that_would_be_one_number_stay_text(tmp_path):
    for version in ("3.1", "3.10"):
        (tmp_path / f"v={version}").mkdir()
        (tmp_path / f"v={version}/part.csv").write_text("x\n1\n")
    assert read(tmp_path)["v"].to_pylist() == ["3.1", "3.10"]


def test_one_json_line_of_structs_is_still_one_row_and_an_empty_object_is_a_row(tmp_path):
    row = {"start": {"x": 1}, "end": {"x": 2}}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (tmp_path / "b.jsonl").write_text("{}")
    assert read(tmp_path).to_pylist() == [row, dict.fromkeys(row)]


def test_json_that_has_no_one_type_is_refused_until_it_is_kept_as_text(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text('{"id": 7}\n{"id": "007"}\n')
    with pytest.raises(headrace.DataError, match="--type id=string"):
        read(path)
    assert read(path, types={"id": "string"})["id"].to_pylist() == ["7", "007"]
    path.write_text('{"id": 7}\n{"id": \n')
    with pytest.raises(headrace.DataError, match="line 2 of"):
        read(path)


def test_arrow_files_streams_and_folders_of_parquet(tmp_path):
    table = numbered(10)
    pyarrow.feather.write_feather(table, tmp_path / "a.feather")
    with (
        pa.output_stream(tmp_path / "b.arrows.gz") as sink,
        pa.ipc.new_stream(sink, table.schema) as writer,
    ):
        writer.write_table(table)
    pq.write_table(table, tmp_path / "c.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert read(tmp_path) == pa.concat_tables([table] * 3)


def test_npy_files_are_columns_by_name_and_parts_by_number(tmp_path):
    for part, rows in enumerate([slice(0, 3), slice(3, 4)]):
        np.save(tmp_path / f"x-{part}.npy", np.asfortranarray(IMAGES[rows]))
        np.save(tmp_path / f"y-{part}.npy", np.arange(4, dtype=">i4")[rows])
    table = read(*sorted(tmp_path.iterdir()))
    assert np.array_equal(tensors(table["x"]), IMAGES)
    assert table["y"].to_pylist() == [0, 1, 2, 3]


def test_structured_arrays_that_share_a_field_are_refused(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.array([(1,)], [("id", "i8")]))
    with pytest.raises(headrace.DataError, match="has a column 'id'"):
        read(*sorted(tmp_path.iterdir()))


@pytest.mark.parametrize("nest", [lambda value: value, lambda value: {"list": [value]}])
@pytest.mark.parametrize("values", [(1.5, 2**53 + 1), (-(2**53) - 1, 1.5)])
def test_an_integer_that_another_files_floats_would_round_is_refused_before_a_write(
    tmp_path, nest, values
):
    for name, value in zip("ab", values, strict=True):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"x": nest(value)}))
    with (
        open_inputs(sorted(tmp_path.iterdir()), CsvOptions(), None) as inputs,
        pytest.raises(headrace.DataError, match=r"would round at row 1 of .*--type x="),
    ):
        inputs.survey(lambda rows: None)


def test_npz_arrays_of_unequal_length_need_choosing(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=IMAGES, y=np.array(list("abcd")), test=np.zeros(9))
    with pytest.raises(headrace.DataError, match="test has 9; choose with --column"):
        read(tmp_path / "d.npz")
    table = read(tmp_path / "d.npz", columns=["y", "x"])
    assert np.array_equal(tensors(table["x"]), IMAGES)
    assert table["y"].to_pylist() == list("abcd")


def test_a_pickled_array_is_never_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}, 1], object))
    with pytest.raises(headrace.DataError, match="save plain arrays"):
        read(tmp_path / "x.npy")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_webdataset_has_a_column_per_extension(tmp_path, mode):
    files = {
        "./a/1.jpg": b"one",
        "./a/1.cls": b"7\n",
        "./a/._2.jpg": b"",
        "./a/2.jpg": b"two",
        "./a/2.seg.json": b"{}",
    }
    with tarfile.open(tmp_path / "shard", mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert read(tmp_path / "shard").to_pylist() == [
        {"__key__": "a/1", "jpg": b"one", "cls": 7, "seg.json": None},
        {"__key__": "a/2", "jpg": b"two", "cls": None, "seg.json": "{}"},
    ]


@pytest.fixture
def pets(tmp_path):
    for name in ("dog/b.PNG", "dog/more/c.jpg", "cat/a.jpg", "cat/.DS_Store", "README.txt"):
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pets" / name).write_text(name)
    return tmp_path / "pets"


@pytest.mark.parametrize("zipped", [False, True])
def test_images_are_labelled_by_their_folder(pets, tmp_path, zipped):
    path = (
        tmp_path / shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "pets")
        if zipped
        else pets
    )
    assert read(path).drop_columns("path").to_pydict() == {
        "image": [b"cat/a.jpg", b"dog/b.PNG", b"dog/more/c.jpg"],
        "label": [0, 1, 1],
        "class": ["cat", "dog", "dog"],
    }


def test_an_image_that_is_too_large_is_refused_with_the_flag_that_takes_it(broker, topic, pets):
    (pets / "cat" / "big.jpg").write_bytes(bytes(1_500_000))
    (pets / "README.txt").unlink()
    assert "give --block-size 2MiB" in fails("load", topic, pets, "--broker", broker.address)
    succeeds("load", topic, pets, "--block-size", "2MiB", "--broker", broker.address)
    assert read_table(broker, topic).num_rows == 4


def test_json_lines_and_mmap_ninja_are_exported(broker, topic, tmp_path):
    table = {
        "image": IMAGES,
        "../word": list("abcd"),
        "x": [1.5, None, 2, 3],
        "blob": [b"1", b"22", b"3", b"4"],
    }
    publish(broker, topic, table, table)
    at = ("--broker", broker.address)
    succeeds("export", topic, tmp_path / "out.jsonl", *at)
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert (len(rows), rows[1]["x"], rows[1]["image"]) == (8, None, list(range(6, 12)))
    succeeds("export", topic, tmp_path / "out.ninja", *at)
    maps = {
        path.name: mmap_ninja.open_existing(path) for path in (tmp_path / "out.ninja").iterdir()
    }
    assert np.array_equal(maps["image"], np.concatenate([IMAGES] * 2))
    assert (maps["%2E%2E%2Fword"][5], bytes(maps["blob"][5])) == ("b", b"22")
    assert np.isnan(maps["x"][5])
    assert "is a folder already" in fails("export", topic, tmp_path / "out.ninja", *at)
