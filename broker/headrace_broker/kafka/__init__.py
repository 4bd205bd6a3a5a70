"""The Kafka door: the wire protocol, and one module per API."""
