"""A fixed range of a table topic: its schema, its blocks, and the way to read them."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from headrace.address import find_http, parse_address
from headrace.errors import BrokerUnavailable, DataError, InvalidArgument
from headrace.formats import feed
from headrace.formats.schemas import conform, merge_schemas, select_columns
from headrace.formats.tables import decode_block
from headrace.names import check_topic_name
from headrace.stream.transports import Local, Network, Transport
from headrace.web_client import WebClient

TRANSPORTS = ("auto", "local", "network")


class Source:
    def __init__(
        self, address: str, topic: str, *, columns: Sequence[str] | None, transport: str
    ) -> None:
        if transport not in TRANSPORTS:
            raise InvalidArgument(f"{transport!r} is not a transport; use {', '.join(TRANSPORTS)}")
        check_topic_name(topic)
        self._http = find_http(parse_address(address))
        with closing(WebClient(self._http)) as web:
            self._socket = Path(web.get_json("broker")["feed_socket"])
            manifest = web.get("feed", "manifests", topic)
        self._manifest = msgspec.msgpack.decode(manifest, type=feed.Manifest)
        schema = merge_schemas(map(_read_schema, self._manifest.schemas), of=f"topic {topic!r}")
        self.schema = select_columns(schema, columns, topic=topic) if columns and schema else schema
        self._columns = self.schema.names if len(self.schema) < len(schema) else None
        self.rows = sum(int(np.frombuffer(p.rows, "<i8").sum()) for p in self._manifest.partitions)
        self.transport = "network" if transport == "network" else self._try_local(transport)

    def _try_local(self, transport: str) -> str:
        try:
            Local(self._socket).close()
        except OSError as error:
            if transport == "auto":
                return "network"
            raise BrokerUnavailable(
                f"cannot open the broker's socket, {self._socket} ({error.strerror}); the local "
                'transport needs the same host and user, so use transport="auto"'
            ) from error
        return "local"

    def _connect(self) -> Transport:
        try:
            return Local(self._socket) if self.transport == "local" else Network(self._http)
        except OSError as error:
            raise BrokerUnavailable(
                f"the broker has stopped or restarted ({error.strerror}); open the stream again"
            ) from error

    def blocks(self) -> Iterator[pa.RecordBatch]:
        """Yield every block, partition by partition."""
        with closing(self._connect()) as transport:
            for blocks in self._manifest.partitions:
                offset = blocks.start_offset
                while offset < blocks.end_offset:
                    wanted = feed.Range(blocks.partition, offset, blocks.end_offset)
                    values = transport.read(
                        feed.Read(self._manifest.topic_id, [wanted], self._columns)
                    )
                    offset += len(values)
                    while values:
                        yield conform(decode_block(values.pop(0)), self.schema)


def _read_schema(message: bytes) -> pa.Schema:
    try:
        return pa.ipc.read_schema(pa.py_buffer(message))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"a record's Arrow schema is not valid: {error}") from None
