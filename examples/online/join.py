"""Joins each departure with its label, which arrives hours later. This is plain Quix Streams.

python join.py BROKER REGISTRY_URL
"""

import sys
from datetime import timedelta

from quixstreams import Application
from quixstreams.models import SchemaRegistryClientConfig
from quixstreams.models.serializers.avro import AvroDeserializer, AvroSerializer

FIELDS = ["dep_delay", "distance", "hour", "arr_delay"]
EXAMPLE = {
    "type": "record",
    "name": "Example",
    "fields": [{"name": name, "type": "long"} for name in FIELDS],
}
broker, registry_url = sys.argv[1:]

registry = SchemaRegistryClientConfig(url=registry_url)
app = Application(broker, consumer_group="join", auto_offset_reset="earliest", commit_interval=1)
read = AvroDeserializer(schema_registry_client_config=registry)
write = AvroSerializer(EXAMPLE, schema_registry_client_config=registry)
departures = app.dataframe(app.topic("departures", value_deserializer=read))
arrivals = app.dataframe(app.topic("arrivals", value_deserializer=read))

examples = departures.join_interval(arrivals, forward_ms=timedelta(hours=24))
examples.to_topic(app.topic("examples", value_serializer=write))
app.run()
