"""`headrace backup` (`download.py`) and `headrace restore` (`restore.py`).

Read `command.py` first. The broker's side, and the archive's format, are in `admin/backup/`.
"""
