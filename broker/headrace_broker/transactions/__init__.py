"""Kafka transactions: the coordinator, and the part that partition leaders play.

Read `coordinator` first: it explains the protocol. `state` is one transactional id's state machine,
with no I/O. `marker_channel` sends the coordinator's requests (`messages`) to partition leaders,
and `partition_leader` carries them out.
"""
