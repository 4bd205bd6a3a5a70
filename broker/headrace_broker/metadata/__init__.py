"""A cluster's metadata: the stores, each broker's cache of them, topics and producer ids."""
