"""The three schema formats: parsing, identity and compatibility. `checks.py` is the entry point.

Avro         avro
Protobuf     protobuf, proto_text (descriptors to source)
JSON Schema  json_schema (parsing), json_subset (compatibility)
"""
