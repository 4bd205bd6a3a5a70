"""Fit arrival delay, and score it on each month's last days: train.py TABLE MODEL PENALTY."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

FEATURES = ["dep_delay", "distance", "sched_dep_time", "month"]
LAST_TRAINING_DAY = 24


def main(table: str, model: str, penalty: str) -> None:
    flights = pq.ParquetFile(table).read()
    x = np.column_stack([flights[name] for name in FEATURES]).astype(float)
    y = flights["arr_delay"].to_numpy()
    seen = flights["day"].to_numpy() <= LAST_TRAINING_DAY
    mean, scale, bias = x[seen].mean(0), x[seen].std(0), y[seen].mean()
    x = (x - mean) / scale
    gram = x[seen].T @ x[seen] / seen.sum() + float(penalty) * np.eye(len(FEATURES))
    weights = np.linalg.solve(gram, x[seen].T @ (y[seen] - bias) / seen.sum())
    error = np.abs(x[~seen] @ weights + bias - y[~seen]).mean()

    print(f"Off by {error:.2f} minutes on {(~seen).sum():,} held-out flights.")
    columns = {"mean": mean, "scale": scale, "weights": weights}
    fitted = {name: values.round(6).tolist() for name, values in columns.items()}
    Path(model).write_text(json.dumps({"features": FEATURES, "bias": round(bias, 6), **fitted}))
    Path("metrics.json").write_text(json.dumps({"error_minutes": error}))


if __name__ == "__main__":
    main(*sys.argv[1:])
