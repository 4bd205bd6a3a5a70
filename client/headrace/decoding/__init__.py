"""Turning records of JSON or msgpack into Arrow rows."""
