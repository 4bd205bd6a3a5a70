"""The feed: the broker's side of `headrace.Stream`, which serves topics to trainers as datasets.

A *snapshot* is a fixed range of offsets in each partition of a topic. A *block* is the unit of
reading: one record whose value is an Arrow table, a run of small tables (`table_runs.py`) or, in a
topic with one row per record, a run of records. A stream uses the feed in these steps:

1. Open a snapshot, which holds retention and compaction off its records: `snapshots.py`, with
   `holds.py`, `hold_table.py` and `snapshot_ranges.py`.
2. Get the snapshot's *manifest*, which lists its blocks and their row counts: `manifest.py`.
   `time_ranges.py` applies `since` and `until`. One-row records are decoded at this step
   (`record_manifest.py` and `decoder.py`), and kept as Arrow (`decode_cache.py`).
3. Read blocks from the partitions' leaders: `delivery.py`. A trainer on the broker's host maps
   hot-tier blocks (`local.py`), and any other gets copies over HTTP (`web/feed.py`).
4. With `follow=True`, ask for the next range of offsets, and repeat from step 2: `follow_log.py`.
   Such a stream is called a *following stream*, to tell it from a follower replica. `lag.py`
   measures how far behind it is.

Read `service.py` first, which assembles these parts, and then `snapshots.py`. The messages are in
`headrace.connection.feed`.
"""
