"""One module per Kafka API, each opening with the versions served and any difference from Kafka.

A module exports `API`, with its key, versions and handler. Handlers check ACLs and translate
between the wire format and the broker's objects, which make the decisions. Read `api_versions.py`
first, for the table of APIs, and then `produce.py` and `fetch.py`. Produce has no `API`, since the
connection calls it directly.
"""
