"""Looking after data from outside the broker: verify, repair, backup and restore."""
