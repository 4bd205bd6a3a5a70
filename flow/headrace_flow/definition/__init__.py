"""Flow definitions: parsing the TOML file, applying overrides, and expanding the graph of steps.

Read `model.py` first, for the types. `files.py` is the parser's entry point.
"""
