"""`headrace bench loader`: `headrace.Stream` compared with other data loaders.

Read `contest.py` first, for the cases. `trial.py` says how each is timed.
"""
