"""Runs a broker from Python, always as a child process, for tests and notebooks.

Start with `temporary.py`. `pytest_plugin.py` offers the same broker as a fixture.
"""
