"""What a cluster knows of itself: the stores, each broker's cache of them, topics and producer ids."""
