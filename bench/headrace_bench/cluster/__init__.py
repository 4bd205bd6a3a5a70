"""`headrace bench cluster`: replicated writes, failover, and the controller at scale.

Read `contest.py` first. The load generator and the report come from `speed/`.
"""
