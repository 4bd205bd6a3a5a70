"""One module per Kafka API. Handlers translate; topics and partitions decide."""
