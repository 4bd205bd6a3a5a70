"""Processors, which execute steps: on this machine (`local.py`) or on Dask (`dask.py`).

Read `interface.py` first. Every processor runs a task through `attempt.py`.
"""
