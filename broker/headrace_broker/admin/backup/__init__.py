"""Online backups of a whole cluster.

Read `cut.py` first, which coordinates a backup. `leaders.py` is each partition leader's part in it,
and `archive.py` is the file format. Restoring is in `tools/backup/`.
"""
