"""Backups of a running broker: `cut` decides what is in one, and `archive` is its format."""
