"""Turns records into Arrow rows, for both the broker and the trainer.

Read `blocks.py` first: it decodes a run of one-row records into a block that the broker caches.
Then read `selection.py`, which applies a stream's query to such a block, or to a table.

- Any format: `records.py` (records as columns) and `metadata.py` (their keys, times and headers).
- JSON, msgpack and users' functions: `rows.py` and `functions.py` parse, `shapes.py` and
  `inference.py` infer types, and `conversion.py` converts to them.
- Avro and Protobuf: `framing.py` and `registered.py` find each record's schema, and `avro.py` and
  `protobuf.py` decode.
"""
