"""Real brokers as child processes on loopback, for benchmarks, the demo and tests."""
