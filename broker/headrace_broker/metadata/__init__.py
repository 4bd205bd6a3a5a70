"""A cluster's metadata: the store, each broker's cache of it, topics and producer ids.

A single broker is a cluster of one, and uses the same code. Read `records.py` first, for what is
stored, and then `cache.py`, for how brokers read and change it.

- `stores/` implements the store, on etcd and on SQLite.
- `cluster.py`, `lease.py` and `leader_router.py` connect a broker to the rest of its cluster.
- `partition_state.py`, `policies.py` and `assignment.py` hold the rules for leaders and replicas.
- `topic_admin.py`, `topics.py`, `topic_config.py` and `internal_topics.py` manage topics.
- `folder_metadata.py`, `saved_image.py`, `store_image.py` and `portable.py` cover what a data
  folder keeps, from which a lost store can be rebuilt.
- `schema_records.py` and `schema_merge.py` cover what the schema registry stores.
"""
