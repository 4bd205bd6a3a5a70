"""The interface to object storage, and how a segment's bytes are laid out there.

An upload is split into parts, `KEY/00000` and so on, which concatenated are the segment file. Each
part is an object of its own, since a multipart upload that a crash interrupts cannot be listed or
deleted as objects are. No key is ever used for two uploads, so a key's contents never change.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from headrace.checksum import crc32c


class BucketError(OSError):
    """Object storage cannot do what was asked, at least for now."""


class ObjectMissing(BucketError):
    """Object storage answered, but the uploaded bytes are missing, short or corrupt."""


class Bucket(Protocol):
    """An object store. Methods end in bounded time, use no thread, and raise only `BucketError`."""

    async def put(self, name: str, data: bytes) -> None: ...

    async def get(self, name: str, position: int, size_bytes: int) -> memoryview: ...

    async def sizes(self, key: str) -> Mapping[str, int]:
        """Return the size of each object under an upload's key, by name."""

    async def delete(self, names: Sequence[str]) -> None: ...


class Upload(NamedTuple):
    """A completed upload of one segment: its key, and the sizes and checksums of its parts."""

    key: str
    size_bytes: int
    part_bytes: int
    checksums: tuple[int, ...]
    """Each part's CRC-32C."""

    def part_size(self, number: int) -> int:
        return min(self.part_bytes, self.size_bytes - number * self.part_bytes)

    async def read(self, bucket: Bucket, position: int, size_bytes: int) -> memoryview:
        """Return a range of the segment. Unlike `read_part`, this verifies no checksum."""
        pieces, end = [], min(position + size_bytes, self.size_bytes)
        while position < end:
            number, start = divmod(position, self.part_bytes)
            name, wanted = part_name(self.key, number), min(end - position, self.part_bytes - start)
            pieces.append(await bucket.get(name, start, wanted))
            if len(pieces[-1]) != wanted:
                raise ObjectMissing(f"the object {name} is cut short")
            position += wanted
        return joined(pieces)

    async def read_part(self, bucket: Bucket, number: int) -> memoryview:
        data = await self.read(bucket, number * self.part_bytes, self.part_bytes)
        if crc32c(data) != self.checksums[number]:
            raise ObjectMissing(f"the object {part_name(self.key, number)} fails its checksum")
        return data

    async def is_in(self, bucket: Bucket) -> bool:
        """Say whether the bucket has exactly this upload's parts, each of the right size."""
        parts = {part_name(self.key, n): self.part_size(n) for n in range(len(self.checksums))}
        return await bucket.sizes(self.key) == parts


def part_name(key: str, number: int) -> str:
    return f"{key}/{number:05d}"


def joined(pieces: Sequence[memoryview]) -> memoryview:
    return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
