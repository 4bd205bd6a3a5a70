"""`headrace backup` and `headrace restore`. The broker's side is in `admin/backup/`."""
