"""Arrow tables stored in Kafka records: encoding, schemas, filters and column statistics.

Start with `blocks.py`. A *block* is one record's value: an Arrow IPC stream that holds some rows of
a table. Any producer can write one, so blocks are untrusted. `outline.py`, `declared_sizes.py` and
`repeats.py` check a block's framing and size before pyarrow allocates memory for it, and
`nesting.py` does the same for Python values.
"""
