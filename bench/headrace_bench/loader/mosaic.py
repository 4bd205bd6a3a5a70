"""Mosaic Streaming, which is measured only if it is installed: its pins exclude the others'."""

import gc
import os
from collections.abc import Iterable
from functools import partial

import numpy as np
import streaming
from streaming.base.shared import SharedMemory
from torch.utils.data import DataLoader

from headrace_bench.loader.case import DatasetLocation, LoaderCase
from headrace_bench.loader.data import Columns, each_sample
from headrace_bench.loader.peers import collate, worker_options


class Mosaic:
    def __init__(self, place: DatasetLocation, case: LoaderCase) -> None:
        if case.ranks > 1:
            ranks = {"RANK": place.rank, "WORLD_SIZE": case.ranks, "LOCAL_WORLD_SIZE": case.ranks}
            os.environ.update({name: str(number) for name, number in ranks.items()})
        dataset = streaming.StreamingDataset(
            local=str(place.folder), shuffle=case.shuffle, batch_size=case.batch_size
        )
        self._loader: Iterable[Columns] = DataLoader(
            dataset, case.batch_size, collate_fn=partial(collate, case), **worker_options(case)
        )

    @staticmethod
    def store(columns: Columns, place: DatasetLocation) -> None:
        kinds = {name: _encoding(value) for name, value in next(each_sample(columns)).items()}
        with streaming.MDSWriter(out=str(place.folder), columns=kinds) as writer:
            for sample in each_sample(columns):
                writer.write(sample)

    def epoch(self, number: int) -> Iterable[Columns]:
        return self._loader

    def close(self) -> None:
        """Remove Mosaic's shared memory, since a trial's process is killed before its exit."""
        for each in gc.get_objects():
            if type(each) is SharedMemory:
                each.cleanup()


def _encoding(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"ndarray:{value.dtype}:{','.join(map(str, value.shape))}"
    return "int" if isinstance(value, int) else "bytes"
