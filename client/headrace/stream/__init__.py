"""`Stream`, which reads a topic as a training dataset that is sharded among a job's ranks.

Read `plan.py` first: it explains the order of rows and how a job resumes. Then read `stream.py`,
the public class, which ties the other modules together:

- Position: `position.py` (the saved state) and `progress.py` (epochs and DataLoader workers).
- Control requests: `remote.py` (snapshots, holds and failover), `source.py` (manifests and the
  schema) and `reporting.py` (throughput for operators).
- Iteration: `cursor.py` yields the steps, and `carry.py` keeps batches full with `follow=True`.
- Data path, in order: `transports.py`, `reader.py`, `batching.py`, `formats.py` (with `arrays.py`
  and `copies.py`) and `device.py`. `prefetch.py` owns the threads, and `rng.py` seeds transforms.
- Training frameworks: `adapters/` and `callers.py`.
- `scan.py` reads a whole topic without ranks or batches, for `read_table`.
"""
