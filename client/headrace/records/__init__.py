"""Kafka's record batches: their layout, compression and checksums, with the C kernel."""
