"""`headrace verify`: finding and repairing the damage in a stopped broker's data folder.

There are two phases. The *survey* (`survey.py`, which is the one to read first) changes nothing: it
runs recovery on an in-memory overlay of the disk (`disks.py`), checks every batch (`segments.py`),
and returns a report with a repair plan (`findings.py`). With `--repair`, `repair.py` carries out
that plan.

Damage is *mended* if the original bytes can be restored, as after a single flipped bit
(`crc_repair.py`). Otherwise the records are dropped, and empty batches keep their offsets
(`gaps.py`). `objects.py` checks the segments that are only in object storage.
"""
