"""Brokers and other servers as child processes on loopback, for benchmarks, the demo and tests.

Read `process.py` first, for their base class. `wire.py` is a minimal Kafka client.
"""
