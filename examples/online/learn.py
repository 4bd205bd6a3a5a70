"""Trains on the examples so far, and then goes on learning from each new one.

python learn.py BROKER [IDLE_SECONDS]
"""

import sys

import numpy as np

import headrace

FEATURES = ["dep_delay", "distance", "hour"]
broker, idle_s = sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else None
gram, moments = np.eye(len(FEATURES) + 1), np.zeros(len(FEATURES) + 1)


def learn(batch):
    """Update a least-squares model, and return its error on the batch before it saw it."""
    y = batch["arr_delay"]
    x = np.column_stack([np.ones(len(y)), *(batch[name] for name in FEATURES)])
    error = np.abs(x @ np.linalg.solve(gram, moments) - y).mean()
    gram[:] += x.T @ x
    moments[:] += x.T @ y
    return error


with headrace.Stream(broker, "examples", batch_size=256, decode="avro", shuffle=True) as history:
    for batch in history:
        learn(batch)
    state = history.state_dict()
print(f"Trained on {gram[0, 0] - 1:,.0f} examples.", flush=True)

live = headrace.Stream(
    broker, "examples", batch_size=256, decode="avro", follow=True, idle_timeout=idle_s
)
with live:
    live.load_state_dict(state)
    for batch in live:
        error, seen = learn(batch), gram[0, 0] - 1
        print(
            f"{seen:,.0f} examples, error {error:.1f} minutes, {live.lag.rows:,} behind", flush=True
        )
