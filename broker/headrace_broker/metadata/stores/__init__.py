"""Where a cluster's brokers agree: in etcd, or in one SQLite file that a host's shards share."""
