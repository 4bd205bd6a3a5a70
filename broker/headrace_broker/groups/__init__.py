"""Consumer groups and their committed offsets.

Read `service` first: it owns the clock, the timers and `__consumer_offsets`. The other modules do
no I/O and take the time as an argument. `coordinator` holds all the groups, `classic` and
`consumer` are the state machines of the two group protocols, and `offsets` holds committed offsets.
"""
