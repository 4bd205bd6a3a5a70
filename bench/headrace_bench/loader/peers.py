"""The third-party loaders, each used as its documentation advises."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

import datasets
import deeplake
import litdata
import mmap_ninja
import numpy as np
import pyarrow as pa
import webdataset
from litdata.streaming import Cache
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from headrace_bench.loader.case import DatasetLocation, LoaderCase
from headrace_bench.loader.data import MAX_SAMPLES, Columns, each_sample, packed

_SHARDS = 8
_SHUFFLE_BUFFER = 1000


def collate(case: LoaderCase, samples: list[Columns]) -> Columns:
    return case.finish(default_collate(samples))


def worker_options(case: LoaderCase) -> dict[str, Any]:
    return {"num_workers": case.workers, "persistent_workers": case.workers > 0}


class _BySample:
    """The base of loaders that use PyTorch's DataLoader over a map-style dataset."""

    def __init__(self, place: DatasetLocation, case: LoaderCase, dataset: Any) -> None:
        self._sampler = DistributedSampler(dataset, case.ranks, place.rank, shuffle=case.shuffle)
        options = {
            "sampler": self._sampler,
            "collate_fn": partial(collate, case),
            **worker_options(case),
        }
        self._loader: Iterable[Columns] = DataLoader(dataset, case.batch_size, **options)

    def epoch(self, number: int) -> Iterable[Columns]:
        self._sampler.set_epoch(number)
        return self._loader


class WebDataset:
    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        shards = sorted(map(str, place.folder.glob("*.tar")))
        dataset = webdataset.WebDataset(
            shards,
            shardshuffle=_SHARDS if case.shuffle else False,
            nodesplitter=webdataset.split_by_node,
        )
        dataset = dataset.shuffle(_SHUFFLE_BUFFER) if case.shuffle else dataset
        dataset = dataset.decode().batched(case.batch_size, partial(_collate_files, case))
        self._loader: Iterable[Columns] = webdataset.WebLoader(
            dataset, batch_size=None, **worker_options(case)
        )

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        per_shard = -(-min(len(columns["label"]), MAX_SAMPLES) // _SHARDS)
        with webdataset.ShardWriter(
            str(place.folder / "%d.tar"), maxcount=per_shard, verbose=0
        ) as writer:
            for number, sample in enumerate(each_sample(columns)):
                kinds = {np.ndarray: "npy", int: "cls", bytes: "bin"}
                files = {f"{name}.{kinds[type(value)]}": value for name, value in sample.items()}
                writer.write({"__key__": str(number), **files})

    def epoch(self, number: int) -> Iterable[Columns]:
        return self._loader


def _collate_files(case: LoaderCase, samples: list[Columns]) -> Columns:
    names = {file: file.partition(".")[0] for file in samples[0] if not file.startswith("_")}
    return collate(case, [{name: each[file] for file, name in names.items()} for each in samples])


class LitData:
    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        dataset = litdata.StreamingDataset(str(place.folder), shuffle=case.shuffle)
        options = {
            "batch_size": case.batch_size,
            "collate_fn": partial(collate, case),
            **worker_options(case),
        }
        self._loader: Iterable[Columns] = litdata.StreamingDataLoader(dataset, **options)

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        cache = Cache(str(place.folder), chunk_bytes="64MB")
        for number, sample in enumerate(each_sample(columns)):
            cache[number] = sample
        cache.done()
        cache.merge()

    def epoch(self, number: int) -> Iterable[Columns]:
        return self._loader


class _ByBatch:
    """The base of loaders that read a whole batch of indexes in one call."""

    def __init__(self, place: DatasetLocation, case: LoaderCase, rows: int) -> None:
        self._case, self._rank, self._rows = case, place.rank, rows
        self._batches: list[Any] = []

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: int) -> Columns:
        return self._case.finish(self._take(self._batches[number]))

    def _take(self, indexes: Any) -> Columns:
        raise NotImplementedError

    def epoch(self, number: int) -> Iterable[Columns]:
        case, size = self._case, self._case.batch_size
        batches: list[Any] = [slice(at, at + size) for at in range(0, self._rows, size)]
        if case.shuffle:
            order = np.random.default_rng(number).permutation(self._rows)
            batches = [order[batch] for batch in batches]
        self._batches = batches[self._rank :: case.ranks]
        if not case.workers:
            return map(self.__getitem__, range(len(self)))
        loader: Iterable[Columns] = DataLoader(self, None, num_workers=case.workers)
        return loader


