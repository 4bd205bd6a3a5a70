"""The datasets. Each is a dict of columns with a `label`, made the same way on every run."""

import io
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.files.csv_dialect import CsvOptions
from headrace.files.inputs import open_inputs
from headrace_bench.datasets import flights_path

Columns = dict[str, Any]

ENCODED = ("jpeg", "folder")
"""The datasets whose images are encoded files, which every loader must decode."""
MAX_SAMPLES = 32_768
"""The limit for loaders that store samples one by one: all the flights would take them minutes."""
_DECODED_PIXELS = 64
_MAX_FOLDER_IMAGES = 4096


def make(name: str, *, scale: float, folder: Path | None) -> Columns:
    random = np.random.default_rng(0)
    match name:
        case "flights":
            table = read_table(flights_path())
            numeric = [field.name for field in table.schema if field.type == pa.int64()]
            columns = {name: table[name].fill_null(0).to_numpy() for name in numeric}
            columns["label"] = columns.pop("day") % 10
            return columns
        case "folder":
            assert folder is not None
            table = read_table(folder, _MAX_FOLDER_IMAGES)
            return {n: table[n].to_numpy(zero_copy_only=False) for n in ("image", "label")}
        case "jpeg":
            return _jpegs(int(1024 * scale), random)
    pixels, count = {"32px": (32, 32_768), "224px": (224, 1024)}[name]
    images = random.integers(256, size=(int(count * scale), 3, pixels, pixels), dtype=np.uint8)
    return {"image": images, "label": random.integers(10, size=len(images))}


def read_table(path: Path, max_rows: int | None = None) -> pa.Table:
    with open_inputs([path], CsvOptions()) as inputs:
        inputs.survey(lambda rows: None)
        tables, rows = [], 0
        for table in inputs.tables():
            tables.append(table)
            if (rows := rows + table.num_rows) >= (max_rows or inputs.rows):
                break
    return pa.concat_tables(tables)[:max_rows]


def _jpegs(count: int, random: np.random.Generator) -> Columns:
    from PIL import Image

    images, notes = [], []
    for width, height in random.integers(128, 512, size=(count, 2)).tolist():
        coarse = Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8))
        coarse.resize((width, height)).save(file := io.BytesIO(), "JPEG", quality=85)
        images.append(file.getvalue())
        boxes = random.integers(128, size=(random.integers(1, 8), 4)).tolist()
        notes.append(json.dumps({"boxes": boxes}).encode())
    return {
        "image": np.array(images, object),
        "notes": np.array(notes, object),
        "label": random.integers(10, size=count),
    }


def decode(batch: Columns) -> Columns:
    """Turn encoded images into pixels of one size. Every loader is given this same function."""
    from PIL import Image

    size = (_DECODED_PIXELS, _DECODED_PIXELS)
    images = [Image.open(io.BytesIO(data)).convert("RGB").resize(size) for data in batch["image"]]
    for note in batch.get("notes", ()):
        json.loads(note)
    return {"image": np.stack(images).transpose(0, 3, 1, 2), "label": batch["label"]}


def packed(columns: Columns) -> Columns:
    """Stack a table's features into one `image` column, which per-sample loaders read fastest."""
    if "image" in columns:
        return columns
    features = [values for name, values in columns.items() if name != "label"]
    return {"image": np.column_stack(features), "label": columns["label"]}


def each_sample(columns: Columns, limit: int | None = MAX_SAMPLES) -> Iterator[Columns]:
    """Yield the dataset's first rows, each as a dict, for loaders that store samples one by one."""
    columns = packed(columns)
    for row in islice(zip(*columns.values(), strict=True), limit):
        sample = dict(zip(columns, row, strict=True))
        yield sample | {"label": int(sample["label"])}
