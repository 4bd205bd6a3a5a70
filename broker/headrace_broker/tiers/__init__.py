"""Byte storage for log segments: the hot tier (memory), the disk and object storage.

This package stores ranges of bytes. Record batches and offsets belong to `log/`. Read `channel.py`
first, then the theories of operation in `pool.py` and `journal.py`.

    entry point     storage (owns the rest), threads, worker, sandbox, layout
    one segment     channel, read_ahead
    hot tier        pool, slab, slab_supply, block (the format), leases, reserve, hot, sizing
    hot to disk     backlog, throttle, migrator (when), slices, spill (how), journal, space, crc
    devices         device (the interfaces), disk, _file_io.c and its twin, memory, buffers
    object tier     objects, bucket, s3, chunks, background_jobs, owned_uploads, owner_token
"""
