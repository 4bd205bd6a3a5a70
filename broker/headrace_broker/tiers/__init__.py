"""Byte storage for log segments: the hot tier (memory), the disk and object storage.

This package stores ranges of bytes. Record batches and offsets belong to `log/`. Read `channel.py`
first, then the theories of operation in `pool.py` and `journal.py`.

    entry point     storage (owns the rest), threads, worker, layout
    one segment     channel
    hot tier        pool, block, leases, reserve, hot, sizing
    hot to disk     migrator (when), spill (how), journal, slices, backlog, space, crc
    devices         device (the interfaces), disk, memory, buffers
    object tier     objects, bucket, s3, chunks, background_jobs, owned_uploads, owner_token
"""
