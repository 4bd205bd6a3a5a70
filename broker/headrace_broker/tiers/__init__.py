"""Bytes and where they live: hot blocks, segment files, objects, and the ways between them."""
