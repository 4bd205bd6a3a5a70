"""Benchmarks, their peers, and the demo. The interface is the `headrace` command."""
