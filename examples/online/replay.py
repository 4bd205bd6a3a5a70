"""Stands in for an airline's systems: writes departures, and their arrivals later, as Avro events.

python replay.py BROKER REGISTRY_URL FIRST_DAY LAST_DAY
"""

import json
import sys
from datetime import UTC, datetime, timedelta
from zipfile import ZipFile

import pyarrow.compute as pc
import pyarrow.csv
from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace_bench.datasets import flights_path

FIELDS = {"departures": ["dep_delay", "distance", "hour"], "arrivals": ["arr_delay"]}
broker, registry_url, first_day, last_day = sys.argv[1:]

with ZipFile(flights_path()) as archive:
    flights = pyarrow.csv.read_csv(archive.open("flights.csv")).drop_null()
is_wanted = (pc.field("day") >= int(first_day)) & (pc.field("day") <= int(last_day))
flights = flights.filter((pc.field("month") == 1) & is_wanted)

# The flights are moved into the past few weeks, a day of January to a day.
start = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=33)
events = []
for flight in flights.to_pylist():
    key = "{day} {carrier}{flight} {origin}".format(**flight)
    left = start + timedelta(days=flight["day"], hours=flight["hour"], minutes=flight["minute"])
    landed = left + timedelta(minutes=flight["air_time"])
    events += [(left, "departures", key, flight), (landed, "arrivals", key, flight)]

registry = SchemaRegistryClient({"url": registry_url})
serializers = {}
for topic, names in FIELDS.items():
    fields = [{"name": name, "type": "long"} for name in names]
    schema = json.dumps({"type": "record", "name": topic.title(), "fields": fields})
    serializers[topic] = AvroSerializer(registry, schema)

producer = Producer({"bootstrap.servers": broker})
for time, topic, key, flight in sorted(events, key=lambda event: event[0]):
    value = serializers[topic](flight, SerializationContext(topic, MessageField.VALUE))
    producer.produce(topic, value, key, timestamp=int(time.timestamp() * 1000))
producer.flush()
print(f"Wrote {len(flights):,} flights.")
