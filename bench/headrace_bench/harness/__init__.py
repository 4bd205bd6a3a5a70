"""Brokers and other servers as child processes on loopback, for benchmarks, the demo and tests."""
