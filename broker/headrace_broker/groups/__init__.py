"""Consumer groups and their committed offsets.

Read `coordinator.py` first: it owns the clock, the timers and `__consumer_offsets`. The other
modules do no I/O and take the time as an argument. `group_metadata.py` holds all the groups,
`classic.py` and `consumer.py` are the state machines of the two group protocols, and `offsets.py`
holds committed offsets.
"""
