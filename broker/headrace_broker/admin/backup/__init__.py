"""Backups: `cut` takes one, `leaders` is each broker's part in that, and `archive` the format."""
