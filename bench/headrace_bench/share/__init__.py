"""`headrace bench share`: the throughput gained by running several trainers on one device.

Read `contest.py` first.
"""
