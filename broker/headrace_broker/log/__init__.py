"""Partitions and their segments: offsets, indexes, producers, retention and recovery."""
