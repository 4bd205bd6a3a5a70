"""Decodes a topic's blocks into Arrow rows, for both the trainer and the broker.

Read `selection.py` first: it applies a query to one block. `rows.py` decodes JSON and msgpack
records, and infers their schema.
"""
