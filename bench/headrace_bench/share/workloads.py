"""The models and their data. A sample is one array and a label, as a Kafka record would hold it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from headrace_bench.datasets import flights_path, read_mnist
from headrace_bench.loader.data import Columns, read_table

_CATEGORIES = ("carrier", "tailnum", "flight", "origin", "dest", "month", "day", "hour")
_NUMBERS = ("dep_delay", "distance", "sched_dep_time", "sched_arr_time")
_IDS = 16_384
_EMBEDDING = 16
_LATE_MINUTES = 15
_MNIST_REPEATS = 8


class TrainingWorkload(NamedTuple):
    data: Callable[[], Columns]
    model: Callable[[], Any]
    batch_size: int


def _flights() -> Columns:
    table = read_table(flights_path())
    features, first_id = [], 0
    for name in _CATEGORIES:
        encoded = table[name].cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
        features.append(first_id + encoded.indices.to_numpy())
        first_id += len(encoded.dictionary)
    assert first_id <= _IDS, first_id
    for name in _NUMBERS:
        values = table[name].fill_null(0).to_numpy()
        features.append((values - values.mean()) / values.std())
    late = table["arr_delay"].fill_null(0).to_numpy() > _LATE_MINUTES
    return {"image": np.column_stack(features).astype(np.float32), "label": late.astype(int)}


class _ClickModel(nn.Module):  # type: ignore[misc]
    """A model shaped like a click predictor, embeddings and an MLP, that predicts late arrival."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(_IDS, _EMBEDDING)
        widths = [len(_CATEGORIES) * _EMBEDDING + len(_NUMBERS), 512, 256, 128]
        hidden = [m for n in range(3) for m in (nn.Linear(widths[n], widths[n + 1]), nn.ReLU())]
        self.tower = nn.Sequential(*hidden, nn.Linear(widths[-1], 2))

    def forward(self, features: Any) -> Any:
        ids, numbers = features.split([len(_CATEGORIES), len(_NUMBERS)], dim=1)
        return self.tower(torch.cat([self.embeddings(ids.long()).flatten(1), numbers], dim=1))


def _digits() -> Columns:
    rows = np.random.default_rng(0).permutation(np.tile(read_mnist(), (_MNIST_REPEATS, 1)))
    return {"image": rows[:, :-1].reshape(-1, 1, 28, 28), "label": rows[:, -1].astype(int)}


def _cnn() -> Any:
    layers = [nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(nn.BatchNorm2d(1), *layers, nn.Linear(32 * 6 * 6, 10))


WORKLOADS = {
    "clicks": TrainingWorkload(_flights, _ClickModel, 2048),
    "CNN": TrainingWorkload(_digits, _cnn, 512),
}


class Learner:
    """A model and its optimiser, on one device."""

    def __init__(self, model: Any, device: str = "cpu") -> None:
        self._model = model.to(device)
        self._device = device
        self._optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def step(self, batch: Columns) -> Any:
        """Train on a batch, and return the loss as a tensor, without synchronising with the GPU."""
        inputs, labels = (torch.as_tensor(batch[n]).to(self._device) for n in ("image", "label"))
        loss = nn.functional.cross_entropy(self._model(inputs.float()), labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()