class TorchDataLoader(_ByBatch):
    """PyTorch's DataLoader over NumPy arrays, which it reads into memory and indexes by batch."""

    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        self._arrays = {p.stem: np.load(p, allow_pickle=True) for p in place.folder.glob("*.npy")}
        super().__init__(place, case, len(self._arrays["label"]))

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        for name, values in packed(columns).items():
            np.save(place.folder / f"{name}.npy", values)

    def _take(self, indexes: Any) -> Columns:
        return {name: values[indexes] for name, values in self._arrays.items()}

    def epoch(self, number: int) -> Iterable[Columns]:
        batches = super().epoch(number)
        return batches if self._case.workers else DataLoader(self, None)


class MmapNinja(_ByBatch):
    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        self._maps = {path.name: mmap_ninja.open_existing(path) for path in place.folder.iterdir()}
        super().__init__(place, case, len(self._maps["label"]))

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        for name, values in packed(columns).items():
            if values.dtype == object:
                arrays = [np.frombuffer(value, np.uint8) for value in values]
                mmap_ninja.RaggedMmap.from_lists(place.folder / name, arrays)
            else:
                mmap_ninja.np_from_ndarray(place.folder / name, values)

    def _take(self, indexes: Any) -> Columns:
        batch = {name: values[indexes] for name, values in self._maps.items()}
        return {n: list(map(bytes, v)) if isinstance(v, list) else v for n, v in batch.items()}


class HuggingFace(_ByBatch):
    """Hugging Face `datasets` in Arrow format with images as flat lists, its fastest setup."""

    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        self._dataset = datasets.load_from_disk(str(place.folder)).with_format("arrow")
        self._shapes = json.loads((place.folder / "shapes.json").read_text())
        super().__init__(place, case, len(self._dataset))

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        arrays = {
            name: pa.FixedSizeListArray.from_arrays(v.reshape(-1), v[0].size)
            if v.ndim > 1
            else pa.array(v)
            for name, v in columns.items()
        }
        datasets.disable_progress_bars()
        datasets.Dataset(pa.table(arrays), fingerprint="bench").save_to_disk(str(place.folder))
        shapes = {name: values.shape[1:] for name, values in columns.items()}
        (place.folder / "shapes.json").write_text(json.dumps(shapes))

    def _take(self, indexes: Any) -> Columns:
        table, batch = self._dataset[indexes], {}
        for name, shape in self._shapes.items():
            array = (
                table[name].combine_chunks() if table[name].num_chunks > 1 else table[name].chunk(0)
            )
            values = (array.flatten() if shape else array).to_numpy(zero_copy_only=False)
            batch[name] = values.reshape(-1, *shape)
        return batch


class DeepLake(_BySample):
    """Deep Lake, through its own batch reader in order, and as a map-style dataset if shuffled."""

    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        self._case = case
        self._dataset = deeplake.open_read_only(str(place.folder))
        super().__init__(place, case, self._dataset.pytorch())

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        dataset, types, columns = (
            deeplake.create(str(place.folder)),
            deeplake.types,
            packed(columns),
        )
        for name, values in columns.items():
            plain = types.Bytes() if values.dtype == object else types.Int64()
            dataset.add_column(
                name,
                types.Array(str(values.dtype), shape=values.shape[1:])
                if values.ndim > 1
                else plain,
            )
        dataset.append({n: list(v) if v.dtype == object else v for n, v in columns.items()})
        dataset.commit()

    def epoch(self, number: int) -> Iterable[Columns]:
        if not self._case.shuffle:
            return map(self._case.finish, self._dataset.batches(self._case.batch_size))
        return super().epoch(number)
