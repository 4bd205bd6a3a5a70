"""A framed connection between two brokers, whose ends send one frame each in turn.

A frame is two little-endian 32-bit sizes, then a msgpack *head* of the first size, then a raw
*body* of the second. A frame that is too large, or that arrives before the previous one has been
received, closes the connection. Until the peer is authenticated, the limit is 1 KiB.
"""

import asyncio
import mmap
import struct
from collections.abc import Callable, Sequence
from typing import Any, cast

import msgspec

from headrace.units import GIB, KIB, MIB
from headrace_broker.errors import ApiError, Code

_SIZES = struct.Struct("<II")
_UNAUTHENTICATED_FRAME_BYTES = KIB
_MAX_FRAME_BYTES = 2 * GIB
_FIRST_BUFFER_BYTES = 4 * KIB
_MAX_KEPT_BYTES = 32 * MIB


class PeerUnavailable(ApiError):
    """A broker could not be reached or did not answer. It may still have carried out the
    request."""

    def __init__(self, cause: str) -> None:
        super().__init__(Code.LEADER_NOT_AVAILABLE, cause)


class PeerConnection(asyncio.BufferedProtocol):
    """One end of a connection between brokers, which receives each frame into a reused buffer."""

    def __init__(self, on_made: Callable[["PeerConnection"], object] | None = None) -> None:
        self.node_id: int | None = None
        """The id of the broker at the other end, or None until it is authenticated."""
        self.closed_by_peer = False
        """Whether the other end closed the connection."""
        self._on_made = on_made
        self._buffer = memoryview(bytearray(_FIRST_BUFFER_BYTES))
        self._filled = 0
        self._frame: tuple[memoryview, memoryview] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._cause: str | None = None

    @property
    def is_open(self) -> bool:
        return self._cause is None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._on_made:
            self._on_made(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed_by_peer = self.is_open
        self.close("the connection was closed")

    def close(self, cause: str = "this broker hung up") -> None:
        self._cause = self._cause or cause
        self.transport.abort()
        self._wake()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._filled < _SIZES.size:
            return
        head_bytes, body_bytes = _SIZES.unpack_from(self._buffer)
        middle = _SIZES.size + head_bytes
        end = middle + body_bytes
        limit = _UNAUTHENTICATED_FRAME_BYTES if self.node_id is None else _MAX_FRAME_BYTES
        if end > limit or self._filled > end or self._frame:
            self._filled = 0
            self.close("it does not speak as a broker does")
        elif self._filled == end:
            self._frame, self._filled = (
                (self._buffer[_SIZES.size : middle], self._buffer[middle:end]),
                0,
            )
            if end > _MAX_KEPT_BYTES:
                self._buffer = memoryview(bytearray(_FIRST_BUFFER_BYTES))
            self._wake()
        elif end > len(self._buffer):
            larger = memoryview(mmap.mmap(-1, 2 * end, mmap.MAP_PRIVATE))
            larger[: self._filled] = self._buffer[: self._filled]
            self._buffer = larger

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def send(self, head: object, body: Sequence[bytes] = ()) -> None:
        if not self.transport.is_closing():
            data = msgspec.msgpack.encode(head)
            self.transport.writelines([_SIZES.pack(len(data), sum(map(len, body))), data, *body])

    async def receive(
        self, decoder: "msgspec.msgpack.Decoder[Any]", timeout_s: float
    ) -> tuple[Any, memoryview]:
        """Return the next frame's head and body. The body is valid until the next `send`.

        Raises `PeerUnavailable` on a timeout, a malformed frame or a lost connection. The
        connection is then closed.
        """
        if self._frame is None and self.is_open:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(timeout_s, self.close, f"no answer came in {timeout_s:g} s")
            try:
                await self._waiter
            finally:
                timer.cancel()
        frame, self._frame = self._frame, None
        if frame:
            try:
                return decoder.decode(frame[0]), frame[1]
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                self.close(f"its message is not understood ({error})")
        raise PeerUnavailable(
            f"{'a peer' if self.node_id is None else f'broker {self.node_id}'}: {self._cause}"
        )
