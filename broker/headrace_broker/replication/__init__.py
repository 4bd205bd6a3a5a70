"""Copying partitions between brokers. `roles` acts on the view; `followers` and `sessions` are a
leader's side, and `fetcher` is a follower's."""
