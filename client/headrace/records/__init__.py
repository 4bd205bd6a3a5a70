"""Kafka record batches: their layout, compression and checksums. Used by client and broker.

Start with `batch.py`. The per-record loops are in C (`_kernel.c`), are specified in Python
(`kernel_twin.py`) and are imported from `kernel.py`. `table_record.py` and `loads.py` describe the
headers of a record whose value is an Arrow table.
"""
