"""The two transports by which blocks reach a trainer. Both lead to the same batches.

`HttpTransport` receives copies over the network. `LocalTransport` uses a Unix socket on the
broker's host, over which the broker passes read-only descriptors of its hot-tier files for the
trainer to map. Each descriptor carries a shared `flock`, the *lease*, and the broker does not reuse
a file while it is leased. `connection/feed.py` describes the wire format.
"""

import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

import msgspec
import pyarrow as pa

from headrace.connection import feed
from headrace.connection.address import Endpoint
from headrace.connection.credentials import Credentials
from headrace.connection.waiting import Watch, make_cancellable, watched
from headrace.connection.web_client import ERRORS, TIMEOUT_S, WebClient
from headrace.errors import BrokerUnavailable, Error
from headrace.mapping import map_file

T = TypeVar("T")

_mappings: "WeakValueDictionary[tuple[int, int], memoryview]" = WeakValueDictionary()
"""Mapped files, by device and inode. A mapping and its lease last while any batch uses them."""


class Block(NamedTuple):
    """The bytes of one block, as received."""

    data: pa.Buffer
    leased: bool
    """Whether `data` was mapped from the broker's memory. If not, a table has had the query
    applied."""


class Received(NamedTuple):
    """The result of one read. `disk_s` is the broker's wait for blocks outside its hot tier."""

    blocks: list[Block]
    disk_s: float


class Transport(Protocol):
    """A connection to one broker, for reading blocks. One thread at a time may use it."""

    def read(self, read: feed.ReadRequest) -> Received:
        """Return a prefix of the blocks that were asked for. Only a quota can leave it empty."""

    def close(self) -> None: ...


class HttpTransport:
    """A `Transport` that receives copies of blocks over HTTP."""

    def __init__(
        self, endpoint: Endpoint, credentials: Credentials, watch: Watch | None = None
    ) -> None:
        self._web = WebClient(endpoint, credentials, watch=watch)

    def close(self) -> None:
        self._web.close()

    def read(self, read: feed.ReadRequest) -> Received:
        body = msgspec.msgpack.encode(read)
        with self._web.request("POST", "feed", "read", body=body) as response:
            return _receive(response.read(feed.LENGTH_BYTES), response.readinto, ())


class LocalTransport:
    """A `Transport` over the broker's Unix socket, which maps blocks wherever the broker allows."""

    def __init__(self, endpoint: feed.LocalSocket, watch: Watch | None = None) -> None:
        """Raises `BrokerUnavailable` if the socket is on another host, or out of reach."""
        path = Path(endpoint.socket)
        self._watch = watch
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.settimeout(TIMEOUT_S)
            with feed.socket_address(path) as address:
                self._socket.connect(address)
            make_cancellable(self._socket)
            self._socket.sendall(feed.framed(endpoint))
            if endpoint.run_id and not self._wait(self._socket.recv, 1):
                raise OSError(0, "another broker has that path on this host")
        except OSError as error:
            self.close()
            raise BrokerUnavailable(
                f"cannot open the broker's socket, {path} ({error.strerror or error}); the local "
                "transport needs a running broker on the same host, and either its user or its "
                'local_socket; try transport="auto"'
            ) from error

    def close(self) -> None:
        self._socket.close()

    def _wait(self, receive: Callable[..., T], *arguments: object) -> T:
        return watched(self._socket, self._watch, partial(receive, *arguments))

    def read(self, read: feed.ReadRequest) -> Received:
        files: list[int] = []
        try:
            self._socket.sendall(feed.framed(read))
            length, files, flags, _ = self._wait(
                socket.recv_fds, self._socket, feed.LENGTH_BYTES, feed.MAX_FILES
            )
            if flags & socket.MSG_CTRUNC:
                raise OSError("this process has too many open files")
            return _receive(
                length, partial(self._wait, self._socket.recv_into), list(map(_map, files))
            )
        except Error:
            raise
        except OSError as error:
            raise BrokerUnavailable(
                f"lost the broker's local socket ({error}); check that the broker is running"
            ) from error
        finally:
            for fd in files:
                os.close(fd)


def _map(fd: int) -> pa.Buffer:
    status = os.fstat(fd)
    key = (status.st_dev, status.st_ino)
    if (view := _mappings.get(key)) is None:
        view = _mappings[key] = map_file(fd, status.st_size, writable=False)
    return pa.py_buffer(view)


def _receive(
    length: bytes, read_into: Callable[[memoryview], int], files: Sequence[pa.Buffer]
) -> Received:
    """Read a `ReadResponse` and its inline blocks. `files` are the mappings that came with it."""
    if len(length) < feed.LENGTH_BYTES:
        raise ConnectionError("the connection was closed")
    size_bytes = int.from_bytes(length, "little")
    head = _read_exactly(read_into, feed.padded(size_bytes))
    answer = msgspec.msgpack.decode(head[:size_bytes], type=feed.ReadResponse)
    if answer.error:
        raise ERRORS.get(answer.status, BrokerUnavailable)(answer.error)
    blocks = []
    for place in answer.places:
        if place.file == feed.INLINE:
            block = _read_exactly(read_into, feed.padded(place.size_bytes))[: place.size_bytes]
        else:
            block = files[place.file].slice(place.position, place.size_bytes)
        if block.address % feed.ALIGNMENT:
            block = _aligned_copy(block)
        blocks.append(Block(block, place.file != feed.INLINE))
    return Received(blocks, answer.disk_s)


def _read_exactly(read_into: Callable[[memoryview], int], size_bytes: int) -> pa.Buffer:
    buffer = pa.allocate_buffer(size_bytes)
    space = memoryview(buffer).cast("B") if size_bytes else None
    while space:
        if not (received := read_into(space)):
            raise ConnectionError("the connection was closed")
        space = space[received:]
    return buffer


def _aligned_copy(block: pa.Buffer) -> pa.Buffer:
    copy = pa.allocate_buffer(block.size)
    pa.FixedSizeBufferWriter(copy).write(block)
    return copy
