"""The Kafka listener: the wire protocol, with one module per API in `apis/`.

Read `connection.py` first. It takes frames from `inbox.py`, decodes them with `messages.py`, calls
a handler, and sends the response through `outbox.py`. Messages are encoded and decoded by the kio
library, except Produce and Fetch, which have faster code of their own. Produce responses leave
through `replies.py`, and `fetch_session.py` remembers what a connection fetches.
"""
