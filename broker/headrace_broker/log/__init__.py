"""Partitions and their segments: indexes, producers, retention, compaction, uploads, recovery."""
