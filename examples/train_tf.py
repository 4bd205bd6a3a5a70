"""Predict late arrivals with Keras, fed through tf.data. It needs TensorFlow 2.

headrace load flights flights.csv.zip
python examples/train_tf.py flights
headrace share run --job "python examples/train_tf.py flights" --gpu-memory 2GiB
"""

import argparse
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

import headrace

SCALES = {"dep_delay": 40, "distance": 1000, "hour": 12, "month": 6}
LATE_MINUTES = 15


def to_example(batch: dict[str, Any]) -> tuple[Any, Any]:
    features = np.column_stack([batch[name] / scale for name, scale in SCALES.items()])
    return features.astype(np.float32), (batch["arr_delay"] > LATE_MINUTES).astype(np.float32)


def to_dataset(stream: headrace.Stream) -> tf.data.Dataset:
    def epochs() -> Iterator[tuple[Any, Any]]:
        for epoch in count():
            stream.set_epoch(epoch)
            yield from stream

    signature = tf.TensorSpec([None, len(SCALES)]), tf.TensorSpec([None])
    return tf.data.Dataset.from_generator(epochs, output_signature=signature).prefetch(2)


def main() -> None:
    headrace.limit_gpu_memory()  # The one line that sharing a GPU takes.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topic")
    parser.add_argument("--broker", default="localhost:9092")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Dense(64, "relu"), layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    with headrace.Stream(
        arguments.broker,
        arguments.topic,
        batch_size=1024,
        columns=[*SCALES, "arr_delay"],
        filters=[("arr_delay", ">", -1000)],  # A null passes no test, so cancelled flights go.
        shuffle=True,
        transform=to_example,
    ) as stream:
        options = {"epochs": arguments.epochs, "steps_per_epoch": len(stream)}
        model.fit(to_dataset(stream), shuffle=False, verbose=2, **options)


if __name__ == "__main__":
    main()
