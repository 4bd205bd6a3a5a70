"""The metadata store, through which a cluster's brokers agree. Read `store.py` first.

`store.py` defines the interface. `etcd.py` implements it for a cluster that spans hosts, and
`embedded.py` on a SQLite file, for a single broker or one host's shards.
"""
