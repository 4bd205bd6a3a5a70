"""Kafka's own command-line tools."""

import subprocess

from headrace_bench.harness.kafka import java


def run_tool(name, *arguments, text=""):
    program, *rest = java(f"org.apache.kafka.tools.{name}", *arguments)
    command = [program, "-XX:TieredStopAtLevel=1", *rest]  # Which halves a short run.
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Exception" not in result.stdout + result.stderr
    return result.stdout
