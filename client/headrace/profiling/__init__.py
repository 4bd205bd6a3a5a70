"""The stall profiler, which measures where a trainer waits for data or gradients, and why.

Start with `records.py`, which defines the terms. In the trainer, `session.py` runs a profile:
`probes.py` and `all_reduce.py` take the measurements, `recorder.py` collects them, and
`trace_file.py` saves them. `headrace profile` then analyses the trace with `table.py`, `blame.py`
and `diagnosis.py`.
"""
