"""Runs several trainers on each GPU, for `headrace share` and `headrace.limit_gpu_memory`.

Start with `packing.py`, which decides where the jobs of `jobs.py` run on the GPUs that `devices.py`
finds. `supervisor.py` runs them, `caps.py` limits each one's GPU memory, and `volcano.py` writes
them as Kubernetes objects instead.
"""
