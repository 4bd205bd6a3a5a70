"""`Stream`, which reads a topic as a training dataset that is sharded among a job's ranks.

Read `plan.py` first: it explains the order of rows and how a job resumes. Then read `stream.py`,
the public class, which ties the other modules together:

- Planning: `lanes.py` (mixes), `windows.py` (the shuffle), `packing.py` and `rows.py`.
- Position: `position.py` (the saved state), `snapshots.py` (opening and resuming) and `progress.py`
  (epochs and DataLoader workers).
- Control requests: `topics.py` ties together `remote.py` (snapshots, holds and failover) and
  `manifests.py` (the list of blocks, and the schema). `reporting.py` tells operators the rates.
- Iteration: `cursor.py` yields the steps, and `carry.py` keeps batches full with `follow=True`.
- Data path, in order: `transports.py`, `reader.py`, `batching.py`, `formats.py` (with `arrays.py`
  and `columns.py`) and `device.py`. `prefetch.py` owns the threads, and `rng.py` seeds transforms.
- Training frameworks: `adapters/` and `callers.py`.
- Without ranks or batches: `scan.py` reads a whole topic, and `dataset.py` any rows of one.
"""
