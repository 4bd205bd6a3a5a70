"""Partition replication: copying each leader's log to its followers, and maintaining the ISR.

Read `replica_manager` first: it explains the protocol, and gives this broker its role for each
partition. `leader_replicas`, `isr_tracker` and `fetch_sessions` are the leader's side, `fetcher` is
the follower's side, and `messages` is the wire format between the two.
"""
