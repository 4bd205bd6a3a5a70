"""The HTTP listener: the REST API, the feed's network transport, metrics and the console.

Read `routes.py` first, which maps each path to its handler. `http_app.py` authenticates requests
and turns errors into responses, and `calls.py` defines what a handler receives. Handlers check ACLs
and translate, and leave most of the work to `admin/` and `feed/`.
"""
