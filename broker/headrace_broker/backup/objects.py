"""Reading evicted segments into a backup, whose thread must not wait for them."""

from headrace_broker.tiers.bucket import Bucket, Upload


class PartReader:
    """It holds one part of an upload. Its two methods are called in turn, never at once."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._wanted: tuple[Upload, int] | None = None
        self._data: memoryview | None = None

    def read(self, upload: Upload, position: int, size_bytes: int) -> memoryview | None:
        """Return bytes of one part, or None if `fetch` has to bring it first."""
        number, start = divmod(position, upload.part_bytes)
        if self._wanted != (upload, number):
            self._wanted, self._data = (upload, number), None
        return None if self._data is None else self._data[start : start + size_bytes]

    async def fetch(self) -> None:
        """Raises `BucketError`."""
        if self._wanted and self._data is None:
            upload, number = self._wanted
            self._data = await upload.read_part(self._bucket, number)
