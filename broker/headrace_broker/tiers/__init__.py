"""Bytes and where they live: hot blocks, segment files, and the way from one to the other."""
