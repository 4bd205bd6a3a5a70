"""The scenario of `test_matrix.py`, in each Python client. Each returns the values that it read."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import aiokafka
import aiokafka.admin
import confluent_kafka
import confluent_kafka.admin
import kafka

from tests.support.commands import eventually


def values_for(codec):
    return [f"{codec}{n}{'.' * 200}".encode() for n in range(100)]


def _in_a_group(member, count):
    """Start one member and then another. Each yields its number of partitions and new values."""
    seen, held, stop = set(), [0, 0], threading.Event()

    def run(number):
        with closing(member()) as polls:
            for held[number], values in polls:
                seen.update(values)
                if stop.is_set():
                    return

    with ThreadPoolExecutor(2) as pool:
        try:
            runs = [pool.submit(run, 0)]
            eventually(lambda: held[0] == 4 or runs[0].done())
            runs.append(pool.submit(run, 1))
            eventually(
                lambda: (held == [2, 2] and len(seen) >= count) or any(r.done() for r in runs)
            )
        finally:
            stop.set()
    for each in runs:
        each.result()
    return seen


def confluent(address, topic, codecs, setting):
    server = {"bootstrap.servers": address}
    admin = confluent_kafka.admin.AdminClient(server)
    admin.create_topics([confluent_kafka.admin.NewTopic(topic, 2)])[topic].result()
    admin.create_partitions([confluent_kafka.admin.NewPartitions(topic, 4)])[topic].result()
    for codec in codecs:
        producer = confluent_kafka.Producer(server | {"compression.type": codec})
        for n, value in enumerate(values_for(codec)):
            producer.produce(topic, value, partition=n % 4)
        assert producer.flush(30) == 0

    def consumer(group):
        usual = {"group.id": group, "auto.offset.reset": "earliest"}
        return confluent_kafka.Consumer(server | usual | dict([setting.split("=")]))

    producer = confluent_kafka.Producer(server | {"transactional.id": topic})
    producer.init_transactions(30)
    for value, end in [
        ("aborted", producer.abort_transaction),
        ("committed", producer.commit_transaction),
    ]:
        producer.begin_transaction()
        producer.produce(topic, value, partition=0)
        with closing(consumer(f"{topic}-txn")) as outsider:
            offsets = [confluent_kafka.TopicPartition(topic, 0, 7)]
            producer.send_offsets_to_transaction(offsets, outsider.consumer_group_metadata(), 30)
        producer.flush(30)
        end(30)

    def member():
        with closing(consumer(topic)) as client:
            client.subscribe([topic])
            while True:
                values = [message.value() for message in client.consume(1000, 0.05)]
                yield len(client.assignment()), values

    return _in_a_group(member, 100 * len(codecs) + 1)


def kafka_python(address, topic, codecs, _):
    server = {"bootstrap_servers": address}
    with closing(kafka.KafkaAdminClient(**server)) as admin:
        admin.create_topics({topic: {"num_partitions": 2, "replication_factor": 1}})
        admin.create_partitions({topic: 4})
    for codec in codecs:
        with closing(
            kafka.KafkaProducer(**server, compression_type=None if codec == "none" else codec)
        ) as producer:
            for n, value in enumerate(values_for(codec)):
                producer.send(topic, value, partition=n % 4)
            producer.flush(30)
    with closing(kafka.KafkaProducer(**server, transactional_id=topic)) as producer:
        producer.init_transactions()
        for value, end in [
            (b"aborted", producer.abort_transaction),
            (b"committed", producer.commit_transaction),
        ]:
            producer.begin_transaction()
            producer.send(topic, value, partition=0).get(30)
            offsets = {kafka.TopicPartition(topic, 0): kafka.OffsetAndMetadata(7, "", -1)}
            producer.send_offsets_to_transaction(offsets, f"{topic}-txn")
            end()

    def member():
        options = {"auto_offset_reset": "earliest", "isolation_level": "read_committed"}
        with closing(kafka.KafkaConsumer(topic, **server, group_id=topic, **options)) as client:
            while True:
                values = [
                    record.value for records in client.poll(500).values() for record in records
                ]
                yield len(client.assignment()), values

    return _in_a_group(member, 100 * len(codecs) + 1)


def aio(address, topic, codecs, _):
    server = {"bootstrap_servers": address}

    async def write():
        admin = aiokafka.admin.AIOKafkaAdminClient(**server)
        await admin.start()
        await admin.create_topics([aiokafka.admin.NewTopic(topic, 2, 1)])
        await admin.create_partitions({topic: aiokafka.admin.NewPartitions(4)})
        await admin.close()
        for codec in codecs:
            async with aiokafka.AIOKafkaProducer(
                **server, compression_type=None if codec == "none" else codec
            ) as producer:
                for n, value in enumerate(values_for(codec)):
                    await producer.send(topic, value, partition=n % 4)
        async with aiokafka.AIOKafkaProducer(**server, transactional_id=topic) as producer:
            for value, end in [
                (b"aborted", producer.abort_transaction),
                (b"committed", producer.commit_transaction),
            ]:
                await producer.begin_transaction()
                await producer.send_and_wait(topic, value, partition=0)
                offsets = {aiokafka.TopicPartition(topic, 0): 7}
                await producer.send_offsets_to_transaction(offsets, f"{topic}-txn")
                await end()

    async def join():
        options = {"auto_offset_reset": "earliest", "isolation_level": "read_committed"}
        client = aiokafka.AIOKafkaConsumer(topic, **server, group_id=topic, **options)
        await client.start()
        return client

    def member():
        with asyncio.Runner() as runner:
            client = runner.run(join())
            try:
                while True:
                    batches = runner.run(client.getmany(timeout_ms=50)).values()
                    yield len(client.assignment()), [r.value for batch in batches for r in batch]
            finally:
                runner.run(client.stop())

    asyncio.run(write())
    return _in_a_group(member, 100 * len(codecs) + 1)
