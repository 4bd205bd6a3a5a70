"""How clients reach a broker. Read `bootstrap.py` first.

- `address.py`, `credentials.py` and `bootstrap.py` find a broker and authenticate to it.
- `web_client.py` calls the broker's HTTP API, and `waiting.py` makes its waits interruptible.
- `librdkafka.py` has the settings and error mapping for `Producer`, `Consumer` and `Admin`.
- `feed.py` defines the messages between a `Stream` and the broker.
- `buckets.py` opens S3-compatible storage, for the broker and for flows.
"""
