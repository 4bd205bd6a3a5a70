"""The partition logs: record batches in segments, with their indexes and producer state.

This package works in offsets and batches. Where a segment's bytes are (the hot tier, a file or
object storage) is the business of `tiers/`. Read `partition.py` first, then `segment.py`.

- Appending and reading: `validation`, `partition`, `producers`, `aborts`, `segment`, `index`.
- Background work: `logs` (`LogManager`), `retention`, `cleaner`, `compaction`, `swap`, `archiver`.
- Files beside a segment: `index_file`, `remote_metadata`.
- Start-up and failures: `recovery`, `scan`, `damage`, `truncation`.
"""
