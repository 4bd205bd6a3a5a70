"""The `headrace flow` commands. Read `main.py` first, which assembles them."""
