"""Reaching a broker: addresses, credentials, HTTP, librdkafka, and the feed's messages."""
