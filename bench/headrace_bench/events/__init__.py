"""The rows of `headrace bench loader` for topics with one Avro, Protobuf or JSON event per record.

Read `contest.py` first. `formats.py` has the events and their serializers, `rates.py` times epochs,
and `latencies.py` times a follower and a neighbouring producer.
"""
