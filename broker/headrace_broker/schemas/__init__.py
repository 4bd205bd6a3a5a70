"""The schema registry, which `web/registry.py` serves as Confluent's REST API.

Read `service.py` first, for the theory of operation.

- `catalog.py` indexes the registry's records (`metadata/schema_records.py`).
- `changes.py` decides what a registration, a deletion or a setting writes.
- `rights.py` maps subjects to topics' ACLs.
- `formats/` parses schemas and checks their compatibility, in the sandbox.
- `errors.py` has Confluent's error codes.
"""
