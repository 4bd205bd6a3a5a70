"""The list of a topic's blocks, from its indexes alone."""

from headrace.formats.batch import read_records, split_batches
from headrace.formats.feed import Blocks, Manifest
from headrace.formats.outline import read_outline
from headrace_broker.cluster.node import Node
from headrace_broker.cluster.topics import Topic
from headrace_broker.errors import Code, Refused
from headrace_broker.log.partition import Partition


async def make_manifest(node: Node, topic: Topic) -> Manifest:
    """List all that has been acknowledged by now, once it is durable. Raises `Refused`."""
    ends = [partition.high_watermark for partition in topic.partitions]
    await node.storage.flush()
    schemas: dict[int, bytes] = {}
    partitions = []
    for partition, end_offset in zip(topic.partitions, ends, strict=True):
        start_offset = min(partition.start_offset, end_offset)
        offsets, rows, sizes, schema_ids = await partition.tables(start_offset, end_offset)
        if len(offsets) != end_offset - start_offset:
            gaps = (at for at, offset in enumerate(offsets, start_offset) if at != offset)
            raise await _not_a_table(topic, partition, next(gaps, start_offset + len(offsets)))
        for schema_id in dict.fromkeys(schema_ids):
            if schema_id not in schemas:
                offset = offsets[schema_ids.index(schema_id)]
                schemas[schema_id] = await _read_schema(node, partition, offset)
        bounds = (partition.index, start_offset, end_offset, partition.leader_epoch)
        partitions.append(Blocks(*bounds, rows.tobytes(), sizes.tobytes()))
    return Manifest(topic.id, list(schemas.values()), partitions)


async def _not_a_table(topic: Topic, partition: Partition, offset: int) -> Refused:
    await partition.read(offset, max_bytes=0)  # If it is damaged or deleted, say that instead.
    return Refused(
        Code.INVALID_RECORD,
        f"the record at partition {partition.index}, offset {offset} of {topic.name!r} is not an "
        "Arrow table; write tables with send_table or `headrace load`, to a topic of their own",
    )


async def _read_schema(node: Node, partition: Partition, offset: int) -> bytes:
    data = memoryview(bytes((await partition.read(offset, max_bytes=0)).data))

    def extract() -> bytes:
        [(header, batch)] = split_batches(data)
        [value] = (
            record.value for record in read_records(header, batch) if record.offset == offset
        )
        outline = read_outline(value) if value else None
        assert outline is not None, offset
        return bytes(outline.schema)

    return await node.storage.threads.work(extract)
