"""`headrace flow serve`: the HTTP API for flows, and the page in `static/` that uses it.

Read `api.py` first, for the routes. `server.py` is the listener.
"""
